"""VLAD and NetVLAD: assign local descriptors to words, then sum the residuals of each word.

Shapes: B images, N descriptors an image, D channels, K words, C channels of a projected word.
"""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.aggregation.base import Aggregator, ParameterGroup, unit
from netvlad.aggregation.sums import (
    SoftSums,
    burstiness,
    by_side,
    centre_on_image,
    inverse_norms_of,
    soft_assign,
    word_sums,
)
from netvlad.errors import InputError
from netvlad.features.local import LocalFeatures, cell_centres
from netvlad.vocabulary import closeness, kmeans

SIDE_SHARPNESS = 8  # a quarter of the width from the middle, 88% goes to the nearer side; stored models rely on it
MIN_CHANNELS = 32  # of a word: in a descriptor of a given size, more words with fewer channels than this lose recall
PCA_DESCRIPTORS = 4000  # of a word: five times its share of a usual sample, which covers the soft assignment's tail
PRIOR_DESCRIPTORS = 8  # the weight of all descriptors' covariance in a word's PCA, for words with very few of their own
PROJECTION_RATE = 0.3  # times the layer's learning rate

# `VLAD.fit_centred`. Chosen on london's validation split, with words from all of the map and from three photos of it.
CHANNEL_POWER = -0.25  # of the variances: half of a whitening, since few photos misjudge the small ones
CHANNEL_SHRINKAGE = 0.1  # of the mean variance, added to each
WORD_POWER = 0.5  # at 0, a word that one stray feature fell into counts as much as a whole facade


