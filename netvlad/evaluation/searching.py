"""The search that a map runs, on a split, so that what is measured is what users get."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from netvlad.evaluation.average_precision import average_precisions, listed_precisions
from netvlad.evaluation.recall import RANKS, Outcome, by_role, rank
from netvlad.model import Encoded, Model
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval import sequence
from netvlad.retrieval.background import Background, sample_ids
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.confidence import place_radius
from netvlad.retrieval.descriptors import SHARD_BYTES, Descriptors
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.ranking import Ranking
from netvlad.retrieval.search import Queries, Search


@dataclass(frozen=True)
class EncodedSplit:
    """A split with one method's `descriptors` of `split.paths`, and their local `records` if it has any."""

    split: Split
    descriptors: Descriptors
    records: Descriptors | None
    device: torch.device
    scratch: Path

    def part(self, database: np.ndarray, queries: np.ndarray) -> "EncodedSplit":
        """With only these rows of each role."""
        split, rows = self.split, np.concatenate([database, len(self.split.database) + queries])
        return replace(
            self,
            split=Split(split.name, split.database[database], split.queries[queries]),
            descriptors=self.descriptors.subset(rows),
            records=self.records and self.records.subset(rows),
        )

    def local_records(self, rows: np.ndarray) -> list[bytes]:
        """Those of these rows of `split.paths`, or none."""
        return [record.tobytes() for record in self.records.records(rows)] if self.records else []


class SplitDatabase:
    """A split's database as a `Database`, for the queries `asking`. The split's own rules limit each one's results."""

    def __init__(self, encoded: EncodedSplit) -> None:
        self.encoded, self.images = encoded, encoded.split.database
        self.descriptors = by_role(encoded.split, encoded.descriptors)[0]
        self.size, self.asking = len(self.images), np.arange(len(encoded.split.queries))
        self.background = (
            None if self.descriptors.is_sparse else Background(self.vectors(np.array(sample_ids(self.size))))
        )
        self.place_radius = place_radius(self.positions, self.size, self.images.on_earth is not None)

    @cached_property
    def all_positions(self) -> np.ndarray:
        """(n, 3). Labels are ground truth, which a map does not have, so they give none."""
        if self.images.labels is None:
            return self.images.positions
        return np.full((self.size, 3), np.nan) if self.images.locations is None else self.images.locations

    def rank(self, queries: Encoded, k: int) -> Ranking:
        split = Split(self.encoded.split.name, self.images, self.encoded.split.queries[self.asking])
        with Descriptors(len(queries), self.descriptors.dim, self.encoded.scratch) as asked:
            asked.fill([queries])
            return rank(split, self.descriptors, asked, self.encoded.device, k)

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.descriptors[ids])

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return self.all_positions[ids]

    def local_record(self, image: int) -> bytes:
        return b"".join(self.encoded.local_records(np.array([image])))

    def photo(self, image: int) -> str:
        return self.images.paths[image]


def search_needs(split: Split, query_bytes: float) -> Needs:
    """What `search_split` adds to the needs of ranking: a shard of the queries, adapted to the database."""
    return Needs(disk=min(len(split.queries) * query_bytes, SHARD_BYTES))


def search_split(search: Search, encoded: EncodedSplit, k: int, without_blank: bool = False) -> Candidates:
    """At least `k` candidates for every query of the split."""
    database, (_, queries), parts = SplitDatabase(encoded), by_role(encoded.split, encoded.descriptors), []
    step = min(stored.rows_in(SHARD_BYTES) for stored in (queries, encoded.records) if stored)
    for start in range(0, len(queries), step):
        database.asking = rows = np.arange(start, min(start + step, len(queries)))
        paths = encoded.split.queries.paths[rows].tolist()
        asked = Queries(queries[rows], encoded.local_records(database.size + rows), paths)
        found = search(database, asked, k)._replace(inliers=())
        parts.append(found.without(asked.are_blank) if without_blank else found)
    return Candidates.join(parts)


@dataclass(frozen=True)
class Searches:
    """The rows that follow a method's own: the default search, and those of the options of `eval.py`."""

    ENDINGS = ("+search", "+rerank", "+verify", "+sequence")

    default: bool = False
    rerank: int = 0
    verify: int = 0
    sequence: str | None = None

    def outcomes(self, model: Model | None, plain: Outcome, encoded: EncodedSplit) -> dict[str, Outcome]:
        """By the ending of each row's name. `plain` is the method's outcome under the standard protocol."""
        rankers: dict[str, Callable[[], Ranking]] = {}
        if self.default and model:
            rankers["+search"] = partial(_searched, Search(model), encoded)
        if self.rerank and model:
            rankers["+rerank"] = partial(_searched, Search(model, rerank=self.rerank), encoded)
        if self.verify:
            rankers["+verify"] = partial(_searched, Search(model, verify=self.verify), encoded)
        if self.sequence:
            rankers["+sequence"] = partial(_followed, Search(model), encoded, self.sequence)
        outcomes = {}
        for ending, ranker in rankers.items():
            start, ranking = time.perf_counter(), ranker()
            seconds = plain.seconds_each + (time.perf_counter() - start) / len(ranking.ids)
            outcomes[ending] = replace(plain, ranking=ranking, seconds_each=seconds, unknown_places=None)
            if plain.precision_beyond is not None:
                outcomes[ending].precision_beyond = _precision_beyond(encoded, ranking.ids.shape[1])
        return outcomes


def _searched(search: Search, encoded: EncodedSplit) -> Ranking:
    return search_split(search, encoded, RANKS[-1]).ranking


def _followed(search: Search, encoded: EncodedSplit, mode: str) -> Ranking:
    """Each visit's queries are one drive, in the order in which they were read."""
    split = encoded.split
    visits = np.zeros(len(split.queries)) if split.queries.visits is None else split.queries.visits
    ranking, images = Ranking.empty(len(visits), RANKS[-1]), np.arange(len(split.database))
    for visit in np.unique(visits):
        frames = np.flatnonzero(visits == visit)
        # A drive's own images would give the filter the road that it took.
        ids = images[~split.same_visit(frames[:1], images)] if split.database.other_visits_only else images
        if len(ids):
            found = search_split(search, encoded.part(ids, frames), sequence.DEPTH, without_blank=True)
            drive = sequence.follow(found, Layout(split.database.positions[ids]), mode)
            best = drive.ranking.keep(drive.ids >= 0, RANKS[-1])
            ranking.ids[frames], ranking.scores[frames] = np.where(best.ids >= 0, ids[best.ids], -1), best.scores
    return ranking


def _precision_beyond(encoded: EncodedSplit, depth: int) -> np.ndarray:
    """(Q,): the part of each average precision past the search's `depth` candidates, in the order that chose those."""
    split, database = encoded.split, SplitDatabase(encoded)
    queries = by_role(split, encoded.descriptors)[1]
    with Descriptors(len(queries), queries.dim, encoded.scratch) as asked:
        background = database.background
        asked.fill(background.adapt(np.asarray(shard)) if background else shard for shard in queries.shards())
        listed = Outcome(split, rank(split, database.descriptors, asked, encoded.device, depth))
        whole = average_precisions(split, database.descriptors, asked, encoded.device)
    return whole - listed_precisions(listed.right, split.positives)
