"""Bag of visual words: assign local descriptors to words, and count them (Sivic and Zisserman, 2003).

Shapes: N descriptors an image, D channels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netvlad.aggregation.base import unit
from netvlad.features.local import LocalFeatures
from netvlad.vocabulary import Vocabulary

SIGNATURE_BITS = 64  # one machine word, so that a Hamming distance is one instruction
SIGNATURE_SAMPLE = 50_000  # descriptors, which is plenty for a covariance (D, D)


class Bag(NamedTuple):
    """The distinct words of one image, in rising order."""

    words: np.ndarray  # int32
    counts: np.ndarray  # float32
    signatures: np.ndarray | None = None  # uint64


class BagOfWords(nn.Module):
    """Counts the descriptors of each word. The index applies idf, because that changes as a map grows.

    With `signatures`, each word also keeps 64 signs of its VLAD residual: Hamming embedding, summed by
    word so that a burst of like features votes once (Tolias et al., 2013). A query's descriptors go to
    their `query_words` nearest words.
    """

    def __init__(self, sizes: Sequence[int], dim: int, signatures: bool = False, query_words: int = 1) -> None:
        super().__init__()
        self.config = {"sizes": list(sizes), "dim": dim, "signatures": signatures, "query_words": query_words}
        self.vocabulary = Vocabulary(sizes, dim)
        self.projection = nn.Buffer(torch.empty(dim, SIGNATURE_BITS)) if signatures else None
        self.query_words = query_words
        self.output_dim = sizes[-1]

    @classmethod
    def fit(
        cls, descriptors: Tensor, words: int, seed: int = 0, flat: bool | None = None, **options: Any
    ) -> "BagOfWords":
        """From descriptors (N, D), with `Vocabulary.fit`. `options` are the constructor's."""
        x = unit(descriptors.cpu())
        vocabulary = Vocabulary.fit(x, words, seed, flat)
        layer = cls(vocabulary.sizes, x.shape[1], **options)
        layer.vocabulary = vocabulary
        if layer.projection is not None:
            # The leading principal directions, turned at random so that the bits share the variance.
            sample = x[:: len(x) // SIGNATURE_SAMPLE + 1]
            directions = torch.linalg.eigh(torch.cov(sample.T, correction=0)).eigenvectors
            turn = torch.randn(SIGNATURE_BITS, SIGNATURE_BITS, generator=torch.Generator().manual_seed(seed))
            layer.projection = directions[:, -SIGNATURE_BITS:] @ torch.linalg.qr(turn).Q
        return layer

    def aggregate(self, features: LocalFeatures, query: bool = False) -> list[Bag]:
        """One bag for each image of a batch."""
        return [self.bag(image.descriptors, query) for image in features.split()]

    def quantise(self, descriptors: Tensor, count: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The descriptors (N, D) as unit rows; then for each assignment, its row and its word."""
        x = unit(descriptors)
        nearest = self.vocabulary.assign(x, count)
        rows, ranks = torch.where((nearest >= 0) & x.any(1, keepdim=True))
        return x, rows, nearest[rows, ranks]

    def bag(self, descriptors: Tensor, query: bool = False) -> Bag:
        """The bag of one image's descriptors (N, D)."""
        x, rows, assigned = self.quantise(descriptors, self.query_words if query else 1)
        words, slots, counts = assigned.unique(return_inverse=True, return_counts=True)
        signatures = None
        if self.projection is not None:
            sums = x.new_zeros(len(words), SIGNATURE_BITS).index_add_(0, slots, (x @ self.projection)[rows])
            residuals = sums - counts[:, None] * (self.vocabulary.words[words] @ self.projection)
            signs = residuals > 1e-6  # a word that was learned from this one descriptor leaves only rounding error
            signatures = np.packbits(signs.cpu().numpy()).view(np.uint64)
        return Bag(words.int().cpu().numpy(), counts.float().cpu().numpy(), signatures)
