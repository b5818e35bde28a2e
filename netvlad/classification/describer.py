"""The descriptors that an SVM sees: a model's own, or histograms of its visual words.

Shapes: n images, N local descriptors an image, K words, d numbers a descriptor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from netvlad.aggregation import BagOfWords
from netvlad.features.dense_sift import BINS, DenseSift, mirror_order, mirrored
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.images.decode import Source
from netvlad.model import Model


def pyramid(words: np.ndarray, positions: np.ndarray, vocabulary_size: int, levels: int) -> np.ndarray:
    """Words (N,) at positions (N, 2) to their histograms in grids of 1 to 2^levels cells a side, end to end.

    The levels are weighted as in Lazebnik, Schmid and Ponce (2006), and the whole sums to 1.
    """
    histograms = [np.bincount(words, minlength=vocabulary_size) / 2**levels]
    for level in range(1, levels + 1):
        side = 2**level
        column, row = (positions * side).astype(int).clip(0, side - 1).T
        bins = (row * side + column) * vocabulary_size + words
        histograms.append(np.bincount(bins, minlength=side * side * vocabulary_size) / 2 ** (levels - level + 1))
    return np.concatenate(histograms, dtype=np.float32) / max(len(words), 1)


class MirrorQuantiser:
    """Finds the nearest words of dense SIFT descriptors and of their mirror images, for the price of one search.

    Mirroring swaps a descriptor's left and right halves, l and r. With those of a centre, cl and cr, let
    S = (l + r) . (cl + cr) and A = (l - r) . (cl - cr), each half as long as a whole product. Twice the descriptor's
    product with the centre is then S + A, and twice its mirror image's is S - A.
    """

    def __init__(self, centres: Tensor) -> None:
        left = torch.arange(DenseSift.dim, device=centres.device).view(BINS, 2, -1)[:, 0].flatten()
        self.left_then_right = torch.cat([left, mirror_order(centres.device)[left]])
        self.symmetric, self.antisymmetric = self._sum_and_difference(centres)
        self.bias = -centres.square().sum(1)

    def _sum_and_difference(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        left, right = descriptors.index_select(1, self.left_then_right).chunk(2, dim=1)
        return left + right, left - right

    def __call__(self, descriptors: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Descriptors (N, 128) to their words (N,), and those of their mirror images (N,)."""
        symmetric, antisymmetric = self._sum_and_difference(descriptors)
        shared = torch.addmm(self.bias, symmetric, self.symmetric.T)
        signed = antisymmetric @ self.antisymmetric.T
        return _argmax(shared + signed), _argmax(shared.sub_(signed))


def _argmax(scores: Tensor) -> np.ndarray:
    """Of each row. On a CPU, NumPy's is vectorised, and seven times as fast as torch's."""
    return scores.numpy().argmax(1) if scores.device.type == "cpu" else scores.argmax(1).cpu().numpy()


@dataclass
class Describer:
    """Turns an image into one dense row: the model's descriptor, or for a bag of words a pyramid of histograms."""

    model: Model
    levels: int = 0  # of the pyramid, above the whole image
    power: float = 1  # to which a histogram's values are raised
    mirror: bool | None = False  # for dense SIFT: count the mirror image's words too; None: describe without, and with

    @property
    def dim(self) -> int:
        """The length d of a row."""
        cells = sum(4**level for level in range(self.levels + 1))
        return self.model.dim * cells if self.model.is_sparse else self.model.dim

    @property
    def mirror_choices(self) -> list[bool]:
        """The V settings that each image is described with."""
        return [False, True] if self.mirror is None else [self.mirror]

    def from_images(self, images: Sequence[Source]) -> np.ndarray:
        """(V, n, d) float32, for at least one image."""
        if not self.model.is_sparse:
            return np.asarray(self.model.embed(images))[None]

        def describe(batch: LocalFeatures) -> list[np.ndarray]:
            return [self._histograms(image) for image in batch.split()]

        return np.stack([rows for window in self.model.map_features(describe, images) for rows in window], axis=1)

    @torch.no_grad()
    def from_features(self, images: Sequence[ImageFeatures]) -> np.ndarray:
        """`from_images`, where the local features are at hand."""
        if not self.model.is_sparse:
            return np.asarray(self.model.finish([self.model.aggregate_one(image) for image in images]))[None]
        device = self.model.device
        return np.stack([self._histograms(image.to(device)) for image in images], axis=1)

    def _histograms(self, image: ImageFeatures) -> np.ndarray:
        """(V, d)."""
        if self.mirror is False:
            views = [self._quantise(image)]
        elif len(self._bag.vocabulary.sizes) > 1:  # a tree, which is not searched by one product
            views = [self._quantise(image), self._quantise(mirrored(image))]
        else:
            views = self._quantise_both_ways(image)
        pyramids = [pyramid(words, positions, self.model.dim, self.levels) for words, positions in views]
        rows = [(pyramids[0] + pyramids[1]) / 2 if mirror else pyramids[0] for mirror in self.mirror_choices]
        return np.stack(rows) ** self.power

    def _quantise(self, image: ImageFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Words (N,) and their positions (N, 2). Flat patches have none."""
        _, rows, words = self._bag.quantise(image.descriptors)
        return words.cpu().numpy(), image.positions[rows].cpu().numpy()

    def _quantise_both_ways(self, image: ImageFeatures) -> list[tuple[np.ndarray, np.ndarray]]:
        """`_quantise` of the image and of its mirror image."""
        words, mirror_words = self._mirror_quantiser(image.descriptors)
        textured = image.descriptors.sum(1).cpu().numpy().nonzero()[0]
        positions = image.positions.cpu().numpy()[textured]
        mirror_positions = np.column_stack([1 - positions[:, 0], positions[:, 1]])
        return [(words[textured], positions), (mirror_words[textured], mirror_positions)]

    @property
    def _bag(self) -> BagOfWords:
        assert isinstance(self.model.aggregation, BagOfWords)
        return self.model.aggregation

    @cached_property
    def _mirror_quantiser(self) -> MirrorQuantiser:
        return MirrorQuantiser(self._bag.vocabulary.words)
