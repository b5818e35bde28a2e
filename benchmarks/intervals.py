"""How often the 95% intervals hold the true recall, on generated roads whose neighbouring frames are alike."""

import time

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binomtest, norm
from tabulate import tabulate

from netvlad import Places
from netvlad.evaluation.intervals import difference_interval, share_interval, stretches

TRIALS = 1000


def road(count, step=5.0):
    return Places(["/"] * count, np.c_[step * np.arange(count), np.zeros(count)])


def difficulty(random, count):
    """Standard normal, and mostly from the street: frames 50 m apart are still alike."""
    street = gaussian_filter1d(random.normal(size=(TRIALS, count)), 5, mode="wrap")
    return 0.9 * street / street.std() + np.sqrt(0.19) * random.normal(size=street.shape)


def covered(intervals, truth):
    return 100 * np.mean([low <= truth <= high for low, high in intervals])


def main():
    random, rows = np.random.default_rng(7), []
    for count, recall in [(200, 0.8), (200, 0.97), (2000, 0.6), (2000, 0.97), (10_000, 0.8)]:
        blocks, shared = stretches(road(count)), difficulty(random, count)
        first, second = (
            1.0 * (0.96 * shared + 0.28 * difficulty(random, count) < norm.ppf(p)) for p in (recall, recall - 0.05)
        )
        wilson = (binomtest(int(hits.sum()), count).proportion_ci(method="wilson") for hits in first)
        ours = covered((share_interval(hits, blocks) for hits in first), 100 * recall)
        paired = covered((difference_interval(gains, blocks) for gains in first - second), 5)
        rows.append([count, 100 * recall, covered(wilson, recall), ours, paired])
    print(tabulate(rows, ["queries", "true recall", "independent", "stretches", "paired"], floatfmt=".1f"))
    queries, hits = road(100_000), 1.0 * (random.random(100_000) < 0.8)
    start = time.process_time()
    share_interval(hits, stretches(queries))
    print(f"100,000 queries: {1000 * (time.process_time() - start):.0f} ms")


if __name__ == "__main__":
    main()
