"""A whole training run: fit, restore the best epoch, whiten, calibrate and save."""

import logging
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from scipy.sparse import csr_array
from torch import Tensor

from netvlad.devices import PRECISIONS, pick_device, pick_dtype
from netvlad.errors import InputError, check_choice
from netvlad.evaluation.compare import judge
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.unknown import calibrate
from netvlad.places.places import Split
from netvlad.training import ranks
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.module import CHECKPOINT_FILE, MODEL_FILE, Job, Training
from netvlad.whitening import MAX_SAMPLES, Whitening, spread

log = logging.getLogger(__name__)

LIGHTNING_PRECISIONS = {"32-true": "float32", "bf16-mixed": "bfloat16", "16-mixed": "float16"}
SPELLINGS = {"32": "float32", "bf16": "bfloat16", "16": "float16", **LIGHTNING_PRECISIONS}


def create_trainer(options: dict[str, Any], logger: Logger) -> tuple[pl.Trainer, str]:
    """A trainer from the `trainer.*` options, and the precision that it computes in."""
    check_choice("trainer.accelerator", options["accelerator"], ["auto", "cpu", "cuda", "gpu"])
    device = pick_device(options["accelerator"].replace("gpu", "cuda"))
    asked = str(options["precision"])
    dtype = pick_dtype(device, SPELLINGS.get(asked, asked))
    precision, name = next(pair for pair in LIGHTNING_PRECISIONS.items() if PRECISIONS[pair[1]] == dtype)
    ours: dict[str, Any] = {"accelerator": device.type, "precision": precision, "logger": logger}
    ours |= dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    try:
        return pl.Trainer(**options | ours, use_distributed_sampler=False), name
    except Exception as error:  # Lightning checks its arguments with several types
        raise InputError(f"Lightning refuses the trainer options: {error}") from error


def prepare(job: Job, resume: bool) -> Training:
    path = job.folder / CHECKPOINT_FILE
    return Training(job, Checkpoint.load(path) if resume and path.exists() else Checkpoint())


def run(training: Training, trainer: pl.Trainer, precision: str, unknown_precision: float) -> Outcome | None:
    """Leaves the finished model on disk. The first rank gets its outcome on the validation split."""
    job, model = training.job, training.job.model
    device = trainer.strategy.root_device
    counts = f"{len(training.miner.queries):,} queries and {len(job.train.database):,} database images"
    log.info("Training on %s at %s pixels, in %s on %s", counts, f"{model.sizing.pixels:,}", precision, device.type)
    model.place("cpu", "float32")  # Lightning moves it, once each process has its device
    training.backbone.compute_dtype = PRECISIONS[precision]
    trainer.fit_loop.max_epochs = 0 if training.out_of_patience else max(job.epochs - training.state.epochs, 0)
    try:
        trainer.fit(training)
        model.place(device, precision)
        training.load_state_dict(training.state.best_weights, strict=False)
        descriptors = training.describe(training.val_images, "Validating")
        settings = job.settings.whitening
        if settings.enabled:
            count = len(job.train.database if settings.database_only else job.train.paths)
            sampled = np.array(spread(count, MAX_SAMPLES))
            sample = training.describe(sampled, "Whitening")
        ranks.wait_for_all()
    finally:
        if hasattr(training, "feeder"):
            training.feeder.cache.close()
    if ranks.rank() != 0:
        return None
    if settings.enabled:
        model.whitening = Whitening.fit(sample, settings.dim, settings.shrinkage, _same_place(job.train, sampled))
    encoded = model.finish(list(descriptors))
    calibrate(model, job.val, encoded, unknown_precision)
    model.save(job.folder / MODEL_FILE)
    outcome = judge(model, job.val, encoded)
    log.info(
        "Saved epoch %d%s as %s: validation R@1 %.1f, R@5 %.1f",
        training.state.best_epoch,
        ", whitened," * settings.enabled,
        job.folder / MODEL_FILE,
        outcome.recall(1),
        outcome.recall(5),
    )
    if training.out_of_patience and training.state.epochs < job.epochs:
        log.info("Stopped early, after recipe.patience=%d epochs with no gain.", job.settings.recipe.patience)
    if training.state.epochs and not training.state.best_epoch:
        log.warning(
            "Note: no epoch did better on the %d validation queries, so the saved weights are those it started with.",
            len(job.val.queries),
        )
    if training.diverged:
        raise InputError(
            f"The loss stopped being finite in epoch {training.state.epochs + 1}. The best model so far is kept "
            f"in {job.folder / MODEL_FILE}. Lower recipe.learning_rate, or set trainer.precision=float32."
        )
    return outcome


def _same_place(split: Split, images: np.ndarray) -> Tensor:
    """(n, n): which of these images are a query and a right answer to it."""
    queries, database, _ = split.pairs(split.radius)
    count = len(split.database) + len(split.queries)
    right = csr_array((np.ones(len(queries), bool), (len(split.database) + queries, database)), shape=(count, count))
    return torch.from_numpy((right + right.T)[images][:, images].toarray())
