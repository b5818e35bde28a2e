"""What a search gives: the best images for each query, with all that is known of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netvlad.retrieval.ranking import Ranking


class Candidates(NamedTuple):
    """The best K images for each of Q queries, best first. Where there are too few, the id is -1."""

    ids: np.ndarray  # (Q, K) int64, in the order of adding
    scores: np.ndarray  # (Q, K): cosines of the descriptors as the model gives them
    standard_scores: np.ndarray  # (Q, K): standard deviations above what the query scores with most of the map
    positions: np.ndarray  # (Q, K, 3): Euclidean, in metres or the map's own unit; NaN where an image has none
    confidence: np.ndarray  # (Q, K): the probability that the image shows the query's place
    searched: int  # the number of images in the map, or before its recent ones
    support: np.ndarray | None = None  # (Q, K): the share of local codes that match, or SIFT's inliers; NaN if untried
    inliers: Sequence[dict[int, np.ndarray]] = ()  # after re-ranking or verifying, (n, 4) by id for each query

    @classmethod
    def join(cls, parts: Sequence["Candidates"]) -> "Candidates":
        """The queries of several searches of one depth, in order."""
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._arrays()
        }
        inliers = [by_id for part in parts for by_id in part.inliers]
        return parts[-1]._replace(inliers=inliers, **columns)

    @property
    def ranking(self) -> Ranking:
        """The ids and cosines alone."""
        return Ranking(self.ids, self.scores)

    def of_queries(self, rows: slice) -> "Candidates":
        """The candidates of some of the queries."""
        arrays = {name: values[rows] for name, values in self._arrays().items()}
        return self._replace(inliers=self.inliers[rows], **arrays)

    def take(self, order: np.ndarray) -> "Candidates":
        """Each query's candidates in the `order` (Q, k)."""
        rows = np.arange(len(order))[:, None]
        return self._replace(**{name: values[rows, order] for name, values in self._arrays().items()})

    def without(self, unwanted: np.ndarray) -> "Candidates":
        """With no candidate for the queries that the mask `unwanted` (Q,) marks."""
        arrays = {name: values.copy() for name, values in self._arrays().items()}
        fillers = {"ids": -1, "scores": -np.inf, "standard_scores": -np.inf, "confidence": 0}
        for name, values in arrays.items():
            values[unwanted] = fillers.get(name, np.nan)
        return self._replace(**arrays)

    def _arrays(self) -> dict:
        return {name: value for name, value in self._asdict().items() if isinstance(value, np.ndarray)}
