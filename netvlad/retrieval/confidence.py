"""The probability that a match is right.

A raw score does not carry from one district, camera or model to the next. Two things do: how far a match stands above
its rivals elsewhere in the map, and how much of the query it matches locally. A logistic model joins them.

Shapes: Q queries, K candidates, R rivals, F features.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from netvlad.model import Calibration, Notes
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.verify import MIN_INLIERS
from netvlad.work import spread

DEFAULT_PRECISION = 0.9
RIVAL_DEPTH = 24  # the first candidates, among which rivals are sought
RIVALS = 10
USUAL_RIVAL = 2.0  # standard deviations: stands in for the rivals that a small map lacks
MAX_PLACE_RADIUS = 25.0  # metres, as in the field's benchmarks
PLACE_STEPS = 5  # where the unit is unknown, this many steps from one image to the next stay within a place
QUERIES_AT_ONCE = 128
USUAL_SUPPORT = 0.08  # the share of local codes that match in a wrong candidate, where there is no rival to show it
MAX_RIVAL_SUPPORT = 0.25  # a rival that matches more than this most likely shows the same place
SUPPORT_FLOOR = 0.02  # steadies the ratio of two small shares
LOCAL_RIVALS = 3
CHANCE_INLIERS = 6  # RANSAC finds about this many between unrelated photos
# With this much support an image shows the very same view, even in a map with no rival. Wrong ones reach about 0.35.
SAME_VIEW_SUPPORT, SAME_VIEW = 0.6, 0.95
VETOED = 0.4  # the most that a match gets where SIFT finds under MIN_INLIERS, however high its score

# The intercept, then a weight for each of the `features`. benchmarks/confidence.py fits them on its tuning sets.
# The scores of bags of words have long tails, so a lead in standard deviations says less there.
WEIGHTS = {
    "vectors": (-3.25, 0.93, 1.54, -1.38, -1.63),
    "vectors and codes": (-3.55, 0.94, 1.01, -1.31, -1.46, 2.46),
    "bags": (-2.43, 0.25, 0.9, -1.04, -0.81),
    "bags and codes": (-2.46, 0.1, 0.49, -0.69, -1.36, 2.64),
    "sift": (-3.48, 0.75, 0.56, -0.82, 1.97, 2.56),
}


def known_threshold(notes: Notes) -> float:
    """The confidence from which a match is `known`."""
    if notes.calibration:
        return notes.calibration.threshold
    precision = notes.precision or DEFAULT_PRECISION
    # Precision is the mean of the accepted confidences, which lies 60% of the way from the threshold to 1.
    return max(1 - (1 - precision) / 0.4, precision / 2)


def place_radius(positions_of: Callable[[np.ndarray], np.ndarray], images: int, in_metres: bool) -> float:
    """The distance within which a map's images may show one place. `positions_of` ids (n,) gives (n, 3)."""
    if in_metres or images < 2:
        return MAX_PLACE_RADIUS
    firsts = np.array(spread(images - 1, 64))
    steps = np.linalg.norm(positions_of(firsts + 1) - positions_of(firsts), axis=1)
    steps = steps[steps > 0]
    return min(PLACE_STEPS * float(np.median(steps)), MAX_PLACE_RADIUS) if len(steps) else MAX_PLACE_RADIUS


def elsewhere(found: Candidates, radius: float, ranks: slice = slice(None)) -> np.ndarray:
    """(Q, K, R): whether each of the first candidates shows another place than each candidate in `ranks`.

    Images with no position go by the order of adding.
    """
    rival_ids, rival_positions = found.ids[:, None, :RIVAL_DEPTH], found.positions[:, None, :RIVAL_DEPTH]
    offsets = found.positions[:, ranks, None] - rival_positions
    squares, steps = np.vecdot(offsets, offsets), np.abs(found.ids[:, ranks, None] - rival_ids)
    is_far = np.where(np.isnan(squares), steps > PLACE_STEPS, squares > radius**2)
    return is_far & (rival_ids >= 0)


