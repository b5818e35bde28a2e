"""One method on one split: from images to descriptors to an outcome."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from netvlad.evaluation.recall import RANKS, Outcome, by_role, rank, ranking_needs
from netvlad.evaluation.unknown import check_threshold
from netvlad.model import Model
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval.descriptors import Descriptors, descriptor_bytes
from netvlad.retrieval.matching import Matcher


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


def evaluation_needs(model: Model, split: Split) -> Needs:
    return ranking_needs(split, descriptor_bytes(model), descriptor_bytes(model, query=True))


@contextmanager
def encode_split(model: Model, split: Split, scratch: Path) -> Iterator[Descriptors]:
    """The descriptors of `split.paths`, kept in the folder `scratch` until the block ends."""
    roles = [(split.database.paths, False), (split.queries.paths, True)] if model.is_sparse else [(split.paths, False)]
    with Descriptors(len(split.paths), model.dim, scratch) as descriptors:
        descriptors.fill(window for paths, query in roles for window in model.stream(list(paths), query))
        yield descriptors


def judge(model: Model, split: Split, descriptors: Descriptors, seconds: float = 0, depth: int = 0) -> Outcome:
    """Search and score. `descriptors` holds the database, then the queries, and took `seconds` to make."""
    database, queries = by_role(split, descriptors)
    ranking = rank(split, database, queries, model.device, max(depth, RANKS[-1]))
    # An inverted file's entry is an image number and either a count or a signature: 12 of a bag's 16 bytes.
    size = database.sizes.mean() * (12 / 16 if database.has_signatures else 1)
    unknown = None if model.notes.threshold is None else check_threshold(model, split, descriptors)
    return Outcome(split, ranking, model.dim, float(size), seconds / len(descriptors), model.sizing.pixels, unknown)


def evaluate(model: Model, split: Split, scratch: Path, depth: int = 0) -> Outcome:
    start = time.perf_counter()
    with encode_split(model, split, scratch) as descriptors:
        return judge(model, split, descriptors, time.perf_counter() - start, depth)


def second_look(outcome: Outcome, matcher: Matcher, depth: int) -> Outcome:
    """The outcome once `matcher` has reordered the first `depth` results of each query."""
    split, clock = outcome.split, Stopwatch(matcher.device)
    with clock("all"):
        loaders = matcher.loader(split.queries.paths), matcher.loader(split.database.paths)
        ranking, _ = matcher.reorder(outcome.ranking, depth, *loaders)
    return replace(
        outcome, ranking=ranking, seconds_each=outcome.seconds_each + clock.seconds["all"] / len(split.queries)
    )
