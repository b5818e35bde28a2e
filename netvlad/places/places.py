"""The one type that every reader gives, and its ground truth."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.places import checked
from netvlad.places.checked import SPLITS
from netvlad.places.geography import earth_centred, from_utm, on_the_ground, tangent_plane

UNKNOWN_VISIT = -1
BY_LABEL = "places"  # the `unit` of data whose ground truth is its labels


@dataclass(frozen=True, init=False, repr=False)
class Places:
    """Images with their ground truth, one row an image. A column is None where the source says nothing about it.

    Give `paths`, and one of `positions` in metres (n, 2 or 3), `geographic` or `labels`. Lists serve as well as arrays.
    Beside `labels`, `geographic` or `locations` say which places are neighbours.
    """

    paths: np.ndarray  # absolute, as str objects
    positions: np.ndarray  # (n, 3) float64, in `unit`; Euclidean distance is real distance, except with `labels`
    splits: np.ndarray | None  # each one of SPLITS, or "" for an image that is left out
    is_query: np.ndarray | None
    visits: np.ndarray | None  # equal integers for the images of one outing
    headings: np.ndarray | None  # degrees, or NaN
    geographic: np.ndarray | None  # (n, 2) latitude and longitude
    panoramas: np.ndarray | None  # of database images with one number, only the best is ranked
    labels: np.ndarray | None  # str objects: a match is right if it has the query's; "" shows none of the places
    radius: float  # without labels, a database image this near a query is a right answer
    unit: str
    other_visits_only: bool  # database images from a query's own visit are ignored
    caveats: tuple[str, ...]  # stated with any result on this data
    locations: np.ndarray | None  # (n, 3) metres, or NaN: where labelled images were taken
    neighbour_radius: float  # labelled places this near are not each other's negatives, nor in different splits
    utm_zone: int  # that of `positions`, negative south of the equator; 0 if unknown

    def __init__(
        self,
        paths: Iterable[PathLike],
        positions: ArrayLike | None = None,
        splits: ArrayLike | None = None,
        is_query: ArrayLike | None = None,
        visits: ArrayLike | None = None,
        headings: ArrayLike | None = None,
        geographic: ArrayLike | None = None,
        panoramas: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        radius: float = 25.0,
        unit: str = "m",
        other_visits_only: bool = False,
        caveats: Iterable[str] = (),
        locations: ArrayLike | None = None,
        neighbour_radius: float = 25.0,
        utm_zone: int = 0,
    ) -> None:
        paths = checked.paths_column(paths)
        count = len(paths)
        for name, distance in (("radius", radius), ("neighbour_radius", neighbour_radius)):
            if not (isinstance(distance, Real) and 0 <= distance < np.inf):
                raise InputError(f"The {name} of Places must be a distance of 0 or more, not {distance!r}.")
        if geographic is not None:
            geographic = checked.geographic_column(geographic, paths)
        if labels is not None:
            if (positions is not None and unit != BY_LABEL) or panoramas is not None or other_visits_only:
                raise InputError("Labels alone decide what is right, so give Places no positions or rules beside them.")
            labels = checked.labels_column(labels, count)
            positions, radius, unit = checked.stand_in_positions(labels, paths), 1.0, BY_LABEL
            if geographic is not None:
                locations = earth_centred(geographic)
            elif locations is not None:
                locations = checked.coordinates("locations", locations, paths, [2, 3], may_be_unknown=True)
                locations = locations if locations.shape[1] == 3 else on_the_ground(locations)
        elif locations is not None:
            raise InputError("The locations of Places go with labels. Without labels, give them as positions.")
        elif positions is not None:
            positions = checked.coordinates("positions", positions, paths, [2, 3])
            positions = positions if positions.shape[1] == 3 else on_the_ground(positions)
        elif geographic is not None:
            positions = earth_centred(geographic)
        else:
            raise InputError("Places needs ground truth: positions in metres, geographic in degrees, or labels.")
        vars(self).update(
            paths=paths,
            positions=positions,
            splits=checked.splits_column(splits, count),
            is_query=checked.column("is_query", is_query, count, bool, "True or False"),
            visits=checked.column("visits", visits, count, int, "whole numbers"),
            headings=checked.column("headings", headings, count, float, "degrees or NaN"),
            geographic=geographic,
            panoramas=checked.column("panoramas", panoramas, count, int, "whole numbers"),
            labels=labels,
            radius=float(radius),
            unit=unit,
            other_visits_only=other_visits_only,
            caveats=tuple(caveats),
            locations=locations,
            neighbour_radius=float(neighbour_radius),
            utm_zone=utm_zone,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        summary = f"{len(self):,} images"
        if self.is_query is not None:
            summary += f", {self.is_query.sum():,} of them queries"
        if self.split_names:
            summary += f", in {', '.join(self.split_names)}"
        return f"Places({summary}; a match is right {self.rule})"

    def __getitem__(self, rows: np.ndarray | slice) -> "Places":
        """Some of the images, by a mask, row numbers or a slice."""
        subset = object.__new__(Places)  # its rows need no second check
        for field in fields(self):
            value = getattr(self, field.name)
            vars(subset)[field.name] = value[rows] if isinstance(value, np.ndarray) else value
        return subset

    def with_columns(self, **columns: Any) -> "Places":
        """A copy with other splits, roles or rules. Unlike `replace`, it checks nothing, and costs nothing a row."""
        changed = self[:]
        vars(changed).update(columns)
        return changed

    @cached_property
    def ground(self) -> np.ndarray:
        """Positions (n, 3) in which images within `gap` are neighbours. One with a label and no location has none."""
        if self.locations is None:
            return self.positions
        return np.where(np.isfinite(self.locations).all(1, keepdims=True), self.locations, self.positions)

    @property
    def gap(self) -> float:
        """The distance within which two images are neighbours, and so not each other's negatives."""
        return self.radius if self.labels is None else self.neighbour_radius

    @cached_property
    def on_earth(self) -> np.ndarray | None:
        """(n, 3) metres from the Earth's centre, in which any two data sets compare; None if that is not known."""
        if self.geographic is not None:
            return earth_centred(self.geographic)
        if not self.utm_zone:
            return None
        centred = earth_centred(from_utm(self.positions[:, :2], np.full(len(self), self.utm_zone)))
        return centred if np.isfinite(centred).all() else None

    @property
    def rule(self) -> str:
        """Where a right answer lies, in words."""
        return f"within {self.radius:g} {self.unit}" if self.labels is None else "at the same place"

    @cached_property
    def place_keys(self) -> np.ndarray:
        """(n,) int64, for data with labels: equal for the images of one place, in any subset or other data set."""
        assert self.labels is not None
        return checked.place_keys(self.positions)

    @property
    def split_names(self) -> list[str]:
        """Those of train, val and test that have images."""
        return [name for name in SPLITS if self.splits is not None and (self.splits == name).any()]

    @cached_property
    def tree(self) -> cKDTree:
        """A k-d tree of `positions`."""
        return cKDTree(self.positions, balanced_tree=False)

    @cached_property
    def plane(self) -> np.ndarray:
        """East and north (n, 2) on a flat map, to draw and to cut into districts."""
        if self.geographic is None or self.labels is not None:
            return self.positions[:, :2]
        return tangent_plane(self.geographic)

    def split(self, name: str) -> "Split":
        """The database and the queries of one split: train, val, test, or `all` together."""
        if self.is_query is None:
            raise InputError("The data has no queries yet. Give is_query, or let train or evaluate choose them.")
        if name != "all" and name not in self.split_names:
            raise InputError(f"The data has no {name} split, only: {', '.join(self.split_names)}.")
        if self.splits is None:
            inside = np.ones(len(self), bool)
        elif name == "all":
            inside = self.splits != ""
        else:
            inside = self.splits == name
        split = Split(name, self[inside & ~self.is_query], self[inside & self.is_query], self.caveats)
        for role, images in (("database images", split.database), ("queries", split.queries)):
            if not len(images):
                raise InputError(f"The {name} split has no {role}. It needs database images and queries.")
        return split


