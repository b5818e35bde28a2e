"""Geometric verification: SIFT matches that agree with one homography."""

from collections.abc import Sequence

import numpy as np
import torch

from netvlad.devices import pick_dtype
from netvlad.features.local import ImageFeatures
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.retrieval.matching import Matcher, Verdict, match
from netvlad.work import in_threads

MIN_INLIERS = 12  # unrelated photos seldom reach this
RATIO = 0.8  # Lowe's test of the nearest against the second nearest
RANSAC_SIDE = 512  # OpenCV's tests for degenerate samples expect pixels
TOLERANCE = 0.02  # of the image's side


class Verifier(Matcher):
    def __init__(self, device: torch.device, model: Model | None) -> None:
        """On the model's own RootSIFT if it has any, so that stored features serve."""
        features, sizing = Sift(), Sizing(SIFT_PIXELS, enlarge=False)
        if model and isinstance(model.features, Sift):
            features, sizing = model.features, model.sizing
        super().__init__(features, sizing, device, pick_dtype(device))

    def judge(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> Verdict:
        found = match(query, candidates, RATIO)
        inliers = list(in_threads(_inliers, found.points(found.mutual)))
        return Verdict(inliers, np.array([len(points) for points in inliers]))

    def merit(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """A few inliers are chance, and many are proof."""
        return np.where(evidence >= MIN_INLIERS, evidence, 0)


def _inliers(matches: np.ndarray) -> np.ndarray:
    import cv2

    if len(matches) < 6:
        return matches[:0]
    points = matches * RANSAC_SIDE
    _, agree = cv2.findHomography(
        points[:, :2], points[:, 2:], cv2.USAC_DEFAULT, TOLERANCE * RANSAC_SIDE, maxIters=1000
    )
    return matches[:0] if agree is None else matches[agree.ravel() > 0]
