"""PCA whitening that suits small training sets as well as large ones."""

import torch
from torch import Tensor, nn

from netvlad.aggregation import unit

MAX_SAMPLES = 10_000
LARGE_SET_DIM = 4096
DAMPED_DIRECTIONS = 1024
PARTNER_SHARE = 0.7  # at 0, fitted places score lower than new ones, and at 1 higher


class Whitening(nn.Module):
    """Centres descriptors, rescales some leading principal directions, and normalises them again.

    With `project`, those directions are the output. Without, the rest of each descriptor passes through:
    a few thousand images span little of the space, and what tells new places apart lies mostly outside it.
    """

    def __init__(self, dim: int, rank: int, project: bool) -> None:
        super().__init__()
        self.config = {"dim": dim, "rank": rank, "project": project}
        self.project = project
        self.output_dim = rank if project else dim
        self.mean: Tensor = nn.Buffer(torch.zeros(dim))
        self.directions: Tensor = nn.Buffer(torch.empty(rank, dim))
        self.scales: Tensor = nn.Buffer(torch.ones(rank))
        self.bias: Tensor = nn.Buffer(torch.zeros(rank))  # imported weights have this in place of a mean

    @classmethod
    def fit(
        cls, descriptors: Tensor, dim: int | None = None, shrinkage: float = 1.0, same_place: Tensor | None = None
    ) -> "Whitening":
        """Fit on up to `MAX_SAMPLES` descriptors (n, d), and project to `dim` or to as many directions as they span.

        With no `dim`, sets of `MAX_SAMPLES` project to 4,096 and smaller ones keep every dimension.
        `shrinkage` times the mean eigenvalue is added to each one; 0 is full whitening.
        `same_place` (n, n) marks the images that may show one place; by default any two may.
        """
        if dim is None and len(descriptors) >= MAX_SAMPLES:
            dim = LARGE_SET_DIM
        mean = descriptors.mean(0)
        x = descriptors - mean
        gram = x @ x.T  # n x n gives the directions of the d x d covariance, for less
        contrasts = None if dim else _contrasts(gram, same_place)
        squares, vectors = torch.linalg.eigh(gram if contrasts is None else contrasts @ gram @ contrasts.T)
        spanned = int((squares > (1e-6 * squares[-1]).clamp_min(1e-10)).sum())
        rank = min(dim or DAMPED_DIRECTIONS, spanned)
        leading = squares.flip(0)[:rank]
        weights = (vectors.flip(1)[:, :rank] / leading.sqrt()).T
        layer = cls(x.shape[1], rank, project=dim is not None and rank > 0)
        layer.directions = (weights if contrasts is None else weights @ contrasts) @ x
        layer.mean = mean if rank else torch.zeros_like(mean)
        scales = ((leading + shrinkage * squares.sum() / min(len(squares), x.shape[1])) / len(x) + 1e-9).rsqrt()
        layer.scales = scales if layer.project else scales / scales[-1:]
        return layer.to(x.device)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Unit vectors (B, d) to unit vectors (B, output_dim). An image with no features stays zero."""
        x = descriptors - self.mean
        parts = x @ self.directions.T + self.bias
        whitened = parts * self.scales if self.project else x + (parts * (self.scales - 1)) @ self.directions
        return unit(whitened) * (descriptors.abs().amax(1, keepdim=True) > 0)


def _contrasts(gram: Tensor, same_place: Tensor | None) -> Tensor:
    """(m, n): each image that has a partner, less most of the likest one.

    What is left is how views of one place differ. Damping the images' own directions would erase the very
    places that the whitening was fitted on, and they would then lose to any other in a map.
    """
    own = torch.eye(len(gram), device=gram.device)
    allowed = own == 0 if same_place is None or not same_place.any() else same_place.to(gram.device)
    partners = gram.masked_fill(~allowed, -torch.inf).argmax(1)
    return (own - PARTNER_SHARE * own[partners])[allowed.any(1)]


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [index * count // taken for index in range(taken)]
