"""A step of `recipe=places` beside plain Lightning, timm, a DataLoader and pytorch-metric-learning: `place_step.py`.

Both sides train ResNet18's last block before layer4 and a NetVLAD layer, in the same precision.
The time of a step takes in the making of its batch. Weights and places are random, which does not change it.
"""

import logging
import time
import warnings

import numpy as np
import pytorch_lightning as pl
import timm
import torch
import torch.nn.functional as F
from common import DEVICE, GPU, REHEARSAL, SCRATCH, record, show, timed
from photos import crops
from PIL import Image
from plain import loader
from pytorch_metric_learning import losses, miners
from torchvision.transforms import v2

import netvlad
from netvlad.devices import pick_dtype
from netvlad.work import CORES

FULL = GPU and not REHEARSAL
P, K = (60 if FULL else 16), 4
WARM_UP, STEPS = (6, 30) if FULL else (1, 4)
HEIGHT, WIDTH = (64, 80) if REHEARSAL else (256, 336)


class Clock(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index + 1 in (WARM_UP, WARM_UP + STEPS):
            timed(int)  # waits for a GPU
            self.start, self.end = getattr(self, "end", None), time.perf_counter()

    @property
    def milliseconds(self):
        return 1000 * (self.end - self.start) / STEPS


class PlainPlaces(torch.utils.data.Dataset):
    def __init__(self, places):
        self.places = places
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop((HEIGHT, WIDTH), scale=(0.56, 1)),
                v2.RandomPerspective(0.2, p=1),
                v2.ColorJitter(0.35, 0.25, 0.5),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self):
        return P * (WARM_UP + STEPS)

    def __getitem__(self, index):
        place = index % len(self.places)
        paths = np.random.permutation(self.places[place])[:K]
        return torch.stack([self.transform(Image.open(path).convert("RGB")) for path in paths]), place


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("resnet18", features_only=True, out_indices=[3]).requires_grad_(False)
        self.backbone.layer3[1].requires_grad_()
        self.assign, self.centroids = torch.nn.Linear(256, 64), torch.nn.Parameter(torch.randn(64, 256))
        self.loss, self.miner = losses.MultiSimilarityLoss(1, 50, 0), miners.MultiSimilarityMiner(0.1)

    def training_step(self, batch, index):
        images, labels = batch[0].flatten(0, 1), batch[1].repeat_interleave(K)
        x = F.normalize(self.backbone.eval()(images)[0].flatten(2).mT, dim=2)
        assignments = self.assign(x).softmax(2)
        residuals = assignments.mT @ x - assignments.sum(1)[..., None] * self.centroids
        descriptors = F.normalize(F.normalize(residuals, dim=2).flatten(1)).float()
        return self.loss(descriptors, labels, self.miner(descriptors, labels))

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 2e-4)


def plain(places, workers):
    precision = {torch.float32: "32", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[pick_dtype(DEVICE)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(max_epochs=1, devices=1, precision=precision, callbacks=[clock := Clock()], **quiet)
    batches = loader(PlainPlaces(places), workers, batch_size=P)
    trainer.fit(Plain().to(memory_format=torch.channels_last), batches)
    return clock.milliseconds


def ours(places, views):
    labelled = netvlad.Places(places.ravel(), labels=np.arange(len(places)).repeat(K).astype(str))
    netvlad.train(
        labelled,
        SCRATCH / f"views-{views}",
        epochs=1,
        recipe={"name": "places", "batch_places": P},
        backbone={"weights": "random", "pixels": HEIGHT * WIDTH},
        augment={"views": views},
        whitening={"enabled": False},
        trainer={"limit_train_batches": WARM_UP + STEPS},
        callbacks=[clock := Clock()],
    )
    return clock.milliseconds


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    places = np.array(crops((20 if FULL else 3) * P * K, 341, 256), object).reshape(-1, K)
    theirs = min(plain(places, workers) for workers in ([CORES] if FULL else [0, CORES]))
    rows = [[name, theirs, own := ours(places, views), theirs / own] for name, views in (("cached", 1), ("fresh", 0))]
    show([f"views, {P} x {K} a batch", "plain ms", "ours ms", "ratio"], rows)
    record("with cached views, over plain Lightning", rows[0][3], "x", target=2)
    record("with fresh views", rows[1][3], "x", target=1)
