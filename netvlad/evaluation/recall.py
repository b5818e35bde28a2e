"""Recall@N: search a split's database for each query, and score the ranking against the ground truth."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from netvlad.errors import InputError
from netvlad.evaluation.average_precision import average_precisions, listed_precisions
from netvlad.evaluation.intervals import difference_interval, share_interval, stretches
from netvlad.places.places import Split
from netvlad.resources import Needs, free_memory
from netvlad.retrieval.descriptors import SHARD_BYTES, Descriptors
from netvlad.retrieval.index import search_by_shards
from netvlad.retrieval.ranking import Ranking
from netvlad.work import progress

RANKS = (1, 5, 10, 20)  # the N of Recall@N that papers report
DEEPER = 8  # how many times deeper a query is searched again, if the split's rules leave it too few results
RANKED_AT_ONCE = 2**18  # queries times results
GPU_QUERY_BYTES = 2**30  # each batch of queries reads the whole database, which takes a GPU longer than scoring it


def by_role(split: Split, descriptors: Descriptors) -> tuple[Descriptors, Descriptors]:
    """Separate the descriptors of `split.paths` into the database's and the queries'."""
    count = len(split.database)
    return descriptors.subset(slice(count)), descriptors.subset(slice(count, None))


def rank(
    split: Split, database: Descriptors, queries: Descriptors, device: torch.device, k: int = RANKS[-1]
) -> Ranking:
    """Each query's `k` nearest database images (Q, k), among those that the split's rules allow."""
    search = search_by_shards(database, device)
    ranking = Ranking.empty(len(queries), k)
    on_gpu = device.type == "cuda" and not queries.is_sparse
    query_bytes = min(GPU_QUERY_BYTES, free_memory(device) // 4) if on_gpu else SHARD_BYTES
    pending, depth = np.arange(len(queries)), k
    with progress("Searching", len(queries), "query") as bar:
        while len(pending):
            at_once = min(queries.rows_in(query_bytes), max(RANKED_AT_ONCE // depth, 1))
            unfinished = []
            for rows in np.array_split(pending, math.ceil(len(pending) / at_once)):
                found = search(queries[rows], depth)
                ranking.ids[rows], ranking.scores[rows] = found.keep(_allowed(split, rows, found.ids), k)
                is_short, has_more = ranking.ids[rows, -1] < 0, found.ids[:, -1] >= 0
                unfinished.append(rows[is_short & has_more])
                bar.update(len(rows) - len(unfinished[-1]))
            pending, depth = np.concatenate(unfinished), depth * DEEPER
    return ranking


def ranking_needs(split: Split, database_bytes: float, query_bytes: float) -> Needs:
    """What storing and ranking a split takes, given the size of one descriptor of each role."""
    database, queries = len(split.database) * database_bytes, len(split.queries) * query_bytes
    held = 2 * min(database, SHARD_BYTES) + min(queries, SHARD_BYTES)
    return Needs(compute=held, memory=held, disk=database + queries)


def _allowed(split: Split, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """(Q, k) bool: which results count. Tokyo Time Machine drops the query's own date, 24/7 a panorama's repeats."""
    allowed = ids >= 0
    if split.database.other_visits_only:
        allowed &= ~split.same_visit(queries[:, None], ids)
    if split.database.panoramas is not None:
        for row, panoramas in enumerate(split.database.panoramas[ids]):
            _, best_views = np.unique(panoramas, return_index=True)
            allowed[row] &= np.isin(np.arange(len(panoramas)), best_views)
    return allowed


class Difference(NamedTuple):
    """One method's figure minus another's, in points, with its paired 95% interval."""

    points: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0


@dataclass(repr=False)
class Outcome:
    """How one method did on one split. Figures are in percent. Where a method takes a rank, None means the mAP."""

    split: Split
    ranking: Ranking
    dim: int = 0  # a descriptor's length, or the number of words
    bytes_each: float = 0
    seconds_each: float = 0
    pixels: int = 0
    unknown_places: dict[str, float] | None = None
    # (Q,), where places have labels: the part of each query's average precision that `ranking` does not show.
    # Re-ranking leaves it as it is.
    precision_beyond: np.ndarray | None = None

    def __repr__(self) -> str:
        recalls = ", ".join(f"R@{rank} {self.recall(rank):.1f}" for rank in RANKS)
        return f"Outcome({recalls}, on {len(self.split.queries):,} {self.split.name} queries)"

    @cached_property
    def distances(self) -> np.ndarray:
        """The distance (Q, k) on the ground from each query to each of its results."""
        return self.split.distances(self.ranking.ids)

    @cached_property
    def right(self) -> np.ndarray:
        """(Q, k) bool: whether each result is a true match."""
        return self.distances <= self.split.radius

    @cached_property
    def stretches(self) -> np.ndarray:
        """Each query's stretch of road (Q,). The intervals resample whole stretches."""
        return stretches(self.split.queries)

    def recall(self, rank: int) -> float:
        """The percentage of all queries with a right answer among the first `rank`."""
        return self.mean(rank)

    @property
    def map(self) -> float | None:
        """The mean average precision over the whole ranking. None unless places have labels."""
        return None if self.precision_beyond is None else self.mean(None)

    def per_query(self, rank: int | None) -> np.ndarray:
        """(Q,) from 0 to 1: whether a query has a right answer among the first `rank`, or its average precision."""
        if rank is None:
            if self.precision_beyond is None:
                raise InputError("There is no mAP, since the data has positions and no place labels.")
            return np.clip(listed_precisions(self.right, self.split.positives) + self.precision_beyond, 0, 1)
        depth = self.ranking.ids.shape[1]
        if rank < 1 or depth < min(rank, len(self.split.database)):
            raise InputError(f"The results are ranked {depth} deep, so there is no Recall@{rank}.")
        return self.right[:, :rank].any(1).astype(float)

    def mean(self, rank: int | None) -> float:
        """Recall@rank, or with None the mAP, in percent."""
        return 100 * float(self.per_query(rank).mean())

    def interval(self, rank: int | None) -> tuple[float, float]:
        """The 95% interval, from resampling stretches of road or whole places."""
        low, high = share_interval(self.per_query(rank), self.stretches)
        # Recall grows with the rank, so the bound of an earlier one holds too. Near 100% it is often the better.
        for earlier in RANKS:
            if rank is not None and earlier < rank:
                earlier_low, _ = share_interval(self.per_query(earlier), self.stretches)
                low = max(low, earlier_low)
        return low, high

    def minus(self, other: "Outcome", rank: int | None = 1) -> Difference:
        """This method's lead over another on the same queries."""
        if not np.array_equal(self.split.queries.paths, other.split.queries.paths):
            raise InputError("A paired difference needs the same queries. Evaluate both methods in one call.")
        gains = self.per_query(rank) - other.per_query(rank)
        return Difference(100 * float(gains.mean()), *difference_interval(gains, self.stretches))

    def summary(self) -> dict[str, Any]:
        """The figures as plain values: this method's entry in metrics.json."""
        summary: dict[str, Any] = {
            "recall": {str(rank): self.recall(rank) for rank in RANKS},
            "interval": {str(rank): self.interval(rank) for rank in RANKS},
            "dim": self.dim,
            "bytes_per_image": round(self.bytes_each),
            "ms_per_image": 1000 * self.seconds_each,
            "image_pixels": self.pixels,
        }
        if self.map is not None:
            summary |= {"map": self.map, "map_interval": self.interval(None)}
        if self.unknown_places:
            summary["unknown_places"] = self.unknown_places
        return summary


