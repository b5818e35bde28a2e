"""What every kind of local feature has in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from netvlad.images.batches import map_batches
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing

Result = TypeVar("Result")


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
    """Turns uint8 pixels (B, H, W, C) into `LocalFeatures`, or overrides `map`."""

    config: dict[str, Any]  # the constructor's arguments, as JSON
    dim: int
    stride = 1  # image sides are whole multiples of this
    grey = False

    def expected_count(self, pixels: int) -> int:
        """About how many features an image of that many pixels has, at most."""
        return pixels // self.stride**2 + 1

    def map(
        self,
        function: Callable[[LocalFeatures], Iterable[Result]],
        images: Sequence[Source],
        sizing: Sizing,
        device: torch.device,
        label: str = "Embedding",
    ) -> Iterator[list[Result]]:
        """`map_batches` on local features in place of pixels."""
        return map_batches(lambda pixels: function(self(pixels)), images, sizing, device, self.grey, label)

    def each(self, images: Sequence[Source], sizing: Sizing, device: torch.device) -> Iterator[ImageFeatures]:
        return chain.from_iterable(self.map(LocalFeatures.split, images, sizing, device, "Local features"))


def grid_positions(xs: Tensor, ys: Tensor, batch: int) -> Tensor:
    """(B, N, 2), row by row."""
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1).expand(batch, -1, -1)


def cell_centres(rows: int, columns: int, device: torch.device, batch: int = 1) -> Tensor:
    """The positions (B, N, 2) of a feature map's cells."""
    xs, ys = ((torch.arange(count, device=device) + 0.5) / count for count in (columns, rows))
    return grid_positions(xs, ys, batch)
