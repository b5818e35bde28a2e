"""Descriptors that the steps have computed, kept so that choosing the next batches need not embed again."""

import numpy as np
import torch
from torch import Tensor

from netvlad.devices import send_array


class DescriptorMemory:
    """A memory bank: the latest vector of each of `count` rows, in 16 bits, on the device that they came from."""

    def __init__(self, count: int) -> None:
        self.is_known = np.zeros(count, bool)
        self.vectors: Tensor | None = None  # (count, d)

    def write(self, rows: np.ndarray, vectors: Tensor) -> None:
        """Store vectors (n, d) in rows (n,), without waiting for the device."""
        if self.vectors is None:
            self.vectors = vectors.new_zeros(len(self.is_known), vectors.shape[1], dtype=torch.float16)
        self.vectors.index_copy_(0, send_array(rows, vectors.device), vectors.detach().half())
        self.is_known[rows] = True

    def read(self, rows: np.ndarray) -> Tensor:
        """The vectors (n, d) of rows (n,), in float16. A row that was never written is zero."""
        assert self.vectors is not None
        return self.vectors.index_select(0, send_array(rows, self.vectors.device))

    def state_dict(self) -> dict[str, Tensor]:
        """The known rows and their vectors, for a checkpoint."""
        rows = np.flatnonzero(self.is_known)
        if len(rows) == 0:
            return {}
        return {"rows": torch.from_numpy(rows), "vectors": self.read(rows).cpu()}

    def load_state_dict(self, state: dict[str, Tensor], device: torch.device) -> None:
        """Restore what `state_dict` gave, on `device`."""
        if state:
            self.write(state["rows"].numpy(), state["vectors"].to(device))
