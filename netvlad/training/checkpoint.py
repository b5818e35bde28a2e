"""What a run needs to go on after a kill."""

import io
import logging
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from netvlad.errors import InputError
from netvlad.files import check_version, replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # has the states of callbacks, the loss curve and the memory of descriptors


@dataclass
class EpochProgress:
    """How far the epoch after the last finished one has come."""

    steps: int = 0
    ranks: int = 1  # batches in each of those steps
    rates: list[float] = field(default_factory=list)  # the parameter groups' learning rates, set as the epoch began
    mined: Tensor | None = None  # the tuples of round `mined_round`, chosen by weights that have moved since
    mined_round: int = -1
    loss_sum: float = 0
    active_sum: float = 0  # of each step's share of active triplets
    summed_steps: int = 0

    def continue_on(self, ranks: int) -> None:
        """Convert the progress to `ranks` batches a step. The rounds then differ, so the mined tuples are dropped."""
        if ranks != self.ranks:
            self.steps = self.steps * self.ranks // ranks
            self.ranks = ranks
            self.mined_round = -1


@dataclass
class Checkpoint:
    """The state of a run, as checkpoint.pt holds it. The names of the fields are part of that format."""

    weights: dict[str, Tensor] = field(default_factory=dict)  # without the frozen parts of the backbone
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)  # of the loss, in float16
    remembered: Tensor | None = None  # each query's hardest negatives
    memory: dict[str, Tensor] = field(default_factory=dict)  # descriptors that the steps have computed
    epochs: int = 0  # finished
    steps: int = 0
    progress: EpochProgress = field(default_factory=EpochProgress)
    best_epoch: int = 0
    best_score: float = -1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # validation before training, then each epoch
    losses: Tensor = field(default_factory=lambda: torch.zeros(0))  # of the last steps; all, unless a run is older
    callbacks: dict[str, Any] = field(default_factory=dict)  # their states

    def save(self, path: Path) -> None:
        """Write it whole or not at all, as tensors and plain values."""
        state = vars(self) | {"progress": vars(self.progress)}
        content = io.BytesIO()  # torch would report a full disk as an error of its own
        torch.save({"version": FORMAT_VERSION, **state}, content)
        with replacing(path, "checkpoint") as scratch:
            scratch.write_bytes(content.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read a checkpoint of this or an earlier release. Fields that it lacks get their defaults."""
        try:
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, and does not read them
                if archive.testzip():
                    raise zipfile.BadZipFile
            state = torch.load(path, "cpu", weights_only=True)
            version = state.pop("version")
        except Exception as error:  # an unpickler fails in any number of ways
            raise InputError(f"{path} is damaged. Start anew from the best model, with model=FILE.") from error
        check_version(path, version, FORMAT_VERSION)
        state["progress"] = EpochProgress(**state.get("progress", {}))
        return cls(**state)


def storable(states: dict[str, Any]) -> dict[str, Any]:
    """The callbacks' states that are made of tensors and plain values. With any other, a checkpoint would not load."""
    kept = {}
    for name, state in states.items():
        try:
            content = io.BytesIO()
            torch.save(state, content)
            kept[name] = torch.load(io.BytesIO(content.getvalue()), "cpu", weights_only=True)
        except Exception:  # a pickler fails in any number of ways
            log.warning("Note: the state of %s is not tensors and plain values, so a resumed run will lack it.", name)
    return {name: state for name, state in kept.items() if state}
