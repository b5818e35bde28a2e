"""The one search, which maps and evaluation both call: index, local matching, confidence.

Shapes: Q queries, K candidates.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from netvlad.devices import pick_device
from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.features.local import ImageFeatures
from netvlad.features.sift import Sift
from netvlad.images.decode import Source
from netvlad.model import Encoded, Model
from netvlad.retrieval import confidence
from netvlad.retrieval.background import TAIL_DEPTH, Background, tail_moments
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.local_records import BLANK, unpack_record
from netvlad.retrieval.matching import LocalMatches, Matcher
from netvlad.retrieval.ranking import Ranking
from netvlad.retrieval.rerank import Reranker
from netvlad.retrieval.verify import Verifier
from netvlad.work import slices

# How many candidates are matched for their confidence alone. SIFT's matching costs ten times the codes'.
CHECKED_BY_CODES, CHECKED_BY_SIFT = 5, 3
CHECKED_RIVALS = 2  # of the first candidate, wherever they rank: their codes show how much matches by chance
VECTORS_AT_ONCE = 2048  # of candidates: 67 MB at 8,192 dimensions


class Database(Protocol):
    """The images to search, by id. A stored map is one, and so is a split's database."""

    size: int
    background: Background | None  # None where the descriptors are not dense vectors
    place_radius: float  # images this near each other may show one place

    def rank(self, queries: Encoded, k: int) -> Ranking:
        """The `k` best images by plain products."""

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        """The dense descriptors (n, d) of sorted ids."""

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Where the images (n,) are, as (n, 3), with NaN for unknown."""

    def local_record(self, image: int) -> bytes:
        """As in `local_records`."""

    def photo(self, image: int) -> Source:
        """The image itself, to find local features that no record holds."""


class Queries(NamedTuple):
    """Q images as the model sees them. Queries that came as descriptors have no records and no images."""

    descriptors: Encoded
    local_records: Sequence[bytes] = ()
    images: Sequence[Source] = ()

    @property
    def are_blank(self) -> np.ndarray:
        """(Q,) bool: the frames that show nothing."""
        return np.array([record == BLANK for record in self.local_records] or [False] * len(self.descriptors))


@dataclass(frozen=True)
class Search:
    """A way to search with a model's descriptors.

    `rerank` reorders that many candidates by the backbone's local features, and `verify` that many by SIFT and RANSAC.
    With no `model`, as for another tool's descriptors, only `verify` can match local features.
    """

    model: Model | None
    rerank: int = 0
    verify: int = 0

    def __post_init__(self) -> None:
        if self.rerank and self.verify:
            raise InputError("Choose either verify or rerank.")
        self._matcher()  # refuses a model that cannot re-rank, before any image is embedded

    def __call__(self, database: Database, queries: Queries, k: int) -> Candidates:
        """At least the `k` best images for each query, with their confidence."""
        found = _retrieve(database, queries.descriptors, max(k, self.rerank, self.verify, confidence.RIVAL_DEPTH))
        found = found._replace(support=np.full(found.ids.shape, np.nan))
        matcher, order = self._matcher(), np.tile(np.arange(found.ids.shape[1]), (len(found.ids), 1))
        if matcher and (self.rerank or self.verify or queries.local_records):
            found, order = self._match_locally(matcher, database, queries, found)
        of_bags, by_sift = not isinstance(queries.descriptors, np.ndarray), isinstance(matcher, Verifier)
        probabilities = confidence.probabilities(found, database.place_radius, of_bags, by_sift)
        probabilities[queries.are_blank] = 0
        calibration = self.model.notes.calibration if self.model else None
        return found._replace(confidence=confidence.calibrated(probabilities, calibration)).take(order)

    def _match_locally(
        self, matcher: Matcher, database: Database, queries: Queries, found: Candidates
    ) -> tuple[Candidates, np.ndarray]:
        """The candidates with their `support` and `inliers`, and the order (Q, K) to give them in."""
        by_sift, reordered = isinstance(matcher, Verifier), self.rerank or self.verify
        wanted = _to_match(database, found, reordered, by_sift)
        # Each query's wanted candidates, packed to the left and padded with -1.
        ranks = np.argsort(~wanted, axis=1, kind="stable")[:, : wanted.sum(1).max()]
        ids = np.take_along_axis(np.where(wanted, found.ids, -1), ranks, 1)
        support, inliers = np.full(found.ids.shape, np.nan), []
        order = np.tile(np.arange(found.ids.shape[1]), (len(found.ids), 1))
        for row, matched in enumerate(self._match(matcher, database, queries, ids)):
            support[row, ranks[row]] = np.where(ids[row] >= 0, matched.support, np.nan)
            if reordered:
                keys = matcher.combine(found.standard_scores[row, :reordered], matched.evidence[:reordered])
                order[row, :reordered] = np.argsort(-keys, kind="stable")
                inliers.append(dict(zip(ids[row, :reordered].tolist(), matched.inliers, strict=False)))
        return found._replace(support=support, inliers=inliers), order

    def _matcher(self) -> Matcher | None:
        model = self.model
        if self.verify or (model and isinstance(model.features, Sift) and not self.rerank):
            return Verifier(model.device if model else pick_device(), model)
        if model and (self.rerank or isinstance(model.features, Backbone)):
            return Reranker(model)
        return None

    def _match(self, matcher: Matcher, database: Database, queries: Queries, ids: np.ndarray) -> Iterator[LocalMatches]:
        """Match each query with its candidates `ids` (Q, n)."""
        load_database = partial(self._local_features, matcher, database.local_record, database.photo)
        records = queries.local_records or [b""] * len(queries.images)
        load_queries = partial(self._local_features, matcher, records.__getitem__, queries.images.__getitem__)
        return matcher.compare(ids, load_database, load_queries)

    def _local_features(
        self, matcher: Matcher, record_of: Callable[[int], bytes], image_of: Callable[[int], Source], ids: list[int]
    ) -> list[ImageFeatures]:
        """From the records where they hold the features that `matcher` takes, and otherwise from the images."""
        features: dict[int, ImageFeatures] = {}
        if self.model and isinstance(matcher, Verifier) == isinstance(self.model.features, Sift):
            for image in ids:
                if record := record_of(image):
                    features[image] = matcher.prepare(unpack_record(self.model, record))
        if missing := [image for image in ids if image not in features]:
            features |= zip(missing, matcher.extract([image_of(image) for image in missing]), strict=True)
        return [features[image] for image in ids]


def _retrieve(database: Database, descriptors: Encoded, depth: int) -> Candidates:
    """The best `depth` images by their descriptors alone, with no confidence yet."""
    background = database.background
    if background is None or not database.size:
        ids, cosines = database.rank(descriptors, max(depth, TAIL_DEPTH))
        mean, deviation = tail_moments(cosines, max(database.size, 1))
        ids, cosines = ids[:, :depth], cosines[:, :depth]
        scores = cosines
    else:
        assert isinstance(descriptors, np.ndarray)
        adapted = background.adapt(descriptors)
        mean, deviation = background.moments(adapted)
        ids, scores = database.rank(adapted, depth)
        cosines = scores.copy()
        if background.is_damped:
            for rows in slices(len(ids), max(VECTORS_AT_ONCE // depth, 1)):
                cosines[rows], lengths = _cosines_and_lengths(database, background, descriptors[rows], ids[rows])
                scores[rows] /= lengths
    positions = np.full((*ids.shape, 3), np.nan)
    distinct, places = np.unique(ids[ids >= 0], return_inverse=True)
    positions[ids >= 0] = database.positions(distinct)[places]
    found = Candidates(ids, cosines, (scores - mean) / deviation, positions, np.zeros(ids.shape), database.size)
    return found.take(np.argsort(-scores, axis=1, kind="stable"))


def _cosines_and_lengths(
    database: Database, background: Background, queries: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For candidates (Q, K): their plain cosines with the queries (Q, d), and their lengths once damped."""
    cosines, lengths = np.full(ids.shape, -np.inf, np.float32), np.ones(ids.shape, np.float32)
    is_real = ids >= 0
    if is_real.any():
        distinct, columns = np.unique(ids[is_real], return_inverse=True)  # queries share many candidates
        vectors = database.vectors(distinct)
        cosines[is_real] = (queries @ vectors.T)[is_real.nonzero()[0], columns]
        lengths[is_real] = background.lengths(vectors)[columns]
    return cosines, lengths


def _to_match(database: Database, found: Candidates, reordered: int, by_sift: bool) -> np.ndarray:
    """(Q, K) bool: the candidates that need local matching. The first `reordered` all do."""
    wanted = np.zeros(found.ids.shape, bool)
    wanted[:, : CHECKED_BY_SIFT if by_sift else CHECKED_BY_CODES] = True
    if not by_sift:
        is_rival = confidence.elsewhere(found, database.place_radius, slice(1))[:, 0]
        wanted[:, : confidence.RIVAL_DEPTH] |= is_rival & (is_rival.cumsum(1) <= CHECKED_RIVALS)
    # Finding an image's features anew would cost too much for a confidence alone.
    asked = np.unique(found.ids[wanted & (found.ids >= 0)]).tolist()
    wanted &= ~np.isin(found.ids, [image for image in asked if not database.local_record(image)])
    wanted[:, :reordered] = True
    return wanted
