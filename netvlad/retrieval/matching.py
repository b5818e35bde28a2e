"""A second look at the best candidates: match local features, and count those that agree on one geometry."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from netvlad.aggregation import unit
from netvlad.devices import pick_dtype
from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.retrieval.ranking import Ranking
from netvlad.work import progress

Loader = Callable[[list[int]], list[ImageFeatures]]  # from row numbers

MIN_INLIERS = 12  # unrelated photos seldom reach this
RERANK_WEIGHT = 0.5
RANSAC_SIDE = 512  # OpenCV's tests for degenerate samples expect pixels
HELD_IMAGES = 1024  # whose features are in memory at once
NO_INLIERS = np.zeros((0, 4), np.float32)


@dataclass
class Matcher:
    features: Extractor
    sizing: Sizing
    device: torch.device
    ratio: float | None  # Lowe's test of the nearest against the second nearest
    tolerance: float  # of a homography, as a share of the image's side

    @classmethod
    def verifier(cls, device: torch.device, model: Model | None) -> "Matcher":
        """RootSIFT: the model's own if it has any, so that stored features serve."""
        features, sizing = Sift(), Sizing(SIFT_PIXELS, enlarge=False)
        if model and isinstance(model.features, Sift):
            features, sizing = model.features, model.sizing
        return cls(features, sizing, device, ratio=0.8, tolerance=0.02)

    @classmethod
    def reranker(cls, model: Model) -> "Matcher":
        """The backbone's own local features."""
        if not isinstance(model.features, Backbone):
            raise InputError(f"Re-ranking needs a model with a backbone. For {model.method}, use verify.")
        return cls(model.features, model.sizing, model.device, ratio=None, tolerance=0.1)

    def extract(self, images: Sequence[Source]) -> list[ImageFeatures]:
        return [self.prepare(image) for image in self.features.each(images, self.sizing, self.device)]

    def prepare(self, image: ImageFeatures) -> ImageFeatures:
        descriptors = unit(image.descriptors).to(self.device, pick_dtype(self.device))
        return ImageFeatures(descriptors, image.positions.cpu())

    def matches(self, query: ImageFeatures, candidate: ImageFeatures) -> np.ndarray:
        """(M, 4): x and y in both images of features that are each other's nearest."""
        if min(len(query.descriptors), len(candidate.descriptors)) < 4:
            return NO_INLIERS
        similarity = (query.descriptors @ candidate.descriptors.T).cpu()
        # Positive floats are ordered as their bits are, and NumPy searches 16-bit integers far faster.
        bits = similarity.view(torch.int16 if similarity.element_size() == 2 else torch.int32).numpy()
        nearest = bits.argmax(1)
        rows = np.flatnonzero(bits[np.arange(len(bits)), nearest] >= bits.max(0)[nearest])
        rows = rows[np.unique(nearest[rows], return_index=True)[1]]  # ties would match one feature twice
        if self.ratio:
            best = similarity[rows, nearest[rows]].float()
            bits[rows, nearest[rows]] = 0
            second = torch.from_numpy(bits[rows].max(1)).view(similarity.dtype).float()
            rows = rows[(1 - best < self.ratio**2 * (1 - second)).numpy()]
        return np.hstack([query.positions.numpy()[rows], candidate.positions.numpy()[nearest[rows]]])

    def inliers(self, matches: np.ndarray) -> np.ndarray:
        """The matches that RANSAC fits one homography to."""
        import cv2

        if len(matches) < 6:
            return NO_INLIERS
        points = matches * RANSAC_SIDE
        _, agree = cv2.findHomography(
            points[:, :2], points[:, 2:], cv2.USAC_DEFAULT, self.tolerance * RANSAC_SIDE, maxIters=1000
        )
        return NO_INLIERS if agree is None else matches[agree.ravel() > 0]

    def compare(
        self, candidates: np.ndarray, load_database: Loader, load_queries: Loader | None = None
    ) -> Iterator[tuple[int, list[np.ndarray]]]:
        """For each row of candidate ids (Q, k): the query's number of features, and its inliers with each.

        With no `load_queries`, row i is about database image i.
        """
        held: dict[int, ImageFeatures] = {}
        with progress("Matching", len(candidates), "query") as bar:
            for rows, needed in _chunks(candidates):
                needed |= set() if load_queries else set(rows)
                held = {image: held[image] for image in needed if image in held}
                missing = sorted(needed - held.keys())
                held |= zip(missing, load_database(missing), strict=True)
                queries = load_queries(rows) if load_queries else [held[row] for row in rows]
                for row, query in zip(rows, queries, strict=True):
                    found = [self.matches(query, held[i]) if i >= 0 else NO_INLIERS for i in candidates[row]]
                    yield len(query.positions), list(map(self.inliers, found))
                    bar.update()

    def reorder(
        self, ranking: Ranking, depth: int, load_queries: Loader, load_database: Loader
    ) -> tuple[Ranking, list[list[np.ndarray]]]:
        """Reorder the first `depth` of each row. Scores stay the retrieval's. Also gives their inliers."""
        order = np.tile(np.arange(ranking.ids.shape[1]), (len(ranking.ids), 1))
        evidence = []
        for row, (features, inliers) in enumerate(self.compare(ranking.ids[:, :depth], load_database, load_queries)):
            counts = np.array([len(found) for found in inliers])
            if self.ratio:  # a few SIFT inliers are chance, and many are proof
                merit = np.where(counts >= MIN_INLIERS, counts, 0)
            else:
                merit = ranking.scores[row, :depth] + RERANK_WEIGHT * counts / max(features, 1)
            order[row, :depth] = np.argsort(-merit, kind="stable")
            evidence.append([inliers[place] for place in order[row, :depth]])
        return ranking.take(order), evidence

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
