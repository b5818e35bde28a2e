"""3 x 3 convolutions on a CPU with a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3).

A 4 x 4 tile of the output y comes from the 6 x 6 cells d around it and the filter g (Lavin and Gray, 2016):

    y  = A' [(G g G') * (B' d B)] A
    dg = G' [(A dy A') * (B' d B)] G        summed over the tiles

`'` transposes, and `*` multiplies entry by entry. Summed over channels, each of the 36 entries is a matrix product.
A and G evaluate a polynomial at six points, and B interpolates. These sparse matrices are applied along one axis at a
time by `embedding_bag`, whose weighted sums of rows also cut out the tiles and pad them, in one pass over memory.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

TILE = 4
POINTS = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2  # and infinity. As sparse as the usual 0, 1 and 2, with less rounding

# A block's size, as tiles times channels. Its 36 entries take 144 times as many bytes.
THREAD_BLOCK = 16_384  # for each thread: 2.4 MB, about its share of the cache
MAX_BLOCK = 200_000  # beyond 32 MB, glibc would map fresh pages for each
MIN_BLOCK_TILES = 256  # every block reads all the transformed weights

# Where it wins, as measured with AVX2. AVX-512 speeds up the products more than the transforms, so it needs more
# channels. Other processors have no fast `embedding_bag`.
MIN_CHANNELS = {"AVX2": 64, "AVX512": 128}.get(torch.backends.cpu.get_cpu_capability(), math.inf)
MAX_CHANNELS = 512  # the transformed weights then take 38 MB
MIN_TILES_PER_CHANNEL = 1 / 8  # to repay transforming the weights
MIN_THREAD_WORK = 4096  # tiles times channels, to repay six steps in place of one
MIN_CELLS_PER_TILE = 10  # of 16: the rest hangs over the edge


def _powers(count: int) -> np.ndarray:
    """(6, count): evaluates a polynomial at the points. At infinity that is its leading coefficient."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


A, G, BT = _powers(TILE), _powers(3), np.linalg.inv(_powers(TILE + 2)).T.round(12)
GG = np.kron(G, G).astype(np.float32)  # (36, 9): both axes at once


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` can stand in for `F.conv2d`, and beats it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # an exported graph keeps its plain convolutions
        return False
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    batch, channels, height, width = x.shape
    tiles = batch * _tiles(height) * _tiles(width)
    return (
        weight.shape[1:] == (channels, 3, 3)
        and all(MIN_CHANNELS <= count <= MAX_CHANNELS for count in weight.shape[:2])
        and tiles >= MIN_TILES_PER_CHANNEL * channels
        and tiles * channels >= MIN_THREAD_WORK * torch.get_num_threads()
        and batch * height * width >= MIN_CELLS_PER_TILE * tiles
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.conv2d` of x (B, C, H, W) with weight (K, C, 3, 3) and a padding of 1. The result is channels last."""
    return _Convolution.apply(x, weight, bias)


class _Convolution(torch.autograd.Function):
    """It keeps only the input for the backward pass, as `F.conv2d` does. The tiles would take 2.25 times as much."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _output(x, weight, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        dx = dweight = dbias = None
        if needs_x:  # a convolution of dy with the filters turned by 180 degrees, inputs and outputs swapped
            dx = convolve(dy, weight.flip(2, 3).transpose(0, 1), dy.new_zeros(x.shape[1]))
        if needs_weight:  # a gradient that will itself be differentiated has to come from torch
            dweight = _plain_weight_gradient(x, dy) if torch.is_grad_enabled() else _weight_gradient(x, dy)
        if needs_bias:
            dbias = dy.permute(0, 2, 3, 1).sum((0, 1, 2))
        return dx, dweight, dbias


