"""Where a map's images lie, as sequence matching needs to know it."""

import numpy as np
from scipy.spatial import cKDTree

from netvlad.work import spread

NEIGHBOURS = 6  # three on either side, so that one uneven step does not set the spacing
SAMPLE = 256  # positions, for the map's typical spacing
SCRAMBLE = np.array([1, np.sqrt(2), np.pi])  # equal products with this mean equal positions, and sort far faster


class Layout:
    """The geometry of a map, from the `positions` (n, 3) of its images by id, with NaN where one has none.

    Any unit serves. With no positions, the images lie on a line in the order of adding, one unit apart, and the
    map may go on growing. `allowed` are the sorted ids that `nearest` may give, if not all.
    """

    def __init__(self, positions: np.ndarray | None = None, allowed: np.ndarray | None = None) -> None:
        self.positions, self.allowed = positions, allowed
        self.spacing = 1.0  # between neighbours, typically
        self._tree: cKDTree | None = None
        if positions is None:
            return
        located = np.isfinite(positions).all(1)
        if not located.any() or not np.ptp(positions[located], axis=0).any():
            return
        self._points = positions if located.all() else _filled(positions, located)
        _, self._first, self._spot, self._copies = np.unique(
            (self._points - self._points[0]) @ SCRAMBLE, return_index=True, return_inverse=True, return_counts=True
        )
        self._tree = cKDTree(self._points[self._first], balanced_tree=False, compact_nodes=False)
        self._spacings = np.full(self._tree.n, np.nan)  # worked out as the spots are met
        self.spacing = float(np.median(self._spacings_at(np.array(spread(self._tree.n, SAMPLE)))))

    def points(self, ids: np.ndarray) -> np.ndarray:
        """Where the images `ids` (K,) lie, as (K, 3). Every image has a point, even with no position."""
        if self._tree is None:
            return ids[:, None] * np.array([1.0, 0, 0])
        return self._points[ids]

    def road(self, ids: np.ndarray) -> np.ndarray:
        """The length of road (K,) that each image stands for. Several passes of one road share it out."""
        if self._tree is None:
            return np.ones(len(ids))
        spots = self._spot[ids]
        return self._spacings_at(spots) / self._copies[spots]

    def nearest(self, point: np.ndarray, count: int, searched: int) -> np.ndarray:
        """The ids of up to `count` images at or around `point` (3,), in a map of `searched` images."""
        if self._tree is None:
            first = max(min(round(point[0]) - count // 2, searched - count), 0)
            ids = np.arange(first, min(first + count, searched))
        else:
            ids = self._first[np.atleast_1d(self._tree.query(point, min(count, self._tree.n))[1])]
        if self.allowed is None:
            return ids
        return ids[self.allowed.searchsorted(ids, "right") > self.allowed.searchsorted(ids)]

    def _spacings_at(self, spots: np.ndarray) -> np.ndarray:
        assert self._tree is not None
        if len(new := spots[np.isnan(self._spacings[spots])]):
            self._spacings[new] = _spacings(self._tree, self._tree.data[new])
        return self._spacings[spots]


def _spacings(tree: cKDTree, points: np.ndarray) -> np.ndarray:
    """Along a road, the m-th nearest image is m / 2 steps away."""
    count = min(NEIGHBOURS, tree.n - 1)
    return tree.query(points, [count + 1])[0][:, 0] * 2 / count


def _filled(positions: np.ndarray, located: np.ndarray) -> np.ndarray:
    """Points for the images with no position, which follow the order of adding.

    They bridge a gap in a drive, such as a tunnel, if its length suits their number. The others lie on a line of
    their own, away from the rest.
    """
    known, missing = np.flatnonzero(located), np.flatnonzero(~located)
    steps = np.linalg.norm(np.diff(positions[known], axis=0), axis=1) / np.diff(known)
    step = np.median(steps[steps > 0])
    gaps = np.concatenate([[0], steps, [0]])[known.searchsorted(missing)]
    is_bridge = (gaps > step / 4) & (gaps < step * 4)
    bridges = np.column_stack([np.interp(missing, known, axis) for axis in positions[known].T])
    line = positions[known].max(0) + step * np.outer(missing + 1000, [1, 0, 0])
    points = positions.copy()
    points[missing] = np.where(is_bridge[:, None], bridges, line)
    return points
