"""Loop closure on real walks: `loops.py MODEL [--report]`. A route is walked, and then walked again in other light."""

import sys
import time

import numpy as np
from common import show
from drives import REPORTING_ROUTES, chained, pan
from sets import london, nordland

import netvlad
from netvlad.places.places import Split

FAR = 30  # frames. A loop within the first walk must span more to count.


def streets_twice():
    split = london("val")
    return Split("val", chained(split.database), chained(split.queries))


TUNING_WALKS = {"london val": streets_twice, "nordland 380 to 499": lambda: nordland(380, 500), "pan": pan}
REPORTING_WALKS = {"night": REPORTING_ROUTES["night"]}


def walk(model, split):
    """One row of the table."""
    closer, loops, seconds = netvlad.LoopCloser(model), [], []
    for path in split.paths:
        start = time.process_time()
        loops += closer.add(path)
        seconds.append(time.process_time() - start)
    truth, first = np.vstack([split.database.positions, split.queries.positions]), len(split.database)
    frames, earlier = np.array([(loop.frame, loop.earlier) for loop in loops], int).reshape(-1, 2).T
    right, is_second = np.linalg.norm(truth[frames] - truth[earlier], axis=1) <= split.radius, frames >= first
    closed, precision = (right & is_second).sum() / len(split.queries), right[is_second].sum() / max(is_second.sum(), 1)
    false = (~right & ~is_second & (frames - earlier > FAR)).sum()
    return [false, 100 * closed, 100 * precision, len(closer.map), 1000 * np.median(seconds)]


if __name__ == "__main__":
    model, walks = netvlad.load(sys.argv[1]), REPORTING_WALKS if "--report" in sys.argv else TUNING_WALKS
    headers = ["route", "false loops in the first walk", "second walk closed", "precision", "stored", "CPU ms a frame"]
    show(headers, [[name, *walk(model, split())] for name, split in walks.items()])
