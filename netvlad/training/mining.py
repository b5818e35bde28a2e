"""From positions and current descriptors to training tuples.

Images are numbered as in `Split.paths`: the database, then the queries.
"""

from collections.abc import Callable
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
POOL = 20_000  # database images searched for negatives in one round, where the recipe samples none itself
SCORES_AT_ONCE = 2**24
NONE = -1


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


class Miner:
    def __init__(self, split: Split, recipe: Recipe) -> None:
        self.split, self.recipe, self.first_query = split, recipe, len(split.database)
        self.positives = potential_positives(split, recipe)
        self.queries = np.flatnonzero(np.diff(self.positives.indptr))  # those with no positive are left out
        self.far = recipe.negative_radius or max(split.radius, recipe.positive_radius or 0)
        self.positions = np.concatenate([split.database.positions, split.queries.positions])
        self.remembered = np.full((len(split.queries), recipe.negatives), NONE)  # last time's hardest
        near = split.database.tree.query_ball_point(split.queries.positions, self.far, return_length=True)
        if (near == len(split.database)).all():
            raise InputError(
                f"No training query has a database image over {self.far:g} {split.database.unit} away to serve as a "
                "negative. Add other places, or lower data.radius."
            )

    def mine(
        self, queries: np.ndarray, embed: Callable[[np.ndarray], Tensor], random: np.random.Generator
    ) -> np.ndarray:
        """For each query: its best positive, then its hardest negatives, padded with `NONE`."""
        pool = np.arange(self.first_query)
        if len(pool) > POOL and not self.recipe.candidates:
            pool = random.choice(pool, POOL, replace=False)
        remembered = self.remembered[queries]
        pool = np.unique(np.concatenate([pool, self.positives[queries].indices, remembered[remembered != NONE]]))
        descriptors = embed(np.concatenate([pool, self.first_query + queries]))
        draws = torch.Generator(descriptors.device).manual_seed(int(random.integers(2**31)) + ranks.rank())

        def choose(places: np.ndarray) -> Tensor:
            chosen = []
            for part in np.array_split(places, len(places) * len(pool) // SCORES_AT_ONCE + 1):
                scores = descriptors[len(pool) + torch.from_numpy(part)] @ descriptors[: len(pool)].T
                chosen.append(self._choose(queries[part], pool, scores.float(), draws))
            return torch.cat(chosen)

        chosen = ranks.share(choose, np.arange(len(queries))).cpu().numpy()
        images = np.where(chosen[..., 0] == NONE, NONE, pool[chosen[..., 0]])
        self.remembered[queries] = images[:, 1:]
        # In a shared batch even an easy negative is one more image for the other anchors.
        return images if self.recipe.share_batch else np.where(chosen[..., 1], images, NONE)

    def _choose(self, queries: np.ndarray, pool: np.ndarray, scores: Tensor, draws: torch.Generator) -> Tensor:
        """(Q, 1 + negatives, 2): a place in the pool, and whether that image is within the margin."""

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
            drawn = lots >= best(lots, negative, self.recipe.candidates)[0][:, -1:]
            negative &= drawn | (on_device(self.remembered[queries])[:, :, None] == on_device(pool)).any(1)
        positive, scores = on_device(self.positives[queries][:, pool].toarray()), scores.nan_to_num()
        found = best(scores, positive, 1), best(scores, negative, self.recipe.negatives)
        values, places = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        violates = 2 * (values - values[:, :1]) + self.recipe.margin > 0
        return torch.stack([places.masked_fill(values.isinf(), NONE), violates.long()], 2)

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
