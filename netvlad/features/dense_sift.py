"""SIFT on a regular grid, as tensor operations on a whole batch."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netvlad.errors import check_choice, import_extra
from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures, grid_positions
from netvlad.features.sift import root
from netvlad.work import in_threads

ORIENTATIONS = 8
BINS = 4  # along each side of a patch
CLIP = 0.2  # Lowe's cap on one bin, against changes of light
FLAT = 1e-3  # a patch with less gradient than this, in grey levels a pixel, has no descriptor

Sampling = Literal["grid", "random", "superpixel"]


class DenseSift(Extractor):
    """Upright RootSIFT of patches of 4 x 4 bins, `bin_size` pixels each, every `step` pixels.

    `sampling` keeps all patches, `samples` of them at random, or the middle one of about `samples` superpixels.
    """

    dim = ORIENTATIONS * BINS * BINS
    grey = True

    def __init__(self, step: int = 8, bin_size: int = 4, sampling: Sampling = "grid", samples: int = 300) -> None:
        super().__init__()
        check_choice("sampling", sampling, ["grid", "random", "superpixel"])
        self.config = {"step": step, "bin_size": bin_size, "sampling": sampling, "samples": samples}
        self.step, self.bin_size, self.sampling, self.samples = step, bin_size, sampling, samples
        self.patch = BINS * bin_size

    def expected_count(self, pixels: int) -> int:
        return pixels // self.step**2 + 1 if self.sampling == "grid" else self.samples

    def forward(self, pixels: Tensor) -> LocalFeatures:
        batch, height, width, _ = pixels.shape
        if min(height, width) < self.patch:
            empty = torch.zeros(batch, 0, self.dim, device=pixels.device)
            return LocalFeatures(empty, empty[..., :2])
        # Pooling into bins is separable: down the columns, then along the rows.
        binned = self._pool(self._pool(oriented_gradients(pixels[..., 0].float())).permute(0, 4, 1, 2, 3).flatten(2))
        ys, xs = (
            torch.arange(0, side - self.patch + 1, self.step, device=pixels.device) + self.patch / 2
            for side in (height, width)
        )
        patches = binned.view(batch, len(xs), BINS, ORIENTATIONS, len(ys), BINS).permute(0, 4, 1, 5, 2, 3)
        histograms = patches.reshape(batch, -1, self.dim)
        norms = histograms.norm(dim=2, keepdim=True)
        descriptors = root(torch.minimum(histograms, CLIP * norms)) * (norms > FLAT)
        return self._sample(LocalFeatures(descriptors, grid_positions(xs / width, ys / height, batch)), pixels)

    def _pool(self, values: Tensor) -> Tensor:
        """(..., side, C) to (..., patches, BINS, C). A bin's triangle reaches half a bin beyond the patch."""
        margin = (self.bin_size + 1) // 2
        from_centre = torch.arange(-margin, self.patch + margin, device=values.device) + 0.5 - self.patch / 2
        bin_centres = (torch.arange(BINS, device=values.device) - (BINS - 1) / 2) * self.bin_size
        triangles = (1 - (from_centre - bin_centres[:, None]).abs() / self.bin_size).clamp_min(0)
        weights = triangles * torch.exp(-0.5 * (2 * from_centre / self.patch) ** 2) / self.bin_size
        windows = F.pad(values, (0, 0, margin, margin)).unfold(-2, len(from_centre), self.step).mT
        return weights.expand(*windows.shape[:-2], -1, -1) @ windows

    def _sample(self, features: LocalFeatures, pixels: Tensor) -> LocalFeatures:
        if self.sampling == "grid":
            return features
        if self.sampling == "random":  # the same draw for every image, so that batches do not matter
            draw = torch.randperm(features.positions.shape[1], generator=torch.Generator().manual_seed(0))
            return LocalFeatures(*(part[:, draw[: self.samples]] for part in features[:2]))
        middles = in_threads(self._superpixel_middles, pixels[..., 0].cpu().numpy())
        kept = []
        for image, middle in zip(features.split(), middles, strict=True):
            rows = torch.cdist(middle.to(pixels.device), image.positions).argmin(1).unique()
            kept.append(ImageFeatures(image.descriptors[rows], image.positions[rows]))
        return LocalFeatures.pad(kept)

    def _superpixel_middles(self, grey: np.ndarray) -> Tensor:
        from scipy.ndimage import center_of_mass

        slic = import_extra("skimage.segmentation", "superpixels").slic
        labels = slic(grey, self.samples, compactness=0.2, channel_axis=None)
        middles = (np.array(center_of_mass(labels > 0, labels, np.unique(labels))) + 0.5) / grey.shape
        return torch.from_numpy(middles).flip(1).float()


def mirrored(image: ImageFeatures) -> ImageFeatures:
    """The features of the image flipped left to right, by reordering their bins."""
    turned = (ORIENTATIONS // 2 - torch.arange(ORIENTATIONS)) % ORIENTATIONS
    order = torch.arange(DenseSift.dim).view(BINS, BINS, ORIENTATIONS).flip(1)[..., turned].flatten()
    x, y = image.positions.T
    return ImageFeatures(image.descriptors.index_select(1, order.to(x.device)), torch.stack([1 - x, y], 1))


def oriented_gradients(grey: Tensor) -> Tensor:
    """(B, H, W) to (B, 8, H, W): each pixel's gradient size, shared between the two nearest orientations."""
    padded = F.pad(grey[:, None], (1, 1, 1, 1), mode="replicate")
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    size = torch.hypot(dx, dy) / 2
    turn = torch.atan2(dy, dx) * (ORIENTATIONS / math.tau) + ORIENTATIONS
    lower, upper_share = turn.long(), size * turn.frac()
    channels = grey.new_zeros(len(grey), ORIENTATIONS, *grey.shape[1:])
    channels.scatter_(1, lower & (ORIENTATIONS - 1), size - upper_share)
    return channels.scatter_(1, (lower + 1) & (ORIENTATIONS - 1), upper_share)
