"""Recall@N under a split's rules."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netvlad.model import Encoded, take
from netvlad.places.places import Split
from netvlad.retrieval.ranking import Index, Ranking
from netvlad.work import progress

RANKS = (1, 5, 10, 20)
RANKED_AT_ONCE = 2**16  # queries times results
Z95 = 1.959964


def rank(split: Split, index: Index, queries: Encoded, k: int = RANKS[-1]) -> Ranking:
    """The first `k` results that the split's rules allow. Queries left short are searched again, deeper."""
    ranking = Ranking.empty(len(queries), k)
    short, depth = np.arange(len(queries)), k
    with progress("Searching", len(queries), "query") as bar:
        while len(short):
            again = []
            for rows in np.array_split(short, min(len(short) * depth // RANKED_AT_ONCE + 1, len(short))):
                found = index.search(take(queries, rows), depth)
                ranking.ids[rows], ranking.scores[rows] = found.keep(_allowed(split, rows, found.ids), k)
                again.append(rows[(ranking.ids[rows, -1] < 0) & (found.ids[:, -1] >= 0)])
                bar.update(len(rows) - len(again[-1]))
            short, depth = np.concatenate(again), depth * 8
    return ranking


def _allowed(split: Split, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
    allowed = ids >= 0
    if split.database.other_visits_only:
        allowed &= ~split.same_visit(queries[:, None], ids)
    if split.database.panoramas is not None:
        for row, panoramas in enumerate(split.database.panoramas[ids]):
            allowed[row] &= np.isin(np.arange(len(panoramas)), np.unique(panoramas, return_index=True)[1])
    return allowed


@dataclass
class Outcome:
    """How one method did on one split."""

    split: Split
    ranking: Ranking
    dim: int = 0  # a descriptor's length, or the number of words
    bytes_each: float = 0
    seconds_each: float = 0
    pixels: int = 0
    unknown_places: dict[str, float] | None = None

    @cached_property
    def distances(self) -> np.ndarray:
        return self.split.distances(self.ranking.ids)

    @property
    def right(self) -> np.ndarray:
        """(Q, k) bool."""
        return self.distances <= self.split.radius

    def recall(self, rank: int) -> float:
        """The percentage of all queries with a right answer among the first `rank`."""
        return 100 * float(self.right[:, :rank].any(1).mean())

    def interval(self, rank: int) -> tuple[float, float]:
        """Wilson's 95% interval, which takes the queries as independent."""
        share, count = self.recall(rank) / 100, len(self.distances)
        middle = share + Z95**2 / (2 * count)
        half = Z95 * math.sqrt(share * (1 - share) / count + Z95**2 / (4 * count**2))
        scale = 100 / (1 + Z95**2 / count)
        return max(scale * (middle - half), 0), min(scale * (middle + half), 100)

    def summary(self) -> dict[str, Any]:
        return {
            "recall": {str(rank): self.recall(rank) for rank in RANKS},
            "interval": {str(rank): self.interval(rank) for rank in RANKS},
            "dim": self.dim,
            "bytes_per_image": round(self.bytes_each),
            "ms_per_image": 1000 * self.seconds_each,
            "image_pixels": self.pixels,
        } | ({"unknown_places": self.unknown_places} if self.unknown_places else {})


def precision_curve(scores: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Accept the queries whose best score reaches a threshold: thresholds, precision, and right ones accepted."""
    order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
    found = np.cumsum(right[order])
    last_of_ties = np.diff(scores[order], append=-np.inf) != 0
    precision = found / np.arange(1, len(order) + 1)
    return scores[order][last_of_ties], precision[last_of_ties], found[last_of_ties]
