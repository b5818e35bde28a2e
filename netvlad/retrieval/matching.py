"""Matching the local features of a query with those of its candidates, by the Hamming distance of their codes.

It runs on the CPU whatever the model's device: counting bits is several times quicker there than a matrix product.
Shapes: C candidates, N features of the query, M of a candidate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch

from netvlad.features.local import ImageFeatures
from netvlad.images.decode import Source
from netvlad.retrieval.local_codes import unpack
from netvlad.work import progress

Loader = Callable[[list[int]], list[ImageFeatures]]  # from row numbers

HELD_IMAGES = 4096  # whose codes are in memory at once: 250 MB of SIFT's
DISTANCES_AT_ONCE = 2**18  # they stay in a core's own cache
UNMATCHED = -1
NO_FEATURES = unpack(b"")  # stands for a filler among the candidates


def hamming_distances(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N, M) int32, between uint8 codes (N, bytes) and (M, bytes)."""
    codes, others = np.ascontiguousarray(codes), np.ascontiguousarray(others)
    distances, pointer = np.empty((len(codes), len(others)), np.int32), faiss.swig_ptr
    faiss.hammings(pointer(codes), pointer(others), len(codes), len(others), codes.shape[1], pointer(distances))
    return distances


def find_nn(codes: np.ndarray, others: np.ndarray, ratio: float | None = None) -> np.ndarray:
    """(N,): each code's nearest neighbour among `others`, the first of any that tie.

    With a `ratio` (Lowe, 2004), a code is `UNMATCHED` unless its nearest is that much nearer than its second nearest.
    """
    matches = np.full(len(codes), UNMATCHED)
    if not len(others):
        return matches
    step = max(DISTANCES_AT_ONCE // len(others), 1)
    for start in range(0, len(codes), step):
        distances = hamming_distances(codes[start : start + step], others)
        nearest = distances.argmin(1)
        if ratio:
            nearest[~ratio_test(distances, nearest, ratio)] = UNMATCHED
        matches[start : start + step] = nearest
    return matches


def ratio_test(distances: np.ndarray, nearest: np.ndarray, ratio: float) -> np.ndarray:
    """(N,): whether the `nearest` in each row of `distances` (N, M), which it overwrites, stands out from the rest."""
    rows = np.arange(len(distances))
    best = distances[rows, nearest]
    distances[rows, nearest] = np.iinfo(distances.dtype).max
    return best < ratio * distances.min(1)


def mutual_check(matches: np.ndarray, codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,): for each of the `matches` that `find_nn` gave, whether the search back from `others` returns to it."""
    chosen = np.zeros(len(others), bool)
    chosen[matches[matches != UNMATCHED]] = True
    targets = np.flatnonzero(chosen)
    back = find_nn(others[targets], codes)
    mutual = np.zeros(len(codes), bool)
    mutual[back[matches[back] == targets]] = True
    return mutual


class LocalMatches(NamedTuple):
    """What matching found for each candidate."""

    inliers: list[np.ndarray]  # (n, 4): x and y in both images of the matches that agree on the geometry
    evidence: np.ndarray  # (C,): what `combine` takes. It may depend on the other candidates.
    support: np.ndarray  # (C,): for the confidence: the inliers' share of the features, or with SIFT their count


class Matcher(ABC):
    """A way to reorder candidates by local features."""

    device: torch.device  # the model's

    @abstractmethod
    def extract(self, images: Sequence[Source]) -> list[ImageFeatures]:
        """The images' features, as `match_candidates` takes them."""

    def prepare(self, image: ImageFeatures) -> ImageFeatures:
        """Features that a map has stored, as `match_candidates` takes them."""
        return image

    @abstractmethod
    def match_candidates(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> LocalMatches:
        """There may be no candidates, and an image may have no features."""

    @abstractmethod
    def combine(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """(C,): what to sort by, highest first, from retrieval's `scores` (C,). Fillers score -inf, and stay last."""

    def compare(
        self, candidates: np.ndarray, load_database: Loader, load_queries: Loader | None = None
    ) -> Iterator[LocalMatches]:
        """Match each row of candidate ids (Q, k). With no `load_queries`, row i is about database image i."""
        held: dict[int, ImageFeatures] = {}
        with progress("Matching", len(candidates), "query") as bar:
            for rows, needed in _chunks(candidates):
                needed |= set() if load_queries else set(rows)
                held = {image: held[image] for image in needed if image in held}
                missing = sorted(needed - held.keys())
                held |= zip(missing, load_database(missing), strict=True)
                queries = load_queries(rows) if load_queries else [held[row] for row in rows]
                for row, query in zip(rows, queries, strict=True):
                    ids = candidates[row].tolist()
                    yield self.match_candidates(query, [held.get(image, NO_FEATURES) for image in ids])
                    bar.update()

    def loader(self, images: Sequence[Any] | np.ndarray) -> Loader:
        """For images, or for features that were already extracted."""
        if isinstance(images[0], ImageFeatures):
            return lambda rows: [self.prepare(images[row]) for row in rows]
        return lambda rows: self.extract([images[row] for row in rows])


def _chunks(candidates: np.ndarray) -> Iterator[tuple[list[int], set[int]]]:
    """Runs of queries, each with the candidates that it needs, small enough to hold."""
    rows: list[int] = []
    needed: set[int] = set()
    for row, ids in enumerate(candidates.tolist()):
        rows.append(row)
        needed |= set(ids) - {-1}
        if len(rows) + len(needed) >= HELD_IMAGES or row == len(candidates) - 1:
            yield rows, needed
            rows, needed = [], set()
