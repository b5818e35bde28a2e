"""Reading single rows of a segment's arrays, with nothing mapped into memory and few files open."""

import io
import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.files import Arrays, checksum

DTYPES = {"F": "<f", "I": "<i", "U": "<u"}  # safetensors' F16 is NumPy's <f2


class Gone(InputError):
    """A file of a map is not there. If another process has just replaced it, the manifest says so."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"The map is damaged: {path} is gone. Copy the map again or build it anew.")


class ArrayFile:
    """Reads rows of the arrays in a `write_arrays` file. The file is opened anew for each read unless it is held."""

    def __init__(self, path: Path, kind: str, version: int) -> None:
        self.path = path
        self._held: int | None = None
        try:
            checked = Arrays(path, kind, version)
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                entries = json.loads(file.read(length))
                self.bytes = file.seek(0, os.SEEK_END)
        except (InputError, OSError, RuntimeError) as error:
            if path.exists():
                raise
            raise Gone(path) from error
        self.header, self.checksums = checked.header, checked.checksums
        self.header.pop("checksums", None)
        self.version = int(entries.pop("__metadata__")["version"])
        # Safetensors: 8 bytes for the length of a JSON header, that header, and then the arrays' bytes.
        self.layout: dict[str, tuple[int, np.dtype, tuple[int, ...]]] = {}
        for name, entry in entries.items():
            offset = 8 + length + entry["data_offsets"][0]
            self.layout[name] = offset, _dtype(entry["dtype"]), tuple(entry["shape"])

    def __contains__(self, name: str) -> bool:
        return name in self.layout

    def __getitem__(self, name: str) -> np.ndarray:
        """A whole array, checked."""
        array = self.rows(name, 0, self.shape(name)[0])
        if name in self.checksums and checksum(array) != self.checksums[name]:
            raise self.damaged(f"{name} has changed since it was written")
        return array

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of an array, which is not read."""
        if name not in self.layout:
            raise self.damaged(f"{name} is missing")
        return self.layout[name][2]

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """The rows from `start` up to `stop` of an array. A checksum covers a whole array, so these are not checked."""
        count, *row_shape = self.shape(name)
        if not 0 <= start <= stop <= count:
            raise self.damaged(f"the offsets of its {name}")
        offset, dtype, _ = self.layout[name]
        rows = np.empty((stop - start, *row_shape), dtype)
        if rows.size:
            with self._reader() as read:
                read(rows, offset + start * math.prod(row_shape) * dtype.itemsize)
        return rows

    def take(self, name: str, places: Sequence[int]) -> np.ndarray:
        """The rows of an array at `places`, unchecked."""
        offset, dtype, shape = self.layout[name]
        rows = np.empty((len(places), *shape[1:]), dtype)
        with self._reader() as read:
            for row, place in zip(rows, places, strict=True):
                read(row, offset + place * row.nbytes)
        return rows

    def hold(self) -> None:
        """Keep the file open, so that it can be read after another process has deleted it. Windows has no such way."""
        if self._held is None and hasattr(os, "preadv"):
            try:
                self._held = os.open(self.path, os.O_RDONLY)
            except FileNotFoundError as error:
                raise Gone(self.path) from error
            self._close = weakref.finalize(self, os.close, self._held)

    def release(self) -> None:
        """Close the file, if it was held."""
        if self._held is not None:
            self._held = None
            self._close()

    def damaged(self, detail: str) -> InputError:
        """The error to raise for this file, with `detail` as the cause."""
        return InputError(f"{self.path} is damaged ({detail}). Copy it again or make it anew.")

    @contextmanager
    def _reader(self) -> Iterator[Callable[[np.ndarray, int], None]]:
        """A function that fills an array from an offset. Threads may read at the same time."""

        def read(target: np.ndarray, offset: int) -> None:
            if self._held is not None:
                count = os.preadv(self._held, [target.data], offset)
            else:
                file.seek(offset)
                count = file.readinto(target.data)
            if count != target.nbytes:
                raise self.damaged("it is cut off")

        try:
            if self._held is not None:
                yield read
            else:
                with io.FileIO(self.path) as file:
                    yield read
        except FileNotFoundError as error:
            raise Gone(self.path) from error


def _dtype(name: str) -> np.dtype:
    return np.dtype(f"{DTYPES[name[0]]}{int(name[1:]) // 8}")
