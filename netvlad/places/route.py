"""`data=route`: two traversals of one route, aligned frame by frame."""

import logging
import re
from pathlib import Path

import numpy as np

from netvlad.errors import InputError, check_choice
from netvlad.files import PathLike
from netvlad.images.find import find_images
from netvlad.places.places import Places

log = logging.getLogger(__name__)

BY_NUMBER = "If equal numbers do show the same place, set data.pair_by=number"


def read_route(database: PathLike, queries: PathLike, tolerance: float = 2, pair_by: str = "auto") -> Places:
    """Frames pair up by their `order` or by the `number` in their names. `auto` refuses where it cannot tell which."""
    check_choice("data.pair_by", pair_by, ["auto", "order", "number"])
    walks = [list(find_images([folder]).values()) for folder in (database, queries)]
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
