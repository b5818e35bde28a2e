"""A later epoch of `recipe=paper backbone=vgg16` at 480 x 640, mining included, against a plain port's way.

`paper_epoch.py [QUERIES]`. The port runs the very same tuples: float32, a loop over clusters, and every
image through the whole network, with only conv5 and the layer trained.
"""

import logging
import sys
import time
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from common import DEVICE, SCRATCH, data, show, timed
from plain import Files, plain_embed, plain_network
from pytorch_lightning import Callback

from netvlad.cli import train
from netvlad.cli.config import configure
from netvlad.cli.options import checked
from netvlad.places.folders import read_folders
from netvlad.training import run
from netvlad.training.module import Job
from netvlad.whitening import spread
from netvlad.work import CORES


def subset(split, count):
    """Queries with a positive each, and as many database images for each as Pitts30k has, or 12 at least."""
    queries, database, metres = split.pairs(10)
    rows = np.flatnonzero(metres > 1)[spread((metres > 1).sum(), count)]
    kept = np.union1d(database[rows], spread(len(split.database), max(count * 2 // 5, 8)))
    return replace(split, database=split.database[kept], queries=split.queries[np.unique(queries[rows])])


class Clock(Callback):
    """From the start of the last epoch to the end of its last step, and that epoch's tuples."""

    def on_train_epoch_start(self, trainer, module):
        self.start, plans[:] = time.perf_counter(), []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch:
            timed(int)  # waits for a GPU
            self.seconds = time.perf_counter() - self.start


def plain_epoch(network, paths):
    plain_embed(network, paths, 640, 480)  # what a port mines with
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 1e-3, 0.9)
    tuples = [
        [[plan.images[a], plan.images[p], *plan.images[n]] for a, p, n in zip(*plan[1:], strict=True)] for plan in plans
    ]
    batches = [[image for images in batch for image in images] for batch in tuples]
    loader = torch.utils.data.DataLoader(
        Files(paths, 640, 480), batch_sampler=batches, num_workers=CORES * (DEVICE.type == "cuda")
    )
    for batch, images in zip(tuples, loader, strict=True):
        hinges = []
        for vectors in network(images.to(DEVICE)).split([len(images) for images in batch]):
            squared = (vectors[1:] - vectors[0]).square().sum(1)
            hinges.append(F.relu(squared[0] + 0.1 - squared[1:]))
        optimizer.zero_grad()
        torch.cat(hinges).mean().backward()
        optimizer.step()
    return sum(map(len, batches))


logging.disable(logging.INFO)
count = int(sys.argv[1]) if sys.argv[1:] else 400 if DEVICE.type == "cuda" else 4
places = read_folders(data("london"))
splits = subset(places.split("train"), count), subset(places.split("val"), 2)
overrides = [
    "recipe=paper",
    "backbone=vgg16",
    "trainer.max_epochs=2",
    "whitening.enabled=false",
    f"output_dir={SCRATCH}",
]
config = configure("train", overrides, "")
options, sizes = checked(train.TrainOptions, config), [(640, 480)] * sum(len(split.paths) for split in splits)
model = train.create_model(options, sizes)
model.sizing = replace(model.sizing, stretch=(640, 480))
training, clock, plans = (run.prepare(Job(model, *splits, sizes, options, 2, SCRATCH), resume=False), Clock(), [])
make_plan = training.miner.plan
training.miner.plan = lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1]
run.run(training, *run.create_trainer(config["trainer"] | {"callbacks": [clock]}, False), 0.8)
network = plain_network("vgg16")
network[:24].requires_grad_(False)
seconds, images = timed(plain_epoch, network, splits[0].paths)
distinct = sum(len(plan.images) for plan in plans)
show(
    ["queries", "database", "images in tuples", "distinct in batches", "plain s", "ours s", "ratio"],
    [
        [
            len(splits[0].queries),
            len(splits[0].database),
            images,
            distinct,
            seconds,
            clock.seconds,
            seconds / clock.seconds,
        ]
    ],
)
