"""What every kind of local feature has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


class ImageFeatures(NamedTuple):
    descriptors: Tensor  # (N, D)
    positions: Tensor  # (N, 2): x and y as shares of the image's width and height

    def to(self, device: str | torch.device) -> "ImageFeatures":
        return ImageFeatures(self.descriptors.to(device), self.positions.to(device))


class LocalFeatures(NamedTuple):
    """The features of a batch. Rows past an image's count are zero padding."""

    descriptors: Tensor  # (B, N, D)
    positions: Tensor  # (B, N, 2)
    counts: Tensor | None = None  # (B,), or None where every image has all N

    @classmethod
    def pad(cls, images: Sequence[ImageFeatures]) -> "LocalFeatures":
        descriptors = pad_sequence([image.descriptors for image in images], batch_first=True)
        positions = pad_sequence([image.positions for image in images], batch_first=True)
        counts = torch.tensor([len(image.positions) for image in images], device=descriptors.device)
        return cls(descriptors, positions, counts)

    def split(self) -> list[ImageFeatures]:
        counts = [None] * len(self.descriptors) if self.counts is None else self.counts.tolist()
        return [ImageFeatures(self.descriptors[i, :n], self.positions[i, :n]) for i, n in enumerate(counts)]


class Extractor(nn.Module):
    """Turns uint8 pixels (B, H, W, C) into `LocalFeatures`."""

    config: dict[str, Any]  # the constructor's arguments, as JSON
    dim: int
    stride = 1  # image sides are whole multiples of this
    grey = False

    def expected_count(self, pixels: int) -> int:
        """About how many features an image of that many pixels has, at most."""
        return pixels // self.stride**2 + 1


def grid_positions(xs: Tensor, ys: Tensor, batch: int) -> Tensor:
    """(B, N, 2), row by row."""
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1).expand(batch, -1, -1)
