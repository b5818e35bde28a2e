"""PCA whitening that suits small training sets as well as large ones."""

import torch
from torch import Tensor, nn

from netvlad.aggregation import unit

MAX_SAMPLES = 10_000
LARGE_SET_DIM = 4096
DAMPED_DIRECTIONS = 1024


class Whitening(nn.Module):
    """Centres descriptors, rescales their leading principal directions, and normalises them again.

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
    def fit(cls, descriptors: Tensor, dim: int | None = None, shrinkage: float = 1.0) -> "Whitening":
        """Fit on descriptors (n, d) and project to `dim`, or to as many directions as they span.

        With no `dim`, sets of `MAX_SAMPLES` project to 4,096 and smaller ones keep every dimension.
        `shrinkage` times the mean eigenvalue is added to each one; 0 is full whitening.
        """
        if dim is None and len(descriptors) >= MAX_SAMPLES:
            dim = LARGE_SET_DIM
        x = descriptors[spread(len(descriptors), MAX_SAMPLES)].float()
        mean = x.mean(0)
        x -= mean
        few = len(x) < x.shape[1]  # then the n x n Gram matrix gives the same directions for less
        squares, vectors = torch.linalg.eigh(x @ x.T if few else x.T @ x)
        spanned = int((squares > (1e-6 * squares[-1]).clamp_min(1e-10)).sum())
        rank = min(dim or DAMPED_DIRECTIONS, spanned)
        leading, vectors = squares.flip(0)[:rank], vectors.flip(1)[:, :rank]
        layer = cls(x.shape[1], rank, project=dim is not None and rank > 0)
        layer.directions = (vectors / leading.sqrt()).T @ x if few else vectors.T.contiguous()
        layer.mean = mean if rank else torch.zeros_like(mean)
        scales = ((leading + shrinkage * squares.mean()) / len(x) + 1e-9).rsqrt()
        layer.scales = scales if layer.project else scales / scales[-1:]
        return layer.to(x.device)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Unit vectors (B, d) to unit vectors (B, output_dim). An image with no features stays zero."""
        x = descriptors - self.mean
        parts = x @ self.directions.T + self.bias
        whitened = parts * self.scales if self.project else x + (parts * (self.scales - 1)) @ self.directions
        return unit(whitened) * (descriptors.abs().amax(1, keepdim=True) > 0)


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [index * count // taken for index in range(taken)]
