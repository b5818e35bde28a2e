"""A whole training run: fit, restore the best epoch, whiten, calibrate and save."""

import logging
import signal
from contextlib import ExitStack

import numpy as np
import pytorch_lightning as pl
import torch
from scipy.sparse import csr_array
from torch import Tensor

from netvlad.devices import PRECISIONS, true_float32
from netvlad.errors import InputError
from netvlad.evaluation.measure import judge
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.unknown import calibrate, few_queries
from netvlad.places.places import Split
from netvlad.signals import Stopped
from netvlad.training import ranks
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.job import CHECKPOINT_FILE, MODEL_FILE, Job
from netvlad.training.module import Training
from netvlad.whitening import LARGE_SET_DIM, MAX_SAMPLES, Whitening, spread

log = logging.getLogger(__name__)


def prepare(job: Job, resume: bool) -> Training:
    path = job.folder / CHECKPOINT_FILE
    return Training(job, Checkpoint.load(path) if resume and path.exists() else Checkpoint())


def run(training: Training, trainer: pl.Trainer, precision: str, unknown_precision: float) -> Outcome | None:
    """Leaves the finished model on disk. The first rank gets its outcome on the validation split."""
    job, model = training.job, training.job.model
    with ExitStack() as stack:
        try:
            _fit(training, trainer, precision)
            _whiten(training)
            finish = model.whitening or Tensor.nan_to_num
            descriptors = stack.enter_context(training.describe(training.val_images, "Validating", finish))
        finally:
            if hasattr(training, "feeder"):
                training.feeder.cache.close()
            training.stopper.release()
        if ranks.rank() != 0:
            return None
        calibrate(model, job.val, descriptors, unknown_precision)
        model.save(job.folder / MODEL_FILE)
        outcome = judge(model, job.val, descriptors)
    _conclude(training, outcome)
    return outcome


def _fit(training: Training, trainer: pl.Trainer, precision: str) -> None:
    """Train, and leave the best epoch's model on the device."""
    job, model, state = training.job, training.job.model, training.state
    device = trainer.strategy.root_device
    counts = f"{len(training.miner.queries):,} queries and {len(job.train.database):,} database images"
    log.info("Training on %s at %s pixels, in %s on %s", counts, f"{model.sizing.pixels:,}", precision, device.type)
    if state.progress.steps:
        log.info("Resuming in epoch %d, after %d of its steps", state.epochs + 1, state.progress.steps)
    training.backbone.compute_dtype = PRECISIONS[precision]
    trainer.fit_loop.max_epochs = 0 if training.out_of_patience else max(job.epochs - state.epochs, 0)
    try:
        with true_float32():  # the backward pass too
            trainer.fit(training)
    except Stopped:
        if trainer.strategy.launcher and not hasattr(training, "feeder"):  # the other ranks were still starting
            trainer.strategy.launcher.kill(signal.SIGTERM)
        raise
    model.place(device, precision)
    training.load_state_dict(state.best_weights, strict=False)


def _whiten(training: Training) -> None:
    job, settings = training.job, training.job.settings.whitening
    if settings.enabled:
        images = np.array(spread(job.whitening_images, MAX_SAMPLES))
        with training.describe(images, "Whitening") as sample:
            if ranks.rank() == 0:
                same_place = _same_place(job.train, images)
                whitening = Whitening.fit(sample, job.whitening_dim, settings.shrinkage, same_place, job.model.device)
                job.check_whitening(spanned=len(whitening.scales))
                if whitening.project and whitening.output_dim < (job.whitening_dim or LARGE_SET_DIM):
                    log.warning("Note: the training images span only %d dimensions to whiten to.", whitening.output_dim)
                job.model.whitening = whitening


def _same_place(split: Split, images: np.ndarray) -> Tensor:
    """(n, n): which of these images are a query and a right answer to it."""
    first_query = len(split.database)
    database, queries = images[images < first_query], images[images >= first_query] - first_query
    rows, columns, _ = Split(split.name, split.database[database], split.queries[queries]).pairs(split.radius)
    right = csr_array((np.ones(len(rows), bool), (len(database) + rows, columns)), shape=(len(images),) * 2)
    return torch.from_numpy((right + right.T).toarray())


def _conclude(training: Training, outcome: Outcome) -> None:
    job, state = training.job, training.state
    log.info(
        "Saved epoch %d%s as %s: validation R@1 %.1f, R@5 %.1f",
        state.best_epoch,
        ", whitened," * job.settings.whitening.enabled,
        job.folder / MODEL_FILE,
        outcome.recall(1),
        outcome.recall(5),
    )
    for note in few_queries(job.val) if job.model.notes.threshold is not None else []:
        log.warning("Note: %s", note)
    if training.out_of_patience and state.epochs < job.epochs:
        log.info("Stopped early, after recipe.patience=%d epochs with no gain.", job.settings.recipe.patience)
    if state.epochs and not state.best_epoch:
        log.warning(
            "Note: no epoch did better on the %d validation queries, so the saved weights are those it started with.",
            len(job.val.queries),
        )
    if training.diverged:
        raise InputError(
            f"The loss stopped being finite in epoch {state.epochs + 1}. The best model so far is kept "
            f"in {job.folder / MODEL_FILE}. Lower recipe.learning_rate, or set trainer.precision=float32."
        )
