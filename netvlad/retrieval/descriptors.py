"""The descriptors of more images than memory holds."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from netvlad.aggregation import Bag, BagOfWords
from netvlad.model import Encoded, Model
from netvlad.scratch import ScratchFile

SHARD_BYTES = 2**28


class Descriptors:
    """A vector (dim,) or a bag of words for each of `count` images, kept in a scratch file in `folder`.

    Indexing reads rows, as it would from an array. Leaving a `with` block frees the file.
    """

    def __init__(self, count: int, dim: int, folder: Path) -> None:
        self.dim, self.file, self.end = dim, ScratchFile(folder), 0
        self.offsets, self.sizes = np.zeros((2, count), np.int64)  # of each row, in bytes
        self.is_sparse = self.has_signatures = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.file.close()

    def __len__(self) -> int:
        return len(self.offsets)

    def put(self, rows: Sequence[int], encoded: Encoded) -> None:
        """Store these rows. They may come in any order."""
        if isinstance(encoded, np.ndarray):
            content, sizes = encoded.astype(np.float32, copy=False), np.full(len(rows), 4 * self.dim)
        else:
            self.is_sparse, self.has_signatures = True, encoded[0].signatures is not None
            records = [_pack(bag) for bag in encoded]
            content, sizes = np.concatenate(records), np.array([len(record) for record in records])
        self.file.write(self.end, content)
        self.offsets[rows], self.sizes[rows] = self.end + np.cumsum(sizes) - sizes, sizes
        self.end += content.nbytes

    def fill(self, chunks: Iterable[Encoded]) -> None:
        """Store all rows, from chunks in order."""
        start = 0
        for chunk in chunks:
            self.put(range(start, start + len(chunk)), chunk)
            start += len(chunk)

    def __getitem__(self, rows: slice | np.ndarray) -> Encoded:
        offsets, sizes = self.offsets[rows].tolist(), self.sizes[rows].tolist()
        if not self.is_sparse:
            vectors = np.empty((len(offsets), self.dim), np.float32)
            for vector, offset in zip(vectors, offsets, strict=True):
                self.file.read_into(vector, offset)
            return vectors
        records = [np.empty(size, np.uint8) for size in sizes]
        for record, offset in zip(records, offsets, strict=True):
            self.file.read_into(record, offset)
        return [_unpack(record, self.has_signatures) for record in records]

    def subset(self, rows: slice | np.ndarray) -> "Descriptors":
        """Some of the rows, unread."""
        subset = copy.copy(self)
        subset.offsets, subset.sizes = self.offsets[rows], self.sizes[rows]
        return subset

    def rows_in(self, size: int) -> int:
        """How many rows take about `size` bytes."""
        return max(size * len(self) // max(int(self.sizes.sum()), 1), 1)

    def shards(self) -> Iterator[Encoded]:
        """All rows in order, as many at a time as memory holds with ease."""
        step = self.rows_in(SHARD_BYTES)
        for start in range(0, len(self), step):
            yield self[start : start + step]


def descriptor_bytes(model: Model, query: bool = False) -> int:
    """The size of one image's descriptor, or the most that its bag of words can take."""
    if not isinstance(model.aggregation, BagOfWords):
        return 4 * model.dim
    words = model.features.expected_count(model.sizing.pixels) * (model.aggregation.query_words if query else 1)
    return bag_bytes(min(words, model.dim), model.aggregation.projection is not None)


def bag_bytes(words: int, has_signatures: bool) -> int:
    """The size of a bag: each word has a number, a count and perhaps a signature."""
    return words * (16 if has_signatures else 8)


def _pack(bag: Bag) -> np.ndarray:
    return np.concatenate([column.view(np.uint8) for column in bag if column is not None])


def _unpack(record: np.ndarray, has_signatures: bool) -> Bag:
    count = len(record) // bag_bytes(1, has_signatures)
    words, counts, signatures = np.split(record, [4 * count, 8 * count])
    return Bag(words.view(np.int32), counts.view(np.float32), signatures.view(np.uint64) if has_signatures else None)
