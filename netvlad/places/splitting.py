"""Choosing queries, and splits that share no ground, for data that comes without them.

An image's role is to be a query or a database image.
"""

import logging

import numpy as np
from scipy.spatial import cKDTree

from netvlad.errors import InputError
from netvlad.places.grouping import hold_out_places, place_numbers, queries_by_place, within
from netvlad.places.places import UNKNOWN_VISIT, Places

log = logging.getLogger(__name__)

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
DIRECTIONS = 12  # in which straight cuts across the map are tried
HALF_GAP = 0.501  # radii left out on each side of a cut, so that two splits lie over a radius apart
MIN_PLACES = 2  # in a split, or no answer could be wrong
MAX_HELD_OUT = 500  # places in a split. Of GSV-Cities that makes 1,500 queries, twice MSLS's validation.
MIN_QUERY_SHARE = 0.05  # below this, the visits overlap too little to choose queries by


def with_roles(places: Places) -> Places:
    """The places with queries: images that revisit what another visit saw, or failing that every third image."""
    if places.is_query is None:
        is_query, keep = choose_roles(places)
        return places.with_columns(is_query=is_query)[keep]
    if "train" in places.split_names and not places.is_query[places.splits == "train"].any():
        return _with_training_roles(places)
    return places


def _with_training_roles(places: Places) -> Places:
    """For data whose training split alone has no queries, as SF-XL's."""
    assert places.is_query is not None and places.splits is not None
    rows = np.flatnonzero(places.splits == "train")
    keep, is_query = places.splits != "train", places.is_query.copy()
    try:
        is_query[rows], keep[rows] = choose_roles(places[rows])
    except InputError as error:
        if not keep.any():
            raise
        log.warning("Note: the train split has no queries, and is left out. %s", error)
    else:
        log.warning("Note: the train split has no queries, so they are chosen among its images.")
    return places.with_columns(is_query=is_query)[keep]


def choose_roles(places: Places) -> tuple[np.ndarray, np.ndarray]:
    """Two masks (n,): the images to be queries, and those to keep at all."""
    is_query, keep = np.zeros(len(places), bool), np.ones(len(places), bool)
    rows_by_split = [np.flatnonzero(places.splits == name) for name in places.split_names]
    for rows in rows_by_split or [np.arange(len(places))]:
        is_query[rows], keep[rows] = _roles(places[rows])
    if not is_query.any():
        raise InputError(_why_no_queries(places))
    return is_query, keep


def _why_no_queries(places: Places) -> str:
    if len(places) < 2:
        return "There is only one image, and a query needs another of the same place. Add images."
    if places.labels is not None:
        return "No image can be a query: no place has two images in one split. Add images of the same places."
    closest = places.tree.query(places.positions, k=2, workers=-1)[0][:, 1].min()
    if closest <= places.radius:
        return "No image can be a query: those that lie close together are in different splits. Change the splits."
    return (
        f"No image can be a query: the closest two are {closest:,.0f} {places.unit} apart, over "
        f"data.radius={places.radius:g}. Photograph places twice, or raise data.radius."
    )


def _roles(places: Places) -> tuple[np.ndarray, np.ndarray]:
    """Which images are queries, and which are kept at all."""
    if places.visits is not None:
        is_query = _revisits(places, places.visits)
        if is_query.mean() >= MIN_QUERY_SHARE:
            return is_query, ~_near_queries_of_own_visit(places, places.visits, is_query)
    if places.labels is not None:
        return queries_by_place(places.place_keys), np.ones(len(places), bool)
    thirds = np.arange(len(places)) % 3 == 1
    is_query = thirds & within(places.positions[~thirds], places.positions, places.radius)
    if 2 * is_query.sum() < thirds.sum():  # every third row can take all the images of a place, or none
        is_query = max(is_query, _second_of_pairs(places), key=np.count_nonzero)
    return is_query, np.ones(len(places), bool)


def _second_of_pairs(places: Places) -> np.ndarray:
    """Images whose nearest neighbour is within the radius, comes earlier, and stays in the database."""
    rows = np.arange(len(places))
    gaps, neighbours = places.tree.query(places.positions, k=2, workers=-1)
    nearest = np.where(neighbours[:, 0] == rows, neighbours[:, 1], neighbours[:, 0])
    later = (gaps[:, 1] <= places.radius) & (nearest < rows)
    return later & ~later[nearest]


def _revisits(places: Places, visits: np.ndarray) -> np.ndarray:
    """A mask of the images near a database image of an earlier visit, where larger visits count as earlier."""
    labels, sizes = np.unique(visits, return_counts=True)
    members = np.split(np.argsort(visits, kind="stable"), np.cumsum(sizes)[:-1])
    is_query, covered = np.zeros(len(places), bool), np.zeros(len(places), bool)
    for visit in np.argsort(-sizes, kind="stable"):
        rows = members[visit]
        is_query[rows] = covered[rows] & (labels[visit] != UNKNOWN_VISIT)
        database = cKDTree(places.positions[rows[~is_query[rows]]])
        covered[database.sparse_distance_matrix(places.tree, places.radius, output_type="ndarray")["j"]] = True
    return is_query


