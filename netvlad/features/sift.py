"""RootSIFT at interest points (Lowe, 2004; Arandjelović and Zisserman, 2012)."""

import numpy as np
import torch
from torch import Tensor

from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures
from netvlad.work import in_threads

SIFT_PIXELS = 640 * 480


def root(histograms: Tensor) -> Tensor:
    """Unit vectors whose dot product is the Hellinger kernel of the histograms."""
    return torch.nn.functional.normalize(histograms, p=1, dim=-1).sqrt()


class Sift(Extractor):
    dim = 128
    grey = True

    def __init__(self, max_features: int = 1500, contrast: float = 0.02) -> None:
        super().__init__()
        self.config = {"max_features": max_features, "contrast": contrast}

    def expected_count(self, pixels: int) -> int:
        return self.config["max_features"]

    def forward(self, pixels: Tensor) -> LocalFeatures:
        padded = LocalFeatures.pad(list(in_threads(self.detect, pixels.cpu().numpy())))
        return LocalFeatures(padded.descriptors.to(pixels.device), padded.positions, padded.counts)

    def detect(self, grey: np.ndarray) -> ImageFeatures:
        """The strongest features of one image (H, W, 1)."""
        import cv2

        sift = cv2.SIFT_create(self.config["max_features"], contrastThreshold=self.config["contrast"])
        points, histograms = sift.detectAndCompute(grey, None)
        if not points:
            return ImageFeatures(torch.zeros(0, self.dim), torch.zeros(0, 2))
        positions = (cv2.KeyPoint_convert(points) + 0.5) / np.array(grey.shape[1::-1], np.float32)
        return ImageFeatures(root(torch.from_numpy(histograms)), torch.from_numpy(positions))
