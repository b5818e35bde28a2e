"""Descriptors that any tool wrote to an .npz or to hloc's .h5, matched to a split's images by name."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from netvlad.aggregation import Bag
from netvlad.errors import InputError, listing
from netvlad.evaluation.names import match_names
from netvlad.model import Encoded
from netvlad.retrieval.descriptors import Descriptors
from netvlad.work import progress, slices

SUFFIXES = (".npz", ".h5", ".hdf5")
CHUNK_BYTES = 2**25  # read at once, so that a file may be larger than memory
NAME_ARRAYS = ("names", "paths", "filenames", "images")  # looked for in this order, where several arrays hold text
MATRICES = ("embeddings", "descriptors", "global_descriptors", "features")
HLOC_DATASET = "global_descriptor"


class Header(NamedTuple):
    """What a .npy file says of its array."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


class DescriptorFile:
    """The `names` in a file and their descriptors' length `dim`. The descriptors stay on disk until `read`."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"There is no descriptor file at {path}. Check the path.")
        self.path = path
        with self._reading():
            self.layout = _Npz(path) if path.suffix.lower() == ".npz" else _Hloc(path)
        self.names, self.dim = self.layout.names, self.layout.dim
        # A histogram is far smaller than its number of words, and takes about twice its room in the file.
        self.row_bytes = 2 * path.stat().st_size // len(self.names) if self.layout.is_sparse else 4 * self.dim

    def rows_of(self, paths: Sequence[str]) -> np.ndarray:
        """For each image, the row (n,) that holds its descriptor."""
        return match_names(self.names, paths, self.path)

    @contextmanager
    def read(self, rows: np.ndarray, scratch: Path) -> Iterator[Descriptors]:
        """Those rows as unit vectors, kept in the folder `scratch` until the block ends."""
        order = np.argsort(rows, kind="stable")
        with Descriptors(len(rows), self.dim, scratch) as descriptors:
            with progress(f"Reading {self.path.name}", len(rows)) as bar:
                start = 0
                for chunk in self._chunks(rows[order]):
                    images = order[start : start + len(chunk)]
                    descriptors.put(images.tolist(), self._normalised(chunk, rows[images]))
                    start += len(chunk)
                    bar.update(len(chunk))
            yield descriptors

    def _chunks(self, rows: np.ndarray) -> Iterator[Encoded]:
        with self._reading():
            yield from self.layout.chunks(rows)

    def _normalised(self, chunk: Encoded, rows: np.ndarray) -> Encoded:
        if not isinstance(chunk, np.ndarray):
            return chunk  # the inverted file weighs and normalises histograms
        vectors = chunk.astype(np.float32)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if broken := [self.names[row] for row in rows[~np.isfinite(lengths[:, 0])]]:
            raise InputError(f"{self.path} has descriptors that are not finite. Compute these again:{listing(broken)}")
        return vectors / np.where(lengths > 0, lengths, 1)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # zipfile, zlib, NumPy and HDF5 each report damage in several ways
            raise InputError(f"{self.path} is damaged, or holds no descriptors ({error}). Write it again.") from error


class _Npz:
    """Names with a matrix (n, d) or (d, n), or with SciPy's sparse rows; or else one vector under each image's name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            headers = {}
            for member in archive.namelist():
                with archive.open(member) as file:
                    headers[member.removesuffix(".npy")] = _read_header(file)
        self.is_sparse = "indptr" in headers
        self.matrix = ""  # the name of the array of all descriptors, if there is one
        shapes = {header.shape for header in headers.values()}
        are_floats = all(header.dtype.kind == "f" for header in headers.values())
        if len(shapes) == 1 and are_floats and all("." in key for key in headers):  # the keys are file names
            self.names, self.dim = list(headers), int(np.prod(shapes.pop()))
            return
        texts = [key for key, header in headers.items() if header.dtype.kind in "USO" and len(header.shape) == 1]
        names = self._one_of(texts, NAME_ARRAYS, "image names", headers)
        if headers[names].dtype.hasobject:
            raise InputError(
                f"{path} holds its {names} as Python objects, and reading those could run code. "
                f"Save them as text: {names}=np.array({names}, dtype=str)."
            )
        with np.load(path) as arrays:
            self.names = [os.fsdecode(name) for name in arrays[names].tolist()]
            if self.is_sparse:
                self.dim = int(arrays["shape"][1])
                return
        count = len(self.names)
        matrices = []
        for key, header in headers.items():
            if header.dtype.kind in "fi" and len(header.shape) == 2 and count in header.shape:
                matrices.append(key)
        self.matrix = self._one_of(matrices, MATRICES, f"{count:,} descriptors", headers)
        shape = headers[self.matrix].shape
        self.dim = shape[1] if shape[0] == count else shape[0]

    def _one_of(self, keys: list[str], usual: Sequence[str], what: str, headers: dict[str, Header]) -> str:
        """The only one of `keys`, or else the first that has a `usual` name."""
        chosen = keys if len(keys) == 1 else [key for key in usual if key in keys]
        if not chosen:
            arrays = listing([f"{key}: {header.dtype} {header.shape}" for key, header in headers.items()])
            raise InputError(
                f"Cannot tell which array of {self.path} holds the {what}. Write it with "
                f"np.savez(FILE, names=names, embeddings=matrix), a row for each name. It has:{arrays}"
            )
        return chosen[0]

    def chunks(self, rows: np.ndarray) -> Iterator[Encoded]:
        """The descriptors of `rows`, which are in rising order."""
        if self.matrix:
            return self._matrix_chunks(rows)
        return self._sparse_chunks(rows) if self.is_sparse else self._named_chunks(rows)

    def _named_chunks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        with np.load(self.path) as arrays:
            for part in _parts(rows, self.dim):
                yield np.stack([arrays[self.names[row]].ravel() for row in part])

    def _sparse_chunks(self, rows: np.ndarray) -> Iterator[list[Bag]]:
        with np.load(self.path) as arrays:
            words = arrays["indices"].astype(np.int32)
            counts = arrays["data"].astype(np.float32)
            starts = arrays["indptr"]
        for part in _parts(rows, len(words) // len(self.names) + 1):
            spans = [slice(starts[row], starts[row + 1]) for row in part]
            yield [Bag(words[span], counts[span], None) for span in spans]

    def _matrix_chunks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.matrix}.npy") as file:
            shape, is_fortran, dtype = _read_header(file)
            is_transposed = shape[0] != len(self.names)
            if is_fortran != is_transposed:  # each descriptor is strewn over the whole file
                matrix = np.frombuffer(file.read(), dtype).reshape(self.dim, -1).T
                yield from (matrix[part] for part in _parts(rows, self.dim))
                return
            step = _rows_at_once(self.dim)
            for start in range(0, len(self.names), step):  # to the end, where the archive's checksum is tested
                chunk = np.frombuffer(file.read(step * self.dim * dtype.itemsize), dtype).reshape(-1, self.dim)
                first, last = np.searchsorted(rows, [start, start + step])
                wanted = rows[first:last]
                if len(wanted):
                    yield chunk[wanted - start]


