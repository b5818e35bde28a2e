"""The time that the sequence filter takes for a frame, in maps of a thousand and a million images. It needs no data."""

import numpy as np
from common import show, timed
from scipy.special import ndtri

from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.sequence import DEPTH, SequenceFilter

FRAMES, ROUNDS = 300, 3


def drive(places):
    """Chance candidates all over the map, and the right image about 5.5 standard deviations above the mean."""
    random, truth = np.random.default_rng(0), len(places) // 2 + np.arange(FRAMES)
    ids = np.array([random.choice(len(places), DEPTH, replace=False) for _ in truth])
    scores = np.tile(ndtri(1 - (np.arange(DEPTH) + 0.5) / len(places)), (FRAMES, 1))
    ids[ids == truth[:, None]] = 0
    ids[:, -1], scores[:, -1] = truth, random.normal(5.5, 1, FRAMES)
    return truth, Candidates(ids, scores, scores, places[ids], 0 * scores, len(places)).take(np.argsort(-scores))


rows = []
for images in (1_000, 1_000_000):
    places = 5.0 * np.column_stack([*np.divmod(np.arange(images), 1000), np.zeros(images)]) * [20, 1, 1]  # streets
    (truth, found), (layout_seconds, layout) = drive(places), timed(Layout, places)
    frames, rounds = [found.of_queries(slice(frame, frame + 1)) for frame in range(FRAMES)], []
    for _ in range(ROUNDS):
        sequence = SequenceFilter(layout)
        seconds, answers = zip(*(timed(sequence.step, frame) for frame in frames), strict=True)
        rounds.append(seconds)
    alone, followed = (100 * (ids[:, 0] == truth).mean() for ids in (found.ids, Candidates.join(answers).ids))
    rows.append([images, 1000 * np.median(np.min(rounds, axis=0)), layout_seconds, alone, followed])
show(["images", "ms a frame", "seconds to lay the map out, once", "R@1 alone", "R@1 online"], rows)
