"""95% intervals for a mean over queries that are not independent.

Neighbouring frames succeed and fail together, so whole stretches of road are resampled, not queries. The resampling is
the jackknife: each stretch is left out in turn. It needs no seed, and takes one pass over the queries.
"""

import heapq
import math

import numpy as np
from scipy.special import stdtrit

from netvlad.places.places import Places

STRETCH_RADII = 8  # 200 m at the usual radius: about the length of a street that looks alike throughout
STRETCH_FRAMES = 20  # the least, on a route whose positions are frame numbers
FEWEST_STRETCHES = 8  # with fewer, the variance is too unsure to be of use
USUAL_STRETCHES = 32  # more hardly narrow an interval, while longer ones allow for weather and districts


def stretches(queries: Places) -> np.ndarray:
    """A number (Q,) for each query's stretch of road, or for its place where places have labels.

    The fullest stretch is halved across its longest side, until all are short or there are enough of them.
    """
    if queries.labels is not None:
        return np.unique(queries.place_keys, return_inverse=True)[1]
    length = max(STRETCH_RADII * queries.radius, STRETCH_FRAMES if queries.unit == "frames" else 0)
    enough = max(USUAL_STRETCHES, math.isqrt(len(queries)))
    numbers, count = np.zeros(len(queries), int), 1
    # A heap of (known to be short, minus its size, its number, its rows): long ones first, and the fullest of those.
    waiting = [(False, -len(queries), 0, np.arange(len(queries)))]
    while waiting and count < enough:
        is_short, size, number, rows = heapq.heappop(waiting)
        if is_short and count >= FEWEST_STRETCHES:
            break
        points = queries.positions[rows]
        extents = np.ptp(points, axis=0)
        if not is_short and extents.max() <= length:
            heapq.heappush(waiting, (True, size, number, rows))
        elif extents.max() > 0:
            along = points[:, extents.argmax()]
            middle = np.median(along)
            beyond = along > middle if middle < along.max() else along == middle
            numbers[rows[beyond]] = count
            heapq.heappush(waiting, (False, -int(beyond.sum()), count, rows[beyond]))
            heapq.heappush(waiting, (False, -int((~beyond).sum()), number, rows[~beyond]))
            count += 1
    return numbers


def share_interval(values: np.ndarray, stretch: np.ndarray) -> tuple[float, float]:
    """The 95% interval, in percent, for the mean of `values` (Q,) from 0 to 1. `stretch` (Q,) is from `stretches`.

    It is Wilson's interval, on the number of independent queries that would give the jackknife's variance.
    """
    share = float(values.mean())
    count = _effective_queries(values, stretch)
    t = _quantile(np.bincount(stretch))
    middle = share + t**2 / (2 * count)
    half = t * math.sqrt(share * (1 - share) / count + t**2 / (4 * count**2))
    low = (middle - half) / (1 + t**2 / count)
    high = (middle + half) / (1 + t**2 / count)
    return 100 * min(max(low, 0), share), 100 * max(min(high, 1), share)


def _effective_queries(values: np.ndarray, stretch: np.ndarray) -> float:
    """The effective sample size: how many independent queries would give a mean as uncertain as this one."""
    share = float(values.mean())
    sizes, sums = np.bincount(stretch), np.bincount(stretch, values)
    variance = _variance(values, stretch)
    by_jackknife = share * (1 - share) / variance if variance > 0 else len(values)
    # Near 0 or 100%, few stretches show how misses cluster. With none, each stretch counts as one query.
    # So take a geometric mean of the two, weighted by the number of stretches that show it.
    with_hits, with_misses = int((sums > 0).sum()), int((sums < sizes).sum())
    evidence = min(with_hits, with_misses, len(sizes) - 1)
    return math.exp((evidence * math.log(by_jackknife) + math.log(_effective_stretches(sizes))) / (evidence + 1))


def difference_interval(gains: np.ndarray, stretch: np.ndarray) -> tuple[float, float]:
    """The paired 95% interval, in points, for the mean of `gains` (Q,): one method's values minus another's."""
    sizes = np.bincount(stretch)
    # Disagreements come in runs, and a sample can miss them all. So the variance is at least that of one run,
    # taken to be the square root of a stretch long, and methods that happen to agree are not thereby proved equal.
    one_run = sizes.mean() / len(gains) ** 2
    half = _quantile(sizes) * math.sqrt(max(_variance(gains, stretch), one_run))
    return 100 * max(float(gains.mean()) - half, -1), 100 * min(float(gains.mean()) + half, 1)


def _variance(values: np.ndarray, stretch: np.ndarray) -> float:
    """The variance of the mean, by the jackknife over stretches, and no less than independent queries would give."""
    sizes, sums = np.bincount(stretch), np.bincount(stretch, values)
    if len(sizes) < 2:
        return float(values.var())
    left_out = (sums.sum() - sums) / (len(values) - sizes)
    jackknife = (len(sizes) - 1) * np.mean((left_out - values.mean()) ** 2)
    return float(max(jackknife, values.var() / len(values)))


def _effective_stretches(sizes: np.ndarray) -> float:
    """How many of equal size would weigh the same (Kish)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _quantile(sizes: np.ndarray) -> float:
    """Student's t, which widens the interval where the stretches are few."""
    return float(stdtrit(max(_effective_stretches(sizes) - 1, 1), 0.975))
