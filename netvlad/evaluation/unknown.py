"""How well `known` tells the places that a map holds from those that it lacks, and calibration on a user's data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, logit

from netvlad.errors import InputError
from netvlad.evaluation.recall import precision_curve
from netvlad.evaluation.searching import EncodedSplit, search_split
from netvlad.model import Calibration, Model
from netvlad.places.places import Split
from netvlad.places.splitting import directions
from netvlad.retrieval.confidence import DEFAULT_PRECISION, calibrated, known_threshold
from netvlad.retrieval.search import Search
from netvlad.work import spread

HALVES = 4
MIN_QUERIES = 100  # with fewer, a precision of 90% has a 95% interval of over 6 points either way
MIN_CALIBRATED = 20  # a threshold from fewer is worse than the default one
MAX_QUERIES = 2000  # with these, it is about 1 point
FOLDS = 4
PRIOR_WEIGHT = 5  # holds a calibration near the default where there are few queries


class Trials(NamedTuple):
    """Every query against each of several maps that lack half of the ground. Each field is (HALVES, Q)."""

    confidence: np.ndarray  # of the best match
    right: np.ndarray  # whether that is right
    possible: np.ndarray  # whether the map held a right one

    def of_queries(self, chosen: np.ndarray) -> "Trials":
        """For the queries that the mask (Q,) marks."""
        return Trials(*(column[:, chosen] for column in self))

    def figures(self, accepted: np.ndarray) -> dict[str, float]:
        """Precision and recall in percent, if the trials in the mask `accepted` are called known."""
        found = int((accepted & self.right).sum())
        return {
            "precision": 100 * found / max(int(accepted.sum()), 1),
            "recall": 100 * found / max(int(self.possible.sum()), 1),
        }


def few_queries(split: Split) -> list[str]:
    """A note if the split is too small to measure or calibrate `known` on."""
    count = int((split.positives > 0).sum())
    if count >= MIN_QUERIES:
        return []
    return [f"Only {count} queries of split {split.name} have a match: too few to trust a figure for unknown places."]


def check_enough_queries(split: Split) -> None:
    """Raise `InputError` if the split is too small to calibrate on."""
    split.check_matchable()
    if (count := int((split.positives > 0).sum())) < MIN_CALIBRATED:
        raise InputError(
            f"Only {count} queries of split {split.name} have a match, and calibrating needs {MIN_CALIBRATED}, or "
            f"better {MIN_QUERIES}. Give more data, or another split=. The model keeps the confidence that it has."
        )


def half_maps(encoded: EncodedSplit) -> list[EncodedSplit]:
    """The split with half of its database, cut in several directions, and with up to `MAX_QUERIES` queries."""
    queries, turned = (
        np.array(spread(len(encoded.split.queries), MAX_QUERIES)),
        directions(encoded.split.database.plane),
    )
    return [
        encoded.part(np.flatnonzero(along <= np.median(along)), queries) for along in turned[:: len(turned) // HALVES]
    ]


def half_map_trials(model: Model, encoded: EncodedSplit) -> Trials:
    """The default search in each of the `half_maps`."""
    trials = []
    for half in half_maps(encoded):
        found, split = search_split(Search(model), half, 1), half.split
        trials.append(
            (found.confidence[:, 0], split.distances(found.ids[:, :1])[:, 0] <= split.radius, split.positives > 0)
        )
    return Trials(*map(np.array, zip(*trials, strict=True)))


def check_known(model: Model, encoded: EncodedSplit) -> dict[str, float]:
    """What `known` gives on a split, in percent: the entry `unknown_places` of metrics.json."""
    trials, threshold = half_map_trials(model, encoded), known_threshold(model.notes)
    asked = {"threshold": threshold, "asked_precision": 100 * (model.notes.precision or DEFAULT_PRECISION)}
    return asked | trials.figures(trials.confidence >= threshold)


def calibrate(model: Model, encoded: EncodedSplit, precision: float) -> dict[str, float]:
    """Fit the model's confidence and threshold to a split. Returns precision and recall by cross-validation.

    Each fold is a district, since neighbouring queries are nearly the same trial.
    """
    model.notes = replace(model.notes, calibration=None)
    trials = half_map_trials(model, encoded)
    calibration = fit_calibration(trials, precision)
    if calibration is None:
        raise InputError(f"No threshold reaches unknown_precision={precision} here. Ask for less.")
    model.notes = replace(model.notes, calibration=calibration, precision=precision)
    along = directions(half_maps(encoded)[0].split.queries.plane)[0]
    folds, accepted = along.argsort().argsort() * FOLDS // len(along), np.zeros(trials.right.shape, bool)
    for fold in range(FOLDS):
        if fitted := fit_calibration(trials.of_queries(folds != fold), precision):
            accepted[:, folds == fold] = calibrated(trials.confidence[:, folds == fold], fitted) >= fitted.threshold
    return trials.figures(accepted)


def fit_calibration(trials: Trials, precision: float) -> Calibration | None:
    """Platt's scaling, and the lowest threshold at which accepted matches are right that often, if there is one.

    The lowest that only just passes would be a lucky one, so it must pass by a standard error.
    """
    is_answered = trials.confidence > 0
    confidence, right = np.minimum(trials.confidence[is_answered], 1 - 1e-12), trials.right[is_answered]
    signs, logits = np.where(right, 1, -1), logit(confidence)

    def loss(scale_and_shift: np.ndarray) -> float:
        scale, shift = scale_and_shift
        return -log_expit(signs * (scale * logits + shift)).sum() + PRIOR_WEIGHT * ((scale - 1) ** 2 + shift**2 / 4)

    scale, shift = minimize(loss, [1, 0], bounds=[(0.1, 10), (None, None)]).x.tolist()
    thresholds, precisions, found = precision_curve(calibrated(confidence, Calibration(scale, shift, 0)), right)
    queries = np.maximum(found, 1) / np.maximum(precisions, 1e-6) / (HALVES / 2)  # each place is in half of the maps
    enough = thresholds[precisions - np.sqrt(precisions * (1 - precisions) / queries) >= precision]
    return Calibration(scale, shift, float(enough[-1])) if len(enough) else None
