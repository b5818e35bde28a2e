"""Cutting a dense model's descriptor down to a size, from unlabelled images.

There are two steps, and a model takes one or both. VLAD and NetVLAD can keep fewer channels of each word. Then a PCA
of the whole descriptor takes the place of the whitening. The second keeps more recall, but its matrix is large.

Shapes: n sampled descriptors of d numbers, K words of C channels.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from netvlad.aggregation import VLAD, NetVLAD, ResidualSum, unit
from netvlad.aggregation.vlad import leading_eigenvectors
from netvlad.errors import InputError
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.fitting import MIN_WHITENED
from netvlad.model import Images, Model, as_list
from netvlad.whitening import COMPACT_RANK, Whitening
from netvlad.work import progress, spread

SAMPLES = 6000  # descriptors that the directions are learned from
WINDOWED_IMAGES = 1000  # with their windows, more images than this add no recall
MOST_WINDOWS = 100  # of one image
WINDOW_SIDES = (0.3, 0.6)  # as shares of the image's: small ones differ more, and large ones are more like a photo
WINDOWS_AT_ONCE = 16
WIDEST_PCA = 8192  # dimensions that go into it: cutting the words to this loses almost nothing
PCA_VALUES = 2**23  # the most in its matrix, which makes 34 MB
PCA_ITERATIONS = 2
PRIOR = 1e-3  # the weight of each dimension's own variance: it only chooses where the sample spans too little


def shrink(model: Model, images: Images, dim: int, seed: int = 0) -> Model:
    """A copy of a dense model whose descriptors have exactly `dim` numbers. `images` are like those it will see.

    A calibration of the confidence was fitted to the full descriptors, so the copy has none.
    """
    if model.is_sparse:
        raise InputError(f"A {model.method} model has no dense descriptor to shrink. Fit it again with fewer words.")
    if not 1 <= dim < model.dim:
        raise InputError(f"The model has {model.dim:,} dimensions, so dim must be 1 to {model.dim - 1:,}, not {dim:,}.")
    images = as_list(images)
    if not images:
        raise InputError("Give at least one image to shrink with.")
    small = copy.deepcopy(model)
    small.notes = replace(model.notes, calibration=None)
    if model.whitening and model.whitening.project:  # its directions are principal ones already, the strongest first
        small.whitening = _first_directions(model.whitening, dim)
        return small

    whole, windows = sample_descriptors(model, images, seed)
    if type(small.aggregation) in (VLAD, NetVLAD) and width_before_pca(dim) < model.dim:
        whole, windows = _cut_words(small, whole, windows, width_before_pca(dim))
    if small.whitening is None and len(whole) >= MIN_WHITENED:
        small.whitening = Whitening.fit(whole[: 2 * WINDOWED_IMAGES], rank=COMPACT_RANK)
    if small.dim > dim:
        small.whitening = fit_pca(small.whitening, whole, windows, dim)
    return small.to(model.device)


def width_before_pca(dim: int) -> int:
    """What the words are cut to on the way to `dim`. That is `dim` itself where a PCA would add little but bytes."""
    width = min(WIDEST_PCA, PCA_VALUES // dim)
    return width if width >= 1.5 * dim else dim


def pca_bytes(width: int, dim: int) -> int:
    """About the most memory that `fit_pca` takes: four copies of the sample, and of the directions."""
    return 4 * 4 * width * (SAMPLES + dim)


@torch.no_grad()
def sample_descriptors(model: Model, images: Images, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Descriptors before whitening, on the CPU: (n, d) of whole images, and (m, d) of random windows in them.

    A window costs no further pass through the backbone, and 50 images with theirs teach a PCA as much as 1,300
    without. Only sums of residuals get windows, since other aggregators may count on a whole grid of features.
    """
    images, windowed = as_list(images), isinstance(model.aggregation, ResidualSum)
    chosen = [images[row] for row in spread(len(images), WINDOWED_IMAGES if windowed else SAMPLES)]
    each = min(SAMPLES // len(chosen) - 1, MOST_WINDOWS) if windowed else 0
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.empty(1 + each, len(chosen), model.aggregation.output_dim)
    for row, image in enumerate(model.features.each(chosen, model.sizing, model.device)):
        vectors[0, row] = model.aggregate_one(image).cpu()
        windows = [window.to(model.device) for window in _windows(image.to("cpu"), each, generator)]
        for start in range(0, each, WINDOWS_AT_ONCE):
            batch = slice(start, start + WINDOWS_AT_ONCE)
            vectors[1:, row][batch] = torch.stack(list(model.aggregate(LocalFeatures.pad(windows[batch])))).cpu()
    if not vectors[0].isfinite().all():
        raise InputError("The model gave values that are not finite. Fit it first, or use precision float32.")
    if not vectors[0].any():
        raise InputError("The images have no local features. Give photos with some detail in them.")
    return vectors[0], vectors[1:].flatten(0, 1)


def _windows(image: ImageFeatures, count: int, generator: torch.Generator) -> Iterator[ImageFeatures]:
    """The features in random windows, with positions from 0 to 1 in each. Half are mirrored, which swaps the sides."""
    least, most = WINDOW_SIDES
    for draw in torch.rand(count, 4, generator=generator):
        side = least + (most - least) * draw[0]
        positions = (image.positions - draw[1:3] * (1 - side)) / side
        inside = ((positions >= 0) & (positions <= 1)).all(1)
        if draw[3] < 0.5:
            positions[:, 0] = 1 - positions[:, 0]
        yield ImageFeatures(image.descriptors[inside], positions[inside])


def _first_directions(whitening: Whitening, dim: int) -> Whitening:
    layer = Whitening(len(whitening.mean), dim, project=True).to(whitening.mean.device)
    state = whitening.state_dict()
    layer.load_state_dict({name: tensor if name == "mean" else tensor[:dim] for name, tensor in state.items()})
    return layer


@torch.no_grad()
def _cut_words(model: Model, whole: Tensor, windows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Make the model's layer give `width` dimensions, with a whitening to match. Returns the samples, cut alike."""
    old = model.aggregation.cpu()
    assert isinstance(old, ResidualSum)
    words, sums = len(old.centroids), old.sum_count
    channels = math.ceil(old.output_dim / sums)

    # Each word's PCA, in blocks of rows that are small beside the sample.
    centre = whole.mean(0)
    scatter = torch.zeros(words, channels, channels)
    for block in (*whole.split(256), *windows.split(256)):
        centred = old.split_words(block - centre)
        scatter += torch.einsum("nskc,nske->kce", centred, centred)
    bases = leading_eigenvectors(scatter, math.ceil(width / sums))

    def project(vectors: Tensor) -> Tensor:
        return torch.cat(
            [torch.einsum("nskc,kce->nske", old.split_words(block), bases) for block in vectors.split(256)]
        )

    def flat(projected: Tensor) -> Tensor:
        return projected.flatten(1)[:, :width]

    layer = type(old)(**old.config | {"output_dim": width})
    layer.load_state_dict(
        old.state_dict() | {"projection": bases if old.projection is None else old.projection @ bases}
    )
    model.aggregation = layer
    if model.whitening:
        old_whitening = model.whitening.cpu()
        length = flat(project(whole[whole.any(1)])).norm(dim=1).mean()  # which the layer's normalisation restores
        mean = flat(project(old_whitening.mean[None]))[0] / length
        model.whitening = _projected_whitening(mean, flat(project(old_whitening.directions)), old_whitening.scales)

    def cut(vectors: Tensor) -> Tensor:
        """As the new layer gives them. A word of length |v|^p, of which a share s is kept, then has (s |v|)^p."""
        projected = project(vectors)
        normalised = unit(projected)
        if power := old.word_power:
            before, after = (x.norm(dim=3, keepdim=True) for x in (old.split_words(vectors), projected))
            normalised *= before ** (1 - power) * after**power
        return unit(flat(normalised))

    return cut(whole), cut(windows)


def _projected_whitening(mean: Tensor, directions: Tensor, scales: Tensor) -> Whitening:
    """The whitening of the same covariance in a smaller space, which `directions` (r, d) have been projected to.

    Scales s on directions U undo the covariance I + U^T (1 / s^2 - 1) U. Carrying that over keeps what the labels of
    the training set taught about how views of one place differ.
    """
    factor = directions * (scales.pow(-2) - 1).clamp_min(0).sqrt()[:, None]
    _, singular, basis = torch.linalg.svd(factor, full_matrices=False)
    rank = min(COMPACT_RANK, len(singular), len(mean) - 1)
    rest = 1 + singular[rank:].square().sum() / (len(mean) - rank)  # the mean variance of what passes through
    layer = Whitening(len(mean), rank, project=False)
    layer.mean, layer.directions = mean, basis[:rank].clone()
    layer.scales = (rest / (1 + singular[:rank].square())).sqrt()
    return layer


@torch.no_grad()
def fit_pca(whitening: Whitening | None, whole: Tensor, windows: Tensor, dim: int) -> Whitening:
    """One projection that does `whitening` and then keeps the `dim` leading principal directions of the samples.

    `whitening` is one that keeps every dimension. Scaling the principal directions again would only add noise.
    """
    width = whole.shape[1]
    before = copy.deepcopy(whitening).cpu() if whitening else Whitening(width, 0, project=False)
    parts = [before(whole)]
    if len(windows):  # they have a mean of their own, which says nothing about photos
        whitened = before(windows)
        parts.append(whitened - whitened.mean(0))
    basis = _leading_subspace(torch.cat(parts), dim).T
    layer = Whitening(width, dim, project=True)
    layer.mean = before.mean
    layer.directions = basis + (basis @ before.directions.T * (before.scales - 1)) @ before.directions
    return layer


def _leading_subspace(x: Tensor, dim: int) -> Tensor:
    """Orthonormal columns (d, dim), the strongest first, by subspace iteration: the covariance (d, d) is never made."""
    squares = x.square().sum(0)
    basis = torch.zeros(len(squares), dim)
    basis[squares.topk(dim).indices, torch.arange(dim)] = 1
    with progress("Principal directions", PCA_ITERATIONS, "pass") as bar:
        for _ in range(PCA_ITERATIONS):
            basis = torch.linalg.qr(x.T @ (x @ basis) + PRIOR * squares[:, None] * basis).Q
            bar.update()
    coordinates = x @ basis
    return basis @ leading_eigenvectors(coordinates.T @ coordinates, dim)
