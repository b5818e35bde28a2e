"""The Lightning module: mine, step, validate, and keep the best."""

import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from netvlad.aggregation import NetVLAD
from netvlad.errors import InputError
from netvlad.evaluation.recall import RANKS, Outcome, rank
from netvlad.features.backbone import Backbone
from netvlad.features.local import LocalFeatures
from netvlad.images.sizing import Size
from netvlad.model import Model
from netvlad.places.places import Split
from netvlad.retrieval.index import build_index
from netvlad.training import ranks
from netvlad.training.cache import TrunkCache
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.feeding import Batch, Feeder
from netvlad.training.loss import active_share, distance_gaps, softmax_loss, triplet_loss
from netvlad.training.mining import Miner
from netvlad.training.settings import TrainingSettings
from netvlad.work import progress

log = logging.getLogger(__name__)

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.pt"
INIT_IMAGES, INIT_DESCRIPTORS = 500, 50_000
WARMUP_STEPS = 20
LOG_STEPS = 25  # losses wait on the device until then, so that no step waits for it


@dataclass
class Job:
    model: Model
    train: Split
    val: Split
    sizes: Sequence[Size]  # of the training images, then of the validation images
    settings: TrainingSettings
    epochs: int
    folder: Path
    from_scratch: bool = True  # False when fine-tuning a saved model

    def cache_file(self, node: int) -> Path:
        """Named after the run, since several may share `cache.dir`."""
        run = zlib.crc32(bytes(self.folder.resolve()))
        return Path(self.settings.cache.dir or self.folder) / f".trunk-cache-{run:08x}-{node}"


