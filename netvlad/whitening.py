"""PCA whitening that suits small training sets as well as large ones.

Shapes: n sampled descriptors of d dimensions, r principal directions, m images that have a partner.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from netvlad.aggregation import ResidualSum, unit
from netvlad.work import progress

MAX_SAMPLES = 10_000  # the eigenvectors of their Gram matrix (n, n) take time that grows with the cube
LARGE_SET_DIM = 4096  # as in the NetVLAD paper
DAMPED_DIRECTIONS = 1024  # of a set too small to project on, unless a rank is asked for
COMPACT_RANK = 256  # as good as 1,024 directions once the rest has a scale of its own, in a quarter of the room
PARTNER_SHARE = 0.7  # at 0, fitted places score lower than new ones, and at 1 higher
WORD_POWER = -0.25  # of the variances: half of a whitening, which did better than none and than all of it
BLOCK_BYTES = 2**27  # of descriptors that are in memory at once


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
        rank: int | None = None,
    ) -> "Whitening":
        """Fit on up to `MAX_SAMPLES` descriptors (n, d), and project to `dim` or to as many directions as they span.

        With `rank` in place of `dim`, it keeps every dimension and damps that many directions, or a quarter of d.
        With neither, sets of `MAX_SAMPLES` project to 4,096, and smaller ones damp 1,024 directions.
        `shrinkage` times the mean eigenvalue is added to each one; 0 is full whitening.
        `same_place` (n, n) marks the images that may show one place; by default any two may.
        The descriptors go to `device` a block at a time, so they can stay on disk.
        """
        x = _Centred(descriptors, device)
        width = len(x.mean)
        dim = _projected_dim(len(descriptors), dim, rank)
        most = _most_directions(width, dim, rank)
        gram = x.gram()
        contrasts = _contrasts(gram, same_place) if dim is None else None
        eigenvalues, weights = _principal_directions(gram, most, contrasts)
        del gram, contrasts  # each is as large as the directions that come next
        kept = len(weights)
        layer = cls(width, kept, project=dim is not None and kept > 0)
        layer.directions = x.combine(weights)
        layer.mean = x.mean if kept else torch.zeros_like(x.mean)
        mean_eigenvalue = eigenvalues.sum() / min(len(eigenvalues), width)

        def inverse_deviation(eigenvalue: Tensor) -> Tensor:
            variance = (eigenvalue + shrinkage * mean_eigenvalue) / len(descriptors)
            return (variance + 1e-9).rsqrt()

        layer.scales = inverse_deviation(eigenvalues[:kept])
        if rank and not layer.project:
            # As in probabilistic PCA, the directions that pass through share the variance that is left.
            layer.scales /= inverse_deviation(eigenvalues[kept:].clamp_min(0).sum() / (width - kept))
        elif not layer.project:  # they are scaled as the weakest of the damped ones
            layer.scales /= layer.scales[-1:].clone()
        return layer.to(x.mean.device)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Unit vectors (B, d) to unit vectors (B, output_dim). An image with no features stays zero."""
        x = descriptors - self.mean
        coordinates = x @ self.directions.T + self.bias
        has_features = descriptors.abs().amax(1, keepdim=True) > 0
        if self.project:
            return unit(coordinates * self.scales) * has_features
        return unit(x + (coordinates * (self.scales - 1)) @ self.directions) * has_features


@torch.no_grad()
def whiten_words(layer: ResidualSum, descriptors: Rows, same_place: Tensor | None = None) -> Rows:
    """Change each word's projection so that it damps the channels in which views of one place differ.

    `descriptors` (n, d) are the layer's. Returns them as it gives them from now on. A word has few channels, so a
    small set estimates its whole covariance, and this reaches what a `Whitening` of low rank passes through.
    """
    assert layer.projection is not None
    x = _Centred(descriptors, layer.projection.device)
    differences = x.combine(_contrasts(x.gram(), same_place))  # (m, d)
    contrasts = layer.split_words(differences).flatten(0, 1)  # (m * sides, K, C)
    scatter = torch.einsum("nkc,nke->kce", contrasts, contrasts)
    variances, directions = torch.linalg.eigh(scatter)
    relative = variances.clamp_min(0) / variances.mean(1, keepdim=True).clamp_min(1e-12)
    floor = contrasts.shape[2] / max(len(contrasts), 1)  # few samples understate the smallest variances
    matrices = directions * (relative + floor).pow(WORD_POWER)[:, None] @ directions.mT
    layer.projection.copy_(layer.projection @ matrices)
    return _WordsWhitened(descriptors, layer, matrices)


