"""Short binary codes of a backbone's local features, which a map keeps so that matching needs no photos.

A feature's code is the signs of random projections of its difference from the image's mean feature. The Hamming
distance between two codes then estimates the angle between the two differences (Charikar, 2002). Nothing is fitted.

An image is stored as one record a feature: `CODE_BYTES` of code, then x and y in a byte each.
Shapes: B images, N features, D channels.
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from netvlad.aggregation import unit
from netvlad.devices import send
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.model import Model

CODE_BYTES = 32
RECORD_BYTES = CODE_BYTES + 2
MAX_FEATURES = 480  # keeps an image under 16 KB
POSITION_STEPS = 255


def packed_bytes(model: Model) -> int:
    """About what one image's codes take."""
    return min(model.features.expected_count(model.sizing.pixels), MAX_FEATURES) * RECORD_BYTES


def pack(features: LocalFeatures) -> Sequence[Tensor]:
    """For each image of a batch, its records as uint8 (bytes,), on the features' device. The host does not wait."""
    descriptors, positions = unit(features.descriptors), features.positions
    residuals = descriptors - descriptors.mean(1, keepdim=True)
    if residuals.shape[1] > MAX_FEATURES:
        kept = residuals.norm(dim=2).topk(MAX_FEATURES).indices.sort().values[..., None]
        residuals, positions = residuals.take_along_dim(kept, 1), positions.take_along_dim(kept, 1)
    return torch.cat([binarise(residuals), (positions * POSITION_STEPS).round().byte()], 2).flatten(1).unbind()


def unpack(content: bytes) -> ImageFeatures:
    """One image's codes, uint8 (N, CODE_BYTES), and their positions (N, 2)."""
    records = np.frombuffer(content, np.uint8).reshape(-1, RECORD_BYTES)
    codes, positions = records[:, :CODE_BYTES].copy(), records[:, CODE_BYTES:] / np.float32(POSITION_STEPS)
    return ImageFeatures(torch.from_numpy(codes), torch.from_numpy(positions))


def binarise(vectors: Tensor) -> Tensor:
    """Float32 vectors (..., D) around zero to their codes, uint8 (..., CODE_BYTES), lowest bit first."""
    bits = vectors @ _projection(vectors.shape[-1], vectors.device) > 0
    if bits.is_cpu:  # NumPy does this in one pass
        return torch.from_numpy(np.packbits(bits.numpy(), -1, "little"))
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(-1, (-1, 8)).byte() << shifts).sum(-1, dtype=torch.uint8)


@cache
def _projection(dim: int, device: torch.device) -> Tensor:
    """(D, bits) of 1 and -1. Stored codes rely on them, so they come from a hash: random generators may change."""
    stream = np.frombuffer(hashlib.shake_128(b"netvlad local codes").digest(dim * 8 * CODE_BYTES), np.int8)
    return send(torch.from_numpy(np.where(stream < 0, -1, 1)).float().reshape(dim, -1), device)
