"""What every index takes and gives."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


class Ranking(NamedTuple):
    """The best images for each query, best first. Where there are too few, ids are -1 and scores -inf."""

    ids: np.ndarray  # (Q, k) int64
    scores: np.ndarray  # (Q, k) float32

    @classmethod
    def empty(cls, queries: int, k: int) -> "Ranking":
        """With no image for any query."""
        return cls(np.full((queries, k), -1), np.full((queries, k), -np.inf, np.float32))

    def take(self, order: np.ndarray) -> "Ranking":
        """Each query's entries in the `order` (Q, n)."""
        return Ranking(np.take_along_axis(self.ids, order, 1), np.take_along_axis(self.scores, order, 1))

    def keep(self, wanted: np.ndarray, k: int) -> "Ranking":
        """The first `k` entries of each row that the mask `wanted` allows."""
        masked = Ranking(np.where(wanted, self.ids, -1), np.where(wanted, self.scores, -np.inf))
        return masked.take(np.argsort(masked.ids < 0, axis=1, kind="stable")[:, :k])

    def merge(self, other: "Ranking", first_id: int) -> "Ranking":
        """The best of both, as deep as this one. The ids of `other` count from `first_id`."""
        ids = np.where(other.ids < 0, -1, other.ids + first_id)
        both = Ranking(np.hstack([self.ids, ids]), np.hstack([self.scores, other.scores]))
        return both.take(np.argsort(-both.scores, axis=1, kind="stable")[:, : self.ids.shape[1]])


Search = Callable[[Any, int], Ranking]  # from queries and a depth k


class Index(Protocol):
    """Descriptors that can be added to and searched. Ids count in the order of adding."""

    def __len__(self) -> int: ...

    def add(self, encoded: Any) -> None: ...

    def search(self, queries: Any, k: int) -> Ranking: ...
