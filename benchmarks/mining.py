"""How many images an epoch of the default recipe embeds on a generated road of MSLS's size: `mining.py [SHARE]`.

Descriptors are random, which changes no count but the few images that a batch's tuples share.
"""

import sys

import numpy as np
import torch
from common import show
from jobs import configure

from netvlad.places.geography import on_the_ground
from netvlad.places.places import Places, Split
from netvlad.training.mining import Miner
from netvlad.training.settings import Recipe

DATABASE, QUERIES = 915_000, 503_000
SPACING = 2.75  # metres, which gives a query 7 potential positives


def count_images(share, heading):
    def road(images):
        count = round(share * images)
        east = np.linspace(0, share * DATABASE * SPACING, count)
        return Places(np.full(count, ""), on_the_ground(np.c_[east, 0 * east]), headings=np.full(count, heading))

    split, recipe = Split("train", road(DATABASE), road(QUERIES)), Recipe(**configure("train", [])["recipe"])
    miner, random, vectors = Miner(split, recipe), np.random.default_rng(0), torch.randn(len(split.paths), 8)
    vectors, mined_images, trained_images = torch.nn.functional.normalize(vectors), [], 0
    for queries in miner.rounds(1, 0, random):
        distinct, places = np.unique(queries[:, 0], return_inverse=True)
        mined = miner.mine(distinct, lambda rows: mined_images.append(len(rows)) or [vectors[rows]], random)
        trained_images += sum(len(plan.images) for plan in map(miner.plan, queries[:, 0], mined[places]))
    return sum(mined_images) / 1e6, trained_images / 1e6


if __name__ == "__main__":
    share = float(sys.argv[1]) if sys.argv[1:] else 1
    rows = [[label, *count_images(share, heading)] for label, heading in {"known": 0, "unknown": np.nan}.items()]
    show(["headings", "million images in mining", "in the steps, with gradients"], rows)
