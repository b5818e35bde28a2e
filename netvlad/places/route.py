"""`data=route`: two traversals of one route, aligned frame by frame."""

import logging
import re
from pathlib import Path

import numpy as np

from netvlad.errors import InputError, check_choice
from netvlad.files import PathLike
from netvlad.images.find import find_images, is_video
from netvlad.places.footage import EVERY_SECONDS, Footage, read_spacing, track_beside
from netvlad.places.places import Places
from netvlad.places.videos import places_of_videos

log = logging.getLogger(__name__)

BY_NUMBER = "If equal numbers do show the same place, set data.pair_by=number"


def read_route(
    database: PathLike,
    queries: PathLike,
    tolerance: float = 2,
    pair_by: str = "auto",
    every: str | None = None,
    clock_offset: float | None = None,
    radius: float = 25,
) -> Places:
    """Frames pair up by their `order` or by the `number` in their names. `auto` refuses where it cannot tell which.

    A traversal may be a video, from which frames are taken `every` so many seconds. If both are videos with tracks,
    `auto` goes by the tracks, and a match is right within `radius` metres.
    """
    check_choice("data.pair_by", pair_by, ["auto", "order", "number"])
    files = [find_images([source]) for source in (database, queries)]
    videos = [[path for path in found.values() if is_video(path)] for found in files]
    if pair_by == "auto" and all(videos) and all(map(track_beside, videos[0] + videos[1])):
        roles = [False] * len(videos[0]) + [True] * len(videos[1])
        return places_of_videos(videos[0] + videos[1], radius, every, clock_offset, is_query=roles)
    if any(videos) and every and read_spacing(every).metres is not None:
        raise InputError(f"data.every={every} needs a track beside each video of both traversals. Give it in seconds.")
    footage = Footage(every=(every or f"{EVERY_SECONDS}s") if any(videos) else None, clock_offset=clock_offset)
    walks = [list(footage.expand(found)[0].values()) for found in files]
    if any(videos):
        return _as_route(walks, _aligned_frames(walks, pair_by, database, queries), tolerance)
    first, second = (_frame_numbers(walk) for walk in walks)
    counts = f"{database} has {_span(walks[0], first)} and {queries} has {_span(walks[1], second)}"
    same_length = len(walks[0]) == len(walks[1])
    if pair_by == "auto" and len(first) and len(second):
        pair_by = _pairing_of_equals(first, second, counts) if same_length else _pairing(first, second, counts)
    if pair_by != "number" and same_length:
        frames = np.tile(np.arange(len(walks[0])), 2)
    elif pair_by == "number" and len(np.intersect1d(first, second)):
        frames = _places_on_route(first, second)
    else:
        raise InputError(
            f"{counts}, and {'they cannot pair up by order' if pair_by == 'order' else 'no numbers pair them up'}. "
            "Number matching frames alike, or use data=table."
        )
    return _as_route(walks, frames, tolerance)


def _aligned_frames(walks: list[list[str]], pair_by: str, database: PathLike, queries: PathLike) -> np.ndarray:
    """Each frame's place, where a traversal is a video. Drives of different lengths are seldom in step."""
    lengths = [len(walk) for walk in walks]
    if pair_by == "number":
        raise InputError("A video's frames have no numbers. Leave out data.pair_by, or set it to order.")
    if lengths[0] != lengths[1] and pair_by != "order":
        raise InputError(
            f"{database} gives {lengths[0]:,} frames and {queries} gives {lengths[1]:,}, so they do not seem to be in "
            "step. Put a track beside each video, or change data.every (0s takes every frame). If they are in step "
            "from the start, set data.pair_by=order."
        )
    return np.concatenate([np.arange(length) for length in lengths])


def _as_route(walks: list[list[str]], frames: np.ndarray, tolerance: float) -> Places:
    """`frames` (n,) is the place on the route of each image of the database, and then of each query."""
    is_query = np.repeat([False, True], [len(walk) for walk in walks])
    positions = np.zeros((len(is_query), 3))
    positions[:, 0] = frames
    return Places(np.array(walks[0] + walks[1], object), positions, is_query=is_query, radius=tolerance, unit="frames")


def _pairing(first: np.ndarray, second: np.ndarray, counts: str) -> str:
    """For folders of different lengths, which only their numbers can pair."""
    fewer, more = sorted(map(np.sort, (first, second)), key=len)
    if np.isin(fewer, more).mean() < 0.5:
        raise InputError(f"{counts}, and few of their numbers agree. {BY_NUMBER}; else use data=table.")
    # Every tenth frame, numbered afresh, looks just like the first tenth of the route.
    is_the_start = fewer[0] <= more[1] and fewer[-1] - fewer[0] < 1.1 * len(fewer) * _step(more)
    if is_the_start and 1 < len(fewer) <= 0.75 * len(more):
        raise InputError(
            f"{counts}. By number, the shorter would pair with only the first {len(fewer):,} of {len(more):,} "
            f"frames. If it was subsampled, give each frame the number of the one that it matches. {BY_NUMBER}."
        )
    log.warning("Note: %s, so frames are paired by the number in their names.", counts)
    return "number"


def _pairing_of_equals(first: np.ndarray, second: np.ndarray, counts: str) -> str:
    """Folders of one length pair up by order, unless their numbers show that each lacks its own frames."""
    first, second = np.sort(first), np.sort(second)
    if np.array_equal(first, second):
        return "number"
    step, shifts = _step(first), np.unique(second - first)
    shared = np.isin(first, second).mean()
    if len(shifts) == 1:
        if shared >= 0.5 and abs(shifts[0]) > step:  # one step apart, they count from 0 and from 1
            raise InputError(
                f"{counts}, so their order and their numbers pair them differently. {BY_NUMBER}; "
                "if the first frames do, set data.pair_by=order."
            )
        return "order"
    if step == _step(second) and shared >= 0.5:
        log.warning("Note: %s, so frames are paired by the number in their names.", counts)
        return "number"
    if step == _step(second) == 1:
        raise InputError(
            f"{counts}, with gaps at different places. If they match one to one all the same, set "
            "data.pair_by=order; else number matching frames alike."
        )
    if shared >= 0.1:
        log.warning("Note: %s. They are paired by order; data.pair_by=number pairs equal numbers.", counts)
    return "order"


def _places_on_route(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each frame's place, counted in frames of the longer folder. Frames that both lack still leave a gap."""
    numbers = np.concatenate([first, second])
    step = _step(max(first, second, key=len))
    if not ((numbers - numbers.min()) % step).any():
        return (numbers - numbers.min()) // step
    return np.unique(numbers, return_inverse=True)[1]  # uneven numbers, such as times


def _step(numbers: np.ndarray) -> int:
    """The usual difference between neighbouring frames."""
    steps = np.sort(np.diff(np.sort(numbers)))
    return int(steps[(len(steps) - 1) // 2]) if len(steps) else 1


def _frame_numbers(paths: list[str]) -> np.ndarray:
    """The last number in the names that gives every frame its own; empty if none does."""
    found = [re.findall(r"\d+", Path(path).stem) for path in paths]
    for place in range(1, min(map(len, found)) + 1):
        numbers = [int(parts[-place]) for parts in found]
        if len(set(numbers)) == len(paths) and max(numbers) < 2**63:
            return np.array(numbers)
    return np.array([], int)


def _span(paths: list[str], numbers: np.ndarray) -> str:
    return f"{len(paths):,} frames" + (f" ({numbers.min()} to {numbers.max()})" if len(numbers) else "")
