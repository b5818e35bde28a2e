"""The recalls that choose the best epoch."""

import numpy as np
import torch

from netvlad.evaluation.recall import RANKS, Outcome, by_role, rank
from netvlad.places.places import Split
from netvlad.retrieval.descriptors import Descriptors
from netvlad.training.settings import Recipe

FIGURES = [*(f"recall@{n}" for n in RANKS), "score"]


def validate(split: Split, descriptors: Descriptors, recipe: Recipe, device: torch.device) -> list[float]:
    """The values of `FIGURES`. Searching both ways steadies the score on a small split."""
    database, queries = by_role(split, descriptors)
    depth = max(*recipe.monitor, *RANKS)
    outcomes = [Outcome(split, rank(split, database, queries, device, depth))]
    if recipe.monitor_both_ways:
        swapped = Split(split.name, split.queries, split.database)
        outcomes.append(Outcome(swapped, rank(swapped, queries, database, device, depth)))
    score = np.mean([outcome.recall(n) for outcome in outcomes for n in recipe.monitor])
    return [*(outcomes[0].recall(n) for n in RANKS), float(score)]
