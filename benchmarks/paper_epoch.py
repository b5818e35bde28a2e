"""A later epoch of `recipe=paper backbone=vgg16` at 480 x 640, mining included: `paper_epoch.py [QUERIES]...`.

At the first size, a plain port runs the very same tuples: float32, a loop over clusters, and every image
through the whole network, with only conv5 and the layer trained. Weights are random.
"""

import logging
import resource
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from common import DEVICE, GPU, SCRATCH, matrix_rate, operations, show, timed
from photos import crops, street
from plain import Files, plain_embed, plain_network
from pytorch_lightning import Callback

from netvlad.cli import train
from netvlad.cli.config import configure
from netvlad.cli.options import checked
from netvlad.features.local import LocalFeatures
from netvlad.training import run
from netvlad.training.module import Job
from netvlad.work import CORES

PAPER = ["recipe=paper", "backbone=vgg16", "backbone.weights=random", "whitening.enabled=false"]


class Recorder(Callback):
    """The last epoch, to the end of its last step: its time, its batches, and the images embedded for mining."""

    def __init__(self, miner):
        plan, mine = miner.plan, miner.mine

        def counted(embed, images):
            self.mined += len(images)
            return embed(images)

        miner.plan = lambda *arguments: self.plans.append(plan(*arguments)) or self.plans[-1]
        miner.mine = lambda queries, embed, random: mine(queries, lambda images: counted(embed, images), random)
        self.plans, self.mined = [], 0

    def on_train_epoch_start(self, trainer, module):
        self.start, self.plans, self.mined = time.perf_counter(), [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch:
            timed(int)  # waits for a GPU
            self.seconds = time.perf_counter() - self.start


def our_epoch(splits, overrides):
    """The record of the second epoch, and the arithmetic that it needed."""
    config = configure("train", [*overrides, f"output_dir={tempfile.mkdtemp(dir=SCRATCH)}"], "")
    options, sizes = checked(train.TrainOptions, config), [(640, 480)] * sum(len(split.paths) for split in splits)
    model = train.create_model(options, sizes)
    training = run.prepare(Job(model, *splits, sizes, options, 2, options.output_dir), resume=False)
    record = Recorder(training.miner)
    run.run(training, *run.create_trainer(config["trainer"] | {"callbacks": [record]}, False), 0.8)
    hidden = model.features.trunk(torch.zeros(1, *model.sizing((640, 480))[::-1], 3, device=DEVICE))

    def describe():
        return model.aggregation.aggregate(LocalFeatures(model.features.top(hidden), None))

    trained = sum(len(plan.images) for plan in record.plans)
    return record, record.mined * operations(describe) + trained * operations(lambda: describe().sum().backward())


def plain_epoch(network, paths, plans):
    plain_embed(network, paths, 640, 480)  # what a port mines with
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 1e-3, 0.9)
    tuples = [
        [[plan.images[a], plan.images[p], *plan.images[n]] for a, p, n in zip(*plan[1:], strict=True)] for plan in plans
    ]
    batches = [[image for images in batch for image in images] for batch in tuples]
    loader = torch.utils.data.DataLoader(
        Files(paths, 640, 480), batch_sampler=batches, num_workers=CORES * GPU, pin_memory=GPU
    )
    for batch, images in zip(tuples, loader, strict=True):
        hinges = []
        for vectors in network(images.to(DEVICE, non_blocking=True)).split([len(images) for images in batch]):
            squared = (vectors[1:] - vectors[0]).square().sum(1)
            hinges.append(F.relu(squared[0] + 0.1 - squared[1:]))
        optimizer.zero_grad()
        torch.cat(hinges).mean().backward()
        optimizer.step()
    return sum(map(len, batches))


def against_plain(split, record):
    network = plain_network("vgg16")
    network[:24].requires_grad_(False)
    if GPU:  # so that its timed epoch is a later one too
        plain_epoch(network, split.paths, record.plans[:3])
    seconds, images = timed(plain_epoch, network, split.paths, record.plans)
    distinct = sum(len(plan.images) for plan in record.plans)
    show(
        ["queries", "images in tuples", "distinct in batches", "plain s", "ours s", "ratio"],
        [[len(split.queries), images, distinct, seconds, record.seconds, seconds / record.seconds]],
    )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    counts = [int(count) for count in sys.argv[1:]] or ([742, 7416] if GPU else [4])
    photos, rate, rows = crops(min(3 * max(counts) + 20, 1024), 640, 480), matrix_rate(), []
    for count in counts:
        splits = street(photos, count), street(photos, 2, "val")
        whole, (record, work) = timed(our_epoch, splits, PAPER)
        host, card = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, torch.cuda.max_memory_allocated() / 1e9
        busy = 100 * work / record.seconds / rate
        rows.append([count, len(splits[0].database), record.seconds, busy, whole, host, card])
        if count == counts[0]:
            first = splits[0], record
    share = f"% of {rate / 1e12:.3g} TFLOP/s"
    show(["queries", "database", "epoch s", share, "cache and 2 epochs s", "host GB", "GPU GB"], rows)
    against_plain(*first)
