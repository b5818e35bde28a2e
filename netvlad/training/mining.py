"""From positions and current descriptors to training tuples.

Images are numbered as in `Split.paths`: the database, then the queries.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from torch import Tensor

from netvlad.devices import send
from netvlad.errors import InputError
from netvlad.places.places import Split
from netvlad.training import ranks
from netvlad.training.settings import Recipe

POSITIVE_SHARE = 0.4  # of the radius by default: the paper's 10 m of 25
WHOLE_DATABASE = 20_000  # up to this many images, each round searches them all; beyond, a subset
SAMPLED_NEGATIVES = 1000  # the fewest in a subset, and the MSLS authors' number
FACING_POSITIVES = 3  # of each query in a subset, where headings vouch for them all
NEIGHBOURHOOD = 8  # the side of the squares whose queries share a round, in negative radii
MAX_QUERIES, MAX_SCORES = 5000, 2**28  # on the device at once; a larger round is mined in parts
SCORES_AT_ONCE = 2**24
NONE = -1

Embed = Callable[[np.ndarray], Iterable[Tensor]]  # from image numbers to their descriptors (n, d), in chunks


class Plan(NamedTuple):
    """One batch: its distinct images, and the roles among them."""

    images: np.ndarray  # (M,)
    anchors: np.ndarray  # (A,) indices into `images`
    positives: np.ndarray  # (A,)
    negatives: np.ndarray  # (A, M) bool


def potential_positives(split: Split, recipe: Recipe) -> csr_array:
    """(queries, database): the images that may show each query's scene."""
    close = recipe.positive_radius or POSITIVE_SHARE * split.radius
    queries, database, distances = split.pairs(max(close, split.radius))
    allowed = distances <= close
    if recipe.max_heading_gap and split.queries.headings is not None and split.database.headings is not None:
        gaps = np.abs((split.queries.headings[queries] - split.database.headings[database] + 180) % 360 - 180)
        allowed = np.where(np.isnan(gaps), allowed, gaps <= recipe.max_heading_gap)
    if recipe.min_positive_distance is not None:
        allowed &= distances > recipe.min_positive_distance
    # These serve only where there is no other: one from the same outing teaches nothing about change,
    # and a distant one blurs the line to the negatives.
    for lesser in (split.same_visit(queries, database), distances > close):
        allowed &= ~(lesser & np.isin(queries, queries[allowed & ~lesser]))
    if not allowed.any():
        unit = split.database.unit
        raise InputError(
            f"No training query has a database image within {close:g} {unit} that can be its positive; the closest "
            f"pair is {split.nearest().min():,.1f} {unit} apart. Check the positions and headings, or set "
            "recipe.positive_radius."
        )
    shape = len(split.queries), len(split.database)
    return csr_array((np.ones(allowed.sum(), bool), (queries[allowed], database[allowed])), shape=shape)


def mining_bytes(split: Split, recipe: Recipe, descriptor_bytes: int) -> int:
    """About the most that mining holds on the device: the queries, their scores, and the masks of some."""
    largest_round = MAX_QUERIES if recipe.halve_every else min(recipe.refresh_queries, MAX_QUERIES)
    queries = min(len(split.queries), largest_round)
    scores = min(queries * len(split.database), MAX_SCORES)
    return queries * descriptor_bytes + 4 * scores + 32 * min(scores, SCORES_AT_ONCE)


