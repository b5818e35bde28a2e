"""Checkpoints within an epoch: every few minutes, and when a signal stops the run."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl

from netvlad import signals
from netvlad.training import ranks


class SaveAndStop(pl.Callback):
    """`save` writes a checkpoint, and must be called by all ranks at once.

    A signal waits for the end of a step, where weights, optimiser and position agree. With several ranks
    it always waits, for the next `ranks.stop_together`, until `release` is called.
    """

    def __init__(self, save: Callable[[], None], minutes: float) -> None:
        self.save, self.seconds = save, 60 * minutes
        self.saved_at, self.unsaved = time.monotonic(), False
        self.step_hold, self.run_hold = ExitStack(), ExitStack()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)
        if ranks.world() > 1:
            self.run_hold.enter_context(signals.held())
            # Lightning's own poll for SIGTERM makes every step wait for the GPU.
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if callable(self.sigterm_handler):  # Lightning has just put its own in front, which saves nothing
            signal.signal(signal.SIGTERM, self.sigterm_handler)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.saved_at, self.unsaved = time.monotonic(), False

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.step_hold.enter_context(signals.held())

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.unsaved = True
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return  # a checkpoint holds no gradients
        if ranks.largest(int(time.monotonic() - self.saved_at >= self.seconds)):
            self.save()
            self.saved_at = time.monotonic()
        self.step_hold.close()
        ranks.stop_together()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.step_hold.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, signals.Stopped) and self.unsaved:
            self.step_hold.enter_context(signals.held())
            self.save()
            ranks.wait_for_all()  # a launcher kills the other ranks as soon as one has left

    def release(self) -> None:
        """Once the ranks have no more work in common."""
        with self.run_hold:
            self.step_hold.close()
