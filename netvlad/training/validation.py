"""The recalls that choose the best epoch."""

import logging
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from netvlad import ranks, signals
from netvlad.evaluation.recall import RANKS, Outcome, by_role, rank
from netvlad.places.places import Split
from netvlad.retrieval.descriptors import Descriptors
from netvlad.training.checkpoint import EpochProgress
from netvlad.training.module import Training
from netvlad.training.settings import Recipe

log = logging.getLogger(__name__)

FIGURES = [*(f"recall@{n}" for n in RANKS), "score"]


def validate(split: Split, descriptors: Descriptors, recipe: Recipe, device: torch.device) -> list[float]:
    """Recall at each of `RANKS`, and then the score that chooses the best epoch, all in percent.

    `descriptors` holds the database, then the queries. Searching both ways steadies the score on a small split.
    """
    database, queries = by_role(split, descriptors)
    depth = max(*recipe.monitor, *RANKS)
    outcomes = [Outcome(split, rank(split, database, queries, device, depth))]
    if recipe.monitor_both_ways:
        swapped = Split(split.name, split.queries, split.database)
        outcomes.append(Outcome(swapped, rank(swapped, queries, database, device, depth)))
    score = np.mean([outcome.recall(n) for outcome in outcomes for n in recipe.monitor])
    return [*(outcomes[0].recall(n) for n in RANKS), float(score)]


def out_of_patience(training: Training) -> bool:
    """Whether the validation score has not improved for `recipe.patience` epochs."""
    state, patience = training.state, training.recipe.patience
    return patience is not None and state.history[-1]["epoch"] - state.best_epoch >= patience


class Validation(pl.Callback):
    """Validates before training and after each epoch, keeps the best weights, and stops when patience runs out.

    It is the first callback, so the others find the epoch's `val/*` figures in `trainer.callback_metrics`.
    """

    def on_fit_start(self, trainer: pl.Trainer, training: Any) -> None:
        """Prepare the features, and validate the untrained model as epoch 0."""
        training.prepare_features()
        if not training.state.history:
            self._close_epoch(training, 0, {})
        trainer.should_stop = out_of_patience(training)

    def on_train_epoch_end(self, trainer: pl.Trainer, training: Any) -> None:
        """Close the epoch, and validate it unless `trainer.check_val_every_n_epoch` skips it."""
        state, done = training.state, training.state.progress
        if not training.is_finite():
            trainer.should_stop = True
            training.log_dict({f"val/{name}": torch.nan for name in FIGURES}, logger=False)
            return
        means = {"loss": done.loss_sum / done.summed_steps, "active_triplets": done.active_sum / done.summed_steps}
        training.log_dict({f"train/{name}": value for name, value in means.items()}, logger=False)
        epoch = state.epochs + 1
        is_last = epoch >= training.job.epochs or trainer.should_stop or trainer.global_step == trainer.max_steps
        is_due = epoch % (trainer.check_val_every_n_epoch or 1) == 0
        if not (is_due or is_last):
            state.epochs, state.progress = epoch, EpochProgress()
            return
        training.log_dict(self._close_epoch(training, epoch, means), logger=False)
        if out_of_patience(training):
            trainer.should_stop = True
        # Recall needs a whole split at once, so Lightning's loop over validation batches never runs to call these.
        listeners = [other for other in trainer.callbacks if not isinstance(other, pl.callbacks.ProgressBar)]  # type: ignore[attr-defined]
        for callback in listeners:
            callback.on_validation_epoch_end(trainer, training)
        for callback in listeners:
            callback.on_validation_end(trainer, training)

    def _close_epoch(self, training: Training, epoch: int, means: dict[str, float]) -> dict[str, float]:
        """Validate and record the epoch. Its figures are returned under the names that they are logged by."""
        state, recalls = training.state, self._validate(training)
        metrics = {f"val/{name}": value for name, value in recalls.items()}
        figures = ", ".join(f"R@{rank} {recalls[f'recall@{rank}']:.1f}" for rank in RANKS)
        summary = "before training"
        if means:
            summary = f"loss {means['loss']:.3f}, {means['active_triplets']:.0%} of triplets active"
        with signals.held():
            state.epochs, state.progress = epoch, EpochProgress()
            state.history.append({"epoch": epoch, **means, **recalls})
            if recalls["score"] > state.best_score:
                state.best_epoch, state.best_score = epoch, recalls["score"]
                state.best_weights = training.trained_weights()
                figures += " (best)"
            log.info("Epoch %d: %s; validation %s", epoch, summary, figures)
            training.record.to_loggers(metrics, state.steps)
        return metrics

    def _validate(self, training: Training) -> dict[str, float]:
        job, values = training.job, [0.0] * len(FIGURES)
        with training.describe(job.val_images, "Validating") as descriptors:
            if ranks.rank() == 0:
                values = validate(job.val, descriptors, training.recipe, training.device)
        agreed = ranks.copy_from_first(torch.tensor(values, dtype=torch.float64).to(training.device))
        return dict(zip(FIGURES, agreed.tolist(), strict=True))
