"""What every kind of local feature has in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from netvlad.images.batches import map_batches
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing


class ImageFeatures(NamedTuple):
    """The N local features of one image."""

    descriptors: Tensor  # (N, D)
    positions: Tensor  # (N, 2): x and y as shares of the image's width and height

    def to(self, device: str | torch.device) -> "ImageFeatures":
        """The same features on `device`."""
        return ImageFeatures(self.descriptors.to(device), self.positions.to(device))


class LocalFeatures(NamedTuple):
    """The local features of a batch of B images. Rows past an image's count are zero padding."""

    descriptors: Tensor  # (B, N, D)
    positions: Tensor  # (B, N, 2)
    counts: Tensor | None = None  # (B,), or None where every image has all N

    @classmethod
    def pad(cls, images: Sequence[ImageFeatures]) -> "LocalFeatures":
        """Stack images that have different numbers of features, padded to the largest."""
        descriptors = pad_sequence([image.descriptors for image in images], batch_first=True)
        positions = pad_sequence([image.positions for image in images], batch_first=True)
        counts = torch.tensor([len(image.positions) for image in images], device=descriptors.device)
        return cls(descriptors, positions, counts)

    def split(self) -> list[ImageFeatures]:
        """Each image's features, without the padding."""
        counts = [None] * len(self.descriptors) if self.counts is None else self.counts.tolist()
        return [ImageFeatures(self.descriptors[i, :n], self.positions[i, :n]) for i, n in enumerate(counts)]


class Extractor(nn.Module):
    """A source of local features with `dim` channels.

    A subclass turns uint8 pixels (B, H, W, C) into `LocalFeatures` in `forward`, or overrides `map`.
    """

    config: dict[str, Any]  # the constructor's arguments, as JSON
    dim: int
    stride = 1  # image sides are whole multiples of this
    grey = False

    def expected_count(self, pixels: int) -> int:
        """About how many features an image of that many pixels has, at most."""
        return pixels // self.stride**2 + 1

    def map[Result](
        self,
        function: Callable[[LocalFeatures], Iterable[Result]],
        images: Sequence[Source],
        sizing: Sizing,
        device: torch.device,
        label: str = "Embedding",
    ) -> Iterator[list[Result]]:
        """Decode `images`, extract their features batch by batch, and apply `function` to each batch.

        `function` gives one result for each image. They come in the order of `images`, in lists of some images each.
        """
        return map_batches(lambda pixels: function(self(pixels)), images, sizing, device, self.grey, label)

    def each(self, images: Sequence[Source], sizing: Sizing, device: torch.device) -> Iterator[ImageFeatures]:
        """The features of each of `images`, in order."""
        return chain.from_iterable(self.map(LocalFeatures.split, images, sizing, device, "Local features"))


def grid_positions(xs: Tensor, ys: Tensor, batch: int) -> Tensor:
    """The positions (B, N, 2), row by row, of a grid whose columns lie at `xs` and whose rows at `ys`."""
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1).expand(batch, -1, -1)


def cell_centres(rows: int, columns: int, device: torch.device, batch: int = 1) -> Tensor:
    """The positions (B, N, 2) of a feature map's cells."""
    xs, ys = ((torch.arange(count, device=device) + 0.5) / count for count in (columns, rows))
    return grid_positions(xs, ys, batch)
