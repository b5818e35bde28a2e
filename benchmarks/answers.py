"""How far a search's answers can be trusted: `answers.py MODEL...`. With `--tuning`, on the tuning sets."""

import sys

import numpy as np
from common import SCRATCH, show, side_by_side
from sets import REPORTING, TUNING, encoded, london

import netvlad
from netvlad.evaluation.measure import search_and_score
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.searching import SplitDatabase, search_split
from netvlad.evaluation.unknown import half_map_trials
from netvlad.features.backbone import Backbone
from netvlad.retrieval.confidence import RIVAL_DEPTH, known_threshold
from netvlad.retrieval.estimate import error_radius, match_weights
from netvlad.retrieval.search import Search

BINS = 10
TIMED_QUERIES = 40


def recall(search, whole):
    return Outcome(whole.split, search_split(search, whole, 20).ranking).recall(1)


def calibration_gaps(confidence, right):
    """Between the mean confidence and the share that is right: the mean over bins, and that weighted by their size."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    counts = np.bincount(bins)
    gaps = np.abs(np.bincount(bins, confidence - right))[counts > 0] / counts[counts > 0]
    return gaps.mean(), np.average(gaps, weights=counts[counts > 0])


def position_errors(model, whole):
    """For right answers: the median error of the best match and of the estimate, and the % within the error radius."""
    found, radius = search_split(Search(model), whole, RIVAL_DEPTH), SplitDatabase(whole).place_radius
    rows = []
    for query in np.flatnonzero(Outcome(whole.split, found.ranking).right[:, 0]):
        points, truth = found.positions[query, :RIVAL_DEPTH], whole.split.queries.positions[query]
        weights = match_weights(found.standard_scores[query, :RIVAL_DEPTH], points, radius)
        errors = np.linalg.norm([points[0] - truth, weights @ points - truth], axis=1)
        rows.append([*errors, error_radius(points, weights, radius)])
    best, estimated, radii = np.array(rows).T
    return np.median(best), np.median(estimated), 100 * np.mean(estimated <= radii)


def search_times(model, name):
    """Milliseconds for one query at a time, then for all at once: embedding, the default search, and rerank=20."""
    split = london("val")
    stored, queries = netvlad.Map(SCRATCH / name, model), list(split.queries.paths[:TIMED_QUERIES])
    stored.add(list(split.database.paths), photos=False)
    calls = [model.embed, stored.search, lambda images: stored.search(images, rerank=20)]
    calls = calls if isinstance(model.features, Backbone) else calls[:2]
    one_by_one = side_by_side(*(lambda call=call: [call(query) for query in queries] for call in calls))
    together = side_by_side(*(lambda call=call: call(queries) for call in calls))
    return 1000 * np.array([one_by_one, together]) / len(queries)


def report(path, names):
    model, rows, pooled = netvlad.load(path), [], []
    for name in names:
        with encoded(model, name) as whole:
            plain = search_and_score(model, whole.split, whole.descriptors).recall(1)
            reranked = recall(Search(model, rerank=20), whole) if isinstance(model.features, Backbone) else None
            trials = half_map_trials(model, whole)
            accepted = trials.confidence >= known_threshold(model.notes)
            known = [accepted.sum(), *trials.figures(accepted).values()]
            rows.append([name, plain, recall(Search(model), whole), reranked, *known])
            pooled.append((trials.confidence.ravel(), trials.right.ravel()))
            if name.startswith("london"):
                errors = position_errors(model, whole)
    print(f"\n{path}")
    show(["set", "plain R@1", "default search", "rerank=20", "known in 4 half maps", "precision", "recall"], rows)
    gaps = calibration_gaps(*map(np.concatenate, zip(*pooled, strict=True)))
    print("Confidence less the share that is right: {:.3f} over the bins, {:.3f} over the queries".format(*gaps))
    print("Median error on london: best match {:.1f} m, estimate {:.1f} m; {:.0f}% within its radius".format(*errors))


if __name__ == "__main__":
    paths = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
    for number, path in enumerate(paths):
        if "--time" in sys.argv:
            times = search_times(netvlad.load(path), str(number))
            rows = [[how, *row, *row[1:] / row[0]] for how, row in zip(["one by one", "together"], times, strict=True)]
            show(["ms a query", "embed", "search", "rerank=20", "search / embed", "rerank / embed"], rows)
        else:
            report(path, TUNING if "--tuning" in sys.argv else REPORTING)
