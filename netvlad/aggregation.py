"""Bag of words, VLAD and NetVLAD: assign local descriptors to words, then sum something for each word.

Shapes: B images, N descriptors an image, D channels, K words.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.features.local import LocalFeatures
from netvlad.vocabulary import Vocabulary, closeness, kmeans

SIGNATURE_BITS = 64


def unit(vectors: Tensor) -> Tensor:
    """Float32 rows of length 1. Zero rows stay zero."""
    return F.normalize(vectors.float(), dim=-1)


def _inverse_norms(x: Tensor) -> Tensor:
    """(B, N, 1), or 0 for a zero descriptor. Scaling the small side of each product by these spares a copy of x."""
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    return (norms > 0) / norms.clamp_min(1e-10)


def _word_sums(assignments: Tensor, x: Tensor, inverse_norms: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, the sum of its unit descriptors (B, K, D) and their number (B, K, 1)."""
    return (assignments * inverse_norms).mT @ x, assignments.mT @ inverse_norms.sign()


class ResidualSum(nn.Module):
    """V[k] = sum_i a_k(x_i) (x_i - c_k) over unit descriptors x, normalised by word and then as a whole."""

    centroids: Tensor  # (K, D)
    config: dict[str, Any]

    @property
    def output_dim(self) -> int:
        return self.centroids.numel()

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        """Assignments (B, N, K) of the unit descriptors `descriptors * inverse_norms`."""
        raise NotImplementedError

    def sums(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inverse_norms = _inverse_norms(x)
        return _word_sums(self.assign(x, inverse_norms), x, inverse_norms)

    def forward(self, feature_map: Tensor) -> Tensor:
        """(B, D, H, W) to unit vectors (B, K * D)."""
        return self.pool(feature_map.flatten(2).mT)

    def aggregate(self, features: LocalFeatures) -> Tensor:
        return self.pool(features.descriptors)

    def pool(self, descriptors: Tensor) -> Tensor:
        """(B, N, D) to unit vectors (B, K * D). Zero descriptors, such as padding, count for nothing."""
        with torch.autocast(descriptors.device.type, enabled=False):
            sums, counts = self.sums(descriptors.to(self.centroids.dtype))
            return F.normalize(F.normalize(sums - counts * self.centroids, dim=2).flatten(1), dim=1)


class VLAD(ResidualSum):
    """Each descriptor counts for its nearest word alone (Jégou et al., 2010)."""

    def __init__(self, num_clusters: int, dim: int) -> None:
        super().__init__()
        self.config = {"num_clusters": num_clusters, "dim": dim}
        self.centroids = nn.Buffer(torch.full((num_clusters, dim), math.nan))

    @classmethod
    def fit(cls, descriptors: Tensor, num_clusters: int, seed: int = 0) -> "VLAD":
        layer = cls(num_clusters, descriptors.shape[1])
        layer.centroids = kmeans(unit(descriptors), num_clusters, seed)
        return layer

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        scores = closeness(descriptors * inverse_norms, self.centroids)
        return torch.zeros_like(scores).scatter(2, scores.argmax(2, keepdim=True), 1)


class NetVLAD(ResidualSum):
    """VLAD with the trainable assignment softmax(W x + b) (Arandjelović et al., 2016)."""

    def __init__(self, num_clusters: int = 64, dim: int = 512, bias: bool = True) -> None:
        super().__init__()
        self.config = {"num_clusters": num_clusters, "dim": dim, "bias": bias}
        self.centroids = nn.Parameter(unit(torch.randn(num_clusters, dim)))
        self.weight = nn.Parameter(self.centroids.detach().clone())
        self.bias = nn.Parameter(torch.zeros(num_clusters)) if bias else None

    @torch.no_grad()
    def initialise(
        self, descriptors: Tensor, form: Literal["cosine", "distance"] = "cosine", ratio: float = 100, seed: int = 0
    ) -> None:
        """Start from k-means on descriptors (N, D), so sharp that the best word outweighs the next `ratio` times.

        `cosine` is the form behind the authors' results. `distance` is the paper's equation, with a bias.
        """
        x = unit(descriptors.cpu())
        centroids = kmeans(x, len(self.centroids), seed)
        if form == "cosine":
            weight, bias = unit(centroids), torch.zeros(len(centroids))
        elif self.bias is None:
            raise ValueError("The distance form needs a layer with bias=True.")
        else:
            weight, bias = 2 * centroids, -centroids.square().sum(1)
        best, second = F.linear(x, weight, bias).topk(2).values.T
        alpha = math.log(ratio) / (best - second).mean().clamp_min(1e-6)
        self.centroids.copy_(centroids)
        self.weight.copy_(alpha * weight)
        if self.bias is not None:
            self.bias.copy_(alpha * bias)

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        return _soft_assign(descriptors, inverse_norms, self.weight, self.bias)[0]

    def sums(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _SoftSums.apply(x, self.weight, self.bias) if x.requires_grad else super().sums(x)


def _soft_assign(x: Tensor, inverse_norms: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The assignments (B, N, K), and their logits before the bias."""
    scores = x @ weight.T.expand(x.shape[0], -1, -1) * inverse_norms
    return (scores if bias is None else scores + bias).softmax(2), scores


class _SoftSums(torch.autograd.Function):
    """`NetVLAD.sums` with the gradient for x written in one pass. Autograd makes three of that size, and adds them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        inverse_norms = _inverse_norms(x)
        assignments, scores = _soft_assign(x, inverse_norms, weight, bias)
        ctx.save_for_backward(x, weight, inverse_norms, assignments, scores)
        return _word_sums(assignments, x, inverse_norms)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_counts: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight, inverse_norms, assignments, scores = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            pulls = x @ d_sums.mT * inverse_norms
            d_assignments = pulls + inverse_norms.sign() * d_counts.mT
            d_scores = assignments * (d_assignments - (assignments * d_assignments).sum(2, keepdim=True))
            shares = torch.cat([assignments, d_scores], 2) * inverse_norms
            d_x = torch.bmm(shares, torch.cat([d_sums, weight.expand_as(d_sums)], 1), out=torch.empty_like(x))
            # Normalising removes the part of the gradient that lies along x.
            along = (assignments * pulls + d_scores * scores).sum(2, keepdim=True)
            d_x.addcmul_(x, along * inverse_norms.square(), value=-1)
            d_weight = (shares[..., len(weight) :].mT @ x).sum(0)
        return d_x, d_weight, d_scores.sum((0, 1)) if ctx.needs_input_grad[2] else None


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
        x = unit(descriptors.cpu())
        vocabulary = Vocabulary.fit(x, words, seed, flat)
        layer = cls(vocabulary.sizes, x.shape[1], **options)
        layer.vocabulary = vocabulary
        if layer.projection is not None:
            # The leading principal directions, turned at random so that the bits share the variance.
            directions = torch.linalg.eigh(torch.cov(x[:: len(x) // 50_000 + 1].T, correction=0)).eigenvectors
            turn = torch.randn(SIGNATURE_BITS, SIGNATURE_BITS, generator=torch.Generator().manual_seed(seed))
            layer.projection = directions[:, -SIGNATURE_BITS:] @ torch.linalg.qr(turn).Q
        return layer

    def aggregate(self, features: LocalFeatures, query: bool = False) -> list[Bag]:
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
            signatures = np.packbits((residuals > 1e-6).cpu().numpy()).view(np.uint64)
        return Bag(words.int().cpu().numpy(), counts.float().cpu().numpy(), signatures)
