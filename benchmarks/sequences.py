"""Sequence matching on real routes: `sequences.py MODEL [--report] [--cache FOLDER] [--only ROUTE]...`.

The routes for tuning are the default, and `--report` reads the others. With `--cache`, each route is embedded and
searched once, so that a run after a change to the filter takes seconds.
"""

import argparse
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import SCRATCH, show
from drives import REPORTING_ROUTES, TUNING_ROUTES, shaken, uneven

import netvlad
from netvlad.evaluation.measure import SplitStorage, encode_split
from netvlad.evaluation.searching import search_split
from netvlad.places.places import Split
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.confidence import known_threshold
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.search import Search
from netvlad.retrieval.sequence import DEPTH, MODES, follow

GAP, GAP_EVERY = 40, 120  # frames of the route. The map lacks the middle 40 of every 120.
IN_SIGHT = 5  # frames. This near the end of a mapped stretch, the camera still sees it.


class Searched(NamedTuple):
    """One map of a route, with the candidates of every picture."""

    places: np.ndarray  # (n, 3): of the map's images
    truth: np.ndarray  # (pictures, 3)
    radius: float
    candidates: Candidates

    def drive(self, pictures, mode):
        """For each frame: whether the answer is right, its confidence, and how far the nearest map image is."""
        found = Candidates.join([self.candidates.of_queries(slice(row, row + 1)) for row in pictures])
        if mode:
            found = follow(found, Layout(self.places), mode)
        distances, best = np.linalg.norm(self.places - self.truth[pictures, None], axis=2), found.ids[:, 0]
        right = (distances[np.arange(len(best)), best] <= self.radius) & (best >= 0)
        return right, found.confidence[:, 0], distances.min(1)


def search_route(model, split):
    """The route's length, a drive whose stops are shaken, and the maps: whole, and with gaps."""
    length, frames = len(split.queries), uneven(len(split.queries), 0)
    again = np.flatnonzero(np.diff(frames, prepend=-1) == 0)
    pictures = split.queries[np.r_[:length, frames[again]]]
    pictures.paths[length:] = [shaken(path, seed) for seed, path in enumerate(pictures.paths[length:])]
    frames[again] = length + np.arange(len(again))
    nearest = np.linalg.norm(split.database.positions[:, None] - split.queries.positions, axis=2).argmin(1)
    is_in_gap = (nearest - GAP) % GAP_EVERY < GAP
    maps = {}
    with encode_split(model, SplitStorage(Split("all", split.database, pictures), SCRATCH, resumable=False)) as encoded:
        for name, rows in (("whole", np.arange(len(nearest))), ("gaps", np.flatnonzero(~is_in_gap))):
            found = search_split(Search(None), encoded.part(rows, np.arange(len(pictures))), DEPTH, without_blank=True)
            maps[name] = split.database.positions[rows], pictures.positions, split.radius, found
    return length, frames, maps


def cached(file, compute):
    if not file.exists():
        file.write_bytes(pickle.dumps(compute()))
    return pickle.loads(file.read_bytes())


def joined(searched, drives, mode):
    return map(np.concatenate, zip(*(searched.drive(pictures, mode) for pictures in drives), strict=True))


def waits(is_found, is_mapped):
    """After each return to the map, the frames until one is known and right."""
    returns = np.flatnonzero(is_mapped[1:] & ~is_mapped[:-1]) + 1
    return [int(np.append(is_found[start:], True).argmax()) for start in returns]


def measure(length, shaken_drive, maps, mode, threshold, seeds):
    """One row of the table. With no `mode`, each frame is searched alone."""
    whole, gaps = Searched(*maps["whole"]), Searched(*maps["gaps"])
    drives = [uneven(length, seed) for seed in range(1, seeds + 1)]
    right, confidence, _ = joined(whole, drives, mode)
    known = confidence >= threshold
    equal, shaking = (whole.drive(pictures, mode)[0].mean() for pictures in (np.arange(length), shaken_drive))
    shares = [right.mean(), equal, shaking, known.mean(), right[known].sum() / max(known.sum(), 1)]
    right, confidence, nearest = joined(gaps, [shaken_drive, *drives[1:]], mode)
    known = confidence >= threshold
    delays = waits(known & right, nearest <= gaps.radius)
    shares += [known[nearest > reach].mean() for reach in (gaps.radius, max(gaps.radius, IN_SIGHT))]
    return [*np.round(100 * np.array(shares), 1), np.median(delays), max(delays)]


COLUMNS = ["R@1", "equal speeds", "shaken stops", "known", "right", "known in gaps", "out of sight", "wait", "longest"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--cache", type=Path, default=SCRATCH)
    parser.add_argument("--only", action="append")
    parser.add_argument("--seeds", type=int, default=3, help="drives along each route")
    arguments = parser.parse_args()
    model, routes, rows = netvlad.load(arguments.model), REPORTING_ROUTES if arguments.report else TUNING_ROUTES, []
    for name in arguments.only or routes:
        file = arguments.cache / f"{name}-{model.fingerprint[:8]}.pickle"
        route = cached(file, lambda name=name: search_route(model, routes[name]()))
        for mode in (None, *MODES):
            rows.append([name, mode or "alone", *measure(*route, mode, known_threshold(model.notes), arguments.seeds)])
    show(["route", "mode", *COLUMNS], rows)
