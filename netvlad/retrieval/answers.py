"""What a map tells its caller."""

from dataclasses import dataclass, field

import numpy as np

from netvlad.places.locate import Position


@dataclass(frozen=True)
class StoredImage:
    """An image of a map. Its `row` counts in the order of adding, and never changes."""

    name: str
    position: Position | None
    row: int


@dataclass(frozen=True)
class Match:
    """An image of a map that looks like a query."""

    name: str
    score: float | None  # the cosine of the two descriptors; None for an image that only a sequence suggests
    position: Position | None
    row: int  # in the order of adding; a repeated frame is not stored, but counts
    known: bool  # whether the confidence reaches the map's threshold
    confidence: float  # the probability that the image shows the query's place
    points: np.ndarray | None = field(default=None, repr=False, compare=False)  # (inliers, 4): x, y, x', y'

    @property
    def inliers(self) -> int | None:
        """After verifying or re-ranking, the number of matched features that agree on one geometry."""
        return None if self.points is None else len(self.points)


class Matches(list[Match]):
    """One query's matches, best first.

    `position` is where the query was taken if the first is right: the map's coordinates, a `heading` where the map has
    one, and an error `radius`. It is None if that image has no position.
    """

    position: Position | None = None
