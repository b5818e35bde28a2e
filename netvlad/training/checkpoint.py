"""What a run needs to go on after a kill, saved at the end of each epoch."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from netvlad.errors import InputError
from netvlad.files import check_version, replacing

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the trained parameters only
    optimizer: dict[str, Any] = field(default_factory=dict)
    remembered: Tensor | None = None  # each query's hardest negatives
    epochs: int = 0  # finished
    steps: int = 0
    best_epoch: int = 0
    best_score: float = -1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # validation before training, then each epoch

    def save(self, path: Path) -> None:
        with replacing(path) as scratch:
            torch.save({"version": FORMAT_VERSION, **{f.name: getattr(self, f.name) for f in fields(self)}}, scratch)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            state = torch.load(path, "cpu", weights_only=True)
            version = state.pop("version")
        except Exception as error:  # an unpickler fails in any number of ways
            raise InputError(f"{path} is damaged. Start anew from the best model, with model=FILE.") from error
        check_version(path, version, FORMAT_VERSION)
        return cls(**state)