def _output(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The forward pass: y = A' [(G g G') * (B' d B)] A, plus the bias."""
    batch, channels, height, width = x.shape
    filters = len(weight)
    # Transformed anew for each batch, so that they can never be out of date.
    weights = (torch.from_numpy(GG) @ weight.permute(3, 2, 0, 1).reshape(9, -1)).view(36, filters, channels).mT
    y = torch.empty(batch, filters, height, width, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    cells, rows = _cells(x), _cells(y).flatten(0, 1)
    done = 0
    for image, first, count in _blocks(x, filters):
        products = _to_tiles(cells[image:], first, count, halo=True) @ weights  # (36, tiles, K)
        block = _from_tiles(products, height, width, first, count)
        torch.add(block, bias, out=rows[done : done + len(block)])
        done += len(block)
    return y


def _weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    """dg = G' [(A dy A') * (B' d B)] G, of the shape (K, C, 3, 3)."""
    channels, filters = x.shape[1], dy.shape[1]
    cells, gradients = _cells(x), _cells(dy)
    total = x.new_zeros(36, filters, channels)
    for image, first, count in _blocks(x, filters):
        inputs = _to_tiles(cells[image:], first, count, halo=True)
        total.baddbmm_(_to_tiles(gradients[image:], first, count, halo=False).mT, inputs)
    gradient = (torch.from_numpy(GG).T @ total.flatten(1)).view(3, 3, filters, channels)
    return gradient.permute(2, 3, 1, 0).contiguous(memory_format=torch.channels_last)


def _plain_weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    return conv2d_weight(x, (dy.shape[1], x.shape[1], 3, 3), dy, padding=1)


def _cells(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H, W, C), with no copy if it is channels last."""
    return x.detach().permute(0, 2, 3, 1).contiguous()


def _tiles(length: int) -> int:
    return math.ceil(length / TILE)


def _blocks(x: Tensor, filters: int) -> Iterator[tuple[int, int, int]]:
    """Runs of rows of tiles that stay in the cache: the image and the row where each starts, and how many it has."""
    batch, channels, height, width = x.shape
    block_size = min(THREAD_BLOCK * torch.get_num_threads(), MAX_BLOCK)
    block_tiles = max(block_size // max(channels, filters), MIN_BLOCK_TILES)
    rows = batch * _tiles(height)
    blocks = math.ceil(rows * _tiles(width) / block_tiles)
    block_rows = math.ceil(rows / blocks)
    for start in range(0, rows, block_rows):
        image, first_row = divmod(start, _tiles(height))
        yield image, first_row, min(block_rows, rows - start)


def _to_tiles(cells: Tensor, first: int, count: int, halo: bool) -> Tensor:
    """Cells (B, H, W, C) to `count` rows of tiles (36, tiles, C): B' d B with the `halo`, and A d A' without.

    The 36 entries go column by column.
    """
    _, height, width, channels = cells.shape
    rows = _weighted_sums(cells.view(-1, width * channels), _terms(height, first, count, halo))
    tiles = _weighted_sums(rows.view(-1, channels), _terms(width, 0, len(rows) * _tiles(width), halo))
    return tiles.view(36, -1, channels)


def _from_tiles(tiles: Tensor, height: int, width: int, first: int, count: int) -> Tensor:
    """A' m A of `count` rows of tiles (36, tiles, C), as the rows of cells (rows, W, C) that lie inside the images."""
    channels = tiles.shape[2]
    rows = _weighted_sums(tiles.view(-1, channels), _terms(width, 0, 6 * tiles.shape[1], back=True))
    cells = _weighted_sums(rows.view(-1, width * channels), _terms(height, first, count, back=True))
    return cells.view(-1, width, channels)


def _weighted_sums(rows: Tensor, terms: tuple[np.ndarray, ...]) -> Tensor:
    sources, starts, factors = map(torch.from_numpy, terms)
    return F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=factors, include_last_offset=True)


@lru_cache(256)
def _terms(length: int, first: int, count: int, halo: bool = False, back: bool = False) -> tuple[np.ndarray, ...]:
    """The sparse matrix that transforms along one axis: its columns, where each row starts, and its values.

    Lines of `length` cells lie end to end. The matrix takes them to (6, count) entries, for `count` tiles from `first`
    on. With `back` it is transposed, and gives the cells of those tiles.
    """
    matrix = BT if halo else A
    line, tile = np.divmod(np.arange(first, first + count), _tiles(length))
    overhang = 1 if halo else 0  # an input tile starts one cell before its output tile
    place = TILE * tile[:, None] + np.arange(matrix.shape[1]) - overhang
    entry, cell, factor, inside = np.broadcast_arrays(
        np.arange(6 * count).reshape(6, count, 1),
        length * line[:, None] + place,
        matrix[:, None],
        (place >= 0) & (place < length),
    )
    sources, targets = cell, entry
    if back:
        sources, targets, factor, inside = (
            values.transpose(1, 2, 0) for values in (entry, cell - TILE * first, factor, inside)
        )
    used = inside & (factor != 0)
    sizes = np.bincount(targets[used], minlength=0 if back else 6 * count)
    return sources[used].astype(np.int32), np.r_[0, sizes.cumsum()].astype(np.int32), factor[used].astype(np.float32)
