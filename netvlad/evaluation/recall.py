"""Recall@N under a split's rules."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from netvlad.places.places import Split
from netvlad.resources import Needs, free_memory
from netvlad.retrieval.descriptors import SHARD_BYTES, Descriptors
from netvlad.retrieval.index import search_by_shards
from netvlad.retrieval.ranking import Ranking
from netvlad.work import progress

RANKS = (1, 5, 10, 20)
RANKED_AT_ONCE = 2**18  # queries times results
GPU_QUERY_BYTES = 2**30  # each batch of queries reads the whole database, which takes a GPU longer than scoring it
Z95 = 1.959964


def by_role(split: Split, descriptors: Descriptors) -> tuple[Descriptors, Descriptors]:
    """The database's and the queries', from those of `split.paths`."""
    count = len(split.database)
    return descriptors.subset(slice(count)), descriptors.subset(slice(count, None))


def rank(
    split: Split, database: Descriptors, queries: Descriptors, device: torch.device, k: int = RANKS[-1]
) -> Ranking:
    """The first `k` results that the split's rules allow. Queries left short are searched again, deeper."""
    search, ranking = search_by_shards(database, device), Ranking.empty(len(queries), k)
    on_gpu = device.type == "cuda" and not queries.is_sparse
    held = queries.rows_in(min(GPU_QUERY_BYTES, free_memory(device) // 4) if on_gpu else SHARD_BYTES)
    short, depth = np.arange(len(queries)), k
    with progress("Searching", len(queries), "query") as bar:
        while len(short):
            again, at_once = [], min(held, max(RANKED_AT_ONCE // depth, 1))
            for rows in np.array_split(short, math.ceil(len(short) / at_once)):
                found = search(queries[rows], depth)
                ranking.ids[rows], ranking.scores[rows] = found.keep(_allowed(split, rows, found.ids), k)
                again.append(rows[(ranking.ids[rows, -1] < 0) & (found.ids[:, -1] >= 0)])
                bar.update(len(rows) - len(again[-1]))
            short, depth = np.concatenate(again), depth * 8
    return ranking


def ranking_needs(split: Split, database_bytes: float, query_bytes: float) -> Needs:
    """What storing and ranking a split takes, given the size of one descriptor of each role."""
    database, queries = len(split.database) * database_bytes, len(split.queries) * query_bytes
    held = 2 * min(database, SHARD_BYTES) + min(queries, SHARD_BYTES)
    return Needs(compute=held, memory=held, disk=database + queries)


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
