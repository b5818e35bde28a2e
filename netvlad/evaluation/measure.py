"""One method on one split: from images to descriptors to an outcome."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from netvlad import launcher
from netvlad.evaluation.recall import Outcome, ranking_needs, score
from netvlad.evaluation.searching import EncodedSplit, search_needs
from netvlad.model import Model
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval.descriptors import Descriptors, descriptor_bytes
from netvlad.retrieval.local_records import record_bytes, stream_with_records
from netvlad.retrieval.shards import Chunk, ShardStore, compute_missing, shared_digests, store_name

log = logging.getLogger(__name__)


class Stopwatch:
    """Seconds by purpose. Work that a GPU has queued is waited for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def __call__(self, purpose: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[purpose] += self._now() - start

    def each[Item](self, items: Iterator[Item], purpose: str) -> Iterator[Item]:
        """The items of a generator. Only the time that it takes to make them counts."""
        start = self._now()
        for item in items:
            self.seconds[purpose] += self._now() - start
            yield item
            start = self._now()

    def take(self, purpose: str) -> float:
        """The seconds since they were last taken."""
        return self.seconds.pop(purpose, 0)


class SplitStorage:
    """Where a split's descriptors wait: in `folder` as shard stores if `resumable`, else as files with no name."""

    def __init__(self, split: Split, folder: Path, resumable: bool) -> None:
        self.split, self.folder, self.resumable = split, folder, resumable
        if resumable:
            self.contents = shared_digests(split.paths)
            launcher.check_shared(folder)

    def open(self, model: Model, name: str = "") -> Descriptors:
        """The model's descriptors of `split.paths`, as far as they have been computed."""
        if not self.resumable:
            return Descriptors(len(self.split.paths), model.dim, self.folder)
        store = ShardStore.for_model(self.folder, [model], self.contents, len(self.split.queries))
        if stored := int((~store.is_missing).sum()):
            log.info("%s: reusing the descriptors of %d of %d images", name or model.method, stored, len(store))
        return store

    def open_records(self, model: Model) -> Descriptors:
        """Likewise the local records of `split.paths`."""
        if not self.resumable:
            return Descriptors(len(self.split.paths), 0, self.folder)
        return ShardStore(self.folder, f"{store_name([model])}-local", self.contents)


def evaluation_needs(model: Model, split: Split) -> Needs:
    """What storing and searching a model's descriptors and local records takes."""
    records, query = record_bytes(model), descriptor_bytes(model, query=True)
    return ranking_needs(split, descriptor_bytes(model) + records, query + records) + search_needs(split, query)


@contextmanager
def encode_split(model: Model, storage: SplitStorage) -> Iterator[EncodedSplit]:
    """The split's descriptors and local records, which can be read until the block ends."""
    split = storage.split

    def encoder(rows: np.ndarray) -> Iterator[list[Chunk]]:
        paths, is_query, clock = split.paths, rows >= len(split.database), Stopwatch(torch.device("cpu"))
        for query in (False, True):
            windows = stream_with_records(model, [paths[row] for row in rows[is_query == query]], query)
            for descriptors, records in clock.each(windows, "all"):
                yield [Chunk(descriptors, clock.take("all")), Chunk(records)]

    with storage.open(model) as descriptors, storage.open_records(model) as records:
        compute_missing([descriptors, records], [encoder])
        yield EncodedSplit(split, descriptors, records, model.device, storage.folder)


def search_and_score(model: Model, split: Split, descriptors: Descriptors, depth: int = 0) -> Outcome:
    """The standard protocol: rank by plain cosine, at least `depth` deep. `descriptors` are those of `split.paths`."""
    outcome = score(split, descriptors, model.device, depth)
    return replace(outcome, seconds_each=float(descriptors.seconds.mean()), pixels=model.sizing.pixels)
