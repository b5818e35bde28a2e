"""Where a query was taken, from the matches that agree with the best one."""

from collections.abc import Sequence

import numpy as np

from netvlad.places.locate import Position
from netvlad.retrieval.confidence import USUAL_RIVAL
from netvlad.retrieval.positions import as_metres, as_table

REACH = 1.5  # place radii around the best match, so that images on both sides of the query count
LEAST_RADIUS = 0.9  # of the place's radius: GPS error, which no number of matches removes
FULL_TURN = 360


def match_weights(standard_scores: np.ndarray, points: np.ndarray, place_radius: float) -> np.ndarray:
    """(n,), summing to 1, for matches at `points` (n, 3), best first. Only those around the best have any."""
    agrees = np.linalg.norm(points - points[0], axis=1) <= REACH * place_radius
    weights = np.where(agrees & (standard_scores > USUAL_RIVAL), standard_scores - USUAL_RIVAL, 0) ** 2
    weights[0] = max(weights.max(), 1e-6)  # re-ranking may have put it before higher scores
    return weights / weights.sum()


def estimate_position(
    positions: Sequence[Position | None], weights: np.ndarray, place_radius: float
) -> Position | None:
    """The weighted mean of `positions`, best first, or None if the best has none.

    About 9 in 10 queries whose best match is right lie within its `radius`.
    """
    if positions[0] is None:
        return None
    keys, values = as_table(positions)
    estimate = {}
    for key, column in zip(keys, values.T, strict=True):
        if key in positions[0]:
            estimate[key] = _weighted_mean(key, column, weights)
    return estimate | {"radius": error_radius(as_metres(keys, values), weights, place_radius)}


def error_radius(points: np.ndarray, weights: np.ndarray, place_radius: float) -> float:
    """How far the weighted mean of `points` (n, 3) may be from the query: their spread, and the error of GPS."""
    variance = weights @ np.square(points - weights @ points).sum(1)
    return float(np.sqrt(variance + (LEAST_RADIUS * place_radius) ** 2))


def _weighted_mean(key: str, values: np.ndarray, weights: np.ndarray) -> float:
    offsets = values - values[0]
    if key in ("longitude", "heading"):  # the shorter way round
        offsets = (offsets + FULL_TURN / 2) % FULL_TURN - FULL_TURN / 2
    counted = np.isfinite(offsets)
    if key == "heading":  # a view that faces elsewhere from the same spot says nothing of the query's heading
        counted &= np.abs(offsets) < FULL_TURN / 4
    mean = float(values[0] + np.average(offsets[counted], weights=weights[counted]))
    if key == "longitude" and abs(values[0]) <= FULL_TURN / 2 < abs(mean):
        return mean - np.sign(mean) * FULL_TURN
    return mean % FULL_TURN if key == "heading" else mean
