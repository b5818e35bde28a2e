"""Images grouped by place, to train on by place."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError
from netvlad.places.grouping import count_within, place_numbers, queries_by_place, within
from netvlad.places.places import Places, Split

log = logging.getLogger(__name__)

FRAME_GAP = 1000  # negative radii between sources that share no frame of reference
PLACE_SAMPLE = 20  # a larger place gives a sample more images only once the other places run out


class PlaceSet(NamedTuple):
    """One row an image, in the order of the places. Each place has at least two images."""

    paths: np.ndarray  # (n,)
    places: np.ndarray  # (n,) from 0, rising
    positions: np.ndarray  # (n, 3) in negative radii: images of two places within 1 of each other are not negatives

    @property
    def place_count(self) -> int:
        """The number of places."""
        return int(self.places[-1]) + 1


def grouped(images: Places, name: str = "data") -> tuple[Places, np.ndarray]:
    """The images of the places that have at least two, in the order of those places, and each one's place (n,)."""
    numbers = place_numbers(images)
    rows = np.argsort(numbers, kind="stable")
    place_sizes = np.bincount(numbers)
    rows = rows[place_sizes[numbers[rows]] > 1]
    if not len(rows):
        wider = f", or raise {name}.radius" if images.unit == "m" else ""
        raise InputError(f"No training place of {name} has two images. Photograph places twice{wider}.")
    unlabelled = 0 if images.labels is None else int((images.labels == "").sum())
    if unlabelled:
        log.info("Left out %s training images of %s that have no label.", f"{unlabelled:,}", name)
    alone = len(images) - len(rows) - unlabelled
    if alone:
        log.info("Left out %s training images of %s that are alone in their place.", f"{alone:,}", name)
    _, renumbered = np.unique(numbers[rows], return_inverse=True)
    return images[rows], renumbered


def joined(sources: Sequence[tuple[Places, np.ndarray]], negative_radius: float | None = None) -> PlaceSet:
    """What `grouped` gave for each source, as one set. Sources that lie on the Earth keep their distances.

    `negative_radius` is in each source's own unit. It defaults to the source's gap, on the Earth to the largest.
    """
    on_earth = [images.on_earth if len(sources) > 1 else None for images, _ in sources]
    gaps = [images.gap for (images, _), earth in zip(sources, on_earth, strict=True) if earth is not None]
    positions = {}
    for index, earth in enumerate(on_earth):
        if earth is not None:
            positions[index] = earth / (negative_radius or max(gaps) or 0.5)
    for index, (images, _) in enumerate(sources):
        if index not in positions:
            own = images.ground / (negative_radius or images.gap or 0.5)
            if positions:  # stacked above all the others
                own[:, 2] += max(other[:, 2].max() for other in positions.values()) + FRAME_GAP - own[:, 2].min()
            positions[index] = own
    firsts = np.cumsum([0, *(numbers[-1] + 1 for _, numbers in sources[:-1])])
    return PlaceSet(
        np.concatenate([images.paths for images, _ in sources]),
        np.concatenate([first + numbers for first, (_, numbers) in zip(firsts, sources, strict=True)]),
        np.concatenate([positions[index] for index in range(len(sources))]),
    )


def cut_into_places(images: Places, negative_radius: float | None = None) -> PlaceSet:
    """One source as a `PlaceSet`. A place is a label, a frame, or a cell of a grid by position and heading."""
    return joined([grouped(images)], negative_radius)


def sample_rows(numbers: np.ndarray, most: int) -> np.ndarray:
    """The rows of random places, the same each time. Only the last place is cut short, to make exactly `most`."""
    if len(numbers) <= most:
        return np.arange(len(numbers))
    random = np.random.default_rng(0)
    shuffled = random.permutation(len(numbers))
    places = random.permutation(numbers.max() + 1)[numbers[shuffled]]
    turns = count_within(places) // PLACE_SAMPLE  # each place gives up to PLACE_SAMPLE images in each turn
    order = np.lexsort([places, turns])
    return np.sort(shuffled[order[:most]])


def as_split(images: Places, numbers: np.ndarray) -> Split:
    """A training split in which each query has a match. The images' own queries serve, where they have any."""
    is_query = np.zeros(len(images), bool)
    if images.is_query is not None:
        is_query = images.is_query & within(images.positions[~images.is_query], images.positions, images.radius)
    if not is_query.any():
        is_query = queries_by_place(numbers)
    images = images.with_columns(is_query=is_query, other_visits_only=False)
    return Split("train", images[~is_query], images[is_query], images.caveats)
