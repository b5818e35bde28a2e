"""One change to the recipe at a time: `ablation.py SEEDS [VARIANT]...`, each variant some overrides.

london's validation split is small and easy, so the western half of its training district joins it, and
training uses the eastern half. The test split is not read.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from common import data, show, timed
from jobs import create_job, run_job

from netvlad import NetVLAD
from netvlad.images.survey import header_size, read_all
from netvlad.places.folders import read_folders
from netvlad.training.cache import TrunkCache

VARIANTS = [
    "",
    "recipe.sides=false",
    "recipe.loss=triplet",
    "recipe.temperature=0.08",
    "whitening.enabled=false",
    "trainer.max_epochs=0",
    "pool=max",
    "pool=gem",
]


class Pooling(NetVLAD):
    """A generalised mean over positions, as a reference. An infinite power is the maximum."""

    def __init__(self, dim, power):
        super().__init__(2, dim)
        self.power = power

    @property
    def output_dim(self):
        return self.centroids.shape[1]

    def aggregate(self, features):
        return F.normalize(torch.linalg.vector_norm(features.descriptors.float().clamp_min(1e-6), self.power, 1))


def fill_once(cache, *arguments, fill=TrunkCache.fill, filled={}):  # noqa: B006
    """Variants with the same trunk share its output."""
    key = cache.sizing, cache.backbone.trunk_depth, cache.backbone.dim
    if key not in filled:
        fill(cache, *arguments)
        filled[key] = cache.buffer
    cache.buffer = filled[key]


def folded():
    places = read_folders(data("london"))
    east, training = places.positions[:, 0], places.splits == "train"
    cut = np.median(east[training & places.is_query])
    splits = np.where(training & (east < cut + 50), np.where(east < cut, "val", ""), places.splits)
    return [replace(places, splits=splits).split(name) for name in ("train", "val")]


def validate(variant, seed, splits, sizes):
    overrides = [word for word in variant.split() if not word.startswith("pool=")]
    job, config = create_job([*overrides, f"seed={seed}"], *splits, sizes)
    if "pool=" in variant:
        job.model.aggregation = Pooling(job.model.features.dim, 3 if "gem" in variant else torch.inf)
    outcome = run_job(job, config)
    return outcome.recall(1), outcome.recall(5)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    TrunkCache.fill = fill_once
    splits, rows = folded(), []
    sizes = read_all(header_size, splits[0].paths + splits[1].paths)
    print(*(f"{split.name}: {len(split.queries)} queries, {len(split.database)} database images" for split in splits))
    for variant in sys.argv[2:] or VARIANTS:
        seconds, recalls = zip(
            *(timed(validate, variant, seed, splits, sizes) for seed in range(int(sys.argv[1]))), strict=True
        )
        rows.append([variant or "default", *np.mean(recalls, 0).round(1).tolist(), min(seconds)])
        print(rows[-1], np.round(recalls, 1).tolist(), flush=True)
    show(["variant", "R@1", "R@5", "seconds"], rows)
