import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binomtest, norm

from netvlad import Places
from netvlad.evaluation.intervals import difference_interval, share_interval, stretches

TRIALS = 400


def road(count, step=5.0):
    return Places(np.array(["/"] * count, object), np.c_[step * np.arange(count), np.zeros((count, 2))])


def difficulty(random, count):
    """Standard normal, mostly from the street: frames 50 m apart are still alike."""
    street = gaussian_filter1d(random.normal(size=(TRIALS, count)), 5, mode="wrap")
    return 0.9 * street / street.std() + np.sqrt(0.19) * random.normal(size=street.shape)


@pytest.mark.parametrize(("count", "recall"), [(200, 0.8), (2000, 0.6), (2000, 0.97)])
def test_intervals_cover_the_truth_along_a_road_where_wilsons_do_not(count, recall):
    hits, blocks = 1.0 * (difficulty(np.random.default_rng(0), count) < norm.ppf(recall)), stretches(road(count))
    low, high = np.array([share_interval(row, blocks) for row in hits]).T
    assert 0.92 <= np.mean((low <= 100 * recall) & (100 * recall <= high)) <= 0.995
    assert np.mean(np.abs(hits.mean(1) - recall) <= 1.96 * np.sqrt(recall * (1 - recall) / count)) < 0.7


@pytest.mark.parametrize("count", [200, 2000])
def test_paired_intervals_cover_the_truth_and_are_narrower_than_either_methods(count):
    random, blocks = np.random.default_rng(1), stretches(road(count))
    shared = difficulty(random, count)
    first, second = (1.0 * (0.96 * shared + 0.28 * difficulty(random, count) < norm.ppf(p)) for p in (0.7, 0.65))
    low, high = np.array([difference_interval(row, blocks) for row in first - second]).T
    assert 0.92 <= np.mean((low <= 5) & (high >= 5)) <= 0.995
    assert np.mean(high - low) < 0.6 * np.mean([np.ptp(share_interval(row, blocks)) for row in first])


def test_independent_queries_get_wilsons_interval():
    wilson = 100 * np.array(binomtest(300, 1000).proportion_ci(method="wilson"))
    assert share_interval(1.0 * (np.arange(1000) < 300), np.arange(1000)) == pytest.approx(wilson, abs=0.02)


@pytest.mark.parametrize("blocks", [1, 2, 8, 100])
def test_intervals_stay_open_at_the_ends(blocks):
    stretch = np.arange(200) % blocks
    none, every, all_but_one = (share_interval(1.0 * (np.arange(200) < hits), stretch) for hits in (0, 200, 199))
    assert none[0] == 0 < none[1] < 100 and every == pytest.approx((100 - none[1], 100))
    assert all_but_one[0] < 99.5 < all_but_one[1] <= 100 and every[0] < 100 - 300 / (blocks + 4)


def test_stretches_are_unbroken_and_even():
    blocks = stretches(road(100_000))
    sizes = np.bincount(blocks)
    assert len(sizes) == 316 == np.count_nonzero(np.diff(blocks)) + 1 and sizes.max() <= 2.1 * sizes.min()
    assert stretches(road(50, step=0)).max() == 0 and stretches(road(50, step=1)).max() == 7
