"""Files to vectors, against the plain pipeline and against the floor of decoding and backbone alone."""

from pathlib import Path

import numpy as np
import torch
from common import DEVICE, SCRATCH, data, show, side_by_side
from PIL import Image
from plain import plain_embed, plain_network

import netvlad
from netvlad.features.pretrained import PRESETS, create_backbone
from netvlad.fitting import draw_descriptors, extract
from netvlad.images.batches import batch_size
from netvlad.images.decode import decode
from netvlad.images.find import images_in
from netvlad.images.sizing import Sizing
from netvlad.interop.embeddings import write_embeddings
from netvlad.whitening import Whitening
from netvlad.work import CORES, in_threads

SCALE = 10 if DEVICE.type == "cuda" else 1


def untrained(backbone, photos):
    """A model as training leaves it, but for the training."""
    features = create_backbone(*PRESETS[backbone])
    model = netvlad.Model(Sizing(320 * 240, 16), features, netvlad.NetVLAD(64, features.dim, bias=False)).place()
    model.aggregation.initialise(
        draw_descriptors(extract(features, model.sizing, photos[:48], DEVICE), 50_000), ratio=10
    )
    model.whitening = Whitening.fit(torch.nn.functional.normalize(torch.randn(1100, model.dim, device=DEVICE)))
    return model


def mosaics(photos, count):
    """12-megapixel JPEGs, tiled from real photos at their own size."""
    for number in range(count):
        sheet = Image.new("RGB", (4000, 3000))
        for tile, (row, column) in enumerate(np.ndindex(12, 12)):
            sheet.paste(Image.open(photos[(number * 37 + tile) % len(photos)]), (column * 341, row * 256))
        sheet.save(SCRATCH / f"{number}.jpg", quality=90)
        yield str(SCRATCH / f"{number}.jpg")


def measure(label, model, network, paths):
    pixels = torch.from_numpy(np.stack([decode(path, model.sizing) for path in paths])).to(DEVICE)
    images, sizes = {str(row): path for row, path in enumerate(paths)}, [(0, 0)] * len(paths)
    model.stored_fingerprint = model.fingerprint
    *plain, ours, to_file, decoding, backbone = side_by_side(
        lambda: plain_embed(network, paths, 320, 240, workers=0),
        lambda: plain_embed(network, paths, 320, 240, workers=CORES),
        lambda: model.embed(paths),
        lambda: write_embeddings(SCRATCH / "out.npz", [model], images, sizes),
        lambda: list(in_threads(lambda path: decode(path, model.sizing), paths)),
        lambda: [model.features(batch) for batch in pixels.split(batch_size(model.sizing, DEVICE))],
        rounds=2,
    )
    cosine = (model.embed(paths[:24]) * model.place(DEVICE, "float32").embed(paths[:24])).sum(1).min()
    model.place(DEVICE)
    times = [1000 * seconds / len(paths) for seconds in (*plain, ours, to_file)]
    return [label, *times, min(plain) / to_file, ours / (decoding + backbone), f">= {np.floor(1e5 * cosine) / 1e5:.5f}"]


if __name__ == "__main__":
    photos = [path for path in images_in(data("london/images/train")) if Image.open(path).size == (341, 256)]
    resnet, plain_resnet = untrained("resnet18", photos), plain_network("resnet18")
    large = list(mosaics(photos, 32)) * SCALE
    print(f"Mosaics: {np.mean([Path(path).stat().st_size for path in large]) / 1e6:.1f} MB each")
    rows = [
        measure("ResNet18", resnet, plain_resnet, (photos * SCALE)[: 260 * SCALE]),
        measure("VGG16", untrained("vgg16", photos), plain_network("vgg16"), photos[: 32 * SCALE]),
        measure("ResNet18, 12 MP", resnet, plain_resnet, large),
    ]
    show(
        [
            "ms an image",
            "plain",
            "plain, with workers",
            "Python",
            "to .npz",
            "ratio",
            "over floor",
            "cosine to float32",
        ],
        rows,
    )
