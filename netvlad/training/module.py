"""The Lightning module: mine, step, validate, and keep the best."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from netvlad import signals
from netvlad.aggregation import NetVLAD
from netvlad.errors import InputError, only_a_warning
from netvlad.evaluation.recall import RANKS
from netvlad.features.backbone import Backbone
from netvlad.features.local import LocalFeatures
from netvlad.retrieval.descriptors import Descriptors
from netvlad.training import ranks
from netvlad.training.cache import TrunkCache
from netvlad.training.checkpoint import Checkpoint, EpochProgress
from netvlad.training.feeding import Batch, Feeder
from netvlad.training.job import CHECKPOINT_FILE, MODEL_FILE, Job
from netvlad.training.loss import active_share, distance_gaps, softmax_loss, triplet_loss
from netvlad.training.mining import Miner
from netvlad.training.optimizer import create_optimizer, group_rates, halvings, rate_factor
from netvlad.training.stopping import SaveAndStop
from netvlad.training.validation import FIGURES, validate
from netvlad.work import progress

log = logging.getLogger(__name__)

INIT_IMAGES, INIT_DESCRIPTORS = 500, 50_000
LOG_STEPS = 25  # that a logged loss is the mean of


class Training(pl.LightningModule):
    """Everything random follows from the seed, the epoch and the round, so a resumed run repeats an unbroken one."""

    def __init__(self, job: Job, state: Checkpoint) -> None:
        super().__init__()
        assert isinstance(job.model.features, Backbone) and isinstance(job.model.aggregation, NetVLAD)
        self.job, self.state, self.recipe = job, state, job.settings.recipe
        self.backbone, self.layer = job.model.features, job.model.aggregation
        self.miner = Miner(job.train, self.recipe)
        self.val_images = len(job.train.paths) + np.arange(len(job.val.paths))
        self.stopper = SaveAndStop(self.save, job.settings.checkpoint_minutes)
        self.feeder: Feeder
        self.unread: list[tuple[Tensor, float]] = []  # each step's loss and active share, on the device, and rate
        self.diverged = False
        if state.remembered is not None:
            if state.remembered.shape != self.miner.remembered.shape:
                raise InputError(f"The training data has changed since the run in {job.folder}. Start a new run.")
            self.miner.remembered = state.remembered.numpy()
            self.load_state_dict(state.weights, strict=False)

    def configure_callbacks(self) -> pl.Callback:
        return self.stopper

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.state.scaler:
            self.trainer.precision_plugin.load_state_dict(self.state.scaler)
        return create_optimizer(self.backbone, self.layer, self.recipe, self.state.optimizer)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's own refuses a fused optimiser, whose gradients are still scaled here."""
        if gradient_clip_val:
            if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
                scaler.unscale_(optimizer)
            by_value = gradient_clip_algorithm == "value"
            clip = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
            clip(self.parameters(), gradient_clip_val)

    def on_fit_start(self) -> None:
        job, trainer, dtype = self.job, self.trainer, self.backbone.compute_dtype
        cache = TrunkCache(self.backbone, job.model.sizing, job.train.paths + job.val.paths, job.sizes, self.device)
        self.feeder = Feeder(cache, job.image_bytes(dtype))
        cache.fill(job.settings.cache, job.scratch, job.needs(dtype), trainer.local_rank, trainer.num_nodes)
        if not self.state.history:
            if job.from_scratch:
                self._initialise_layer()
            self._close_epoch(0, {})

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

        sample = torch.cat(list(self.feeder.stream(draw, images, "Sampling"))).flatten(0, 1)
        if ranks.rank() == 0:
            self.layer.initialise(sample, self.recipe.init, self.recipe.init_ratio, seed)
        for parameter in self.layer.parameters():
            ranks.copy_from_first(parameter)

    @contextmanager
    def describe(
        self, images: np.ndarray, label: str, finish: Callable[[Tensor], Tensor] = Tensor.nan_to_num
    ) -> Iterator[Descriptors]:
        """The images' descriptors, on disk until the block ends. All ranks compute; only the first gets them."""
        chunks = self.feeder.stream(self.layer.aggregate, images, label)
        with Descriptors(len(images), self.job.model.dim, self.job.scratch) as descriptors:
            with torch.no_grad():
                descriptors.fill(finish(chunk).cpu().numpy() for chunk in chunks if ranks.rank() == 0)
            yield descriptors

    @property
    def epoch_steps(self) -> int:
        return self.miner.epoch_steps(ranks.world())

    def train_dataloader(self) -> "Epoch":
        return Epoch(self)

    def epoch_batches(self) -> Iterator[Batch]:
        """The batches that the epoch has left. Mining runs here, before each round. Ranks get whole batches."""
        epoch, done, seed = self.state.epochs, self.state.progress, self.job.settings.seed
        done.continue_on(ranks.world())
        refresh = self.recipe.refresh_queries * 2 ** halvings(self.recipe, epoch)
        rounds = self.miner.rounds(ranks.world(), refresh, np.random.default_rng([seed, epoch]))
        last, first = int(min(self.epoch_steps, self.trainer.num_training_batches)), 0
        with progress(f"Epoch {epoch + 1}/{self.job.epochs}", last, "step", done.steps) as bar:
            for number, queries in enumerate(rounds):
                steps = range(max(done.steps - first, 0), min(last - first, len(queries)))
                first += len(queries)
                if not steps:
                    continue
                mined = self._mine(queries, number)
                plans = (self.miner.plan(queries[step, ranks.rank()], mined[step, ranks.rank()]) for step in steps)
                for batch in self.feeder.batches(plans):
                    yield batch
                    bar.update()

    def _mine(self, queries: np.ndarray, number: int) -> np.ndarray:
        """The tuples (steps, ranks, queries, 1 + negatives) of a round, unless a checkpoint has them."""
        done, dtype = self.state.progress, self.backbone.compute_dtype
        distinct, places = np.unique(queries, return_inverse=True)
        if len(self.unread) >= LOG_STEPS:
            self._read_losses()

        def embed(images: np.ndarray) -> Iterator[Tensor]:
            return self.feeder.stream(lambda features: self.layer.aggregate(features).to(dtype), images, "Mining")

        if done.mined is None or done.mined_round != number:
            random = np.random.default_rng([self.job.settings.seed, self.state.epochs, number, 1])
            done.mined, done.mined_round = torch.from_numpy(self.miner.mine(distinct, embed, random)), number
        return done.mined.numpy()[places]

    def on_train_epoch_start(self) -> None:
        self.state.progress.rates = self.state.progress.rates or group_rates(self.layer, self.recipe)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> int | None:
        step = self.state.epochs * self.epoch_steps + self.state.progress.steps
        factor = rate_factor(self.recipe, step, self.epoch_steps, self.job.epochs)
        for group, rate in zip(self.trainer.optimizers[0].param_groups, self.state.progress.rates, strict=True):
            group["lr"] = rate * factor
        return -1 if self.diverged else None  # -1 ends the epoch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        descriptors = torch.cat([self.layer.aggregate(self.feeder.cache.features(*group)) for group in batch.groups])
        gaps = distance_gaps(descriptors, batch.anchors, batch.positives)
        if self.recipe.loss == "triplet":
            loss = triplet_loss(gaps, batch.negatives, self.recipe.margin)
        else:
            loss = softmax_loss(gaps, batch.negatives, self.recipe.temperature)
        figures = torch.stack([loss, active_share(gaps, batch.negatives, self.recipe.margin)]).detach()
        self.unread.append((figures, self.trainer.optimizers[0].param_groups[0]["lr"]))
        self.state.steps += 1
        self.state.progress.steps += 1
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if len(self.unread) >= LOG_STEPS and self.device.type == "cpu":  # a GPU's wait for the next mining
            self._read_losses()

    def _read_losses(self) -> None:
        """Log the steps since the last time. This waits for the device."""
        if not self.unread:
            return
        with signals.held():
            figures, rates = zip(*self.unread, strict=True)
            values, done = ranks.average(torch.stack(figures)).cpu().double(), self.state.progress
            self.unread, self.diverged = [], self.diverged or not values.isfinite().all()
            for loss, active in values.tolist():
                done.loss_sum, done.active_sum = done.loss_sum + loss, done.active_sum + active
            done.summed_steps += len(values)
        for start in range(0, len(values), LOG_STEPS):
            end = min(start + LOG_STEPS, len(values))
            loss, active = values[start:end].mean(0).tolist()
            metrics = {"train/loss": loss, "train/active_triplets": active, "train/lr": rates[end - 1]}
            self.report(metrics, self.state.steps - len(values) + end)

    def _check_finite(self) -> bool:
        self._read_losses()
        self.diverged |= not all(weight.isfinite().all() for weight in self.trained_weights().values())
        return not self.diverged

    def on_train_epoch_end(self) -> None:
        if self._check_finite():
            done = self.state.progress
            means = {"loss": done.loss_sum / done.summed_steps, "active_triplets": done.active_sum / done.summed_steps}
            self._close_epoch(self.state.epochs + 1, means)
        self.trainer.should_stop = self.diverged or self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        return self.state.epochs - self.state.best_epoch >= (self.recipe.patience or math.inf)

    def _close_epoch(self, epoch: int, training: dict[str, float]) -> None:
        state, recalls = self.state, self._validate()
        improved = recalls["score"] > state.best_score
        with signals.held():
            state.epochs, state.progress = epoch, EpochProgress()
            state.history.append({"epoch": epoch, **training, **recalls})
            if improved:
                state.best_epoch, state.best_score, state.best_weights = epoch, recalls["score"], self.trained_weights()
            self.save()
            if improved and ranks.rank() == 0 and not self.job.has_finished_model:
                self.job.model.save(self.job.folder / MODEL_FILE)
            figures = ", ".join(f"R@{rank} {recalls[f'recall@{rank}']:.1f}" for rank in RANKS)
            summary = "loss {loss:.3f}, {active_triplets:.0%} of triplets active" if training else "before training"
            log.info("Epoch %d: %s; validation %s%s", epoch, summary.format(**training), figures, " (best)" * improved)
            self.report({f"val/{name}": value for name, value in recalls.items()}, state.steps)

    def _validate(self) -> dict[str, float]:
        with self.describe(self.val_images, "Validating") as descriptors:
            first = ranks.rank() == 0
            values = validate(self.job.val, descriptors, self.recipe, self.device) if first else [0.0] * len(FIGURES)
        agreed = ranks.copy_from_first(torch.tensor(values, dtype=torch.float64).to(self.device))
        return dict(zip(FIGURES, agreed.tolist(), strict=True))

    def save(self) -> None:
        """Write a checkpoint, unless the run has diverged. All ranks call it together."""
        if self._check_finite() and ranks.rank() == 0:
            state = self.state
            state.weights, state.remembered = self.trained_weights(), torch.from_numpy(self.miner.remembered)
            state.optimizer = self.trainer.optimizers[0].state_dict()
            state.scaler = self.trainer.precision_plugin.state_dict()
            state.save(self.job.folder / CHECKPOINT_FILE)

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: p.detach().to("cpu", copy=True) for name, p in self.named_parameters() if p.requires_grad}

    def report(self, metrics: dict[str, float], step: int) -> None:
        for logger in self.trainer.loggers:
            with only_a_warning("Logging"):
                logger.log_metrics(metrics | {"epoch": self.state.epochs}, step)
                logger.save()


@dataclass
class Epoch:
    training: Training

    def __len__(self) -> int:
        return self.training.epoch_steps

    def __iter__(self) -> Iterator[Batch]:
        return self.training.epoch_batches()
