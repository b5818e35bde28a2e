"""Images that callers hold as NumPy arrays or as tensors."""

import numpy as np
import torch
from torch import Tensor

from netvlad.errors import InputError

CHANNELS = (1, 3)
ROUNDING = 0.5 / 255  # floats may leave the range by this much and still mean the same pixel
ARRAY_SHAPES = "An array is (H, W, 3) in RGB order, or (H, W) for grey, or a batch (B, H, W, 3)"
TENSOR_SHAPES = "A tensor is (3, H, W) in RGB order, or (1, H, W) for grey, or a batch (B, 3, H, W)"


def holds_pixels(value: object) -> bool:
    """An array of paths or of other objects is only a list."""
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "USO")


def split_pixels(given: np.ndarray | Tensor) -> list[np.ndarray]:
    """One image or a batch, as uint8 arrays (H, W, 3) or (H, W). They are views where they can be."""
    batch = _tensor_batch(given) if isinstance(given, Tensor) else _array_batch(given)
    if 0 in batch.shape[1:]:
        raise InputError(f"An image of the shape {tuple(given.shape)} has no pixels.")
    return [_eight_bit(image[..., 0] if image.shape[2] == 1 else image) for image in batch]


def _array_batch(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] not in CHANNELS:
        return array[None, :, :, None]
    if array.ndim in (3, 4) and array.shape[-1] in CHANNELS:
        return array if array.ndim == 4 else array[None]
    channels_first = array.ndim in (3, 4) and array.shape[-3] in CHANNELS
    way_out = " Move the channels last, with np.moveaxis(array, -3, -1)." if channels_first else ""
    raise InputError(f"Cannot take an array of the shape {array.shape} as images. {ARRAY_SHAPES}.{way_out}")


def _tensor_batch(tensor: Tensor) -> Tensor:
    if tensor.ndim in (3, 4) and tensor.shape[-3] in CHANNELS:
        return (tensor if tensor.ndim == 4 else tensor[None]).detach().movedim(1, 3)
    channels_last = tensor.ndim in (3, 4) and tensor.shape[-1] in CHANNELS
    way_out = " Move the channels first, with tensor.movedim(-1, -3)." if channels_last else ""
    raise InputError(f"Cannot take a tensor of the shape {tuple(tensor.shape)} as images. {TENSOR_SHAPES}.{way_out}")


def _eight_bit(image: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(image, Tensor):
        image = image.cpu().to(torch.float32 if image.is_floating_point() else image.dtype).numpy()
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind != "f":
        raise InputError(f"Pixels are uint8, or floats from 0 to 1. These are {image.dtype}, so white is unknown.")
    low, high = float(image.min()), float(image.max())
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:  # NaN fails this too
        way_out = "Divide by 255." if low >= 0 and high > 16 else "Leave out any normalising: the model does its own."
        raise InputError(f"Float pixels go from 0 to 1, and these go from {low:.3g} to {high:.3g}. {way_out}")
    return np.rint(image.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
