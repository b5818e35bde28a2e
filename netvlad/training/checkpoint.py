"""What a run needs to go on after a kill."""

import io
import zipfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from netvlad.errors import InputError
from netvlad.files import check_version, replacing

FORMAT_VERSION = 2  # has the loss scaler and the unfinished epoch


@dataclass
class EpochProgress:
    """How far the epoch after the last finished one has come."""

    steps: int = 0
    ranks: int = 1  # that took each of those steps
    rates: list[float] = field(default_factory=list)  # of the parameter groups, set as it began
    mined: Tensor | None = None  # the tuples of round `mined_round`, chosen by weights that have moved since
    mined_round: int = -1
    loss_sum: float = 0
    active_sum: float = 0
    summed_steps: int = 0

    def continue_on(self, ranks: int) -> None:
        """On another number of devices, the same queries make other steps and rounds."""
        if ranks != self.ranks:
            self.steps, self.ranks, self.mined_round = self.steps * self.ranks // ranks, ranks, -1


@dataclass
class Checkpoint:
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the trained parameters only
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)  # of the loss, in float16
    remembered: Tensor | None = None  # each query's hardest negatives
    epochs: int = 0  # finished
    steps: int = 0
    progress: EpochProgress = field(default_factory=EpochProgress)
    best_epoch: int = 0
    best_score: float = -1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # validation before training, then each epoch

    def save(self, path: Path) -> None:
        state = {f.name: getattr(self, f.name) for f in fields(self)} | {"progress": vars(self.progress)}
        content = io.BytesIO()  # torch would report a full disk as an error of its own
        torch.save({"version": FORMAT_VERSION, **state}, content)
        with replacing(path, "checkpoint") as scratch:
            scratch.write_bytes(content.getbuffer())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, and does not read them
                if archive.testzip():
                    raise zipfile.BadZipFile
            state = torch.load(path, "cpu", weights_only=True)
            version = state.pop("version")
        except Exception as error:  # an unpickler fails in any number of ways
            raise InputError(f"{path} is damaged. Start anew from the best model, with model=FILE.") from error
        check_version(path, version, FORMAT_VERSION)
        return cls(**state | {"progress": EpochProgress(**state.get("progress", {}))})
