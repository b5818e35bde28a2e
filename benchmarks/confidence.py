"""Fit the weights of the confidence: `confidence.py MODEL...`, with backbone models, a `resnet18-bow` and a `sift-bow`.

Each model searches the tuning sets: whole, with half of the ground missing, and as maps of 3 to 60 images.
"""

import sys
from collections import defaultdict

import numpy as np
from common import show
from sets import TUNING, encoded
from sklearn.linear_model import LogisticRegression

import netvlad
from netvlad.evaluation.searching import SplitDatabase, search_split
from netvlad.evaluation.unknown import half_maps
from netvlad.retrieval import confidence
from netvlad.retrieval.search import CHECKED_BY_CODES, Search
from netvlad.work import spread

SHARES = {"half": 3, "whole": 1, 3: 0.5, 15: 0.5, 60: 0.5}  # of the weight, by the kind of map
LATER_RANKS = 0.1  # of the best match's weight
MAX_QUERIES = 450
OUTSIDE = 4  # queries of any place for each that a small map holds


def maps(full):
    """Each kind of map, and parts of the split of that kind."""
    images, random = len(full.split.database), np.random.default_rng(0)
    whole = full.part(np.arange(images), np.array(spread(len(full.split.queries), MAX_QUERIES)))
    queries = np.arange(len(whole.split.queries))
    yield "whole", [whole]
    yield "half", half_maps(whole)
    for size, repeats in ((3, 16), (15, 8), (60, 4)):
        parts = []
        for repeat in range(repeats):
            stretch = random.integers(images - size) + np.arange(size)
            rows = np.sort(random.choice(images, size, replace=False)) if repeat % 2 or size == 3 else stretch
            inside = random.permutation(np.flatnonzero(whole.part(rows, queries).split.positives))[: size + 5]
            parts.append(whole.part(rows, np.union1d(inside, random.choice(queries, OUTSIDE * len(inside) + 1))))
        yield size, parts


def trials(model, full):
    """The features (n, F) of the first candidates, whether each is right, and its weight in the fit."""
    rows = []
    for kind, parts in maps(full):
        queries = sum(len(part.split.queries) for part in parts)
        for part in parts:
            found = search_split(Search(model), part, 1)
            values = confidence.features(found, SplitDatabase(part).place_radius, model.method.startswith("sift"))
            ranks = np.broadcast_to(np.arange(found.ids.shape[1]), found.ids.shape)
            used = (found.ids >= 0) & (ranks < CHECKED_BY_CODES) & (found.confidence > 0)
            weights = np.where(ranks == 0, 1, LATER_RANKS) * SHARES[kind] * MAX_QUERIES / queries
            rows.append((values[used], (part.split.distances(found.ids) <= part.split.radius)[used], weights[used]))
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


def fit(collected):
    values, right, weights = map(np.concatenate, zip(*collected, strict=True))
    used = np.isfinite(values).all(1)
    fitted = LogisticRegression(C=10, solver="newton-cholesky").fit(values[used], right[used], weights[used])
    return tuple(np.r_[fitted.intercept_, fitted.coef_[0]].round(2).tolist())


if __name__ == "__main__":
    collected = defaultdict(list)
    for model in map(netvlad.load, sys.argv[1:]):
        by_sift = model.method.startswith("sift")
        for name in TUNING:
            if model.is_sparse and name.startswith("nordland"):  # its frames are too small to have keypoints
                continue
            with encoded(model, name) as split:
                values, right, weights = trials(model, split)
            unmatched, matched = confidence.weight_names(model.is_sparse, by_sift)
            collected[unmatched].append((values[:, :-1], right, weights))
            collected[matched].append((values, right, weights))
    show(
        ["evidence", "fitted", "in use"],
        [[kind, fit(rows), confidence.WEIGHTS[kind]] for kind, rows in collected.items()],
    )
