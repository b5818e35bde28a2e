"""`recipe=places` on nordland, one place a frame: `nordland.py [KEY=VALUE]...`.

Frames 0 to 899 train and validate. With `--report`, the others are read, for the model untrained and trained.
"""

import sys
from dataclasses import replace

import numpy as np
from common import SCRATCH, data, show, timed
from omegaconf import OmegaConf

import netvlad

route = netvlad.read("route", database=data("nordland/summer"), queries=data("nordland/winter"), tolerance=1)
frames = route.positions[:, 0]
splits = np.select([frames < 740, frames < 750, frames < 900], ["train", "", "val"], "test")
places = replace(route, splits=splits)[(splits != "test") | ("--report" in sys.argv)]
options = OmegaConf.to_container(OmegaConf.from_dotlist(["recipe.name=places", *(a for a in sys.argv if "=" in a)]))
rows = []
# The whitening learns from the places' pairs, so "untrained" has two meanings.
variants = {"untrained": {"epochs": 0, "whitening": {"enabled": False}}, "whitened only": {"epochs": 0}, "trained": {}}
for name, changes in variants.items():
    seconds, model = timed(netvlad.train, places, SCRATCH / name, **options | changes)
    outcome = netvlad.evaluate(model, places, baselines=[])["netvlad"]
    rows.append([name, outcome.split.name, outcome.recall(1), outcome.recall(5), seconds])
show(["model", "split", "R@1", "R@5", "seconds"], rows)
