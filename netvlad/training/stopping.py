"""Checkpoints: after each epoch, every few minutes, and when a signal stops the run."""

import signal
import time
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch

from netvlad import ranks, signals
from netvlad.images.survey import DamagedImages
from netvlad.outputs import CHECKPOINT, MODEL
from netvlad.training.checkpoint import storable
from netvlad.training.module import Training


class SaveAndStop(pl.callbacks.Checkpoint):
    """Saves and restores all that a run needs to go on. Lightning calls it after the other callbacks.

    A signal waits for the end of a step, where weights, optimiser and position agree. With several ranks
    it always waits, for the next `ranks.stop_together`, until `release` is called.
    """

    def __init__(self) -> None:
        self.saved_at = time.monotonic()
        self.unsaved = False  # whether a step has run since then
        # While either of these is open, a signal waits.
        self.step_hold, self.run_hold = ExitStack(), ExitStack()

    def setup(self, trainer: pl.Trainer, training: Any, stage: str) -> None:
        """Restore the loss scaler, the other callbacks' states and Lightning's counters from the checkpoint."""
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)
        state, loop = training.state, trainer.fit_loop
        if state.scaler:
            trainer.precision_plugin.load_state_dict(state.scaler)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in state.callbacks:
                callback.load_state_dict(state.callbacks[callback.state_key])
        # Lightning's counts, which callbacks and loggers read as current_epoch and global_step.
        epochs: Any = loop.epoch_progress.current
        epochs.processed = epochs.completed = state.epochs
        updates = state.steps // trainer.accumulate_grad_batches
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = updates
        loop.epoch_loop._batches_that_stepped = updates
        if ranks.world() > 1:
            self.run_hold.enter_context(signals.held())
            # Lightning's own poll for SIGTERM makes every step wait for the GPU.
            loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_fit_start(self, trainer: pl.Trainer, training: Any) -> None:
        """Save the initialised model, so that a resumed run need not repeat k-means."""
        self.save(training)

    def on_train_start(self, trainer: pl.Trainer, training: Any) -> None:
        """Take SIGTERM back from Lightning."""
        if callable(self.sigterm_handler) and signal.getsignal(signal.SIGTERM) != self.sigterm_handler:
            signal.signal(signal.SIGTERM, self.sigterm_handler)  # Lightning's own, put in front, saves nothing

    def on_train_batch_start(self, trainer: pl.Trainer, training: Any, batch: Any, batch_idx: int) -> None:
        """Make signals wait until the step has ended."""
        self.step_hold.enter_context(signals.held())

    def on_train_batch_end(self, trainer: pl.Trainer, training: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Save if `checkpoint_minutes` have passed, and stop if a signal is waiting."""
        self.unsaved = True
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return  # a checkpoint holds no gradients
        minutes = (time.monotonic() - self.saved_at) / 60
        if ranks.any_of(minutes >= training.job.settings.checkpoint_minutes):
            self.save(training)
        self.step_hold.close()
        ranks.stop_together()

    def on_train_epoch_end(self, trainer: pl.Trainer, training: Any) -> None:
        """Save, now that `Validation` has scored the epoch."""
        self.save(training)
        self.step_hold.close()

    def on_exception(self, trainer: pl.Trainer, training: Any, exception: BaseException) -> None:
        """Save the latest steps, if the run was stopped between two of them."""
        between_steps = isinstance(exception, DamagedImages) and ranks.world() == 1
        if (isinstance(exception, signals.Stopped) or between_steps) and self.unsaved:
            self.step_hold.enter_context(signals.held())
            self.save(training)
            ranks.wait_for_all()  # a launcher kills the other ranks as soon as one has left

    def save(self, training: Training) -> None:
        """Write a checkpoint, and the model if it is the best so far. All ranks call it together."""
        job, state, trainer = training.job, training.state, training.trainer
        with signals.held():
            if training.is_finite() and ranks.rank() == 0:
                state.weights = training.trained_weights()
                state.remembered = torch.from_numpy(training.source.hard_negatives)
                state.memory = training.source.memory.state_dict()
                state.optimizer = trainer.optimizers[0].state_dict()
                state.scaler = trainer.precision_plugin.state_dict()
                state.callbacks = storable({other.state_key: other.state_dict() for other in trainer.callbacks})  # type: ignore[attr-defined]
                state.save(job.folder / CHECKPOINT)
                has_best_weights = state.best_epoch == state.epochs and state.progress.steps == 0
                if has_best_weights and not job.has_finished_model:
                    job.model.save(job.folder / MODEL)
            self.saved_at, self.unsaved = time.monotonic(), False

    def release(self) -> None:
        """Let signals act at once again. Call it when the ranks have no more work in common."""
        with self.run_hold:
            self.step_hold.close()
