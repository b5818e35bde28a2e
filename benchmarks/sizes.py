"""Recall against bytes an image, as a table and docs/sizes.svg: `sizes.py MODEL`, for a default model from london.

`descriptor_dim=1024` trains the default model and then takes the PCA that `shrink` takes, on the training images.
So one row stands for both, with no second training.
"""

import sys
from pathlib import Path

import numpy as np
from common import data, show
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import netvlad
from netvlad.images.find import images_in
from netvlad.whitening import Whitening
from netvlad.work import spread

PLOT = Path(__file__).parents[1] / "docs/sizes.svg"
# What a map keeps of its vectors, and the bits of each number. Queries stay in float32.
STORAGE = {"float32": (np.asarray, 32), "16-bit": (lambda x: x.astype(np.float16), 16), "1-bit": (np.sign, 1)}


def query_sets(london):
    """For each: the database's and then the queries' paths, and which pairs (queries, database) are right."""
    sets = {}
    for split in (london.split("val"), london.split("test")):
        sets[split.name] = split.paths, cdist(split.queries.positions, split.database.positions) <= split.radius
    day, night = (images_in(data(f"gardens_point/{walk}_right")) for walk in ("day", "night"))
    sets["night"] = day + night, np.abs(np.arange(len(night))[:, None] - np.arange(len(day))) <= 2
    return sets


def models(default, training):
    yield "default", default
    for dim in (4096, 2048, 1024, 256):
        yield f"shrink --dim {dim}", netvlad.shrink(default, training, dim)
    few = [training[row] for row in spread(len(training), 50)]
    yield "shrink --dim 1024, from 50 images", netvlad.shrink(default, few, 1024)


def recall(vectors, right, store=np.asarray, rank=1):
    database, queries = np.split(vectors, [right.shape[1]])
    best = np.argsort(-queries @ store(database).astype(np.float32).T, axis=1)[:, :rank]
    return 100 * np.take_along_axis(right, best, 1).any(1).mean()


def row(name, vectors, sets, storage):
    store, bits = STORAGE[storage]
    at_one = {key: recall(vectors[key], right, store) for key, (_, right) in sets.items()}
    test_at_five = recall(vectors["test"], sets["test"][1], store, 5)
    size = vectors["test"].shape[1] * bits // 8
    return [name, storage, size, at_one["val"], at_one["test"], test_at_five, at_one["night"]]


def draw(rows):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for storage in STORAGE:
        line = [row for row in rows if row[1] == storage and "images" not in row[0]]
        axes.plot([row[2] for row in line], [row[4] for row in line], "o-", label=storage)
        for _, _, size, _, test, *_ in line:
            dim = f"{size * 8 // STORAGE[storage][1]:,}"
            if storage != "16-bit":
                axes.annotate(dim, (size, test), (3, -12), textcoords="offset points", fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Bytes an image (labels: dimensions)", ylabel="london test R@1")
    axes.legend(frameon=False, loc="lower right")
    axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sizes"}):
        figure.savefig(PLOT, metadata={"Date": None})


def main():
    default, london = netvlad.load(sys.argv[1]), netvlad.read("folders", root=data("london"))
    training, sets, rows = london.split("train").paths, query_sets(london), []
    # All of these models share a backbone, so it sees each query set once.
    local = {
        key: list(default.features.each(paths, default.sizing, default.device)) for key, (paths, _) in sets.items()
    }
    for name, model in models(default, training):
        vectors = {key: model.finish([model.aggregate_one(image) for image in local[key]]) for key in sets}
        rows += [row(name, vectors, sets, storage) for storage in STORAGE]
    pca = Whitening.fit(default.embed(training), 1024, shrinkage=1e6).to(default.device)  # which rescales nothing
    vectors = {key: default.finish([default.aggregate_one(image) for image in local[key]]) for key in sets}
    vectors = {key: pca(pca.mean.new_tensor(x)).cpu().numpy() for key, x in vectors.items()}
    rows.append(row("plain PCA of all the training images", vectors, sets, "float32"))
    show(["model", "stored as", "bytes", "val R@1", "test R@1", "test R@5", "night R@1"], rows)
    draw(rows)


if __name__ == "__main__":
    main()