class _Hloc:
    """A group for each image, named by its path, with a dataset `global_descriptor`."""

    is_sparse = False

    def __init__(self, path: Path) -> None:
        import h5py

        self.path, suffix = path, f"/{HLOC_DATASET}".encode()
        with h5py.File(path) as file:
            members: list[bytes] = []
            h5py.h5o.visit(file.id, members.append)
            self.groups = [member.removesuffix(suffix) for member in members if member.endswith(suffix)]
            if not self.groups:
                raise InputError(
                    f"{path} has no {HLOC_DATASET} for any image. Give hloc's global features, not its local ones."
                )
            self.dim = file[self.groups[0]][HLOC_DATASET].size
        self.names = [os.fsdecode(group) for group in self.groups]

    def chunks(self, rows: np.ndarray) -> Iterator[Encoded]:
        import h5py

        with h5py.File(self.path) as file:
            for part in _parts(rows, self.dim):
                yield np.stack([file[self.groups[row]][HLOC_DATASET][()].reshape(self.dim) for row in part])


def _read_header(file: IO[bytes]) -> Header:
    if np.lib.format.read_magic(file) == (1, 0):
        return Header(*np.lib.format.read_array_header_1_0(file))
    return Header(*np.lib.format.read_array_header_2_0(file))


def _rows_at_once(dim: int) -> int:
    return max(CHUNK_BYTES // (4 * dim), 1)


def _parts(rows: np.ndarray, dim: int) -> list[np.ndarray]:
    return [rows[part] for part in slices(len(rows), _rows_at_once(dim))]
