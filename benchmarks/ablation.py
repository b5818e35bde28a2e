"""One change to the recipe at a time: `ablation.py SEEDS [VARIANT]...`, each variant some overrides.

london's validation split is small and easy, so the western half of its training district joins it, and
training uses the eastern half. The test split is not read.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
from common import data, show, timed
from jobs import create_job, run_job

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
    "aggregator=gem",
]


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
    job, config = create_job([*variant.split(), f"seed={seed}"], *splits, sizes)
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
