"""Re-ranking: the backbone's own features that match, and whose neighbours move with them.

Shapes: C candidates, N features of the query, M of a candidate.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import torch

from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.features.local import ImageFeatures
from netvlad.images.decode import Source
from netvlad.model import Model
from netvlad.retrieval.local_codes import pack, unpack
from netvlad.retrieval.matching import LocalMatches, Matcher, find_nn, mutual_check

# On london and nordland alike, these rank better than 8 neighbours within 1.5 cells.
NEIGHBOURS = 24  # the 5 x 5 cells around a feature
TOLERANCE = 2.5  # cells by which two neighbours' moves may differ
LOCAL_WEIGHT = 2  # standard deviations of score that a candidate gains by matching twice as much as the median one
EVIDENCE_FLOOR = 1e-4  # a hundredth of what matches by chance, for a median of zero


class Reranker(Matcher):
    """Matches the codes of `local_codes`, on the CPU whatever the model's device."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model.features, Backbone):
            raise InputError(f"Re-ranking needs a model with a backbone. For {model.method}, use verify.")
        self.model, self.device = model, model.device

    def extract(self, images: Sequence[Source]) -> list[ImageFeatures]:
        windows = self.model.features.map(pack, images, self.model.sizing, self.model.device, "Local features")
        return [unpack(packed.cpu().numpy().tobytes()) for packed in chain.from_iterable(windows)]

    def match_candidates(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> LocalMatches:
        """Unlike one homography, local agreement allows for a street's depth."""
        codes, sources = query.descriptors.numpy(), query.positions.numpy()
        if not len(codes):
            return LocalMatches([np.zeros((0, 4), np.float32)] * len(candidates), *np.zeros((2, len(candidates))))
        targets = np.zeros((len(candidates), len(sources), 2), np.float32)
        mutual = np.zeros((len(candidates), len(sources)), bool)
        for rank, candidate in enumerate(candidates):
            if len(others := candidate.descriptors.numpy()):
                nearest = find_nn(codes, others)
                mutual[rank] = mutual_check(nearest, codes, others)
                targets[rank] = candidate.positions.numpy().take(nearest, 0)
        weights = mutual * neighbour_agreement(sources, targets)
        # What matches in every candidate, such as road or a dashboard, says little about any.
        evidence = (weights**2 / (1 + (weights**2).sum(0))).mean(1)
        agree = weights >= 0.5
        inliers = [np.hstack([sources[kept], found[kept]]) for found, kept in zip(targets, agree, strict=True)]
        return LocalMatches(inliers, evidence, agree.mean(1))

    def combine(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """The median candidate shows what matches by chance. Where none stands out from it, the order stays."""
        is_real = np.isfinite(scores)
        chance = np.median(evidence[is_real]) if is_real.any() else 0
        return scores + LOCAL_WEIGHT * evidence / (chance + EVIDENCE_FLOOR)


def neighbour_agreement(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(C, N): the share of each feature's neighbours that move as it does, from `sources` (N, 2) to (C, N, 2)."""
    moves = (targets - sources).view(np.complex64)[..., 0]  # x + iy, whose length is one call
    differences = np.abs(moves.take(_neighbours(sources.tobytes()), 1) - moves[:, None])
    cell = 1 / math.sqrt(len(sources))
    return (differences < TOLERANCE * cell).sum(1) / NEIGHBOURS


@lru_cache(16)
def _neighbours(positions: bytes) -> np.ndarray:
    """(NEIGHBOURS, N): each feature's nearest others. Images of one size share their positions."""
    points = torch.tensor(np.frombuffer(positions, np.float32).reshape(-1, 2))
    nearby = torch.cdist(points, points).topk(min(NEIGHBOURS + 1, len(points)), largest=False).indices
    return nearby[:, 1:].T.contiguous().numpy()
