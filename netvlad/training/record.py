"""Logging the training loss without making the host wait for a GPU."""

import pytorch_lightning as pl
import torch
from torch import Tensor

from netvlad import ranks, signals
from netvlad.errors import only_a_warning
from netvlad.training.checkpoint import Checkpoint

CURVE_POINTS = 100  # of the loss curve in metrics.json


class Record:
    """Collects each step's loss on the device, and reads many at once.

    Callbacks get each step's figures through the module's `log`. Loggers get the mean of every
    `trainer.log_every_n_steps` steps. `diverged` says whether a loss that has been read was not finite.
    """

    def __init__(self, module: pl.LightningModule, state: Checkpoint) -> None:
        self.module, self.state = module, state
        self.unread: list[tuple[Tensor, float]] = []  # each step's loss and active share, on the device, and rate
        self.diverged = False

    def add_step(self, loss: Tensor, active: Tensor, rate: float) -> None:
        """Count a step, with its loss, its share of active triplets and its learning rate."""
        self.module.log_dict({"train/loss": loss, "train/active_triplets": active}, logger=False, batch_size=1)
        self.unread.append((torch.stack([loss.detach().float().reshape([]), active]), rate))
        self.state.steps += 1
        self.state.progress.steps += 1

    @property
    def log_interval(self) -> int:
        """The number of steps that one logged value averages."""
        return max(self.module.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]

    def read_steps_if_due(self) -> None:
        """Call `read_steps` once a logging interval has passed."""
        if len(self.unread) >= self.log_interval:
            self.read_steps()

    def read_steps(self) -> None:
        """Log the steps since the last time. This waits for the device."""
        if not self.unread:
            return
        with signals.held():
            figures, rates = zip(*self.unread, strict=True)
            values = ranks.average(torch.stack(figures)).cpu().double()  # (steps, 2)
            self.unread = []
            if not values.isfinite().all():
                self.diverged = True
            progress = self.state.progress
            for loss, active in values.tolist():
                progress.loss_sum += loss
                progress.active_sum += active
            progress.summed_steps += len(values)
            self.state.losses = torch.cat([self.state.losses, values[:, 0].float()])
        steps_before = self.state.steps - len(values)
        for start in range(0, len(values), self.log_interval):
            end = min(start + self.log_interval, len(values))
            loss, active = values[start:end].mean(0).tolist()
            metrics = {"train/loss": loss, "train/active_triplets": active, "train/lr": rates[end - 1]}
            self.to_loggers(metrics, steps_before + end)

    def to_loggers(self, metrics: dict[str, float], step: int) -> None:
        """Send metrics to every logger. One that fails gives a warning, and the run goes on."""
        for logger in self.module.trainer.loggers:
            with only_a_warning("Logging"):
                logger.log_metrics(metrics | {"epoch": self.state.epochs}, step)
                logger.save()

    def loss_curve(self) -> list[dict[str, float]]:
        """The mean loss over each of up to `CURVE_POINTS` stretches of the run, with the step that it ends at."""
        step = self.state.steps - len(self.state.losses)
        curve = []
        for stretch in self.state.losses.tensor_split(CURVE_POINTS):
            step += len(stretch)
            if len(stretch) and stretch.isfinite().all():
                curve.append({"step": step, "loss": float(stretch.mean())})
        return curve
