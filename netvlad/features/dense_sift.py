"""SIFT on a regular grid, as tensor operations on a whole batch."""

import math
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netvlad.errors import check_choice, import_extra
from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures, grid_positions
from netvlad.work import in_threads

ORIENTATIONS = 8
BINS = 4  # along each side of a patch
CLIP = 0.2  # Lowe's cap on one bin, against changes of light
FLAT = 1e-3  # a patch with less gradient than this, in grey levels a pixel, has no descriptor
MAX_DIFFERENCE = 255  # between two grey levels
SLIC_COMPACTNESS = 0.2  # for grey levels from 0 to 1; scikit-image's default of 10 suits Lab, and would give a grid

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
        """About how many patches are kept of an image of that many pixels."""
        return pixels // self.step**2 + 1 if self.sampling == "grid" else self.samples

    def forward(self, pixels: Tensor) -> LocalFeatures:
        """Uint8 grey levels (B, H, W, 1) to unit descriptors (B, N, 128), ordered by row, column and orientation.

        The descriptor of a flat patch is zero.
        """
        batch, height, width, _ = pixels.shape
        if min(height, width) < self.patch:
            empty = torch.zeros(batch, 0, self.dim, device=pixels.device)
            return LocalFeatures(empty, empty[..., :2])
        descriptors = normalise(self._histograms(pixels[..., 0]))
        positions = patch_centres(width, height, self.patch, self.step, pixels.device).expand(batch, -1, -1)
        return self._sample(LocalFeatures(descriptors, positions), pixels)

    def _histograms(self, grey: Tensor) -> Tensor:
        """(B, H, W) to each patch's gradient histogram (B, N, 128). Pooling is separable: down, then across."""
        weights = bin_weights(self.bin_size, grey.device)
        gradients = oriented_gradients(grey, margin=(weights.shape[1] - self.patch) // 2)
        pooled_down = self._pool(gradients, weights)  # (rows, BINS, B, W, 8)
        pooled = self._pool(pooled_down.movedim(3, 0), weights)  # (columns, BINS, rows, BINS, B, 8)
        return pooled.permute(4, 2, 0, 3, 1, 5).reshape(len(grey), -1, self.dim)

    def _pool(self, values: Tensor, weights: Tensor) -> Tensor:
        """(side, ...) to (patches, BINS, ...). With that side first, the patches' windows need no copy."""
        windows = values.flatten(1).unfold(0, weights.shape[1], self.step).mT
        return torch.bmm(weights.expand(len(windows), -1, -1), windows).unflatten(2, values.shape[1:])

    def _sample(self, features: LocalFeatures, pixels: Tensor) -> LocalFeatures:
        """Those of the grid's features that `sampling` keeps."""
        if self.sampling == "grid":
            return features
        if self.sampling == "random":  # the same draw for every image, so that batches do not matter
            order = torch.randperm(features.positions.shape[1], generator=torch.Generator().manual_seed(0))
            drawn = order[: self.samples]
            return LocalFeatures(features.descriptors[:, drawn], features.positions[:, drawn])
        middles = in_threads(self._superpixel_middles, pixels[..., 0].cpu().numpy())
        kept = []
        for image, middle in zip(features.split(), middles, strict=True):
            rows = torch.cdist(middle.to(pixels.device), image.positions).argmin(1).unique()
            kept.append(ImageFeatures(image.descriptors[rows], image.positions[rows]))
        return LocalFeatures.pad(kept)

    def _superpixel_middles(self, grey: np.ndarray) -> Tensor:
        """(superpixels, 2): x and y of each one's centre of mass, as shares of the image (H, W)."""
        from scipy.ndimage import center_of_mass

        slic = import_extra("skimage.segmentation", "superpixels").slic
        labels = slic(grey, self.samples, compactness=SLIC_COMPACTNESS, channel_axis=None)
        rows_and_columns = np.array(center_of_mass(labels > 0, labels, np.unique(labels)))
        return torch.from_numpy((rows_and_columns + 0.5) / grey.shape).flip(1).float()


def normalise(histograms: Tensor) -> Tensor:
    """(B, N, 128) to RootSIFT, with Lowe's cap on each bin. Flat patches become zero."""
    norms = histograms.norm(dim=2, keepdim=True)
    clipped = torch.minimum(histograms, CLIP * norms)
    scales = torch.where(norms > FLAT, 1 / clipped.sum(2, keepdim=True), 0)
    return clipped.mul_(scales).sqrt_()


@lru_cache
def patch_centres(width: int, height: int, patch: int, step: int, device: torch.device) -> Tensor:
    """(1, N, 2), row by row, as shares of the image's sides."""
    xs, ys = ((torch.arange(0, side - patch + 1, step, device=device) + patch / 2) / side for side in (width, height))
    return grid_positions(xs, ys, 1)


@cache
def bin_weights(bin_size: int, device: torch.device) -> Tensor:
    """(BINS, window): each pixel's share in each bin along one side of a patch, as in Lowe (2004).

    It is a triangle around the bin's centre, which reaches half a bin beyond the patch, times the patch's Gaussian.
    """
    patch, margin = BINS * bin_size, (bin_size + 1) // 2
    from_centre = torch.arange(-margin, patch + margin) + 0.5 - patch / 2
    bin_centres = (torch.arange(BINS) - (BINS - 1) / 2) * bin_size
    triangles = (1 - (from_centre - bin_centres[:, None]).abs() / bin_size).clamp_min(0)
    gaussian = torch.exp(-0.5 * (from_centre / (patch / 2)) ** 2)
    return (triangles * gaussian / bin_size).to(device)


@cache
def gradient_table(device: torch.device) -> Tensor:
    """(511 * 511, 8): for each difference dy and dx, the gradient's size, shared by the two nearest orientations."""
    differences = torch.arange(-MAX_DIFFERENCE, MAX_DIFFERENCE + 1.0)
    dy, dx = torch.cartesian_prod(differences, differences).split(1, dim=1)
    size = torch.hypot(dx, dy) / 2
    orientation = torch.atan2(dy, dx) * (ORIENTATIONS / math.tau) + ORIENTATIONS
    lower, upper_share = orientation.long(), size * orientation.frac()
    table = torch.zeros(len(size), ORIENTATIONS)
    table.scatter_(1, lower % ORIENTATIONS, size - upper_share)
    table.scatter_(1, (lower + 1) % ORIENTATIONS, upper_share)
    return table.to(device)


def oriented_gradients(grey: Tensor, margin: int) -> Tensor:
    """Uint8 (B, H, W) to gradients by orientation (H + 2 * margin, B, W + 2 * margin, 8), zero in the margin.

    Differences of grey levels are few, and looking them up is several times faster than an arctangent a pixel.
    """
    padded = F.pad(grey.int(), (1, 1, 1, 1), mode="replicate")
    dx = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    dy = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    table = gradient_table(grey.device)
    from_middle = F.pad(dy * (2 * MAX_DIFFERENCE + 1) + dx, (margin,) * 4)  # the middle row is no gradient
    return F.embedding(from_middle.transpose(0, 1) + len(table) // 2, table)


@cache
def mirror_order(device: torch.device) -> Tensor:
    """(128,): the order of a descriptor's values that gives the descriptor of the patch flipped left to right."""
    flipped_orientations = (ORIENTATIONS // 2 - torch.arange(ORIENTATIONS)) % ORIENTATIONS
    by_bin = torch.arange(DenseSift.dim).view(BINS, BINS, ORIENTATIONS)
    return by_bin.flip(1)[..., flipped_orientations].flatten().to(device)


def mirrored(image: ImageFeatures) -> ImageFeatures:
    """The features of the image flipped left to right."""
    x, y = image.positions.T
    return ImageFeatures(image.descriptors.index_select(1, mirror_order(x.device)), torch.stack([1 - x, y], 1))