def score(split: Split, descriptors: Descriptors, device: torch.device, depth: int = 0) -> Outcome:
    """Search at least `depth` deep, and score. `descriptors` holds the database, then the queries."""
    database, queries = by_role(split, descriptors)
    ranking = rank(split, database, queries, device, max(depth, RANKS[-1]))
    # An inverted file's entry is an image number and either a count or a signature: 12 of a bag's 16 bytes.
    size = database.sizes.mean() * (12 / 16 if database.has_signatures else 1)
    outcome = Outcome(split, ranking, descriptors.dim, float(size))
    if split.database.labels is not None:
        whole = average_precisions(split, database, queries, device)
        outcome.precision_beyond = whole - listed_precisions(outcome.right, split.positives)
    return outcome


def precision_curve(scores: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The precision-recall curve of accepting a query's best match when its score reaches a threshold.

    `scores` (Q,) and `right` (Q,) are those of the best matches. Returns, for each distinct threshold from the highest
    down: the threshold, the precision from 0 to 1, and the number of right matches accepted.
    """
    order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
    found = np.cumsum(right[order])
    last_of_ties = np.diff(scores[order], append=-np.inf) != 0
    precision = found / np.arange(1, len(order) + 1)
    return scores[order][last_of_ties], precision[last_of_ties], found[last_of_ties]
