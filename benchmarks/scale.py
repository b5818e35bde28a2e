"""Large maps and tables: `scale.py [inverted] [dense] [places]`."""

import sys

import numpy as np
import torch
from common import DEVICE, SCRATCH, data, show, timed

import netvlad
from netvlad.aggregation import Bag
from netvlad.features.local import LocalFeatures
from netvlad.fitting import extract
from netvlad.images.find import images_in
from netvlad.places.table import read_table
from netvlad.retrieval.dense import MAX_TRAINING, Codec, CompressedIndex, DenseIndex
from netvlad.retrieval.inverted import InvertedFile
from netvlad.whitening import Whitening, spread

RANDOM = np.random.default_rng(0)


def generated_bags(count, words=100_000, features=1000):
    """Word r has frequency r^-0.5, so the commonest is 160 times as frequent as the mean."""
    for _ in range(count):
        found, counts = np.unique((words * RANDOM.random(features) ** 2).astype(np.int32), return_counts=True)
        yield Bag(found, counts.astype(np.float32), RANDOM.integers(0, 2**64, len(found), np.uint64))


def inverted():
    rows = []
    for images in (4_000, 40_000, 400_000):
        index, queries = InvertedFile(100_000), list(generated_bags(100))
        index.add(list(generated_bags(images)))
        building, _ = timed(index.search, queries[:1], 10)
        alone, _ = timed(lambda index=index, queries=queries: [index.search([query], 10) for query in queries])
        together, _ = timed(index.search, queries, 10)
        rows.append([images, building, 100 / alone, 100 / together, 12 * index.settled.nnz / 1e6])
    show(["images of generated words", "build s", "queries/s", "batched", "MB"], rows)


def crop_descriptors(model, paths, each):
    """VLAD of random windows of each photo's feature map."""
    for x, positions in (image.to(DEVICE) for image in extract(model.features, model.sizing, paths, DEVICE)):
        side = 0.4 + 0.5 * torch.rand(each, 1, 2, device=DEVICE)
        corner = (1 - side) * torch.rand(each, 1, 2, device=DEVICE)
        inside = ((positions >= corner) & (positions <= corner + side)).all(2, keepdim=True)
        yield model.aggregation.aggregate(LocalFeatures(x * inside, positions[None]))


def dense(size=1_000_000, each=64, dim=1024):
    """Real descriptors of crops, filled up to `size` with generated blends of two of them."""
    photos = images_in(data("london/images/train/database")) + images_in(data("scene15/train"))
    model = netvlad.fit("resnet18-vlad", photos[::20], words=16, pixels=320 * 240)
    raw = torch.cat(list(crop_descriptors(model, photos, each)))
    whitening = Whitening.fit(raw[spread(len(raw), 4000)], dim)
    real = torch.cat([whitening(part) for part in raw.split(4096)]).cpu().numpy()
    asked = torch.cat(list(crop_descriptors(model, images_in(data("london/images/train/queries"))[:1000:4], 2)))
    queries, blocks = whitening(asked).cpu().numpy(), [real]
    del raw
    while (left := size - sum(map(len, blocks))) > 0:
        first, second = RANDOM.integers(len(real), size=(2, min(left, 100_000)))
        blend = real[first] + real[second]
        blocks.append(blend / np.linalg.norm(blend, axis=1, keepdims=True))
    codec = Codec.fit(np.concatenate([block[:: size // MAX_TRAINING] for block in blocks]), size)
    exact, compressed, rows = DenseIndex(DEVICE), CompressedIndex(codec), []
    for number, block in enumerate(blocks):
        exact.add(block)
        compressed.add(codes := codec.encode(block))
        if number in (0, len(blocks) - 1):
            compressed.search(queries[:1], 10)
            (slow, truth), (fast, found) = (timed(index.search, queries, 10) for index in (exact, compressed))
            slow_one, fast_one = (
                timed(lambda i=i: [i.search(q[None], 10) for q in queries[:10]])[0] for i in (exact, compressed)
            )
            kept = 100 * (found.ids == truth.ids[:, :1]).any(1).mean()
            times = [1000 * slow / len(queries), 1000 * fast / len(queries), slow / fast, slow_one / fast_one]
            rows.append([len(exact), len(real), codes.shape[1], *times, kept])
    show(
        [
            "descriptors",
            "real",
            "code bytes",
            "exact ms",
            "compressed ms",
            "ratio",
            "ratio, one query",
            "best in first 10, %",
        ],
        rows,
    )


def places():
    rows = []
    for count in (250_000, 1_000_000):
        where = 40 + RANDOM.random((count // 24 + 1, 2)).repeat(24, 0)[:count] * count**0.5 * 2e-5
        lines = (
            f"{row}.jpg,{lat},{lon},{'query' if row % 10 == 0 else 'database'}" for row, (lat, lon) in enumerate(where)
        )
        (SCRATCH / "places.csv").write_text("\n".join(["path,lat,lon,role", *lines]))
        reading, table = timed(read_table, SCRATCH / "places.csv")
        truth, positives = timed(lambda table=table: table.split("all").positives)
        rows.append([count, reading, truth, positives.mean()])
    show(["generated rows", "read s", "ground truth s", "positives a query"], rows)


for part in sys.argv[1:] or ["inverted", "dense", "places"]:
    {"inverted": inverted, "dense": dense, "places": places}[part]()
