"""Descriptors that outlive a process, and the one loop that computes them on several devices and machines."""

import hashlib
import logging
import os
import secrets
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad import launcher
from netvlad.aggregation import BagOfWords
from netvlad.images.decode import Source
from netvlad.images.survey import digests
from netvlad.model import Encoded, Model
from netvlad.retrieval.descriptors import Descriptors, Rows
from netvlad.scratch import ScratchFile
from netvlad.work import in_threads, progress, slices

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # part of every store's name, so a change of format starts anew
KEY = np.dtype("S13")  # an image's digest, then 1 for a query's bag of words
ENTRY = np.dtype([("key", KEY), ("offset", "<i8"), ("size", "<u4"), ("checksum", "<u4"), ("seconds", "<f4")])
CHECKED_AT_ONCE = 256  # rows


class Chunk(NamedTuple):
    """The next rows of one store, and the time that they took together."""

    encoded: Encoded | list[bytes]
    seconds: float = 0


Encoder = Callable[[np.ndarray], Iterable[Sequence[Chunk]]]  # rows to their chunks in order, one for each store


class ShardStore(Descriptors):
    """`Descriptors` that stay in `folder`, where a later run finds them by the content of their images.

    `name` stands for all else that the rows depend on. `contents` (n,) are the images' digests, and the last
    `queries` of them are kept apart from the same images in a database.

    Each process appends to a shard of its own: a `.data` file, and an `.index` that lists its rows. Nothing is
    rewritten, so writers need no lock. A row that a kill or a bad disk has damaged fails its checksum, and is missing.
    All joined processes open a store together, and only the first can read it.
    """

    def __init__(self, folder: Path, name: str, contents: np.ndarray, dim: int = 0, queries: int = 0) -> None:
        self.folder = folder / f"{name}-v{FORMAT_VERSION}"
        launcher.check_same(
            (name, hashlib.sha256(contents.tobytes()).digest()), "their model, precision, installed code or images"
        )
        launcher.check_shared(folder)
        self.shard = self.folder / f"{time.time_ns()}-{secrets.token_hex(4)}.data"
        super().__init__(len(contents), dim, self.folder, self.shard.name)
        self.index, self.entries = ScratchFile(self.folder, self.shard.with_suffix(".index").name), 0
        is_query = np.arange(len(contents)) >= len(contents) - queries
        key_bytes = np.column_stack([contents[:, None].view(np.uint8), is_query])
        self.keys = key_bytes.view(KEY)[:, 0]
        if launcher.is_first():
            self._reuse(sorted(self.folder.glob("*.data")))

    @classmethod
    def for_model(cls, folder: Path, models: Sequence[Model], contents: np.ndarray, queries: int = 0) -> "ShardStore":
        """The store of a model, given as its copies on each device. Only a bag of words differs for a query."""
        model = models[0]
        store = cls(folder, store_name(models), contents, model.dim, queries if model.is_sparse else 0)
        if isinstance(model.aggregation, BagOfWords):
            store.is_sparse, store.has_signatures = True, model.aggregation.projection is not None
        return store

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self.index.close()
        if not self.entries:
            self.shard.unlink(missing_ok=True)
            self.shard.with_suffix(".index").unlink(missing_ok=True)

    def _append(self, rows: Rows, content: np.ndarray, sizes: np.ndarray) -> None:
        super()._append(rows, content, sizes)
        entries = np.empty(len(rows), ENTRY)
        entries["key"], entries["offset"], entries["size"] = self.keys[rows], self.offsets[rows], sizes
        entries["checksum"] = _checksums(self.keys[rows], np.split(content, np.cumsum(sizes)[:-1]))
        entries["seconds"] = self.seconds[rows]
        self.index.write(self.entries * ENTRY.itemsize, entries)
        self.entries += len(entries)

    def collect(self) -> None:
        """Take in the rows that the other joined processes have stored. All of them call it together."""
        for written in (self.files[0], self.index):
            os.fsync(written.file.fileno())  # a network disk shows the others only what has been flushed
        others = launcher.from_all(self.shard.name if self.entries else None)[1:]
        if launcher.is_first():
            self._locate([self.folder / name for name in others if name])
            if self.is_missing.any():
                raise OSError(f"Descriptors were removed from {self.folder} as it was filled. Run the command again.")

    def _reuse(self, shards: list[Path]) -> None:
        """Take the rows that earlier runs left, if they are whole."""
        rows, checksums = self._locate(shards)
        with progress("Checking stored descriptors", len(rows)) as bar:
            for part in slices(len(rows), CHECKED_AT_ONCE):
                damaged = _checksums(self.keys[rows[part]], self.records(rows[part])) != checksums[part]
                self.file_numbers[rows[part][damaged]] = -1
                bar.update(len(damaged))

    def _locate(self, shards: list[Path]) -> tuple[np.ndarray, np.ndarray]:
        """Point each missing row at its last entry in `shards`. Returns the rows found and their checksums."""
        indexes = [_read_index(shard) for shard in shards]
        entries = np.concatenate([np.empty(0, ENTRY), *indexes])
        shard_numbers = np.repeat(np.arange(len(shards)), [len(index) for index in indexes])
        rows = np.flatnonzero(self.is_missing & np.isin(self.keys, entries["key"]))
        order = np.argsort(entries["key"], kind="stable")
        last_with_key = np.searchsorted(entries["key"][order], self.keys[rows], side="right") - 1
        found = order[last_with_key]
        used, numbers = np.unique(shard_numbers[found], return_inverse=True)
        self.file_numbers[rows] = len(self.files) + numbers
        self.files += [ScratchFile(self.folder, shards[number].name, read_only=True) for number in used]
        entries = entries[found]
        self.offsets[rows], self.sizes[rows] = entries["offset"], entries["size"]
        self.seconds[rows] = entries["seconds"]
        return rows, entries["checksum"]