class Training(pl.LightningModule):
    """Everything random follows from the seed and the epoch, so a resumed run repeats an unbroken one."""

    def __init__(self, job: Job, state: Checkpoint) -> None:
        super().__init__()
        assert isinstance(job.model.features, Backbone) and isinstance(job.model.aggregation, NetVLAD)
        self.job, self.state, self.recipe = job, state, job.settings.recipe
        self.backbone, self.layer = job.model.features, job.model.aggregation
        self.miner = Miner(job.train, self.recipe)
        self.val_images = len(job.train.paths) + np.arange(len(job.val.paths))
        self.feeder: Feeder
        self.recent: list[Tensor] = []
        self.epoch_means: list[Tensor] = []
        self.diverged = False
        if state.remembered is not None:
            if state.remembered.shape != self.miner.remembered.shape:
                raise InputError(f"The training data has changed since the run in {job.folder}. Start a new run.")
            self.miner.remembered = state.remembered.numpy()
            self.load_state_dict(state.weights, strict=False)

    def describe(self, images: np.ndarray, label: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.feeder.map(lambda features: self.layer.aggregate(features).to(dtype), images, label)

    def on_fit_start(self) -> None:
        job, trainer = self.job, self.trainer
        cache = TrunkCache(self.backbone, job.model.sizing, job.train.paths + job.val.paths, job.sizes, self.device)
        self.feeder = Feeder(cache)
        cache.fill(job.settings.cache, job.cache_file(trainer.node_rank), trainer.local_rank, trainer.num_devices)
        if not self.state.history:
            if job.from_scratch:
                self._initialise_layer()
            self._close_epoch({})

    def _initialise_layer(self) -> None:
        seed, database = self.job.settings.seed, len(self.job.train.database)
        images = np.random.default_rng(seed).choice(database, min(INIT_IMAGES, database), replace=False)
        each = min(INIT_DESCRIPTORS // len(images), self.backbone.expected_count(self.job.model.sizing.pixels))
        generator = torch.Generator().manual_seed(seed)

        def draw(features: LocalFeatures) -> Tensor:
            descriptors = features.descriptors
            shuffled = torch.rand(descriptors.shape[:2], generator=generator).argsort(1)
            chosen = shuffled[:, torch.arange(each) % shuffled.shape[1], None].to(self.device)
            return descriptors.take_along_dim(chosen, 1)

        sample = self.feeder.map(draw, images, "Sampling").flatten(0, 1)
        if ranks.rank() == 0:
            self.layer.initialise(sample, self.recipe.init, self.recipe.init_ratio, seed)
        for parameter in self.layer.parameters():
            ranks.copy_from_first(parameter)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]},
            {"params": [self.layer.centroids]},
            {"params": [parameter for parameter in (self.layer.weight, self.layer.bias) if parameter is not None]},
        ]
        fused = not self.trainer.gradient_clip_val  # Lightning cannot clip for a fused optimiser
        options: dict[str, Any] = {"weight_decay": self.recipe.weight_decay, "fused": fused}
        optimizer = (
            torch.optim.AdamW(groups, **options)
            if self.recipe.optimizer == "adam"
            else torch.optim.SGD(groups, momentum=0.9, **options)
        )
        if self.state.optimizer:
            optimizer.load_state_dict(self.state.optimizer)
        return optimizer

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.miner.queries) / self.recipe.batch_queries / ranks.world())

    @property
    def halvings(self) -> int:
        return self.state.epochs // self.recipe.halve_every if self.recipe.halve_every else 0

    def train_dataloader(self) -> "Epoch":
        return Epoch(self)

    def epoch_batches(self) -> Iterator[Batch]:
        """Mining runs here, in the training process, before each round of batches. Ranks get whole batches."""
        random, world = np.random.default_rng([self.job.settings.seed, self.state.epochs]), ranks.world()
        size = min(self.recipe.batch_queries, len(self.miner.queries))
        steps = np.resize(random.permutation(self.miner.queries), (self.epoch_steps, world, size))
        rounds = math.ceil(steps.size / (self.recipe.refresh_queries * 2**self.halvings))
        with progress(f"Epoch {self.state.epochs + 1}/{self.job.epochs}", len(steps), "step") as bar:
            for queries in np.array_split(steps, min(rounds, len(steps))):
                distinct, places = np.unique(queries, return_inverse=True)
                mined = self.miner.mine(distinct, self._mining_descriptors, random)[places]
                own = zip(queries[:, ranks.rank()], mined[:, ranks.rank()], strict=True)
                for batch in self.feeder.batches(self.miner.plan(*step) for step in own):
                    yield batch
                    bar.update()

    def _mining_descriptors(self, images: np.ndarray) -> Tensor:
        return self.describe(images, "Mining", self.backbone.compute_dtype)

    def on_train_epoch_start(self) -> None:
        # Adam's steps ignore a parameter's scale, and the assignment's is alpha times the centroids'.
        alpha = float(self.layer.weight.detach().norm(dim=1).mean()) if self.recipe.optimizer == "adam" else 1
        layer_rate = self.recipe.layer_learning_rate
        self.rates = [self.recipe.learning_rate, layer_rate, layer_rate * alpha]

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> int | None:
        step = self.state.epochs * self.epoch_steps + batch_idx
        linear = min((step + 1) / WARMUP_STEPS, 1) * (1 - step / (self.job.epochs * self.epoch_steps))
        factor = 0.5**self.halvings if self.recipe.halve_every else linear
        for group, rate in zip(self.trainer.optimizers[0].param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        return -1 if self.diverged else None  # -1 ends the epoch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        descriptors = torch.cat([self.layer.aggregate(self.feeder.cache.features(*group)) for group in batch.groups])
        gaps = distance_gaps(descriptors, batch.anchors, batch.positives)
        if self.recipe.loss == "triplet":
            loss = triplet_loss(gaps, batch.negatives, self.recipe.margin)
        else:
            loss = softmax_loss(gaps, batch.negatives, self.recipe.temperature)
        self.recent.append(torch.stack([loss, active_share(gaps, batch.negatives, self.recipe.margin)]).detach())
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.state.steps += 1
        if len(self.recent) == LOG_STEPS:
            self._report_losses()

    def _report_losses(self) -> None:
        means = ranks.average(torch.stack(self.recent).mean(0)).cpu()
        self.epoch_means += [means] * len(self.recent)
        self.recent = []
        self.diverged = not means.isfinite().all()
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.report({"train/loss": float(means[0]), "train/active_triplets": float(means[1]), "train/lr": rate})

    def on_train_epoch_end(self) -> None:
        if self.recent:
            self._report_losses()
        loss, active = torch.stack(self.epoch_means).mean(0).tolist()
        self.epoch_means = []
        self.diverged |= not all(weight.isfinite().all() for weight in self.trained_weights().values())
        if not self.diverged:
            self.state.epochs += 1
            self._close_epoch({"loss": loss, "active_triplets": active})
        self.trainer.should_stop = self.diverged or self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        return self.state.epochs - self.state.best_epoch >= (self.recipe.patience or math.inf)

    def _close_epoch(self, training: dict[str, float]) -> None:
        state, recalls = self.state, self.validate(self.describe(self.val_images, "Validating"))
        state.history.append({"epoch": state.epochs, **training, **recalls})
        self.report({f"val/{name}": value for name, value in recalls.items()})
        improved = recalls["score"] > state.best_score
        figures = ", ".join(f"R@{rank} {recalls[f'recall@{rank}']:.1f}" for rank in RANKS)
        summary = "loss {loss:.3f}, {active_triplets:.0%} of triplets active" if training else "before training"
        log.info(
            "Epoch %d: %s; validation %s%s", state.epochs, summary.format(**training), figures, " (best)" * improved
        )
        state.weights = self.trained_weights()
        if improved:
            state.best_epoch, state.best_score, state.best_weights = state.epochs, recalls["score"], state.weights
        state.optimizer = self.trainer.optimizers[0].state_dict()
        state.remembered = torch.from_numpy(self.miner.remembered)
        if ranks.rank() == 0:
            if improved:
                self.job.model.save(self.job.folder / MODEL_FILE)
            state.save(self.job.folder / CHECKPOINT_FILE)

    def validate(self, descriptors: Tensor) -> dict[str, float]:
        """Recalls, and the score that picks the best epoch. Searching both ways steadies it on a small split."""
        val, depth = self.job.val, max(*self.recipe.monitor, *RANKS)
        database, queries = np.split(descriptors.nan_to_num().cpu().numpy(), [len(val.database)])
        trials = [(val, database, queries)]
        if self.recipe.monitor_both_ways:
            trials.append((Split(val.name, val.queries, val.database), queries, database))
        outcomes = [
            Outcome(split, rank(split, build_index(self.job.model, held), asked, depth))
            for split, held, asked in trials
        ]
        score = np.mean([outcome.recall(n) for outcome in outcomes for n in self.recipe.monitor])
        agreed = ranks.copy_from_first(torch.tensor(score, device=descriptors.device))  # ranks must stop together
        return {f"recall@{n}": outcomes[0].recall(n) for n in RANKS} | {"score": float(agreed)}

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: p.detach().to("cpu", copy=True) for name, p in self.named_parameters() if p.requires_grad}

    def report(self, metrics: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics | {"epoch": self.state.epochs}, self.state.steps)
            logger.save()


@dataclass
class Epoch:
    training: Training

    def __len__(self) -> int:
        return self.training.epoch_steps

    def __iter__(self) -> Iterator[Batch]:
        return self.training.epoch_batches()
