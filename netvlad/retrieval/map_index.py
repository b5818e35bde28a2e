"""Searching a map's descriptors. Each index follows a catalogue, and ranks its ids before `stop`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from netvlad.retrieval.catalogue import NEWEST, Catalogue
from netvlad.retrieval.codes import CodeBlock, CodedQuery, Codes, code_bytes
from netvlad.retrieval.dense import search_blocks
from netvlad.retrieval.ranking import Index, Ranking
from netvlad.retrieval.segment import Segment
from netvlad.work import in_threads, progress

SHORTLIST = 2  # candidates that are scored exactly, for each that is asked for
MIN_SHORTLIST = 48
IMAGES_A_CANDIDATE = 100_000  # a larger map has more near rivals, and gets one more candidate for this many images
MAX_EXACT_ON_CPU = 4096  # images. Beyond them, multiplying a query by all costs more than its shortlist.
BLOCK_IMAGES = 2**17
SETTLED_IMAGES = 512  # a smaller segment among the newest will soon be merged, and is not worth joining to a block
RANKED_AT_ONCE = 2**22  # queries times results
CATALOGUE_BYTES = 80  # an image's row, position, keys and factors

Estimates = tuple[np.ndarray, np.ndarray]  # some places in a block, and their estimated scores
Estimator = Callable[[CodeBlock, int, CodedQuery], Estimates]  # for a block, given its first id


def memory_bytes(catalogue: Catalogue) -> int:
    """About what an open map takes once it has been searched, besides its model."""
    total = CATALOGUE_BYTES * len(catalogue)
    for file in (segment.file for segment in catalogue.segments):
        if "words" in file:
            total += file.shape("words")[0] * (12 if "signatures" in file else 8)
        else:
            images, dim = file.shape("vectors")
            total += images * (2 * dim if catalogue.manifest.compressed else code_bytes(dim))
    return total


class DenseMapIndex:
    """Codes in memory pick a shortlist, whose vectors are read from the disk. Scores are true cosines."""

    def __init__(self, catalogue: Catalogue, device: torch.device) -> None:
        self.catalogue, self.device = catalogue, device
        self.segments: list[Segment] = []  # what the blocks were made for
        self.blocks: dict[tuple[Segment, ...], CodeBlock] = {}
        self.centres: dict[int | None, np.ndarray] = {}  # by `Segment.centre_id`

    def search(self, queries: np.ndarray, k: int, stop: int) -> Ranking:
        shortlist = _shortlist(k, stop)
        # Where the shortlists together are as long as the map, all of it is read once instead.
        if stop <= shortlist * len(queries) and (
            self.device.type == "cuda" or stop <= max(MAX_EXACT_ON_CPU, shortlist)
        ):
            return search_blocks(queries, self._vectors(stop), k, self.device)
        self._load()
        return self._each(queries, k, partial(self._estimate, shortlist=shortlist, stop=stop), shortlist)

    def search_among(self, queries: np.ndarray, k: int, ids: np.ndarray) -> Ranking:
        """`search` for the images with these sorted ids alone."""
        shortlist = _shortlist(k, len(ids))
        if len(ids) <= min(shortlist * len(queries), max(MAX_EXACT_ON_CPU, shortlist)):
            found = search_blocks(queries, [torch.from_numpy(self.catalogue.vectors(ids.tolist()))], k, self.device)
            return Ranking(np.where(found.ids >= 0, ids[found.ids], -1), found.scores)
        self._load()
        return self._each(queries, k, partial(self._estimate_among, ids=ids), shortlist)

    def _each(self, queries: np.ndarray, k: int, estimate: Estimator, shortlist: int) -> Ranking:
        ranking, rank = Ranking.empty(len(queries), k), partial(self._rank, estimate=estimate, shortlist=shortlist)
        with progress("Searching", len(queries), "query") as bar:
            for row, (ids, scores) in enumerate(in_threads(rank, queries) if len(queries) > 1 else map(rank, queries)):
                ranking.ids[row, : len(ids)], ranking.scores[row, : len(ids)] = ids[:k], scores[:k]
                bar.update()
        return ranking

    def _vectors(self, stop: int) -> Iterator[torch.Tensor]:
        for segment, start in zip(self.catalogue.segments, self.catalogue.starts, strict=False):
            if start < stop:
                yield torch.from_numpy(segment.descriptors()[: stop - start])

    def _estimate(self, block: CodeBlock, start: int, query: CodedQuery, shortlist: int, stop: int) -> Estimates:
        if start >= stop:
            return np.zeros(0, np.int64), np.zeros(0, np.float32)
        return block.estimate(query, shortlist, stop - start)

    def _estimate_among(self, block: CodeBlock, start: int, query: CodedQuery, ids: np.ndarray) -> Estimates:
        first, end = ids.searchsorted([start, start + len(block)])
        places = ids[first:end] - start
        # A scanner keeps the codes' first quarter to itself, and the rest stands for the whole.
        whole, rest = query.planes.shape[1], block.bits.shape[1]
        products = query.products(block.bits.take(places, axis=0), start=whole - rest) * whole / rest
        return places, query.offset + block.biases[places] + block.scales[places] * products

    def _rank(self, query: np.ndarray, estimate: Estimator, shortlist: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of one query's shortlist and their cosines, best first."""
        coded = {centre_id: CodedQuery(query, centre) for centre_id, centre in self.centres.items()}
        found, start = [], 0
        for segments, block in self.blocks.items():
            places, estimates = estimate(block, start, coded[segments[0].centre_id])
            found.append((start + places, estimates))
            start += len(block)
        ids, estimates = map(np.concatenate, zip(*found, strict=True))
        ids = np.sort(ids[np.argpartition(-estimates, min(shortlist, len(ids)) - 1)[:shortlist]])
        scores = self.catalogue.vectors(ids.tolist()) @ query
        order = np.argsort(-scores, kind="stable")
        order = order[scores[order] != 0]  # an image with no features matches nothing
        return ids[order], scores[order]

    def _load(self) -> None:
        """Read the codes of the blocks that have changed."""
        if self.segments is self.catalogue.segments:
            return
        groups = _groups(self.catalogue.segments)
        self.blocks = {group: self.blocks[group] for group in groups if group in self.blocks}
        firsts = {group[0].centre_id: group[0] for group in groups}
        self.centres = {key: self.centres[key] if key in self.centres else self._centre(firsts[key]) for key in firsts}
        for group in groups:
            if group not in self.blocks:
                parts = (segment.codes(self.centres[segment.centre_id]) for segment in group)
                self.blocks[group] = CodeBlock(Codes(*map(np.concatenate, zip(*parts, strict=True))))
        self.blocks, self.segments = {group: self.blocks[group] for group in groups}, self.catalogue.segments

    def _centre(self, segment: Segment) -> np.ndarray:
        return self.catalogue.sample().mean(0) if segment.is_old else segment.file["centre"]


