"""A second look at the best candidates, by matching local features.

Shapes: C candidates, N features of the query, M of a candidate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netvlad.aggregation import unit
from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing
from netvlad.retrieval.ranking import Ranking
from netvlad.work import progress

Loader = Callable[[list[int]], list[ImageFeatures]]  # from row numbers

HELD_IMAGES = 1024  # whose features are in memory at once
CPU_SIMILARITIES, GPU_SIMILARITIES = 2**21, 2**27  # at once
MIN_FEATURES = 4


class Matches(NamedTuple):
    sources: Tensor  # (N, 2): where the query's features are
    targets: Tensor  # (C, N, 2): where each one's nearest is
    mutual: Tensor  # (C, N): whether it is that one's nearest too

    def points(self, chosen: Tensor) -> list[np.ndarray]:
        """For each candidate: x and y in both images of the matches in the mask `chosen` (C, N)."""
        both = torch.cat([self.sources.expand_as(self.targets), self.targets], 2)
        return [points[mask] for points, mask in zip(both.cpu().numpy(), chosen.cpu().numpy(), strict=True)]


def match(query: ImageFeatures, candidates: Sequence[ImageFeatures], ratio: float | None = None) -> Matches:
    """With a `ratio`, a mutual match must also be that much nearer than the second nearest."""
    x = query.descriptors
    most = CPU_SIMILARITIES if x.is_cpu else GPU_SIMILARITIES
    step = max(most // (len(x) * max(len(image.positions) for image in candidates)), 1)
    targets, mutual = [], []
    for start in range(0, len(candidates), step):
        descriptors, positions, _ = LocalFeatures.pad(candidates[start : start + step])
        nearest, kept = _mutual_nearest(x @ descriptors.mT, ratio)
        targets.append(positions.take_along_dim(nearest[..., None], 1))
        mutual.append(kept)
    return Matches(query.positions, torch.cat(targets), torch.cat(mutual))


def _mutual_nearest(similarity: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
    """From cosines (C, N, M), which it overwrites: each feature's nearest (C, N), and whether that is mutual."""
    # Positive floats are ordered as their bits are, and a CPU searches integers far faster, in NumPy most of all.
    bits = similarity.view(torch.int16 if similarity.element_size() == 2 else torch.int32)
    nearest = torch.from_numpy(bits.numpy().argmax(2)) if bits.is_cpu else bits.argmax(2)
    best, rivals = bits.gather(2, nearest[..., None])[..., 0], bits.amax(1)
    mutual = (best >= rivals.gather(1, nearest)) & (best > 0)  # padding scores 0
    rows = torch.arange(bits.shape[1], device=bits.device)
    claims = rows.where(mutual, len(rows))
    first = claims.new_full(rivals.shape, len(rows)).scatter_reduce_(1, nearest, claims, "amin")
    mutual = first.gather(1, nearest) == rows  # ties would match one feature twice
    if ratio:
        second = bits.scatter_(2, nearest[..., None], 0).amax(2)
        mutual &= 1 - best.view(similarity.dtype).float() < ratio**2 * (1 - second.view(similarity.dtype).float())
    return nearest, mutual


class Verdict(NamedTuple):
    """For each candidate."""

    inliers: list[np.ndarray]  # (n, 4): x and y in both images of the matches that agree on the geometry
    evidence: np.ndarray


@dataclass
class Matcher:
    features: Extractor
    sizing: Sizing
    device: torch.device
    dtype: torch.dtype

    def judge(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> Verdict:
        raise NotImplementedError

    def merit(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """What candidates are sorted by."""
        raise NotImplementedError

    def extract(self, images: Sequence[Source]) -> list[ImageFeatures]:
        return [self.prepare(image) for image in self.features.each(images, self.sizing, self.device)]

    def prepare(self, image: ImageFeatures) -> ImageFeatures:
        return ImageFeatures(unit(image.descriptors).to(self.dtype), image.positions).to(self.device)

    def compare(
        self, candidates: np.ndarray, load_database: Loader, load_queries: Loader | None = None
    ) -> Iterator[Verdict]:
        """A verdict for each row of candidate ids (Q, k). With no `load_queries`, row i is about database image i."""
        held: dict[int, ImageFeatures] = {}
        with progress("Matching", len(candidates), "query") as bar:
            for rows, needed in _chunks(candidates):
                needed |= set() if load_queries else set(rows)
                held = {image: held[image] for image in needed if image in held}
                missing = sorted(needed - held.keys())
                held |= zip(missing, load_database(missing), strict=True)
                queries = load_queries(rows) if load_queries else [held[row] for row in rows]
                for row, query in zip(rows, queries, strict=True):
                    yield self._judge_usable(query, [held.get(image) for image in candidates[row].tolist()])
                    bar.update()

    def _judge_usable(self, query: ImageFeatures, candidates: Sequence[ImageFeatures | None]) -> Verdict:
        """Fillers, and images with hardly a feature, have no inliers."""
        verdict = Verdict([np.zeros((0, 4), np.float32)] * len(candidates), np.zeros(len(candidates)))
        usable = {place: c for place, c in enumerate(candidates) if c and len(c.positions) >= MIN_FEATURES}
        if usable and len(query.positions) >= MIN_FEATURES:
            for place, inliers, evidence in zip(usable, *self.judge(query, list(usable.values())), strict=True):
                verdict.inliers[place], verdict.evidence[place] = inliers, evidence
        return verdict

    def reorder(
        self, ranking: Ranking, depth: int, load_queries: Loader, load_database: Loader
    ) -> tuple[Ranking, list[list[np.ndarray]]]:
        """Reorder the first `depth` of each row. Scores stay the retrieval's. Also gives their inliers."""
        order = np.tile(np.arange(ranking.ids.shape[1]), (len(ranking.ids), 1))
        inliers = []
        for row, verdict in enumerate(self.compare(ranking.ids[:, :depth], load_database, load_queries)):
            order[row, :depth] = np.argsort(-self.merit(ranking.scores[row, :depth], verdict.evidence), kind="stable")
            inliers.append([verdict.inliers[place] for place in order[row, :depth]])
        return ranking.take(order), inliers

    def loader(self, images: Sequence[Any] | np.ndarray) -> Loader:
        """For images, or for features that were already extracted."""
        if isinstance(images[0], ImageFeatures):
            return lambda rows: [self.prepare(images[row]) for row in rows]
        return lambda rows: self.extract([images[row] for row in rows])


def _chunks(candidates: np.ndarray) -> Iterator[tuple[list[int], set[int]]]:
    """Runs of queries, each with the candidates that it needs, small enough to hold."""
    rows: list[int] = []
    needed: set[int] = set()
    for row, ids in enumerate(candidates.tolist()):
        rows.append(row)
        needed |= set(ids) - {-1}
        if len(rows) + len(needed) >= HELD_IMAGES or row == len(candidates) - 1:
            yield rows, needed
            rows, needed = [], set()
