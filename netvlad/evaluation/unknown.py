"""The score below which a photo is taken to show a place that the map lacks."""

import numpy as np

from netvlad.evaluation.recall import by_role, precision_curve, rank
from netvlad.model import Model
from netvlad.places.places import Split
from netvlad.places.splitting import directions
from netvlad.retrieval.descriptors import Descriptors

HALVES = 4
MIN_QUERIES = 100  # with fewer, a precision of 80% has a 95% interval of over 8 points either way


def few_queries(split: Split) -> list[str]:
    """A note if the split is too small to set or to score a threshold on."""
    count = int((split.positives > 0).sum())
    if count >= MIN_QUERIES:
        return []
    return [f"Only {count} queries of split {split.name} have a match: too few to trust an unknown-place threshold on."]


def half_map_trials(model: Model, split: Split, descriptors: Descriptors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every query against each of several maps that lack half of the ground.

    For each trial: the best score, whether that match is right, and whether the map held a right one.
    """
    (database, queries), trials = by_role(split, descriptors), []
    turned = directions(split.database.plane)
    for along in turned[:: len(turned) // HALVES]:
        rows = np.flatnonzero(along <= np.median(along))
        half = Split(split.name, split.database[rows], split.queries)
        best = rank(half, database.subset(rows), queries, model.device, 1)
        trials.append((best.scores[:, 0], half.distances(best.ids)[:, 0] <= split.radius, half.positives > 0))
    scores, right, possible = map(np.concatenate, zip(*trials, strict=True))
    return scores, right, possible


def calibrate(model: Model, split: Split, descriptors: Descriptors, precision: float) -> None:
    """Note in the model the lowest threshold at which the accepted matches are right that often, if any is.

    The lowest that only just passes would be a lucky one, so it must pass by a standard error.
    """
    thresholds, precisions, found = precision_curve(*half_map_trials(model, split, descriptors)[:2])
    queries = np.maximum(found, 1) / np.maximum(precisions, 1e-6) / (HALVES / 2)  # each place is in half of the maps
    enough = thresholds[precisions - np.sqrt(precisions * (1 - precisions) / queries) >= precision]
    model.notes.threshold, model.notes.precision = (float(enough[-1]), precision) if len(enough) else (None, None)


def check_threshold(model: Model, split: Split, descriptors: Descriptors) -> dict[str, float]:
    """What the model's threshold gives on a split, in percent."""
    assert model.notes.threshold is not None and model.notes.precision is not None
    scores, right, possible = half_map_trials(model, split, descriptors)
    accepted = scores >= model.notes.threshold
    found = int((accepted & right).sum())
    return {
        "threshold": model.notes.threshold,
        "asked_precision": 100 * model.notes.precision,
        "precision": 100 * found / max(int(accepted.sum()), 1),
        "recall": 100 * found / max(int(possible.sum()), 1),
    }
