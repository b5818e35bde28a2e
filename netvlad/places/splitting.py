"""Roles and geographically separate splits for data that comes without them."""

from dataclasses import replace

import numpy as np
from scipy.spatial import cKDTree

from netvlad.errors import InputError
from netvlad.places.places import UNKNOWN_VISIT, Places

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
DIRECTIONS = 12
MIN_QUERY_SHARE = 0.05  # below this, the visits overlap too little to choose queries by


def with_roles(places: Places) -> Places:
    """Make queries of images that revisit what another visit saw; failing that, of every third image."""
    if places.is_query is not None:
        return places
    is_query, keep = np.zeros(len(places), bool), np.ones(len(places), bool)
    for name in places.split_names or [None]:  # type: ignore[list-item]
        rows = np.arange(len(places)) if name is None else np.flatnonzero(places.splits == name)
        is_query[rows], keep[rows] = _roles(places[rows])
    if not is_query.any():
        raise InputError(_why_no_queries(places))
    return replace(places, is_query=is_query)[keep]


def _why_no_queries(places: Places) -> str:
    if len(places) < 2:
        return "There is only one image, and a query needs another of the same place. Add images."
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
            return is_query, ~_beside_own_queries(places, places.visits, is_query)
    thirds = np.arange(len(places)) % 3 == 1
    is_query = thirds & _near(places[~thirds], places, places.radius)
    if 2 * is_query.sum() < thirds.sum():  # every third row can take all the images of a place, or none
        is_query = max(is_query, _later_twins(places), key=np.count_nonzero)
    return is_query, np.ones(len(places), bool)


def _later_twins(places: Places) -> np.ndarray:
    """Images whose nearest neighbour is within the radius, comes earlier, and stays in the database."""
    rows = np.arange(len(places))
    gaps, neighbours = places.tree.query(places.positions, k=2, workers=-1)
    nearest = np.where(neighbours[:, 0] == rows, neighbours[:, 1], neighbours[:, 0])
    later = (gaps[:, 1] <= places.radius) & (nearest < rows)
    return later & ~later[nearest]


def _revisits(places: Places, visits: np.ndarray) -> np.ndarray:
    """Larger visits go first. An image is a query if an earlier visit left a database image near it."""
    labels, sizes = np.unique(visits, return_counts=True)
    members = np.split(np.argsort(visits, kind="stable"), np.cumsum(sizes)[:-1])
    is_query, covered = np.zeros(len(places), bool), np.zeros(len(places), bool)
    for visit in np.argsort(-sizes, kind="stable"):
        rows = members[visit]
        is_query[rows] = covered[rows] & (labels[visit] != UNKNOWN_VISIT)
        database = cKDTree(places.positions[rows[~is_query[rows]]])
        covered[database.sparse_distance_matrix(places.tree, places.radius, output_type="ndarray")["j"]] = True
    return is_query


def _beside_own_queries(places: Places, visits: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """Database images that would hand a query of their own visit an easy answer."""
    apart = np.column_stack([places.positions, visits * 2 * (places.radius + 1)])
    gaps = cKDTree(apart[is_query]).query(apart, distance_upper_bound=places.radius + 1, workers=-1)[0]
    return ~is_query & (gaps <= places.radius)


def _near(targets: Places, places: Places, radius: float) -> np.ndarray:
    return targets.tree.query(places.positions, distance_upper_bound=radius + 1, workers=-1)[0] <= radius


def with_splits(places: Places) -> Places:
    """Cut unsplit data into three districts, or a missing validation split off the training one."""
    places = with_roles(places)
    if places.splits is None:
        return replace(places, splits=_districts(places, SHARES))
    if "val" in places.split_names or "train" not in places.split_names:
        return places
    splits, training = places.splits.astype("U5"), places.splits == "train"
    splits[training] = _districts(places[training], {"train": 0.85, "val": 0.15})
    return replace(places, splits=splits)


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
        labels = np.searchsorted(cuts, along)
        labels[(np.abs(along[:, None] - cuts) <= places.radius * 0.501).any(1)] = -1
        queries, database = (
            np.bincount(labels[rows] + 1, minlength=len(goals) + 1)[1:] for rows in (matchable, ~places.is_query)
        )
        score = (queries / goals).min() * database.all()
        if score > best_score:
            best, best_score = labels, score
    if best is None:
        raise InputError(
            f"The {len(places)} images cover too little ground for {len(shares)} splits that lie "
            f"{places.radius:g} {places.unit} apart. Add places, lower data.radius, or give splits in a table."
        )
    for label in range(len(goals)):  # a gap can take a query's only right answer
        inside = np.flatnonzero((best == label) & places.is_query)
        best[inside[~_near(places[(best == label) & ~places.is_query], places[inside], places.radius)]] = -1
    return np.array([*shares, ""])[best]


def directions(plane: np.ndarray) -> list[np.ndarray]:
    """Each point's coordinate along evenly turned directions."""
    return [plane @ [np.cos(angle), np.sin(angle)] for angle in np.arange(DIRECTIONS) * 2 * np.pi / DIRECTIONS]
