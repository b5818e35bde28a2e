"""RootSIFT at interest points (Lowe, 2004; Arandjelović and Zisserman, 2012)."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from netvlad.features.local import Extractor, LocalFeatures
from netvlad.images.batches import load_windows
from netvlad.images.decode import Source, decode
from netvlad.images.sizing import Sizing

SIFT_PIXELS = 512 * 384  # OpenCV doubles each side before it detects


def root_sift(histograms: Tensor) -> Tensor:
    """(..., 128) to unit vectors whose dot product is the Hellinger kernel of the histograms."""
    return torch.nn.functional.normalize(histograms, p=1, dim=-1).sqrt()


class Sift(Extractor):
    """OpenCV's SIFT, as RootSIFT: the `max_features` strongest keypoints whose contrast reaches `contrast`.

    The default is a quarter of OpenCV's threshold, so that dim and blurred photos have features too.
    """

    dim = 128

    def __init__(self, max_features: int = 1500, contrast: float = 0.01) -> None:
        super().__init__()
        self.config = {"max_features": max_features, "contrast": contrast}

    def expected_count(self, pixels: int) -> int:
        """The most that an image of any size has, but for ties."""
        return self.config["max_features"]

    def map[Result](
        self,
        function: Callable[[LocalFeatures], Iterable[Result]],
        images: Sequence[Source],
        sizing: Sizing,
        device: torch.device,
        label: str = "Embedding",
    ) -> Iterator[list[Result]]:
        """OpenCV takes one image at a time, so each decoding thread goes on to detect."""

        def load(image: Source) -> tuple[np.ndarray, np.ndarray]:
            return self.detect(decode(image, sizing, grey=True))

        for window in load_windows(load, images, sizing, device.type != "cpu", label):
            results: list[Result] = []
            for histograms, positions in window:
                descriptors = root_sift(torch.from_numpy(histograms).to(device))
                results += function(LocalFeatures(descriptors[None], torch.from_numpy(positions).to(device)[None]))
            yield results

    def detect(self, grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Histograms (N, 128) and positions (N, 2) of the strongest features of one image (H, W, 1)."""
        import cv2

        sift = cv2.SIFT_create(self.config["max_features"], contrastThreshold=self.config["contrast"])
        points, histograms = sift.detectAndCompute(grey, None)
        if not points:
            return np.zeros((0, self.dim), np.float32), np.zeros((0, 2), np.float32)
        height, width = grey.shape[:2]
        return histograms, (cv2.KeyPoint_convert(points) + 0.5) / np.array([width, height], np.float32)