@dataclass
class _WordsWhitened:
    """`descriptors` with each word multiplied by its matrix, computed as they are read."""

    descriptors: Rows
    layer: ResidualSum
    matrices: Tensor  # (K, C, C)

    def __len__(self) -> int:
        return len(self.descriptors)

    def __getitem__(self, rows: slice) -> Tensor:
        words = self.layer.split_words(torch.as_tensor(self.descriptors[rows]).to(self.matrices.device))
        whitened = unit(torch.einsum("nskc,kce->nske", words, self.matrices))
        return unit(whitened.flatten(1)[:, : self.layer.output_dim])


class Footprint(NamedTuple):
    """What `Whitening.fit` will take and give."""

    peak_bytes: int
    layer_bytes: int
    output_dim: int


def footprint(count: int, width: int, dim: int | None, rank: int | None = None) -> Footprint:
    """What `Whitening.fit` takes and gives with that `dim` and `rank`, for `count` descriptors of `width` numbers."""
    dim = _projected_dim(count, dim, rank)
    rank = min(_most_directions(width, dim, rank), count, width)
    matrices = 4 if dim else 6  # of (n, n): the Gram matrix, its eigenvectors, the solver's two, and contrasts
    while_solving = 4 * matrices * count**2
    layer_bytes = 4 * rank * width
    while_combining = layer_bytes + 4 * rank * count + 3 * min(BLOCK_BYTES, 4 * count * width)
    return Footprint(max(while_solving, while_combining), layer_bytes, rank if dim else width)


def _projected_dim(count: int, dim: int | None, rank: int | None) -> int | None:
    """The size to project to, or None to keep every dimension."""
    if dim is None and rank is None and count >= MAX_SAMPLES:
        return LARGE_SET_DIM
    return dim


def _most_directions(width: int, dim: int | None, rank: int | None) -> int:
    if dim:
        return dim
    return min(rank, width // 4) if rank else DAMPED_DIRECTIONS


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


def _principal_directions(gram: Tensor, most: int, contrasts: Tensor | None) -> tuple[Tensor, Tensor]:
    """All eigenvalues, largest first, and the weights (r, n) that make the leading unit directions out of X.

    They are those of X, or of `contrasts` (m, n) times X. If X X^T v = e v, then X^T v / sqrt(e) is such a direction.
    """
    if contrasts is not None:
        gram = contrasts @ gram @ contrasts.T
    eigenvalues, vectors = torch.linalg.eigh(gram)
    eigenvalues = eigenvalues.flip(0)
    rounding_error = (1e-6 * eigenvalues[0]).clamp_min(1e-10)
    rank = min(most, int((eigenvalues > rounding_error).sum()))
    weights = (vectors.flip(1)[:, :rank] / eigenvalues[:rank].sqrt()).T
    if contrasts is not None:
        weights = weights @ contrasts
    return eigenvalues, weights


def _contrasts(gram: Tensor, same_place: Tensor | None) -> Tensor:
    """(m, n): each image that has a partner, less most of the likest one.

    What is left is how views of one place differ. Damping the images' own directions would erase the very
    places that the whitening was fitted on, and they would then lose to any other in a map.
    """
    own = torch.eye(len(gram), device=gram.device)
    allowed = own == 0  # any other image
    if same_place is not None and same_place.any():
        allowed = same_place.to(gram.device)
    partners = gram.masked_fill(~allowed, -torch.inf).argmax(1)
    return (own - PARTNER_SHARE * own[partners])[allowed.any(1)]
