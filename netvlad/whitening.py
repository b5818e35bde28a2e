"""PCA whitening that suits small training sets as well as large ones."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from netvlad.aggregation import unit
from netvlad.work import progress

MAX_SAMPLES = 10_000
LARGE_SET_DIM = 4096
DAMPED_DIRECTIONS = 1024
PARTNER_SHARE = 0.7  # at 0, fitted places score lower than new ones, and at 1 higher
BLOCK_BYTES = 2**27


class Rows(Protocol):
    """Descriptors (n, d) that can be sliced: a tensor, an array or a store on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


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
        cls,
        descriptors: Rows,
        dim: int | None = None,
        shrinkage: float = 1.0,
        same_place: Tensor | None = None,
        device: torch.device | None = None,
    ) -> "Whitening":
        """Fit on up to `MAX_SAMPLES` descriptors (n, d), and project to `dim` or to as many directions as they span.

        With no `dim`, sets of `MAX_SAMPLES` project to 4,096 and smaller ones keep every dimension.
        `shrinkage` times the mean eigenvalue is added to each one; 0 is full whitening.
        `same_place` (n, n) marks the images that may show one place; by default any two may.
        The descriptors go to `device` a block at a time, so they can stay on disk.
        """
        x, dim = _Centred(descriptors, device), _projected_dim(len(descriptors), dim)
        squares, weights = _principal_directions(x.gram(), dim, same_place)
        rank, leading = len(weights), squares[: len(weights)]
        layer = cls(len(x.mean), rank, project=dim is not None and rank > 0)
        layer.directions = x.combine(weights)
        layer.mean = x.mean if rank else torch.zeros_like(x.mean)
        mean_square = squares.sum() / min(len(squares), len(x.mean))
        scales = ((leading + shrinkage * mean_square) / len(descriptors) + 1e-9).rsqrt()
        layer.scales = scales if layer.project else scales / scales[-1:]
        return layer.to(x.mean.device)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Unit vectors (B, d) to unit vectors (B, output_dim). An image with no features stays zero."""
        x = descriptors - self.mean
        parts = x @ self.directions.T + self.bias
        whitened = parts * self.scales if self.project else x + (parts * (self.scales - 1)) @ self.directions
        return unit(whitened) * (descriptors.abs().amax(1, keepdim=True) > 0)


class Footprint(NamedTuple):
    """What `Whitening.fit` will take and give."""

    peak_bytes: int
    layer_bytes: int
    output_dim: int


def footprint(count: int, width: int, dim: int | None) -> Footprint:
    """For `count` descriptors of `width` numbers."""
    dim = _projected_dim(count, dim)
    rank = min(dim or DAMPED_DIRECTIONS, count, width)
    squares = 4 if dim else 6  # matrices (n, n): the Gram matrix, its eigenvectors, the solver's two, and contrasts
    layer, blocks = 4 * rank * width, 3 * min(BLOCK_BYTES, 4 * count * width)
    return Footprint(max(4 * squares * count**2, layer + 4 * rank * count + blocks), layer, rank if dim else width)


def _projected_dim(count: int, dim: int | None) -> int | None:
    return LARGE_SET_DIM if dim is None and count >= MAX_SAMPLES else dim


class _Centred:
    """The matrix X (n, d) of descriptors less their mean, never whole in memory."""

    def __init__(self, descriptors: Rows, device: torch.device | None) -> None:
        self.descriptors, self.device, self.count = descriptors, device, len(descriptors)
        step = max(BLOCK_BYTES // self._read(slice(1)).nbytes, 1)
        self.blocks = [slice(start, start + step) for start in range(0, self.count, step)]
        self.mean = torch.stack([self._read(rows).sum(0) for rows in self.blocks]).sum(0) / self.count

    def _read(self, rows: slice) -> Tensor:
        return torch.as_tensor(self.descriptors[rows]).to(self.device)

    def __getitem__(self, rows: slice) -> Tensor:
        return self._read(rows) - self.mean

    def gram(self) -> Tensor:
        """X X^T (n, n), which gives the directions of the covariance (d, d) for less."""
        gram = self.mean.new_empty(self.count, self.count)
        with progress("Whitening", len(self.blocks), "block") as bar:
            for number, rows in enumerate(self.blocks):
                block = self[rows]
                gram[rows, rows] = block @ block.T
                for columns in self.blocks[:number]:
                    products = block @ self[columns].T
                    gram[rows, columns], gram[columns, rows] = products, products.T
                bar.update()
        return gram

    def combine(self, weights: Tensor) -> Tensor:
        """`weights` (r, n) times X."""
        sums = self.mean.new_zeros(len(weights), len(self.mean))
        for rows in self.blocks:
            sums.addmm_(weights[:, rows], self[rows])
        return sums


def _principal_directions(gram: Tensor, dim: int | None, same_place: Tensor | None) -> tuple[Tensor, Tensor]:
    """All eigenvalues, largest first, and the weights (r, n) that make the leading unit directions out of X."""
    contrasts = None if dim else _contrasts(gram, same_place)
    squares, vectors = torch.linalg.eigh(gram if contrasts is None else contrasts @ gram @ contrasts.T)
    squares = squares.flip(0)
    spanned = int((squares > (1e-6 * squares[0]).clamp_min(1e-10)).sum())
    rank = min(dim or DAMPED_DIRECTIONS, spanned)
    weights = (vectors.flip(1)[:, :rank] / squares[:rank].sqrt()).T
    return squares, weights if contrasts is None else weights @ contrasts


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
