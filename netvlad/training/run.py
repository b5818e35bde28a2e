"""A whole training run: fit, restore the best epoch, whiten and save."""

import logging
import signal
from contextlib import ExitStack

import numpy as np
import pytorch_lightning as pl
import torch
from scipy.sparse import csr_array
from torch import Tensor

from netvlad import ranks
from netvlad.aggregation import ResidualSum
from netvlad.devices import PRECISIONS, true_float32
from netvlad.errors import InputError
from netvlad.evaluation.measure import search_and_score
from netvlad.evaluation.recall import Outcome
from netvlad.images.survey import DIGEST, digest, survey
from netvlad.outputs import CHECKPOINT, MODEL
from netvlad.places.places import Split
from netvlad.shrinking import fit_pca, sample_descriptors
from netvlad.signals import Stopped
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.job import Job
from netvlad.training.module import Training
from netvlad.training.stopping import SaveAndStop
from netvlad.training.validation import out_of_patience
from netvlad.whitening import LARGE_SET_DIM, MAX_SAMPLES, Whitening, whiten_words
from netvlad.work import spread

log = logging.getLogger(__name__)

MAX_HASHED_IMAGES = 200_000  # training images, at 12 bytes each in the model file


def prepare(job: Job, resume: bool) -> Training:
    """The Lightning module for a job: new, or with `resume` in the state of its folder's checkpoint."""
    path = job.folder / CHECKPOINT
    return Training(job, Checkpoint.load(path) if resume and path.exists() else Checkpoint())


def run(training: Training, trainer: pl.Trainer, precision: str) -> Outcome | None:
    """Train, finish the model and save it. The first rank gets its outcome on the validation split, the others None."""
    job, model = training.job, training.job.model
    checkpointer = next(callback for callback in trainer.checkpoint_callbacks if isinstance(callback, SaveAndStop))
    with ExitStack() as stack:
        try:
            _fit(training, trainer, precision)
            _whiten(training)
            _reach_descriptor_dim(job)
            finish = model.whitening or Tensor.nan_to_num
            descriptors = stack.enter_context(training.describe(job.val_images, "Validating", finish))
        finally:
            for cache in training.caches:
                cache.close()
            checkpointer.release()
        if ranks.rank() != 0:
            return None
        _note_training_images(job)
        model.notes.precision = job.settings.unknown_precision
        model.save(job.folder / MODEL)
        outcome = search_and_score(model, job.val, descriptors)
    _report(training, outcome)
    return outcome


def _fit(training: Training, trainer: pl.Trainer, precision: str) -> None:
    """Train, and leave the best epoch's model on the device."""
    model, state, device = training.job.model, training.state, trainer.strategy.root_device
    pixels = f"{model.sizing.pixels:,}"
    log.info("Training on %s at %s pixels, in %s on %s", training.source.summary, pixels, precision, device.type)
    if state.progress.steps:
        log.info("Resuming in epoch %d, after %d of its steps", state.epochs + 1, state.progress.steps)
    training.backbone.compute_dtype = PRECISIONS[precision]
    try:
        with true_float32():  # the backward pass too
            trainer.fit(training)
    except Stopped:
        if trainer.strategy.launcher and not training.caches:  # the other ranks were still starting
            trainer.strategy.launcher.kill(signal.SIGTERM)
        raise
    model.place(device, precision)
    training.load_state_dict(training.final_weights(), strict=False)


def _note_training_images(job: Job) -> None:
    """Training by place starts without opening its images, so the model learns their hashes only now."""
    if job.by_place is not None:
        paths = job.by_place.paths[spread(len(job.by_place.paths), MAX_HASHED_IMAGES)].tolist()
        contents = np.array(list(survey(digest, paths)[0].values()), DIGEST)
        job.model.notes.trained_on = np.union1d(job.model.notes.trained_on, contents)


def _whiten(training: Training) -> None:
    """Fit the model's whitening on a sample of the training images. All ranks embed, and the first fits."""
    job = training.job
    if not job.settings.whitening.enabled:
        return
    # A layer's projection of each cluster's channels is whitened too, unless a PCA to a given size follows.
    layer = job.aggregator if isinstance(job.aggregator, ResidualSum) and not job.whitening_dim else None
    projection = layer.projection if layer else None
    images = np.array(spread(job.whitening_images, MAX_SAMPLES))
    with training.describe(images, "Whitening") as sample:
        if ranks.rank() == 0:
            same_place = _same_place(job.train, images)
            rows = whiten_words(layer, sample, same_place) if layer and projection is not None else sample
            shrinkage = job.settings.whitening.shrinkage
            whitening = Whitening.fit(
                rows, job.whitening_dim, shrinkage, same_place, device=job.model.device, rank=job.whitening_rank
            )
            job.check_whitening(spanned=len(whitening.scales))
            if whitening.project and whitening.output_dim < (job.whitening_dim or LARGE_SET_DIM):
                log.warning("Note: the training images span only %d dimensions to whiten to.", whitening.output_dim)
            job.model.whitening = whitening
    if projection is not None:
        ranks.copy_from_first(projection)


def _reach_descriptor_dim(job: Job) -> None:
    """Add a PCA, if the descriptor is still longer than `descriptor_dim`."""
    model, size = job.model, job.settings.descriptor_dim
    if size and model.dim > size and ranks.rank() == 0:
        whole, windows = sample_descriptors(model, job.train.paths, job.settings.seed)
        model.whitening = fit_pca(model.whitening, whole, windows, size).to(model.device)


def _same_place(split: Split, images: np.ndarray) -> Tensor:
    """(n, n) bool: which pairs of these images (n,), in rising order, are a query and a true match for it."""
    first_query = len(split.database)
    database = images[images < first_query]
    queries = images[images >= first_query] - first_query
    rows, columns, _ = Split(split.name, split.database[database], split.queries[queries]).pairs(split.radius)
    matches = csr_array((np.ones(len(rows), bool), (len(database) + rows, columns)), shape=(len(images),) * 2)
    return torch.from_numpy((matches + matches.T).toarray())


def _report(training: Training, outcome: Outcome) -> None:
    """Log how the run ended, and raise if it diverged."""
    job, state = training.job, training.state
    log.info(
        "Saved epoch %d%s as %s: validation R@1 %.1f, R@5 %.1f",
        state.best_epoch,
        ", whitened," if job.settings.whitening.enabled else "",
        job.folder / MODEL,
        outcome.recall(1),
        outcome.recall(5),
    )
    if out_of_patience(training) and state.epochs < job.epochs:
        log.info("Stopped early, after recipe.patience=%d epochs with no gain.", job.settings.recipe.patience)
    if state.epochs and not state.best_epoch:
        log.warning(
            "Note: no epoch did better on the %d validation queries, so the saved weights are those it started with.",
            len(job.val.queries),
        )
    if training.record.diverged:
        raise InputError(
            f"The loss stopped being finite in epoch {state.epochs + 1}. The best model so far is kept "
            f"in {job.folder / MODEL}. Lower recipe.learning_rate, or set trainer.precision=float32."
        )
