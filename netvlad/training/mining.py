"""Hard-negative mining from GPS tags (Arandjelović et al., 2016): from positions and descriptors to training tuples.

A tuple is a query, the nearby database image that looks most like it, and the far ones that look most like it. Images
are numbered as in `Split.paths`: the database, then the queries.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from torch import Tensor

from netvlad import ranks
from netvlad.devices import send_array
from netvlad.errors import InputError
from netvlad.places.places import Split
from netvlad.training.batches import Embed, Plan
from netvlad.training.memory import DescriptorMemory
from netvlad.training.settings import Recipe

POSITIVE_SHARE = 0.4  # of the radius by default: the paper's 10 m of 25
WHOLE_DATABASE = 20_000  # up to this many images, each round searches them all; beyond, a subset
SAMPLED_NEGATIVES = 1000  # the fewest in a subset, and the MSLS authors' number
FACING_POSITIVES = 3  # of each query in a subset, where headings vouch for them all
NEIGHBOURHOOD = 8  # the side of the squares whose queries share a round, in negative radii
MAX_QUERIES, MAX_SCORES = 5000, 2**28  # on the device at once; a larger round is mined in parts
SCORES_AT_ONCE = 2**24  # that are searched together; their distances and masks take about 32 bytes a score
REUSED_AT_ONCE = 512  # descriptors in a chunk from the memory bank
NONE = -1  # in place of an image's number, where a tuple has too few negatives


def potential_positives(split: Split, recipe: Recipe) -> csr_array:
    """The database images that may show each query's scene, as a sparse mask (queries, database)."""
    close = recipe.positive_radius or POSITIVE_SHARE * split.radius
    queries, database, distances = split.pairs(max(close, split.radius))
    allowed = distances <= close
    if recipe.max_heading_gap and split.queries.headings is not None and split.database.headings is not None:
        # Where both headings are known, a pair must face the same way, and may then be up to a radius apart.
        turns = split.queries.headings[queries] - split.database.headings[database]
        gaps = np.abs((turns + 180) % 360 - 180)
        allowed = np.where(np.isnan(gaps), allowed, gaps <= recipe.max_heading_gap)
    if recipe.min_positive_distance is not None and split.database.labels is None:
        allowed &= distances > recipe.min_positive_distance
    # These serve only where there is no other: one from the same outing teaches nothing about change,
    # and a distant one blurs the line to the negatives.
    for is_fallback in (split.same_visit(queries, database), distances > close):
        has_better = np.isin(queries, queries[allowed & ~is_fallback])
        allowed &= ~(is_fallback & has_better)
    if not allowed.any():
        unit = split.database.unit
        reach, options = f"within {close:g} {unit}", "recipe.positive_radius"
        if recipe.min_positive_distance is not None:
            reach += f" and beyond {recipe.min_positive_distance:g} {unit}"
            options += " or recipe.min_positive_distance"
        raise InputError(
            f"No training query has a database image {reach} that can be its positive; the closest pair is "
            f"{split.nearest().min():,.1f} {unit} apart. Check the positions and headings, or set {options}."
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
    """The `BatchSource` for GPS tags: each query with its best positive and its hardest negatives.

    A database too large to embed for each round is mined in subsets, as the authors of MSLS do. A subset is the
    round's potential positives and a random sample. Unless the recipe draws candidates as the paper does, a round
    then takes whole neighbourhoods, whose queries share their positives.

    With `reuse_descriptors`, mining embeds only the images that no step has seen since the last mining.
    """

    def __init__(self, split: Split, recipe: Recipe, reuse_descriptors: bool = False) -> None:
        self.split, self.recipe, self.reuse_descriptors = split, recipe, reuse_descriptors
        self.first_query = len(split.database)  # the image number of query 0
        self.positions = np.concatenate([split.database.positions, split.queries.positions])
        self.positives = potential_positives(split, recipe)
        self.queries = np.flatnonzero(np.diff(self.positives.indptr))  # those with no positive are left out
        self.summary = f"{len(self.queries):,} queries and {len(split.database):,} database images"
        self.negative_radius = recipe.negative_radius or max(split.radius, recipe.positive_radius or 0)
        self.hard_negatives = np.full((len(split.queries), recipe.negatives), NONE)
        self.memory = DescriptorMemory(len(split.paths))
        self.in_subsets = len(split.database) > WHOLE_DATABASE
        has_headings = _all_known(split.queries.headings) and _all_known(split.database.headings)
        self.positives_face_query = bool(recipe.max_heading_gap) and has_headings
        self._check_negatives_exist()

    def _check_negatives_exist(self) -> None:
        database, radius = self.split.database, self.negative_radius
        near = database.tree.query_ball_point(self.split.queries.positions, radius, return_length=True)
        if (near < len(database)).any():
            return
        if database.labels is not None:
            raise InputError("The training images all show one place, so none can be a negative. Add other places.")
        raise InputError(
            f"No training query has a database image over {radius:g} {database.unit} away to serve as a "
            "negative. Add other places, or lower data.radius."
        )

    def batches_per_step(self, world: int) -> int:
        """Each rank takes a batch of its own."""
        return world

    def epoch_images(self) -> int:
        """Each query is embedded once, with a positive and its negatives."""
        return len(self.queries) * (2 + self.recipe.negatives)

    def epoch_steps(self, world: int) -> int:
        """Enough steps to take each query once. The last is filled up with repeats."""
        return math.ceil(len(self.queries) / self.recipe.batch_queries / world)

    def rounds(self, world: int, epoch: int, random: np.random.Generator) -> list[np.ndarray]:
        """The queries (steps, world, batch) of each round.

        A round has about `recipe.refresh_queries`, and twice as many each time that the learning rate halves.
        """
        order = random.permutation(self.queries)
        by_neighbourhood = self.in_subsets and not self.recipe.candidates
        if by_neighbourhood:
            order = self._group_by_neighbourhood(order, random)
        batch_size = min(self.recipe.batch_queries, len(order))
        steps = np.resize(order, (self.epoch_steps(world), world, batch_size))
        round_queries = self.recipe.refresh_queries * 2 ** self.recipe.halvings(epoch)
        round_count = min(math.ceil(steps.size / round_queries), len(steps))
        rounds = np.array_split(steps, round_count)
        if by_neighbourhood:  # a batch needs queries far from each other
            return [random.permutation(queries.ravel()).reshape(queries.shape) for queries in rounds]
        return rounds

    def _group_by_neighbourhood(self, queries: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The same queries, square by square of a grid on the ground. The squares come in random order."""
        grid_cells = self.split.queries.positions[queries] // (NEIGHBOURHOOD * self.negative_radius)
        squares, square_of_query = np.unique(grid_cells, axis=0, return_inverse=True)
        turn_of_square = random.permutation(len(squares))
        return queries[np.argsort(turn_of_square[square_of_query.ravel()], kind="stable")]

    def choose(self, anchors: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """`mine` for the round's distinct queries, in rising order."""
        queries = np.unique(anchors)
        if not self.memory.is_known.any():
            return self.mine(queries, embed, random)
        mined = self.mine(queries, partial(self._embed_or_reuse, embed), random)
        self.memory.is_known[:] = False  # by the next round they are stale
        return mined

    def observe(self, images: np.ndarray, descriptors: Tensor) -> None:
        """Keep a step's descriptors (M, d) for the next mining."""
        # Several ranks each see only a part, and share the embedding instead.
        if self.reuse_descriptors and ranks.world() == 1:
            self.memory.write(images, descriptors)

    def _embed_or_reuse(self, embed: Embed, images: np.ndarray) -> Iterator[Tensor]:
        """What `embed(images)` gives, computed only for the images that the memory bank lacks."""
        unseen = images[~self.memory.is_known[images]]
        if len(unseen):
            start = 0
            for chunk in embed(unseen):
                self.memory.write(unseen[start : start + len(chunk)], chunk)
                start += len(chunk)
        for part in np.array_split(images, math.ceil(len(images) / REUSED_AT_ONCE)):
            vectors = self.memory.read(part)
            yield vectors if vectors.is_cuda else vectors.float()

    def plans(self, anchors: np.ndarray, chosen: np.ndarray, steps: range) -> Iterator[Plan]:
        """This rank's batch of tuples for each of `steps`."""
        distinct = np.unique(anchors)
        for queries in anchors[steps, ranks.rank()]:
            yield self.plan(queries, chosen[np.searchsorted(distinct, queries)])

    def mine(self, queries: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """(Q, 1 + negatives): each query's best positive, then its hardest negatives, padded with `NONE`."""
        images, violates_margin = self._search(queries, embed, random)
        self.hard_negatives[queries] = images[:, 1:]
        if self.recipe.share_batch:  # even an easy negative is one more image for the other anchors
            return images
        return np.where(violates_margin, images, NONE)

    def _search(self, queries: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """(2, Q, 1 + negatives): the images of each query's tuple, and whether each is within the margin."""
        positives, sample = self._subset(queries, random)
        pool = np.union1d(sample, positives.indices)  # the database images to embed
        if self.recipe.candidates:
            earlier = self.hard_negatives[queries]
            pool = np.union1d(pool, earlier[earlier != NONE])
        if len(queries) > MAX_QUERIES or (len(queries) > 1 and len(queries) * len(pool) > MAX_SCORES):
            halves = [self._search(half, embed, random) for half in np.array_split(queries, 2)]
            return np.concatenate(halves, axis=1)

        similarities = _similarities(list(embed(self.first_query + queries)), embed(pool), len(pool))
        device = similarities.device
        generator = torch.Generator(device).manual_seed(int(random.integers(2**31)))
        is_sampled = np.isin(pool, sample)
        at_once = max(SCORES_AT_ONCE // len(pool), 1)
        parts = []
        for start in range(0, len(queries), at_once):
            rows = slice(start, start + at_once)
            is_negative = self._are_far(queries[rows], pool, device)
            if self.recipe.candidates:
                is_negative &= self._draw_candidates(queries[rows], pool, is_negative, is_sampled, generator)
            is_positive = send_array(positives[rows][:, pool].toarray(), device)
            parts.append(self._hardest(similarities[rows], is_positive, is_negative))
        columns, violates_margin = ranks.copy_from_first(torch.cat(parts, 1)).cpu().numpy()
        images = np.where(columns == NONE, NONE, pool[columns])
        return np.stack([images, violates_margin])

    def _subset(self, queries: np.ndarray, random: np.random.Generator) -> tuple[csr_array, np.ndarray]:
        """The positives (Q, database) to choose among, and the sample of the database that negatives come from."""
        positives, database_size = self.positives[queries], len(self.split.database)
        if not self.in_subsets:
            return positives, np.arange(database_size)
        if self.positives_face_query:
            positives = _keep_first(positives, random.random(database_size), FACING_POSITIVES)
        count = max(SAMPLED_NEGATIVES, len(queries) * self.recipe.negatives // 4, 2 * (self.recipe.candidates or 0))
        return positives, random.choice(database_size, min(count, database_size), replace=False)

    def _are_far(self, queries: np.ndarray, pool: np.ndarray, device: torch.device) -> Tensor:
        """(Q, pool) bool: the definite negatives, which lie beyond the negative radius."""
        query_positions = send_array(self.positions[self.first_query + queries], device)
        pool_positions = send_array(self.positions[pool], device)
        # The matrix form would square UTM's millions, and lose the centimetres.
        distances = torch.cdist(query_positions, pool_positions, compute_mode="donot_use_mm_for_euclid_dist")
        return distances > self.negative_radius

    def _draw_candidates(
        self, queries: np.ndarray, pool: np.ndarray, is_far: Tensor, is_sampled: np.ndarray, generator: torch.Generator
    ) -> Tensor:
        """(Q, pool) bool, as in the paper: `recipe.candidates` random negatives, and the last round's hardest."""
        assert self.recipe.candidates
        device = is_far.device
        eligible = is_far & send_array(is_sampled, device)
        priorities = torch.rand(is_far.shape, generator=generator, device=device)
        highest, _ = _masked_topk(priorities, eligible, self.recipe.candidates)
        is_drawn = eligible & (priorities >= highest[:, -1:])
        earlier = send_array(self.hard_negatives[queries], device)
        was_hard = (earlier[:, :, None] == send_array(pool, device)).any(1)
        return is_drawn | was_hard

    def _hardest(self, similarities: Tensor, is_positive: Tensor, is_negative: Tensor) -> Tensor:
        """From three (Q, pool), the tuples' columns and whether each is within the margin: (2, Q, 1 + negatives)."""
        similarities = similarities.float().nan_to_num()
        positive_score, positive = _masked_topk(similarities, is_positive, 1)
        negative_scores, negatives = _masked_topk(similarities, is_negative, self.recipe.negatives)
        scores = torch.cat([positive_score, negative_scores], 1)
        columns = torch.cat([positive, negatives], 1).masked_fill(scores.isinf(), NONE)
        # d2(q, p) + margin > d2(q, n), where d2 = 2 - 2 cosine. The positive itself always passes.
        violates_margin = 2 * (scores - positive_score) + self.recipe.margin > 0
        return torch.stack([columns, violates_margin.long()])

    def plan(self, queries: np.ndarray, mined: np.ndarray) -> Plan:
        """The batch for queries (Q,) and their rows from `mine`. An image that is in several tuples comes once."""
        has_negative = (mined[:, 1:] != NONE).any(1)
        if not has_negative.any():
            has_negative[0] = True  # every rank must take every step
        query_images, mined = self.first_query + queries[has_negative], mined[has_negative]
        images = np.union1d(query_images, mined[mined != NONE])
        anchors = np.searchsorted(images, query_images)
        positives = np.zeros((len(images), len(images)), bool)
        positives[anchors, np.searchsorted(images, mined[:, 0])] = True
        if self.recipe.share_batch:  # positives are anchors too, and every far image is a negative
            are_far = cdist(self.positions[images], self.positions[images]) > self.negative_radius
            return Plan(images, positives | positives.T, are_far)
        negatives = np.zeros_like(positives)
        negatives[anchors] = (mined[:, 1:, None] == images).any(1)
        return Plan(images, positives, negatives)


def _all_known(headings: np.ndarray | None) -> bool:
    return headings is not None and bool(np.isfinite(headings).all())


def _similarities(queries: list[Tensor], pool: Iterable[Tensor], pool_size: int) -> Tensor:
    """Cosines (Q, pool), from chunks of unit descriptors. The pool's are freed chunk by chunk."""
    similarities = queries[0].new_empty(sum(map(len, queries)), pool_size)
    start = 0
    for chunk in pool:
        similarities[:, start : start + len(chunk)] = torch.cat([part @ chunk.T for part in queries])
        start += len(chunk)
    return similarities


def _masked_topk(values: Tensor, mask: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest values in each row that `mask` allows, and their columns. A row with too few ends in -inf."""
    masked = values.masked_fill(~mask, -torch.inf)
    return torch.nn.functional.pad(masked, (0, k), value=-torch.inf).topk(k)


def _keep_first(mask: csr_array, keys: np.ndarray, count: int) -> csr_array:
    """In each row, the `count` marked columns with the lowest keys. Rows that overlap mostly keep the same ones."""
    rows = np.repeat(np.arange(mask.shape[0]), np.diff(mask.indptr))
    columns = mask.indices[np.lexsort((keys[mask.indices], rows))]
    kept = np.arange(len(rows)) - mask.indptr[rows] < count
    return csr_array((np.ones(kept.sum(), bool), (rows[kept], columns[kept])), shape=mask.shape)
