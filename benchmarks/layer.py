"""The NetVLAD layer, forward and backward, against `patchnetvlad`'s."""

from functools import partial

import torch
from common import DEVICE, REHEARSAL, record, show, side_by_side
from patchnetvlad.models.netvlad import NetVLAD as PeerLayer

from netvlad import NetVLAD

x = torch.randn(12, 512, 30, 40, device=DEVICE, requires_grad=True)
probe = torch.randn(64 * 512, device=DEVICE)
layers = [PeerLayer(64, 512).to(DEVICE), NetVLAD(64, 512).to(DEVICE)]


def forward_and_backward(layer):
    x.grad = None
    layer.zero_grad()
    (layer(x) @ probe).sum().backward()


peer, ours = side_by_side(*(partial(forward_and_backward, layer) for layer in layers), rounds=1 if REHEARSAL else 4)
show(
    ["12 x 512 x 30 x 40, K = 64, float32", "peer ms", "ours ms", "ratio"],
    [["", 1000 * peer, 1000 * ours, peer / ours]],
)
record("over patchnetvlad's", peer / ours, "x")