class Miner:
    """A database too large to embed for each round is mined in subsets, as the authors of MSLS do.

    A subset is the round's potential positives and a random sample. Unless the recipe draws candidates as the
    paper does, a round takes whole neighbourhoods, whose queries share their positives.
    """

    def __init__(self, split: Split, recipe: Recipe) -> None:
        self.split, self.recipe, self.first_query = split, recipe, len(split.database)
        self.positives = potential_positives(split, recipe)
        self.queries = np.flatnonzero(np.diff(self.positives.indptr))  # those with no positive are left out
        self.far = recipe.negative_radius or max(split.radius, recipe.positive_radius or 0)
        self.positions = np.concatenate([split.database.positions, split.queries.positions])
        self.remembered = np.full((len(split.queries), recipe.negatives), NONE)  # last time's hardest
        self.in_subsets = self.first_query > WHOLE_DATABASE
        headings = split.queries.headings, split.database.headings
        self.facing = bool(recipe.max_heading_gap) and all(h is not None and np.isfinite(h).all() for h in headings)
        near = split.database.tree.query_ball_point(split.queries.positions, self.far, return_length=True)
        if (near == len(split.database)).all():
            raise InputError(
                f"No training query has a database image over {self.far:g} {split.database.unit} away to serve as a "
                "negative. Add other places, or lower data.radius."
            )

    def epoch_steps(self, world: int) -> int:
        """The steps of an epoch on `world` ranks."""
        return math.ceil(len(self.queries) / self.recipe.batch_queries / world)

    def rounds(self, world: int, refresh: int, random: np.random.Generator) -> list[np.ndarray]:
        """An epoch's queries in even rounds of about `refresh`, each (steps, ranks, queries a batch)."""
        order = random.permutation(self.queries)
        by_neighbourhood = self.in_subsets and not self.recipe.candidates
        if by_neighbourhood:
            squares = self.split.queries.positions[order] // (NEIGHBOURHOOD * self.far)
            square = np.unique(squares, axis=0, return_inverse=True)[1].ravel()
            order = order[np.argsort(random.permutation(square.max() + 1)[square], kind="stable")]
        steps = np.resize(order, (self.epoch_steps(world), world, min(self.recipe.batch_queries, len(order))))
        rounds = np.array_split(steps, min(math.ceil(steps.size / refresh), len(steps)))
        if by_neighbourhood:  # a batch needs queries far from each other
            return [random.permutation(queries.ravel()).reshape(queries.shape) for queries in rounds]
        return rounds

    def mine(self, queries: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """For each query: its best positive, then its hardest negatives, padded with `NONE`."""
        images, violates = self._hardest(queries, embed, random)
        self.remembered[queries] = images[:, 1:]
        # In a shared batch even an easy negative is one more image for the other anchors.
        return images if self.recipe.share_batch else np.where(violates, images, NONE)

    def _hardest(self, queries: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """(2, Q, 1 + negatives): the images chosen, and whether each is within the margin."""
        positives, sample = self._subset(queries, random)
        remembered = self.remembered[queries if self.recipe.candidates else []]
        pool = np.unique(np.concatenate([sample, positives.indices, remembered[remembered != NONE]]))
        if len(queries) > MAX_QUERIES or (len(queries) > 1 and len(queries) * len(pool) > MAX_SCORES):
            return np.concatenate([self._hardest(half, embed, random) for half in np.array_split(queries, 2)], 1)
        scores = _scores(list(embed(self.first_query + queries)), embed(pool), len(pool))
        draws = torch.Generator(scores.device).manual_seed(int(random.integers(2**31)))
        sampled, step, parts = np.isin(pool, sample), max(SCORES_AT_ONCE // len(pool), 1), []
        for rows in (slice(start, start + step) for start in range(0, len(queries), step)):
            parts.append(self._choose(queries[rows], pool, positives[rows], sampled, scores[rows].float(), draws))
        places, violates = ranks.copy_from_first(torch.cat(parts, 1)).cpu().numpy()
        return np.stack([np.where(places == NONE, NONE, pool[places]), violates])

    def _subset(self, queries: np.ndarray, random: np.random.Generator) -> tuple[csr_array, np.ndarray]:
        """The positives (Q, database) to choose among, and the sample that negatives are drawn from."""
        positives = self.positives[queries]
        if not self.in_subsets:
            return positives, np.arange(self.first_query)
        if self.facing:
            positives = _keep_first(positives, random.random(self.first_query), FACING_POSITIVES)
        count = max(SAMPLED_NEGATIVES, len(queries) * self.recipe.negatives // 4, 2 * (self.recipe.candidates or 0))
        return positives, random.choice(self.first_query, min(count, self.first_query), replace=False)

    def _choose(
        self,
        queries: np.ndarray,
        pool: np.ndarray,
        positives: csr_array,
        sampled: np.ndarray,
        scores: Tensor,
        draws: torch.Generator,
    ) -> Tensor:
        """(2, Q, 1 + negatives): places in the pool, and whether each of those images is within the margin."""

        def on_device(array: np.ndarray) -> Tensor:
            return send(torch.from_numpy(array), scores.device)

        def best(values: Tensor, mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
            masked = values.masked_fill(~mask, -torch.inf)
            return torch.nn.functional.pad(masked, (0, count), value=-torch.inf).topk(count)

        here, there = (on_device(self.positions[images]) for images in (self.first_query + queries, pool))
        # The matrix form would square UTM's millions, and lose the centimetres.
        negative = torch.cdist(here, there, compute_mode="donot_use_mm_for_euclid_dist") > self.far
        if self.recipe.candidates:
            lots = torch.rand(scores.shape, generator=draws, device=scores.device)
            eligible = negative & on_device(sampled)
            drawn = eligible & (lots >= best(lots, eligible, self.recipe.candidates)[0][:, -1:])
            negative &= drawn | (on_device(self.remembered[queries])[:, :, None] == on_device(pool)).any(1)
        positive, scores = on_device(positives[:, pool].toarray()), scores.nan_to_num()
        found = best(scores, positive, 1), best(scores, negative, self.recipe.negatives)
        values, places = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        violates = 2 * (values - values[:, :1]) + self.recipe.margin > 0
        return torch.stack([places.masked_fill(values.isinf(), NONE), violates.long()])

    def plan(self, queries: np.ndarray, mined: np.ndarray) -> Plan:
        """Each image is embedded once, however many tuples it is in."""
        useful = (mined[:, 1:] != NONE).any(1)
        useful[0] |= not useful.any()  # every rank must take every step
        queries, mined = self.first_query + queries[useful], mined[useful]
        images = np.unique(np.concatenate([queries, mined[mined != NONE]]))
        anchors, positives = np.searchsorted(images, [queries, mined[:, 0]])
        if not self.recipe.share_batch:
            return Plan(images, anchors, positives, (mined[:, 1:, None] == images).any(1))
        anchors, positives = np.concatenate([anchors, positives]), np.concatenate([positives, anchors])
        far = cdist(self.positions[images[anchors]], self.positions[images]) > self.far
        return Plan(images, anchors, positives, far)


def _scores(queries: list[Tensor], pool: Iterable[Tensor], pool_size: int) -> Tensor:
    """Cosines (Q, pool). The pool's descriptors are let go chunk by chunk."""
    scores, start = queries[0].new_empty(sum(map(len, queries)), pool_size), 0
    for chunk in pool:
        scores[:, start : start + len(chunk)] = torch.cat([part @ chunk.T for part in queries])
        start += len(chunk)
    return scores


def _keep_first(marks: csr_array, lots: np.ndarray, count: int) -> csr_array:
    """In each row, the `count` marked columns with the lowest lots. Rows that overlap mostly keep the same ones."""
    rows = np.repeat(np.arange(marks.shape[0]), np.diff(marks.indptr))
    columns = marks.indices[np.lexsort((lots[marks.indices], rows))]
    kept = np.arange(len(rows)) - marks.indptr[rows] < count
    return csr_array((np.ones(kept.sum(), bool), (rows[kept], columns[kept])), shape=marks.shape)