def _shortlist(k: int, images: int) -> int:
    return max(SHORTLIST * k, MIN_SHORTLIST) + images // IMAGES_A_CANDIDATE


def _groups(segments: Sequence[Segment]) -> list[tuple[Segment, ...]]:
    """Runs of segments that make one block each."""
    groups: list[list[Segment]] = []
    images = 0
    for number, segment in enumerate(segments):
        is_passing = number >= len(segments) - NEWEST and segment.count < SETTLED_IMAGES
        images += segment.count
        if not groups or is_passing or images > BLOCK_IMAGES or segment.centre_id != groups[-1][0].centre_id:
            groups.append([])
            images = segment.count
        groups[-1].append(segment)
    return list(map(tuple, groups))


class InMemoryMapIndex:
    """Keeps an index that can only grow, such as an inverted file, in step with a map. A removal starts it anew."""

    def __init__(self, catalogue: Catalogue, new_index: Callable[[], Index]) -> None:
        self.catalogue, self.new_index = catalogue, new_index
        self.index, self.removed = new_index(), catalogue.manifest.removed

    def search(self, queries: Any, k: int, stop: int) -> Ranking:
        return self._search(queries, k, len(self.catalogue) - stop, lambda ids: ids < stop)

    def search_among(self, queries: Any, k: int, ids: np.ndarray) -> Ranking:
        """`search` for the images with these ids alone."""
        is_wanted = np.zeros(len(self.catalogue), bool)
        is_wanted[ids] = True
        return self._search(queries, k, len(self.catalogue) - len(ids), is_wanted.__getitem__)

    def _search(self, queries: Any, k: int, unwanted: int, is_wanted: Callable[[np.ndarray], np.ndarray]) -> Ranking:
        """Rank deep enough that `k` are left even if all the `unwanted` images come first."""
        catalogue, depth = self.catalogue, k + unwanted
        if self.removed != catalogue.manifest.removed:
            self.index, self.removed = self.new_index(), catalogue.manifest.removed
        while len(self.index) < len(catalogue):
            segment, place = catalogue.find(len(self.index))
            self.index.add(segment.descriptors()[place:])
        ranking, step = Ranking.empty(len(queries), k), max(RANKED_AT_ONCE // depth, 1)
        for start in range(0, len(queries), step):
            found = self.index.search(queries[start : start + step], depth)
            ranking.ids[start : start + step], ranking.scores[start : start + step] = found.keep(
                is_wanted(found.ids), k
            )
        return ranking
