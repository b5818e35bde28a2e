"""The one type that every reader gives, and its ground truth."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from netvlad.errors import InputError
from netvlad.places.geography import tangent_plane

SPLITS = ("train", "val", "test")
UNKNOWN_VISIT = -1


@dataclass(frozen=True)
class Places:
    """One row an image. A column is None where the source says nothing about it."""

    paths: np.ndarray  # str objects
    positions: np.ndarray  # (n, 3) float64, in `unit`; Euclidean distance is real distance
    splits: np.ndarray | None = None  # each one of SPLITS, or "" for an image that is left out
    is_query: np.ndarray | None = None
    visits: np.ndarray | None = None  # equal integers for the images of one outing
    headings: np.ndarray | None = None  # degrees, or NaN
    geographic: np.ndarray | None = None  # (n, 2) latitude and longitude
    panoramas: np.ndarray | None = None  # of database images with one number, only the best is ranked
    radius: float = 25.0  # a database image this near a query is a right answer
    unit: str = "m"
    other_visits_only: bool = False  # database images from a query's own visit are ignored

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> "Places":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen = {name: column[rows] for name, column in columns.items() if isinstance(column, np.ndarray)}
        return replace(self, **chosen)  # type: ignore[arg-type]

    @property
    def split_names(self) -> list[str]:
        return [name for name in SPLITS if self.splits is not None and (self.splits == name).any()]

    @cached_property
    def tree(self) -> cKDTree:
        return cKDTree(self.positions, balanced_tree=False)

    @cached_property
    def plane(self) -> np.ndarray:
        """(n, 2) east and north, to draw and to cut into districts."""
        return self.positions[:, :2] if self.geographic is None else tangent_plane(self.geographic)

    def split(self, name: str) -> "Split":
        """The images of one split, or of `all`."""
        assert self.is_query is not None, "assign roles first"
        if name != "all" and name not in self.split_names:
            raise InputError(f"The data has no {name} split, only: {', '.join(self.split_names)}.")
        inside = np.ones(len(self), bool) if self.splits is None else self.splits != ""
        if name != "all":
            inside = self.splits == name
        split = Split(name, self[inside & ~self.is_query], self[inside & self.is_query])
        for role, images in (("database images", split.database), ("queries", split.queries)):
            if not len(images):
                raise InputError(f"The {name} split has no {role}. It needs database images and queries.")
        return split


@dataclass(frozen=True)
class Split:
    name: str
    database: Places
    queries: Places
    caveats: tuple[str, ...] = ()  # stated with any result on it

    @property
    def radius(self) -> float:
        return self.database.radius

    @property
    def paths(self) -> list[str]:
        """The database, then the queries."""
        return [*self.database.paths, *self.queries.paths]

    def pairs(self, radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Query, database image and distance of every pair within `radius`, inclusive."""
        found = self.queries.tree.sparse_distance_matrix(self.database.tree, radius, output_type="ndarray")
        if self.database.other_visits_only:
            found = found[~self.same_visit(found["i"], found["j"])]
        return found["i"], found["j"], found["v"]

    @cached_property
    def positives(self) -> np.ndarray:
        """For each query, the number of right answers."""
        if self.database.other_visits_only:
            return np.bincount(self.pairs(self.radius)[0], minlength=len(self.queries))
        return self.database.tree.query_ball_point(self.queries.positions, self.radius, return_length=True, workers=-1)

    def same_visit(self, queries: np.ndarray, database: np.ndarray) -> np.ndarray:
        if self.queries.visits is None or self.database.visits is None:
            return np.zeros(np.broadcast(queries, database).shape, bool)
        visits = self.queries.visits[queries]
        return (visits == self.database.visits[database]) & (visits != UNKNOWN_VISIT)

    def distances(self, ranked: np.ndarray) -> np.ndarray:
        """From each query to its ranked database images (Q, k); infinite for the filler -1."""
        gaps = np.linalg.norm(self.database.positions[ranked] - self.queries.positions[:, None], axis=2)
        return np.where(ranked >= 0, gaps, np.inf)

    def nearest(self) -> np.ndarray:
        """From each query to the closest database image."""
        return self.database.tree.query(self.queries.positions, workers=-1)[0]

    def chance_recall(self, rank: int) -> float:
        """The expected Recall@rank of a random order, in percent."""
        left = len(self.database) - np.arange(min(rank, len(self.database)))
        counts, queries = np.unique(self.positives, return_counts=True)
        all_wrong = (np.maximum(left - counts[:, None], 0) / left).prod(1)
        return 100 * float(np.average(1 - all_wrong, weights=queries))

    def check_matchable(self) -> None:
        if not self.positives.any():
            unit = self.database.unit
            raise InputError(
                f"No {self.name} query has a database image within {self.radius:g} {unit}; the closest pair is "
                f"{self.nearest().min():,.1f} {unit} apart. Check the positions, or raise data.radius."
            )