class ResidualSum(Aggregator):
    """V[k] = sum_i a_k(x_i) (x_i - c_k) over unit descriptors x, normalised by word and then as a whole.

    With `sides`, each word has one sum for the left of the image and one for the right, which blend in the middle.
    With a `projection`, word k sums P_k^T (x_i - c_k), of C channels. P_k is linear, so it is applied to the sum.
    """

    centroids: Tensor  # (K, D)
    projection: Tensor | None  # (K, D, C)
    sides = False
    word_power = 0.0  # each word's length is raised to this power; 0 is intra-normalisation

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("projection", None)

    def prepare(self, descriptors: Tensor) -> Tensor:
        """Descriptors (B, N, D) in the space of the words, at any length."""
        return descriptors

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        """Assignments (B, N, K) of the unit descriptors `descriptors * inverse_norms`."""
        raise NotImplementedError

    def sums(self, x: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor]:
        """`word_sums` of descriptors (B, N, D), for each side if their shares in the `sides` (B, N, 2) are given."""
        inverse_norms = inverse_norms_of(x)
        return word_sums(by_side(self.assign(x, inverse_norms), sides), x, inverse_norms)

    def forward(self, features: LocalFeatures | Tensor) -> Tensor:
        """Local features, or a feature map (B, D, H, W), to unit vectors (B, output_dim)."""
        if isinstance(features, Tensor):
            positions = cell_centres(features.shape[2], features.shape[3], features.device)
            features = LocalFeatures(features.flatten(2).mT, positions)
        return self.aggregate(features)

    def aggregate(self, features: LocalFeatures) -> Tensor:
        """Unit vectors (B, output_dim), ordered by side, word and channel. Zero descriptors count for nothing."""
        x, centroids, sides = features.descriptors.to(self.centroids.dtype), self.centroids, None
        with torch.autocast(x.device.type, enabled=False):
            if self.sides:
                right = (SIDE_SHARPNESS * (features.positions[..., :1].to(x.dtype) - 0.5)).sigmoid()
                centroids, sides = centroids.repeat(2, 1), torch.cat([1 - right, right], 2)
            sums, counts = self.sums(self.prepare(x), sides)
            residuals = sums - counts * centroids
            if self.projection is not None:
                by_word = residuals.reshape(-1, *self.centroids.shape).transpose(0, 1)  # (K, B * sides, D)
                residuals = (by_word @ self.projection).transpose(0, 1).reshape(x.shape[0], len(centroids), -1)
            words = F.normalize(residuals, dim=2)
            if self.word_power:
                words = words * torch.linalg.vector_norm(residuals, dim=2, keepdim=True).pow(self.word_power)
            # Cutting the last channels off allows any size, and not only multiples of the number of sums.
            return F.normalize(words.flatten(1)[:, : self.output_dim], dim=1)

    @property
    def sum_count(self) -> int:
        """How many sums a descriptor holds: one for each word and side."""
        return len(self.centroids) * (2 if self.sides else 1)

    def split_words(self, vectors: Tensor) -> Tensor:
        """This layer's descriptors (n, output_dim) as (n, sides, K, C), with zeros for channels that were cut off."""
        padded = F.pad(vectors, (0, -self.output_dim % self.sum_count))
        words, channels = len(self.centroids), padded.shape[1] // self.sum_count
        return padded.reshape(len(vectors), self.sum_count // words, words, channels)

    def _set_size(self, output_dim: int | None) -> Tensor | None:
        """Set `output_dim`. Returns a projection (K, D, C) that keeps each word's first channels, if one is needed."""
        words, dim = self.centroids.shape
        whole = self.sum_count * dim
        self.output_dim = whole if output_dim is None else output_dim
        if not 1 <= self.output_dim <= whole:
            raise InputError(
                f"{words} clusters of {dim} channels give at most {whole:,} dimensions, not {self.output_dim:,}. "
                "Use more clusters, or a smaller size."
            )
        if self.output_dim == whole:
            return None
        return torch.eye(dim, math.ceil(self.output_dim / self.sum_count)).repeat(words, 1, 1)

    @torch.no_grad()
    def fit_projection(self, descriptors: Tensor) -> None:
        """Set each word's projection to the principal directions of its residuals among descriptors (N, D)."""
        if self.projection is None:
            return
        x = unit(descriptors.to(self.centroids.device)).to(self.centroids.dtype)
        assignments = self.assign(x[None], x.new_ones(1))[0]
        prior = PRIOR_DESCRIPTORS * torch.cov(x.T, correction=0)
        for word, centroid in enumerate(self.centroids):
            shares, members = assignments[:, word].topk(min(len(x), PCA_DESCRIPTORS))
            residuals = x[members] - centroid
            scatter = (shares[:, None] * residuals).T @ residuals + prior
            self.projection[word] = leading_eigenvectors(scatter, self.projection.shape[2])


def leading_eigenvectors(matrix: Tensor, count: int) -> Tensor:
    """(..., D, count): those of the largest eigenvalues of symmetric matrices (..., D, D), largest first."""
    return torch.linalg.eigh(matrix).eigenvectors[..., -count:].flip(-1)


def clusters_for(output_dim: int, sides: bool) -> int:
    """The most words that suit a descriptor of that size."""
    return max(output_dim // (MIN_CHANNELS * (2 if sides else 1)), 2)


class VLAD(ResidualSum):
    """Each descriptor counts for its nearest word alone (Jégou et al., 2010).

    An `output_dim` below the full size cuts each word's channels by a projection of its own. The other options make
    the most of a backbone that was never trained on places, and `fit_centred` sets them all:

    - `sides`: each word has a sum for the left of the image and one for the right.
    - `centred`: descriptors lose their image's mean, which holds the camera and the light, and are then whitened.
    - `damp_bursts`: a descriptor counts for less the more of its image looks like it, as sky and road do.
    - `word_power`: each sum's length is raised to this power. At 0 they all have length 1.
    """

    def __init__(
        self,
        num_clusters: int,
        dim: int,
        output_dim: int | None = None,
        *,
        sides: bool = False,
        centred: bool = False,
        damp_bursts: bool = False,
        word_power: float = 0,
    ) -> None:
        super().__init__()
        self.sides, self.damp_bursts, self.word_power = sides, damp_bursts, word_power
        self.centroids = nn.Buffer(torch.full((num_clusters, dim), math.nan))
        self.channel_whitening = nn.Buffer(torch.eye(dim)) if centred else None
        self.projection = self._set_size(output_dim)
        if type(self) is VLAD:  # the config is part of the fingerprint, so it has only what changes an embedding
            options = {"sides": sides, "centred": centred, "damp_bursts": damp_bursts, "word_power": word_power}
            self.config = {"num_clusters": num_clusters, "dim": dim}
            self.config |= {name: value for name, value in options.items() if value}
            if self.projection is not None:
                self.config["output_dim"] = output_dim

    @classmethod
    def fit(cls, descriptors: Tensor, num_clusters: int, seed: int = 0, output_dim: int | None = None) -> "VLAD":
        """Plain VLAD, from k-means on descriptors (N, D). Each word's projection is a PCA of its residuals."""
        layer = cls(num_clusters, descriptors.shape[1], output_dim)
        layer.centroids = kmeans(unit(descriptors), num_clusters, seed)
        layer.fit_projection(descriptors)
        return layer

    @classmethod
    def fit_centred(
        cls, descriptors: Tensor, num_clusters: int, seed: int = 0, output_dim: int | None = None
    ) -> "VLAD":
        """VLAD with every option, from unit descriptors (N, D) that have each lost the mean of their own image.

        The sample may be a few photos, so little is learned from it. Each word's projection is random, where a PCA
        would keep only what varies there. It leaves out the word's own direction, in which a word that suits later
        images badly would give all their residuals one offset.
        """
        options: dict[str, Any] = {"sides": True, "centred": True, "damp_bursts": True, "word_power": WORD_POWER}
        layer = cls(num_clusters, descriptors.shape[1], output_dim, **options)
        variances, directions = torch.linalg.eigh(torch.cov(descriptors.T, correction=0))
        layer.channel_whitening = directions * (variances / variances.mean() + CHANNEL_SHRINKAGE).pow(CHANNEL_POWER)
        layer.centroids = kmeans(unit(descriptors @ layer.channel_whitening), num_clusters, seed)
        if layer.projection is not None:
            drawn = torch.randn(layer.projection.shape, generator=torch.Generator().manual_seed(seed))
            bases = torch.linalg.qr(torch.cat([layer.centroids[..., None], drawn], 2)).Q  # the word comes first
            layer.projection = bases[..., -drawn.shape[2] :].contiguous()
        return layer

    def prepare(self, descriptors: Tensor) -> Tensor:
        """Descriptors (B, N, D) as they are, or centred and whitened."""
        if self.channel_whitening is None:
            return descriptors
        return centre_on_image(descriptors) @ self.channel_whitening

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        """(B, N, K): 1 for the nearest word, or less in a burst, and 0 for the others."""
        x = descriptors * inverse_norms
        scores = closeness(x, self.centroids)
        assignments = torch.zeros_like(scores).scatter(2, scores.argmax(2, keepdim=True), 1)
        return assignments / burstiness(x) if self.damp_bursts else assignments


class NetVLAD(ResidualSum):
    """VLAD with the trainable assignment softmax(W x + b) (Arandjelović et al., 2016).

    `initialise` starts it from k-means, so sharp that a descriptor's best word outweighs the next `init_ratio` times.
    `init="cosine"` is the form behind the authors' results. `distance` is the paper's equation, with a bias.
    An `output_dim` below the full size gives each word a trained projection, which starts from a PCA of its residuals.
    """

    def __init__(
        self,
        num_clusters: int = 64,
        dim: int = 512,
        bias: bool = True,
        sides: bool = False,
        init: Literal["cosine", "distance"] = "cosine",
        init_ratio: float = 100,
        output_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.init, self.init_ratio = init, init_ratio
        self.sides = sides
        self.centroids = nn.Parameter(unit(torch.randn(num_clusters, dim)))
        self.weight = nn.Parameter(self.centroids.detach().clone())
        self.bias = nn.Parameter(torch.zeros(num_clusters)) if bias else None
        projection = self._set_size(output_dim)
        self.projection = None if projection is None else nn.Parameter(projection)
        if type(self) is NetVLAD:  # the config is part of the fingerprint, so it has only what changes an embedding
            self.config = {"num_clusters": num_clusters, "dim": dim, "bias": bias}
            if sides:
                self.config["sides"] = True
            if projection is not None:
                self.config["output_dim"] = output_dim

    @torch.no_grad()
    def initialise(self, descriptors: Tensor, seed: int = 0) -> None:
        """Start from k-means on descriptors (N, D)."""
        x = unit(descriptors.cpu())
        centroids = kmeans(x, len(self.centroids), seed)
        if self.init == "cosine":
            weight, bias = unit(centroids), torch.zeros(len(centroids))
        elif self.bias is None:
            raise ValueError("The distance form needs a layer with bias=True.")
        else:
            weight, bias = 2 * centroids, -centroids.square().sum(1)
        best, second = F.linear(x, weight, bias).topk(2).values.T
        alpha = math.log(self.init_ratio) / (best - second).mean().clamp_min(1e-6)
        self.centroids.copy_(centroids)
        self.weight.copy_(alpha * weight)
        if self.bias is not None:
            self.bias.copy_(alpha * bias)
        self.fit_projection(descriptors)

    def parameter_groups(self) -> list[ParameterGroup]:
        """The assignment's weights are alpha times as long as the centroids."""
        alpha = float(self.weight.detach().norm(dim=1).mean())
        assignment = [parameter for parameter in (self.weight, self.bias) if parameter is not None]
        groups = [ParameterGroup([self.centroids]), ParameterGroup(assignment, alpha)]
        if self.projection is not None:
            groups.append(ParameterGroup([self.projection], PROJECTION_RATE))
        return groups

    def assign(self, descriptors: Tensor, inverse_norms: Tensor) -> Tensor:
        """The softmax over the words, (B, N, K)."""
        assignments, _ = soft_assign(descriptors, inverse_norms, self.weight, self.bias)
        return assignments

    def sums(self, x: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same sums, with a faster backward pass where the backbone is trained."""
        if x.requires_grad:
            return SoftSums.apply(x, self.weight, self.bias, sides)
        return super().sums(x, sides)
