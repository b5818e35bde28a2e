"""Files to vectors, against the plain pipeline and against the floor of decoding and backbone alone.

`embed.py [random]`: with `random` weights it needs no network. A CPU sees 240 x 320 pixels, a GPU 480 x 640.
"""

import sys
from collections import deque

import numpy as np
import torch
from common import DEVICE, GPU, REHEARSAL, SCRATCH, record, show, side_by_side
from photos import crops, mosaics
from plain import plain_embed, plain_network

import netvlad
from netvlad.fitting import create_features, draw_descriptors, extract
from netvlad.images.batches import batch_size
from netvlad.images.decode import decode
from netvlad.images.sizing import Sizing
from netvlad.interop.embeddings import write_embeddings
from netvlad.whitening import Whitening
from netvlad.work import CORES, in_threads

STORED, SEEN = ((640, 480), (640, 480)) if GPU else ((341, 256), (320, 240))
if REHEARSAL:
    STORED = SEEN = 128, 96


def untrained(backbone, photos):
    """A model as training leaves it, but for the training."""
    features = create_features(backbone, *sys.argv[1:])
    layer = netvlad.NetVLAD(64, features.dim, bias=False, init_ratio=10)
    model = netvlad.Model(Sizing(SEEN[0] * SEEN[1], 16), features, layer).place()
    layer.initialise(draw_descriptors(extract(features, model.sizing, photos[:48], DEVICE), 20_000))
    model.whitening = Whitening.fit(torch.nn.functional.normalize(torch.randn(1100, model.dim, device=DEVICE)))
    return model


@torch.no_grad()
def measure(label, model, network, paths):
    step = min(batch_size(model.sizing, DEVICE), len(paths))
    batch = torch.from_numpy(np.stack([decode(path, model.sizing) for path in paths[:step]])).to(DEVICE)
    images, sizes = {str(row): path for row, path in enumerate(paths)}, [(0, 0)] * len(paths)
    plain_embed(network, paths[:step], *SEEN, workers=0)
    model.embed(paths[: 4 * step])
    *plain, ours, to_file, decoding, backbone = side_by_side(
        *(lambda n=n: plain_embed(network, paths, *SEEN, workers=n) for n in ([CORES] if GPU else [0, CORES])),
        lambda: model.embed(paths),
        lambda: write_embeddings(SCRATCH / "out.npz", [model], images, sizes),
        lambda: deque(in_threads(lambda path: decode(path, model.sizing), paths), 0),
        lambda: deque((model.features(batch) for _ in range(len(paths) // step)), 0),
        rounds=1 if GPU else 2,
    )
    cosine = (model.embed(paths[:24]) * model.place(DEVICE, "float32").embed(paths[:24])).sum(1).min()
    model.place(DEVICE)
    times = [1000 * seconds / len(paths) for seconds in (min(plain), ours, to_file, decoding, backbone)]
    record(f"{label}, over the plain pipeline", min(plain) / ours, "x", target=3)
    record(f"{label}, images a second", len(paths) / ours)
    return [label, *times, min(plain) / ours, ours / (decoding + backbone), f">= {np.floor(1e5 * cosine) / 1e5:.5f}"]


if __name__ == "__main__":
    photos, repeats = crops(64 if REHEARSAL else 256, *STORED), 16 if GPU and not REHEARSAL else 1
    resnet, plain_resnet = untrained("resnet18", photos), plain_network("resnet18")
    rows = [
        measure("ResNet18", resnet, plain_resnet, photos * repeats),
        measure("VGG16", untrained("vgg16", photos), plain_network("vgg16"), photos * repeats if GPU else photos[:32]),
        measure("ResNet18, 12 MP", resnet, plain_resnet, mosaics(photos, 2 if REHEARSAL else 32) * repeats),
    ]
    headers = ["plain", "Python", "to .npz", "decoding", "backbone", "ratio", "over floor", "cosine to float32"]
    show(["ms an image", *headers], rows)
