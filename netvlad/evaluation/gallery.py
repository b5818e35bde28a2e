"""The queries that a report shows, each with its results and, after a miss, the image that it should have found."""

from typing import NamedTuple

import numpy as np

from netvlad.evaluation.compare import BASELINES
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.results import Outcomes
from netvlad.places.places import Split
from netvlad.work import spread

EACH_KIND = 16  # failures, disagreements and hits: the file's size does not grow with the split's
MATCHES_SHOWN = 4


class Match(NamedTuple):
    """A database image in a query's row of the gallery."""

    path: str
    where: str  # its distance from the query, or its place
    right: bool
    rank: int | None  # from 1; None for an image beyond the ranking
    score: float | None


class Entry(NamedTuple):
    """One query of the gallery. `failed` is the first method's miss, and `disagree` says that only one method hit."""

    path: str
    label: str
    failed: bool
    disagree: bool
    wanted: Match | None  # after a miss, a right answer if there is one
    methods: dict[str, list[Match]]


def compared(outcomes: Outcomes) -> dict[str, Outcome]:
    """The first method, and beside it another model, or else bag of words, or else the second method."""
    first, *others = outcomes
    models = [name for name in others if name not in BASELINES and not name.startswith(f"{first}+")]
    rivals = [*models, *(name for name in others if name.endswith("bow")), *others]
    return {name: outcomes[name] for name in [first, *rivals[:1]]}


def gallery(outcomes: Outcomes) -> list[Entry]:
    """An even sample each of the first method's failures, its disagreements with the second, and its hits."""
    shown = compared(outcomes)
    first = next(iter(shown.values()))
    hits = [outcome.right[:, 0] for outcome in shown.values()]
    failed, disagree = ~hits[0], hits[0] != hits[-1]
    rows: set[int] = set()
    for kind in (failed, disagree, ~failed):
        of_kind = np.flatnonzero(kind)
        rows.update(of_kind[spread(len(of_kind), EACH_KIND)].tolist())
    queries = first.split.queries
    return [
        Entry(
            path=queries.paths[row],
            label="" if queries.labels is None else queries.labels[row],
            failed=bool(failed[row]),
            disagree=bool(disagree[row]),
            wanted=_wanted(first, row) if failed[row] else None,
            methods={name: _matches(outcome, row) for name, outcome in shown.items()},
        )
        for row in sorted(rows)
    ]


def _matches(outcome: Outcome, row: int) -> list[Match]:
    images = outcome.ranking.ids[row, :MATCHES_SHOWN]
    return [_match(outcome, row, column) for column, image in enumerate(images) if image >= 0]


def _match(outcome: Outcome, row: int, column: int) -> Match:
    split, image = outcome.split, outcome.ranking.ids[row, column]
    return Match(
        path=split.database.paths[image],
        where=_where(split, image, outcome.distances[row, column]),
        right=bool(outcome.right[row, column]),
        rank=column + 1,
        score=float(outcome.ranking.scores[row, column]),
    )


def _wanted(outcome: Outcome, row: int) -> Match | None:
    """The best-ranked right answer; or if none was ranked, the nearest, and of those that face the same way if any."""
    if outcome.right[row].any():
        return _match(outcome, row, int(outcome.right[row].argmax()))
    split = outcome.split
    query = split.queries[row : row + 1]
    _, images, distances = Split(split.name, split.database, query).pairs(split.radius)
    if not len(images):
        return None
    faces_away = np.zeros(len(images), bool)
    if query.headings is not None and split.database.headings is not None:
        faces_away = np.cos(np.radians(split.database.headings[images] - query.headings[0])) < np.cos(np.pi / 4)
    nearest = np.lexsort((images, distances, faces_away))[0]
    where = _where(split, images[nearest], distances[nearest])
    return Match(split.database.paths[images[nearest]], where, right=True, rank=None, score=None)


def _where(split: Split, image: int, distance: float) -> str:
    if split.database.labels is not None:
        return split.database.labels[image] or "no place"
    if split.database.unit == "frames":
        return "1 frame" if distance == 1 else f"{distance:,.0f} frames"
    decimals = 1 if distance < 100 else 0
    return f"{distance:,.{decimals}f} {split.database.unit}"
