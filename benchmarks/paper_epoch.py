"""An epoch of `recipe=paper backbone=vgg16` at 480 x 640, with its mining: `paper_epoch.py [QUERIES] [--ours-only]`.

It is the second epoch. A plain port then runs the very same tuples: float32, a loop over clusters, and every image
through the whole network, with only conv5 and the layer trained. Weights are random.
"""

import logging
import resource
import sys
import threading
import time

import numpy as np
import torch
import torch.nn.functional as F
from common import DEVICE, GPU, REHEARSAL, matrix_rate, operations, record, show, timed
from jobs import create_job, run_job
from photos import crops, street
from plain import Files, loader, plain_embed, plain_network
from pytorch_lightning import Callback

from netvlad.features.local import LocalFeatures
from netvlad.work import CORES

PAPER = ["recipe=paper", "backbone=vgg16", "backbone.weights=random", "whitening.enabled=false", "recipe.epochs=2"]
SIZE = (128, 96) if REHEARSAL else (640, 480)


class Recorder(Callback):
    """The last epoch, to the end of its last step: its time, its batches, and the images embedded for mining."""

    def setup(self, trainer, module, stage):
        miner, self.plans, self.mined = module.source, [], 0
        plan, mine = miner.plan, miner.mine

        def counted(embed, images):
            self.mined += len(images)
            return embed(images)

        miner.plan = lambda *arguments: self.plans.append(plan(*arguments)) or self.plans[-1]
        miner.mine = lambda queries, embed, random: mine(queries, lambda images: counted(embed, images), random)

    def on_train_epoch_start(self, trainer, module):
        self.start, self.plans, self.mined = time.perf_counter(), [], 0
        self.busy, self.ended = [], threading.Event()
        if GPU:
            threading.Thread(target=self.watch_the_card, args=[self.busy, self.ended], daemon=True).start()

    @staticmethod
    def watch_the_card(busy, ended):
        """The share of time with a kernel running, as nvidia-smi shows it. It needs the package nvidia-ml-py."""
        while not ended.wait(0.05):
            busy.append(torch.cuda.utilization())

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch:
            timed(int)  # waits for a GPU
            self.seconds = time.perf_counter() - self.start
            self.ended.set()


def our_epoch(splits):
    """The record of the second epoch, and the arithmetic that it needed."""
    job, config = create_job(PAPER, *splits, [SIZE] * sum(len(split.paths) for split in splits))
    model, epoch = job.model, Recorder()
    run_job(job, config, epoch)
    hidden = model.features.trunk(torch.zeros(1, *model.sizing(SIZE)[::-1], 3, device=DEVICE))

    def describe():
        return model.aggregation.aggregate(LocalFeatures(model.features.top(hidden), None))

    trained = sum(len(plan.images) for plan in epoch.plans)
    return epoch, epoch.mined * operations(describe) + trained * operations(lambda: describe().sum().backward())


def plain_epoch(network, paths, plans):
    plain_embed(network, paths, *SIZE)  # what a port mines with
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 1e-3, 0.9)
    tuples = [
        [[*plan.images[[a, p]], *plan.images[plan.negatives[a]]] for a, p in np.argwhere(plan.positives)]
        for plan in plans
    ]
    batches = [[image for images in batch for image in images] for batch in tuples]
    loaded = loader(Files(paths, *SIZE), CORES * GPU, batch_sampler=batches)
    for batch, images in zip(tuples, loaded, strict=True):
        hinges = []
        for vectors in network(images.to(DEVICE, non_blocking=True)).split([len(images) for images in batch]):
            squared = (vectors[1:] - vectors[0]).square().sum(1)
            hinges.append(F.relu(squared[0] + 0.1 - squared[1:]))
        optimizer.zero_grad()
        torch.cat(hinges).mean().backward()
        optimizer.step()
    return sum(map(len, batches))


def against_plain(split, epoch):
    network = plain_network("vgg16")
    network[:24].requires_grad_(False)
    if GPU:  # so that its timed epoch is a later one too
        plain_epoch(network, split.paths, epoch.plans[:3])
    seconds, images = timed(plain_epoch, network, split.paths, epoch.plans)
    distinct = sum(len(plan.images) for plan in epoch.plans)
    show(
        ["queries", "images in tuples", "distinct in batches", "plain s", "ours s", "ratio"],
        [[len(split.queries), images, distinct, seconds, epoch.seconds, seconds / epoch.seconds]],
    )
    record("over the plain pipeline", seconds / epoch.seconds, "x", target=10)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    count = next((int(word) for word in sys.argv[1:] if word.isdigit()), 742 if GPU and not REHEARSAL else 4)
    photos, rate = crops(min(3 * count + 20, 1024), *SIZE), matrix_rate()
    train = street(photos, count)
    whole, (epoch, work) = timed(our_epoch, [train, street(photos, 2, "val")])
    host, card = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, torch.cuda.max_memory_allocated() / 1e9
    show(
        [
            "queries",
            "database",
            "epoch s",
            f"% of {rate / 1e12:.3g} TFLOP/s",
            "cache and 2 epochs s",
            "host GB",
            "GPU GB",
        ],
        [[count, len(train.database), epoch.seconds, 100 * work / epoch.seconds / rate, whole, host, card]],
    )
    record(f"{count:,} queries", epoch.seconds, " s")
    record("the card is busy", np.mean(epoch.busy or [np.nan]), "%", target=85)
    if "--ours-only" not in sys.argv:
        against_plain(train, epoch)