def features(found: Candidates, radius: float, by_sift: bool) -> np.ndarray:
    """(Q, K, F) for candidates in the order of retrieval. The last is NaN where there was no local matching.

    1. The lead over the mean of the best rivals, in standard deviations.
    2. The margin over the best rival.
    3. The gap to the first candidate. Its weight is negative: a place's lesser views are as right as its best.
    4. One over the root of the number of images. A small map has few rivals, so a lead comes more easily.
    5. The logarithm of how much more matches locally than in the rivals, or with SIFT than by chance.
    """
    assert found.support is not None
    scores = np.where(found.ids >= 0, found.standard_scores, 0)
    is_rival = elsewhere(found, radius)
    rivals = -np.sort(np.where(is_rival, -scores[:, None, :RIVAL_DEPTH], np.inf), axis=2)[..., :RIVALS]
    rivals = np.where(np.isfinite(rivals), rivals, USUAL_RIVAL)
    gaps = [scores - rivals.mean(2), scores - rivals[..., 0], scores - scores[:, :1]]
    if by_sift:
        ratio = np.maximum(found.support, CHANCE_INLIERS) / CHANCE_INLIERS
    else:
        ratio = (found.support + SUPPORT_FLOOR) / (_rival_support(found.support, is_rival) + SUPPORT_FLOOR)
    smallness = np.full(scores.shape, max(found.searched, 1) ** -0.5)
    # Far from zero arcsinh is a logarithm, so one huge gap cannot outvote the rest.
    return np.stack([*np.arcsinh(gaps), smallness, np.log(ratio)], axis=2)


def _rival_support(support: np.ndarray, is_rival: np.ndarray) -> np.ndarray:
    """(Q, K): the mean support of each candidate's best rivals that were matched."""
    of_rivals = support[:, None, :RIVAL_DEPTH]
    counted = is_rival & np.isfinite(of_rivals)
    counted &= counted.cumsum(2) <= LOCAL_RIVALS
    mean = np.where(counted, of_rivals, 0).sum(2) / np.maximum(counted.sum(2), 1)
    return np.where(counted.any(2), np.minimum(mean, MAX_RIVAL_SUPPORT), USUAL_SUPPORT)


def weight_names(of_bags: bool, by_sift: bool) -> tuple[str, str]:
    """The keys in `WEIGHTS` for candidates without local matching, and with it."""
    scores = "bags" if of_bags else "vectors"
    return scores, "sift" if by_sift else f"{scores} and codes"


def probabilities(found: Candidates, radius: float, of_bags: bool, by_sift: bool) -> np.ndarray:
    """(Q, K) for candidates in the order of retrieval. The flags say where their scores and `support` come from."""
    assert found.support is not None
    unmatched, matched = weight_names(of_bags, by_sift)
    logits = np.empty(found.ids.shape)
    for start in range(0, len(logits), QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        values = features(found.of_queries(rows), radius, by_sift)
        with_support = _linear(values, WEIGHTS[matched])
        if by_sift:
            has_failed = found.support[rows] < MIN_INLIERS
            with_support[has_failed] = np.minimum(with_support[has_failed], logit(VETOED))
        else:
            is_same_view = found.support[rows] >= SAME_VIEW_SUPPORT
            with_support[is_same_view] = np.maximum(with_support[is_same_view], logit(SAME_VIEW))
        by_scores = _linear(values[..., :-1], WEIGHTS[unmatched])
        # Where local matching has failed the first candidates, a later one that was never matched is no better.
        best_matched = np.fmax.reduce(with_support, axis=1, keepdims=True)
        logits[rows] = np.where(np.isnan(with_support), np.fmin(by_scores, best_matched), with_support)
    return np.where(found.ids >= 0, expit(logits), 0)


def _linear(values: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    return weights[0] + values @ weights[1:]


def calibrated(confidence: np.ndarray, calibration: Calibration | None) -> np.ndarray:
    """The default `confidence` as a user's calibration changes it."""
    if calibration is None:
        return confidence
    return expit(calibration.scale * logit(confidence) + calibration.shift)
