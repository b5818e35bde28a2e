"""The descriptors of more images than memory holds."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from netvlad.aggregation import Bag, BagOfWords
from netvlad.model import Encoded, Model
from netvlad.scratch import ScratchFile

SHARD_BYTES = 2**28  # of descriptors in memory at once, while they are searched
Rows = Sequence[int] | np.ndarray


class Descriptors:
    """A vector (dim,) or a bag of words for each of `count` images, kept in a scratch file in `folder`.

    Indexing reads rows, as it would from an array. The file vanishes with the `with` block or the process;
    a `ShardStore` is the kind that lasts.
    """

    def __init__(self, count: int, dim: int, folder: Path, name: str | None = None) -> None:
        self.dim = dim
        self.files = [ScratchFile(folder, name)]  # new rows go to the first
        self.end = 0  # of what has been written to that one
        self.file_numbers = np.full(count, -1, np.int32)  # -1 until a row is stored
        self.offsets, self.sizes = np.zeros((2, count), np.int64)  # in bytes
        self.seconds = np.zeros(count, np.float32)  # that each row took to compute
        self.is_sparse = self.has_signatures = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for file in self.files:
            file.close()

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def is_missing(self) -> np.ndarray:
        """(count,) bool: the rows that have yet to be stored."""
        return self.file_numbers < 0

    def put(self, rows: Rows, encoded: Encoded | list[bytes], seconds: float = 0) -> None:
        """Store vectors (n, dim), bags or plain bytes in `rows` (n,), in any order. They took `seconds` together."""
        if isinstance(encoded, np.ndarray):
            content = np.ascontiguousarray(encoded, np.float32).reshape(-1).view(np.uint8)
            sizes = np.full(len(rows), 4 * self.dim)
        else:
            if isinstance(encoded[0], Bag):
                self.is_sparse, self.has_signatures = True, encoded[0].signatures is not None
            records = [_pack(item) if isinstance(item, Bag) else item for item in encoded]
            content = np.frombuffer(b"".join(records), np.uint8)
            sizes = np.array([len(record) for record in records])
        self.seconds[rows] = seconds / len(rows)
        self._append(rows, content, sizes)

    def _append(self, rows: Rows, content: np.ndarray, sizes: np.ndarray) -> None:
        self.files[0].write(self.end, content)
        self.file_numbers[rows] = 0
        self.offsets[rows] = self.end + np.cumsum(sizes) - sizes
        self.sizes[rows] = sizes
        self.end += content.nbytes

    def fill(self, chunks: Iterable[Encoded]) -> None:
        """Store all rows, from chunks in order."""
        start = 0
        for chunk in chunks:
            self.put(range(start, start + len(chunk)), chunk)
            start += len(chunk)

    def collect(self) -> None:
        """Take in the rows that other processes have stored. A scratch file has none."""

    def __getitem__(self, rows: slice | np.ndarray) -> Encoded:
        if self.is_sparse:
            return [_unpack(record, self.has_signatures) for record in self.records(rows)]
        vectors = np.empty((len(self.offsets[rows]), self.dim), np.float32)
        self._read_into(vectors, rows)
        return vectors

    def records(self, rows: slice | np.ndarray) -> list[np.ndarray]:
        """Each row's bytes (size,), as they were stored."""
        records = [np.empty(size, np.uint8) for size in self.sizes[rows].tolist()]
        self._read_into(records, rows)
        return records

    def _read_into(self, targets: Iterable[np.ndarray], rows: slice | np.ndarray) -> None:
        numbers, offsets = self.file_numbers[rows].tolist(), self.offsets[rows].tolist()
        for target, number, offset in zip(targets, numbers, offsets, strict=True):
            self.files[number].read_into(target, offset)

    def subset(self, rows: slice | np.ndarray) -> "Descriptors":
        """A view of some of the rows, which reads nothing and shares the files."""
        subset = copy.copy(self)
        subset.file_numbers, subset.offsets = self.file_numbers[rows], self.offsets[rows]
        subset.sizes, subset.seconds = self.sizes[rows], self.seconds[rows]
        return subset

    def rows_in(self, size: int) -> int:
        """How many rows take about `size` bytes."""
        return max(size * len(self) // max(int(self.sizes.sum()), 1), 1)

    def shards(self, size: int | None = None) -> Iterator[Encoded]:
        """All rows in order, about `size` bytes at a time. By default, what memory holds with ease."""
        step = self.rows_in(size or SHARD_BYTES)
        for start in range(0, len(self), step):
            yield self[start : start + step]


def descriptor_bytes(model: Model, query: bool = False) -> int:
    """The size of one image's descriptor, or the most that its bag of words can take."""
    if not isinstance(model.aggregation, BagOfWords):
        return 4 * model.dim
    words = model.features.expected_count(model.sizing.pixels)
    if query:  # each of a query's features is assigned to several words
        words *= model.aggregation.query_words
    return bag_bytes(min(words, model.dim), model.aggregation.projection is not None)


def bag_bytes(words: int, has_signatures: bool) -> int:
    """The size of a bag: each word has a number, a count and perhaps a signature."""
    return words * (16 if has_signatures else 8)


def _pack(bag: Bag) -> bytes:
    return b"".join(column.tobytes() for column in bag if column is not None)


def _unpack(record: np.ndarray, has_signatures: bool) -> Bag:
    count = len(record) // bag_bytes(1, has_signatures)
    words, counts, signatures = np.split(record, [4 * count, 8 * count])
    return Bag(words.view(np.int32), counts.view(np.float32), signatures.view(np.uint64) if has_signatures else None)
