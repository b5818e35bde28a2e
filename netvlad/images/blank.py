"""Frames that show nothing: blank, dark, or noise. Any model finds such frames alike, wherever they were taken."""

import torch
from torch import Tensor
from torch.nn import functional

GRID = (18, 24)  # cells. Averaging over one removes most of a sensor's noise, and keeps a scene's layout.
CELL_SIDE = 6  # pixels that are sampled along a cell. Cells must not overlap, or noise would be correlated.
MIN_CONTRAST = 1.0  # grey levels of 255, between a cell and those around it
MIN_DETAILED_SHARE = 0.2  # of the cells, so that a lamp or a time stamp in a black frame is not enough
MIN_CORRELATION = 0.18  # between neighbouring cells. Noise has none, and photos have about 0.6.


def is_blank(pixels: Tensor) -> Tensor:
    """Uint8 pixels (B, H, W, C) to (B,) bool, on their device."""
    sampled = functional.interpolate(pixels.permute(0, 3, 1, 2), [CELL_SIDE * cells for cells in GRID])
    cells = functional.avg_pool2d(sampled.float(), CELL_SIDE)
    detailed_share = (_high_pass(cells, 3).abs().amax(1) >= MIN_CONTRAST).float().mean((1, 2))
    layout = _high_pass(cells, 7)
    across = (layout[..., 1:] * layout[..., :-1]).mean((1, 2, 3))
    down = (layout[..., 1:, :] * layout[..., :-1, :]).mean((1, 2, 3))
    correlation = torch.maximum(across, down) / layout.square().mean((1, 2, 3)).clamp_min(1e-6)
    return (detailed_share < MIN_DETAILED_SHARE) | (correlation < MIN_CORRELATION)


def _high_pass(cells: Tensor, window: int) -> Tensor:
    """Each inner cell less the mean around it. That cancels a gradient, and centring cancels vignetting."""
    margin = window // 2
    detail = cells[..., margin:-margin, margin:-margin] - functional.avg_pool2d(cells, window, stride=1)
    return detail - detail.mean((2, 3), keepdim=True)
