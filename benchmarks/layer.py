"""The NetVLAD layer, forward and backward, against `patchnetvlad`'s."""

import torch
from common import DEVICE, record, show, side_by_side
from patchnetvlad.models.netvlad import NetVLAD as PeerLayer

from netvlad import NetVLAD

x = torch.randn(12, 512, 30, 40, device=DEVICE, requires_grad=True)
probe = torch.randn(64 * 512, device=DEVICE)
layers = [PeerLayer(64, 512).to(DEVICE), NetVLAD(64, 512).to(DEVICE)]
peer, ours = side_by_side(
    *(lambda layer=layer: torch.autograd.grad((layer(x) @ probe).sum(), [x, *layer.parameters()]) for layer in layers),
    rounds=4,
)
show(
    ["12 x 512 x 30 x 40, K = 64, float32", "peer ms", "ours ms", "ratio"],
    [["", 1000 * peer, 1000 * ours, peer / ours]],
)
record("over patchnetvlad's", peer / ours, "x")
