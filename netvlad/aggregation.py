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

from netvlad.features.local import LocalFeatures, cell_centres
from netvlad.vocabulary import Vocabulary, closeness, kmeans

SIGNATURE_BITS = 64
SIDE_SHARPNESS = 8  # a quarter of the width from the middle, 88% goes to the nearer side; stored models rely on it


def unit(vectors: Tensor) -> Tensor:
    """Float32 rows of length 1. Zero rows stay zero."""
    return F.normalize(vectors.float(), dim=-1)


def _inverse_norms(x: Tensor) -> Tensor:
    """(B, N, 1), or 0 for a zero descriptor. Scaling the small side of each product by these spares a copy of x."""
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    return (norms > 0) / norms.clamp_min(1e-10)


def _by_side(assignments: Tensor, sides: Tensor | None) -> Tensor:
    """(B, N, K) to (B, N, 2 * K), by each descriptor's shares (B, N, 2) in the left and the right side."""
    return assignments if sides is None else (sides[..., None] * assignments[:, :, None]).flatten(2)


def _word_sums(assignments: Tensor, x: Tensor, inverse_norms: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, the sum of its unit descriptors (B, K, D) and their number (B, K, 1)."""
    return (assignments * inverse_norms).mT @ x, assignments.mT @ inverse_norms.sign()


class ResidualSum(nn.Module):
    """V[k] = sum_i a_k(x_i) (x_i - c_k) over unit descriptors x, normalised by word and then as a whole.

    With `sides`, each word has one sum for the left of the image and one for the right, which blend in the middle.
    """

    centroids: Tensor  # (K, D)
    sides = False
    config: dict[str, Any]

    @property
    def output_dim(self) -> int:
        return self.centroids.numel() * (1 + self.sides)

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        """Assignments (B, N, K) of the unit descriptors `descriptors * inverse_norms`."""
        raise NotImplementedError

    def sums(self, x: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor]:
        inverse_norms = _inverse_norms(x)
        return _word_sums(_by_side(self.assign(x, inverse_norms), sides), x, inverse_norms)

    def forward(self, feature_map: Tensor) -> Tensor:
        """(B, D, H, W) to unit vectors (B, K * D), or (B, 2 * K * D) with `sides`."""
        positions = cell_centres(feature_map.shape[2], feature_map.shape[3], feature_map.device)
        return self.aggregate(LocalFeatures(feature_map.flatten(2).mT, positions))

    def aggregate(self, features: LocalFeatures) -> Tensor:
        """Unit vectors (B, output_dim). Zero descriptors, such as padding, count for nothing."""
        x, centroids, sides = features.descriptors.to(self.centroids.dtype), self.centroids, None
        with torch.autocast(x.device.type, enabled=False):
            if self.sides:
                right = (SIDE_SHARPNESS * (features.positions[..., :1].to(x.dtype) - 0.5)).sigmoid()
                centroids, sides = centroids.repeat(2, 1), torch.cat([1 - right, right], 2)
            sums, counts = self.sums(x, sides)
            return F.normalize(F.normalize(sums - counts * centroids, dim=2).flatten(1), dim=1)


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

    def __init__(self, num_clusters: int = 64, dim: int = 512, bias: bool = True, sides: bool = False) -> None:
        super().__init__()
        self.config = {"num_clusters": num_clusters, "dim": dim, "bias": bias}
        self.config |= {"sides": True} if sides else {}  # the config is part of a model's fingerprint
        self.sides = sides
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

    def sums(self, x: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor]:
        return _SoftSums.apply(x, self.weight, self.bias, sides) if x.requires_grad else super().sums(x, sides)


def _soft_assign(x: Tensor, inverse_norms: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The assignments (B, N, K), and their logits before the bias."""
    scores = x @ weight.T.expand(x.shape[0], -1, -1) * inverse_norms
    return (scores if bias is None else scores + bias).softmax(2), scores


class _SoftSums(torch.autograd.Function):
    """`NetVLAD.sums` with the gradient for x written in one pass. Autograd makes three of that size, and adds them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sides: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inverse_norms = _inverse_norms(x)
        assignments, scores = _soft_assign(x, inverse_norms, weight, bias)
        sided = _by_side(assignments, sides)
        ctx.save_for_backward(x, weight, inverse_norms, assignments, sided, scores)
        return _word_sums(sided, x, inverse_norms)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_counts: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight, inverse_norms, assignments, sided, scores = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            pulls = x @ d_sums.mT * inverse_norms
            gains = (sided * (pulls + inverse_norms.sign() * d_counts.mT)).unflatten(2, (-1, len(weight))).sum(2)
            d_scores = gains - assignments * gains.sum(2, keepdim=True)
            shares = torch.cat([sided, d_scores], 2) * inverse_norms
            d_x = torch.bmm(shares, torch.cat([d_sums, weight.expand(len(x), -1, -1)], 1), out=torch.empty_like(x))
            # Normalising removes the part of the gradient that lies along x.
            along = (sided * pulls).sum(2, keepdim=True) + (d_scores * scores).sum(2, keepdim=True)
            d_x.addcmul_(x, along * inverse_norms.square(), value=-1)
            d_weight = (shares[..., -len(weight) :].mT @ x).sum(0)
        return d_x, d_weight, d_scores.sum((0, 1)) if ctx.needs_input_grad[2] else None, None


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
