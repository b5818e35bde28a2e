"""Geometric verification: SIFT matches that agree with one homography."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from netvlad.features.local import ImageFeatures
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.retrieval.local_codes import binarise
from netvlad.retrieval.matching import LocalMatches, Matcher, find_nn, mutual_check
from netvlad.work import in_threads

MIN_INLIERS = 12  # unrelated photos seldom reach this
RATIO = 0.83  # on the codes' distances, this passes as many right matches as Lowe's 0.8 does on the descriptors'
MIN_MATCHES = 6  # any four fit a homography
RANSAC_SIDE = 512  # OpenCV's tests for degenerate samples expect pixels
RANSAC_ITERATIONS = 1000  # nearly sure to find the homography if a quarter of the matches are right
TOLERANCE = 0.02  # of the image's side: wide, since few scenes are flat


class Verifier(Matcher):
    """Matches the model's own RootSIFT if it has any, so that stored features serve. Otherwise it detects them."""

    def __init__(self, device: torch.device, model: Model | None) -> None:
        self.device, self.features, self.sizing = device, Sift(), Sizing(SIFT_PIXELS, enlarge=False)
        if model and isinstance(model.features, Sift):
            self.features, self.sizing = model.features, model.sizing

    def extract(self, images: Sequence[Source]) -> list[ImageFeatures]:
        """The codes and positions of each image's SIFT features."""
        return [self.prepare(image) for image in self.features.each(images, self.sizing, torch.device("cpu"))]

    def prepare(self, image: ImageFeatures) -> ImageFeatures:
        """RootSIFT (N, 128) to binary codes. The descriptors are all positive, so they are centred first."""
        descriptors, positions = image.to("cpu")
        return ImageFeatures(binarise(descriptors - descriptors.mean(0)), positions)

    def match_candidates(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> LocalMatches:
        """The evidence and the support are both the number of inliers."""
        inliers = list(in_threads(partial(verified_matches, query), candidates))
        counts = np.array([len(points) for points in inliers])
        return LocalMatches(inliers, counts, counts)

    def combine(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """A few inliers are chance, and many are proof."""
        return np.where(np.isfinite(scores), evidence * (evidence >= MIN_INLIERS), -np.inf)


def verified_matches(query: ImageFeatures, candidate: ImageFeatures) -> np.ndarray:
    """(n, 4): x and y in both images of the matches that pass the ratio test, the mutual check and RANSAC."""
    codes, others = query.descriptors.numpy(), candidate.descriptors.numpy()
    nearest = find_nn(codes, others, RATIO)
    mutual = mutual_check(nearest, codes, others)
    in_query, in_candidate = query.positions.numpy()[mutual], candidate.positions.numpy()[nearest[mutual]]
    return homography_inliers(np.hstack([in_query, in_candidate]))


def homography_inliers(matches: np.ndarray) -> np.ndarray:
    """Those of the `matches` (n, 4) that agree with the homography that RANSAC finds."""
    import cv2

    if len(matches) < MIN_MATCHES:
        return matches[:0]
    points = matches * RANSAC_SIDE
    _, agree = cv2.findHomography(
        points[:, :2], points[:, 2:], cv2.USAC_FAST, TOLERANCE * RANSAC_SIDE, maxIters=RANSAC_ITERATIONS
    )
    return matches[:0] if agree is None else matches[agree.ravel() > 0]
