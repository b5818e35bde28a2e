"""Large inverted files and tables: `scale.py [inverted] [places]`."""

import sys

import numpy as np
from common import SCRATCH, show, timed

from netvlad.aggregation import Bag
from netvlad.places.table import read_table
from netvlad.retrieval.inverted import InvertedFile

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


for part in sys.argv[1:] or ["inverted", "places"]:
    {"inverted": inverted, "places": places}[part]()