@dataclass(frozen=True)
class Split:
    """One retrieval task: Q queries, the N database images to search, and the ground truth between them."""

    name: str
    database: Places
    queries: Places
    caveats: tuple[str, ...] = ()  # stated with any result on it

    @property
    def radius(self) -> float:
        """A database image within this distance of a query is a right answer. With labels it is 1."""
        return self.database.radius

    @property
    def paths(self) -> list[str]:
        """The N + Q image paths: the database, then the queries."""
        return [*self.database.paths, *self.queries.paths]

    @property
    def geographic(self) -> np.ndarray | None:
        """Latitude and longitude (N + Q, 2) of `paths`, if they are known."""
        if self.database.geographic is None or self.queries.geographic is None:
            return None
        return np.vstack([self.database.geographic, self.queries.geographic])

    @property
    def planes(self) -> tuple[np.ndarray, np.ndarray]:
        """East and north of the database (N, 2) and of the queries (Q, 2), from one origin."""
        if (geographic := self.geographic) is None:
            return self.database.plane, self.queries.plane
        plane = tangent_plane(geographic)
        return plane[: len(self.database)], plane[len(self.database) :]

    def pairs(self, radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The query, database image and distance of every pair within `radius`, inclusive: three arrays (P,)."""
        found = self.queries.tree.sparse_distance_matrix(self.database.tree, radius, output_type="ndarray")
        if self.database.other_visits_only:
            found = found[~self.same_visit(found["i"], found["j"])]
        return found["i"], found["j"], found["v"]

    @cached_property
    def positives(self) -> np.ndarray:
        """The number of right answers (Q,) that each query has in the database."""
        if self.database.other_visits_only:
            return np.bincount(self.pairs(self.radius)[0], minlength=len(self.queries))
        return self.database.tree.query_ball_point(self.queries.positions, self.radius, return_length=True, workers=-1)

    def same_visit(self, queries: np.ndarray, database: np.ndarray) -> np.ndarray:
        """Whether each query and database image, given as row numbers that broadcast, are of one known visit."""
        if self.queries.visits is None or self.database.visits is None:
            return np.zeros(np.broadcast(queries, database).shape, bool)
        visits = self.queries.visits[queries]
        return (visits == self.database.visits[database]) & (visits != UNKNOWN_VISIT)

    def distances(self, ranked: np.ndarray) -> np.ndarray:
        """The distances (Q, k) from each query to its `ranked` database images; infinite for the filler -1."""
        gaps = np.linalg.norm(self.database.positions[ranked] - self.queries.positions[:, None], axis=2)
        return np.where(ranked >= 0, gaps, np.inf)

    def nearest(self) -> np.ndarray:
        """The distance (Q,) from each query to the closest database image."""
        return self.database.tree.query(self.queries.positions, workers=-1)[0]

    def chance_recall(self, rank: int) -> float:
        """The expected Recall@rank of a random order, in percent."""
        # A draw is wrong with probability (left - positives) / left, where `left` images are still to be drawn.
        left = len(self.database) - np.arange(min(rank, len(self.database)))
        counts, queries = np.unique(self.positives, return_counts=True)
        all_wrong = (np.maximum(left - counts[:, None], 0) / left).prod(1)
        return 100 * float(np.average(1 - all_wrong, weights=queries))

    def check_matchable(self) -> None:
        """Raise `InputError` if no query at all has a right answer, as when positions are in the wrong unit."""
        if self.positives.any():
            return
        if self.database.labels is not None:
            raise InputError(
                f"No {self.name} query has a database image of its place. Give each place images of both roles, "
                "under the very same label."
            )
        unit = self.database.unit
        raise InputError(
            f"No {self.name} query has a database image within {self.radius:g} {unit}; the closest pair is "
            f"{self.nearest().min():,.1f} {unit} apart. Check the positions, or raise data.radius."
        )