def store_name(models: Sequence[Model]) -> str:
    """A name that changes with all that descriptors depend on besides the image: weights, precision and source code.

    `models` are copies of one model. The fingerprint alone would miss an edit to a user's `forward`.
    """
    precisions = {str(getattr(copy.features, "compute_dtype", "float32")).removeprefix("torch.") for copy in models}
    modules = [sys.modules.get(name) for name in sorted({type(layer).__module__ for layer in models[0].modules()})]
    sources = [Path(getattr(module, "__file__", None) or "") for module in modules]  # a notebook has no file
    code = zlib.crc32(b"".join(source.read_bytes() for source in sources if source.is_file()))
    return "-".join([models[0].fingerprint, *sorted(precisions), f"{code:08x}"])


def _read_index(shard: Path) -> np.ndarray:
    """The entries of a shard whose bytes are there."""
    try:
        content, end = shard.with_suffix(".index").read_bytes(), shard.stat().st_size
    except FileNotFoundError:  # another run has just made it, or has removed it for being empty
        return np.empty(0, ENTRY)
    entries = np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)
    return entries[(entries["offset"] >= 0) & (entries["offset"] <= end - entries["size"].astype(np.int64))]


def _checksums(keys: np.ndarray, records: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(record.data, zlib.crc32(key)) for key, record in zip(keys, records, strict=True)])


def shared_digests(images: Sequence[Source]) -> np.ndarray:
    """The images' digests (n,). Joined processes read a share each."""
    launcher.check_same(len(images), "their images")
    return np.concatenate(launcher.from_all(digests(images[launcher.own_share(len(images))])))


def compute_missing(stores: Sequence[Descriptors], encoders: Sequence[Encoder]) -> None:
    """Compute the rows that any of `stores` lacks. Each chunk is stored as it comes, so a kill loses little.

    The rows are shared out among the joined processes, and then among this one's `encoders`, one for each device.
    """
    missing = launcher.on_first(lambda: np.array([store.is_missing for store in stores]))
    rows = np.flatnonzero(missing.any(0))
    lock = threading.Lock()
    failed = threading.Event()  # one device's failure stops the others

    def compute(encoder: Encoder, share: np.ndarray) -> None:
        if len(share) == 0:
            return
        try:
            for chunks in encoder(share):
                done, share = np.split(share, [len(chunks[0].encoded)])
                with lock:
                    for store, chunk, lacks in zip(stores, chunks, missing, strict=True):
                        if lacks[done].any():
                            store.put(done, *chunk)
                if failed.is_set():
                    return
        except BaseException:
            failed.set()
            raise

    shares = np.array_split(rows[launcher.own_share(len(rows))], len(encoders))
    if len(encoders) == 1:
        compute(encoders[0], shares[0])
    else:
        jobs = zip(encoders, shares, strict=True)
        list(in_threads(lambda job: compute(*job), jobs, workers=len(shares), ahead=len(shares)))
    for store in stores:
        store.collect()


def encode_rows(model: Model, images: Sequence[Source], queries: int, rows: np.ndarray) -> Iterator[list[Chunk]]:
    """An `Encoder` for one model, once all but `rows` are bound. The last `queries` of the images are queries."""
    is_query = (rows >= len(images) - queries) & model.is_sparse
    start = time.perf_counter()
    for query in (False, True):
        for encoded in model.stream([images[row] for row in rows[is_query == query]], query):
            end = time.perf_counter()
            yield [Chunk(encoded, end - start)]
            start = end


@contextmanager
def embed_into(
    folder: Path, models: Sequence[Model], images: Sequence[Source], contents: np.ndarray | None = None
) -> Iterator[Descriptors]:
    """The images' descriptors, from the shard store in `folder` or else computed into it.

    `models` are copies of one model, each on its own device. Give the digests as `contents` if they are known.
    """
    if contents is None:
        contents = shared_digests(images)
    with ShardStore.for_model(folder, models, contents) as store:
        if stored := int((~store.is_missing).sum()):
            log.info("Resuming after %d of %d images", stored, len(images))
        compute_missing([store], [partial(encode_rows, model, images, 0) for model in models])
        yield store