def _near_queries_of_own_visit(places: Places, visits: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """Database images that would hand a query of their own visit an easy answer."""
    # A fourth coordinate moves the visits out of each other's reach.
    apart = np.column_stack([places.positions, visits * 2 * (places.radius + 1)])
    gaps = cKDTree(apart[is_query]).query(apart, distance_upper_bound=places.radius + 1, workers=-1)[0]
    return ~is_query & (gaps <= places.radius)


def with_splits(places: Places) -> Places:
    """Cut unsplit data into three, or a missing validation split off the training one. Labelled places stay whole."""
    places = with_roles(places)
    cut = _districts if places.labels is None else _whole_places
    if places.splits is None:
        return places.with_columns(splits=cut(places, SHARES))
    if "val" in places.split_names or "train" not in places.split_names:
        return places
    splits, training = places.splits.astype("U5"), places.splits == "train"
    splits[training] = cut(places[training], {"train": 0.85, "val": 0.15})
    return places.with_columns(splits=splits)


def held_out_counts(count: int, names: list[str]) -> dict[str, int]:
    """How many of `count` places each of these splits takes."""
    return {name: min(max(round(SHARES[name] * count), MIN_PLACES), MAX_HELD_OUT) for name in names}


def _whole_places(places: Places, shares: dict[str, float]) -> np.ndarray:
    """Shares out the places that have both roles. The others fall in between, and neighbours stay in one split."""
    assert places.is_query is not None
    numbers = place_numbers(places)
    has_query = np.bincount(numbers, weights=places.is_query) > 0
    has_database_image = np.bincount(numbers, weights=~places.is_query) > 0
    matchable = has_query & has_database_image
    if not matchable.any():
        places.split("all").check_matchable()
    counts = held_out_counts(int(matchable.sum()), list(shares)[1:])
    if matchable.sum() - sum(counts.values()) < MIN_PLACES:
        raise InputError(
            f"Only {matchable.sum()} places have both a query and a database image, and {len(shares)} splits need "
            f"{MIN_PLACES * len(shares)}. Add places, or give splits."
        )
    splits = hold_out_places(places, numbers, matchable, counts)
    if min(matchable[np.unique(numbers[splits == name])].sum() for name in shares) < MIN_PLACES:
        raise InputError(
            f"The {len(matchable):,} places cover too little ground for {len(shares)} splits that lie {places.gap:g} m "
            "apart. Add places, give splits, or lower data.radius (the neighbour_radius of Places)."
        )
    return splits


def _districts(places: Places, shares: dict[str, float]) -> np.ndarray:
    """Parallel cuts that share out the queries, in the direction that loses the fewest to the gaps."""
    assert places.is_query is not None
    whole = places.split("all")
    whole.check_matchable()
    matchable = np.flatnonzero(places.is_query)[whole.positives > 0]
    goals = np.array(list(shares.values()))
    best, best_score = None, 0.0
    for along in directions(places.plane):
        cuts = np.quantile(along[matchable], np.cumsum(goals)[:-1])
        labels = np.searchsorted(cuts, along)  # each image's split, or -1 in a gap
        labels[(np.abs(along[:, None] - cuts) <= places.radius * HALF_GAP).any(1)] = -1
        queries = _split_sizes(labels[matchable], len(goals))
        database = _split_sizes(labels[~places.is_query], len(goals))
        score = (queries / goals).min()  # of the split that falls furthest short of its share
        if database.all() and score > best_score:
            best, best_score = labels, score
    if best is None:
        raise InputError(
            f"The {len(places)} images cover too little ground for {len(shares)} splits that lie "
            f"{places.radius:g} {places.unit} apart. Add places, lower data.radius, or give splits in a table."
        )
    for label in range(len(goals)):  # a gap can take a query's only right answer
        inside = np.flatnonzero((best == label) & places.is_query)
        answers = places.positions[(best == label) & ~places.is_query]
        best[inside[~within(answers, places.positions[inside], places.radius)]] = -1
    return np.array([*shares, ""])[best]


def _split_sizes(labels: np.ndarray, splits: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=splits)


def directions(plane: np.ndarray) -> list[np.ndarray]:
    """The coordinate (n,) of points (n, 2) along each of `DIRECTIONS` evenly spaced directions."""
    return [plane @ [np.cos(angle), np.sin(angle)] for angle in np.arange(DIRECTIONS) * 2 * np.pi / DIRECTIONS]
