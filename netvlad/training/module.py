"""The Lightning module: a source of batches, a source of features, an aggregator and a loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from netvlad import ranks
from netvlad.errors import InputError
from netvlad.features.local import LocalFeatures
from netvlad.losses import active_share, takes_masks
from netvlad.retrieval.descriptors import Descriptors
from netvlad.training.batches import Plan
from netvlad.training.cache import TrunkCache
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.feeding import Batch, Feeder
from netvlad.training.job import Job
from netvlad.training.optimizer import create_optimizer, group_rates, rate_factor
from netvlad.training.record import Record
from netvlad.training.views import ViewCache
from netvlad.work import progress

INIT_IMAGES, INIT_DESCRIPTORS = 500, 50_000  # the sample that k-means initialises NetVLAD from
MINING_STREAM, VIEW_STREAM = 1, 2  # last in a generator's seed, so that the two draw different numbers


class Training(pl.LightningModule):
    """Trains `job.model`, from where the checkpoint `state` left off. Validation, saving and stopping are callbacks.

    Everything random follows from the seed, the epoch and the round, so a resumed run repeats an unbroken one.
    """

    def __init__(self, job: Job, state: Checkpoint) -> None:
        super().__init__()
        self.job, self.state, self.recipe = job, state, job.settings.recipe
        # Checkpoints name their weights after these three attributes. `layer` is the aggregator.
        self.backbone, self.layer, self.loss = job.backbone, job.aggregator, job.loss
        self.loss_takes_masks = takes_masks(job.loss)
        self.source = job.create_source()
        self.record = Record(self, state)
        self.initial_weights = self.trained_weights()  # before a checkpoint's take their place
        self.caches: list[TrunkCache] = []
        self.feeder: Feeder  # of images as the model will see them in use
        self.step_feeder: Feeder  # of the steps' images: the same, or augmented views
        if state.remembered is not None:  # the run is being resumed
            if state.remembered.shape != self.source.hard_negatives.shape:
                raise InputError(f"The training data has changed since the run in {job.folder}. Start a new run.")
            self.source.hard_negatives = state.remembered.numpy()
            self.load_state_dict(state.weights, strict=False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The recipe's optimiser. `on_train_batch_start` sets its learning rates."""
        return create_optimizer(self.job, self.state.optimizer)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip here, since Lightning's own clipping refuses a fused optimiser, whose gradients are still scaled."""
        if not gradient_clip_val:
            return
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            scaler.unscale_(optimizer)
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def prepare_features(self) -> None:
        """Fill the trunk cache, and initialise a new aggregator. The first callback calls it as fitting starts."""
        self._fill_caches()
        self.source.memory.load_state_dict(self.state.memory, self.device)
        if self.job.from_scratch and not self.state.history:
            sample = self._sample_descriptors()
            if ranks.rank() == 0:
                with torch.no_grad():
                    self.layer.initialise(sample, self.job.settings.seed)
            for tensor in self.layer.state_dict().values():
                ranks.copy_from_first(tensor)

    def _fill_caches(self) -> None:
        job, dtype = self.job, self.backbone.compute_dtype
        paths = job.train.paths + job.val.paths
        first_cached = 0 if job.by_place is None else len(job.train.paths)  # steps by place never read those
        self.caches = [TrunkCache(self.backbone, job.model.sizing, paths, job.sizes, self.device, first_cached)]
        if job.uses_views and job.epochs > self.state.epochs:
            uses_per_image = job.epochs * self.source.epoch_images() / len(job.step_paths)
            self.caches.append(ViewCache(job, self.device, uses_per_image))
        self.feeder = Feeder(self.caches[0], job.image_bytes(dtype))
        self.step_feeder = Feeder(self.caches[-1], job.image_bytes(dtype))
        budget = job.settings.cache
        for cache in self.caches:
            cache.fill(budget, job.scratch, job.needs(dtype), self.trainer.local_rank, self.trainer.num_nodes)
            budget = cache.remaining_budget(budget)

    def _sample_descriptors(self) -> Tensor:
        """Local descriptors (N, D), evenly from some database images."""
        seed, database = self.job.settings.seed, len(self.job.train.database)
        images = np.random.default_rng(seed).choice(database, min(INIT_IMAGES, database), replace=False)
        per_image = min(INIT_DESCRIPTORS // len(images), self.backbone.expected_count(self.job.model.sizing.pixels))
        generator = torch.Generator().manual_seed(seed)

        def draw(features: LocalFeatures) -> Tensor:
            descriptors = features.descriptors
            shuffled = torch.rand(descriptors.shape[:2], generator=generator).argsort(1)
            columns = torch.arange(per_image) % shuffled.shape[1]  # an image with too few repeats some
            return descriptors.take_along_dim(shuffled[:, columns, None].to(self.device), 1)

        return torch.cat(list(self.feeder.stream(draw, images, "Sampling"))).flatten(0, 1).float()

    def embed(self, images: np.ndarray, label: str, dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
        """The images' descriptors (n, d), in chunks and with no gradients. The ranks share the work."""
        self.layer.eval()
        return self.feeder.stream(lambda features: self.layer.aggregate(features).to(dtype), images, label)

    @contextmanager
    def describe(
        self, images: np.ndarray, label: str, finish: Callable[[Tensor], Tensor] = Tensor.nan_to_num
    ) -> Iterator[Descriptors]:
        """The images' descriptors (n, d), on disk until the block ends. `finish` is applied to each chunk of them.

        All ranks compute, and only the first gets them.
        """
        chunks = self.embed(images, label)
        with Descriptors(len(images), self.job.model.dim, self.job.scratch) as descriptors:
            with torch.no_grad():
                descriptors.fill(finish(chunk).cpu().numpy() for chunk in chunks if ranks.rank() == 0)
            yield descriptors

    @property
    def epoch_steps(self) -> int:
        """The number of steps in a whole epoch."""
        return self.source.epoch_steps(ranks.world())

    def train_dataloader(self) -> "Epoch":
        """Batches depend on the current weights, so they come from this module and not from a `DataLoader`."""
        return Epoch(self)

    def epoch_batches(self) -> Iterator[Batch]:
        """The batches that the epoch has left. Mining runs here, before each round."""
        epoch, done = self.state.epochs, self.state.progress
        done.continue_on(self.source.batches_per_step(ranks.world()))
        rounds = self.source.rounds(ranks.world(), epoch, np.random.default_rng([self.job.settings.seed, epoch]))
        step_limit = int(min(self.epoch_steps, self.trainer.num_training_batches))
        round_start = 0
        with progress(f"Epoch {epoch + 1}/{self.job.epochs}", step_limit, "step", done.steps) as bar:
            for round_number, anchors in enumerate(rounds):
                # The round's own steps, less those before the checkpoint and those past trainer.limit_train_batches.
                steps = range(max(done.steps - round_start, 0), min(step_limit - round_start, len(anchors)))
                round_start += len(anchors)
                if steps:
                    for batch in self._round_batches(anchors, round_number, steps):
                        yield batch
                        bar.update()

    def _round_batches(self, anchors: np.ndarray, round_number: int, steps: range) -> Iterator[Batch]:
        plans = self.source.plans(anchors, self._mine(anchors, round_number), steps)
        round_seed = [self.job.settings.seed, self.state.epochs, round_number]
        cache = self.step_feeder.cache

        def with_cache_rows(plan: Plan, step: int) -> tuple[Plan, np.ndarray]:
            if not isinstance(cache, ViewCache):
                return plan, plan.images
            return plan, cache.draw_rows(plan.images, np.random.default_rng([*round_seed, step, VIEW_STREAM]))

        return self.step_feeder.batches(map(with_cache_rows, plans, steps))

    def _mine(self, anchors: np.ndarray, round_number: int) -> np.ndarray:
        """Choose the images of a round, unless the checkpoint has them."""
        done, dtype = self.state.progress, self.backbone.compute_dtype
        self.record.read_steps_if_due()  # mining waits for the device anyway
        if done.mined is None or done.mined_round != round_number:
            random = np.random.default_rng([self.job.settings.seed, self.state.epochs, round_number, MINING_STREAM])
            chosen = self.source.choose(anchors, lambda images: self.embed(images, "Mining", dtype), random)
            done.mined, done.mined_round = torch.from_numpy(chosen), round_number
        return done.mined.numpy()

    def on_train_epoch_start(self) -> None:
        """Fix the epoch's base learning rates. A resumed epoch keeps those that it began with."""
        self.state.progress.rates = self.state.progress.rates or group_rates(self.job)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> int | None:
        """Set the step's learning rates and its random seed."""
        step = self.state.epochs * self.epoch_steps + self.state.progress.steps
        steps = self.job.epochs * self.epoch_steps
        if self.trainer.max_steps > 0:
            steps = min(steps, self.trainer.max_steps * self.trainer.accumulate_grad_batches)
        factor = rate_factor(self.recipe, step, self.epoch_steps, steps)
        for group, rate in zip(self.trainer.optimizers[0].param_groups, self.state.progress.rates, strict=True):
            group["lr"] = rate * factor
        self.layer.train()
        torch.manual_seed(hash((self.job.settings.seed, step, ranks.rank())))  # for dropout in a user's parts
        return -1 if self.record.diverged else None  # -1 ends the epoch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Aggregate the batch's local features into descriptors (M, d), and return their loss."""
        cache = self.step_feeder.cache
        descriptors = torch.cat([self.layer.aggregate(cache.features(*group)) for group in batch.groups])
        if batch.labels is not None:  # each rank has embedded a part of the batch
            descriptors = ranks.gather_with_gradients(descriptors, len(batch.labels))
        with torch.autocast(self.device.type, enabled=False):
            if self.loss_takes_masks:
                loss = self.loss(descriptors, positives=batch.positives, negatives=batch.negatives)
            else:
                loss = self.loss(descriptors, batch.labels)
            self.source.observe(batch.images, descriptors.detach())
            active = active_share(descriptors, batch.positives, batch.negatives, self.recipe.margin)
        self.record.add_step(loss, active, self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Log the losses on a CPU. Reading a GPU's would wait for it, so those are read at the next mining."""
        if self.device.type == "cpu":
            self.record.read_steps_if_due()

    def trained_weights(self) -> dict[str, Tensor]:
        """A copy of all that training can change: everything but the frozen parts of the backbone."""
        weights = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not name.startswith("backbone."):
                weights[name] = tensor.detach().to("cpu", copy=True)
        return weights

    def final_weights(self) -> dict[str, Tensor]:
        """The best epoch's weights, with the backbone's interpolated towards those that the run started from.

        That keeps most of what was learned, and wins back much of what was forgotten (Wortsman et al., 2022).
        """
        weights = dict(self.state.best_weights)
        for name, trained in self.state.best_weights.items():
            if name.startswith("backbone."):
                weights[name] = trained.lerp(self.initial_weights[name], self.job.pretrained_share)
        return weights

    def is_finite(self) -> bool:
        """Whether every loss and weight is still a number. All ranks call it together, and it waits for the device."""
        self.record.read_steps()
        if not all(weight.isfinite().all() for weight in self.trained_weights().values()):
            self.record.diverged = True
        return not self.record.diverged


@dataclass
class Epoch:
    """An epoch's batches as an iterable with a length, which is all that Lightning needs of a data loader."""

    training: Training

    def __len__(self) -> int:
        return self.training.epoch_steps

    def __iter__(self) -> Iterator[Batch]:
        return self.training.epoch_batches()
