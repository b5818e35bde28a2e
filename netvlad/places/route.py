"""`data=route`: two traversals of one route, aligned frame by frame."""

import re
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.images.find import find_images
from netvlad.places.places import Places


def read_route(database: PathLike, queries: PathLike, tolerance: float = 2) -> Places:
    """A frame's position is its place in its folder, or the number in its name if one folder lacks frames."""
    walks = [list(find_images([folder]).values()) for folder in (database, queries)]
    frames: list[list[int]] = [list(range(len(walk))) for walk in walks]
    numbers = [_frame_numbers(walk) for walk in walks]
    fewer, more = sorted(map(set, numbers), key=len)
    if len(walks[0]) != len(walks[1]):
        if not fewer or not fewer <= more:
            raise InputError(
                f"{database} has {len(walks[0])} frames and {queries} has {len(walks[1])}, and their names do "
                "not say which belong together. Number matching frames alike, or use data=table."
            )
        order = {number: place for place, number in enumerate(sorted(more))}
        frames = [[order[number] for number in walk] for walk in numbers]
    elif fewer & more and all(max(walk) - min(walk) < 1.1 * len(walk) for walk in numbers):
        # Counted frames, of which each folder may lack its own few.
        frames = [[number - min(walk) for number in walk] for walk in numbers]
    is_query = np.repeat([False, True], [len(walk) for walk in walks])
    positions = np.zeros((len(is_query), 3))
    positions[:, 0] = frames[0] + frames[1]
    return Places(np.array(walks[0] + walks[1], object), positions, is_query=is_query, radius=tolerance, unit="frames")


def _frame_numbers(paths: list[str]) -> list[int]:
    """The last number in each name; none unless every frame has its own."""
    numbers = [int(found[-1]) for path in paths if (found := re.findall(r"\d+", Path(path).stem))]
    return numbers if len(set(numbers)) == len(paths) else []
