"""Which images show one place, which lie next to each other, and how to hold some places out."""

import numpy as np
from scipy.spatial import cKDTree

from netvlad.places.geography import local_metres
from netvlad.places.places import Places

CELL_SHARE = 0.6  # of the radius: the side of a place, so that its diagonal is within the radius
HEIGHT_SHARE = 0.5  # and its height, which keeps that true
HEADING_STEP = 45  # degrees: the width of the headings that make one place
BLOCK_GAPS = 10  # the side of the blocks that are held out; smaller ones lose more to the gap around them
HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # SplitMix64's


def place_numbers(images: Places) -> np.ndarray:
    """Each image's place (n,), numbered from 0: by its label, its frame, or its cell by position and heading."""
    keys = [images.place_keys] if images.labels is not None else _cells(images)
    order = np.lexsort(keys[::-1])
    is_first = np.zeros(len(images), bool)
    for key in keys:
        is_first[1:] |= np.diff(key[order]) != 0
    numbers = np.empty(len(images), np.int64)
    numbers[order] = np.cumsum(is_first)
    return numbers


def _cells(images: Places) -> list[np.ndarray]:
    """The grid cell of each image, as one array (n,) for each axis: east, north, and any height and heading."""
    if images.unit != "m" or not images.radius:
        return list(images.positions.T)
    side = CELL_SHARE * images.radius
    if images.geographic is not None:
        keys = list((local_metres(images.geographic, side) // side).T)
    else:
        east, north, height = images.positions.T
        storey = np.round((height - np.median(height)) / (HEIGHT_SHARE * images.radius))
        keys = [east // side, north // side, storey]
    if images.headings is not None:
        keys.append(np.nan_to_num(images.headings % 360 // HEADING_STEP, nan=-1))
    return keys


def count_within(keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its key."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), int)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def queries_by_place(numbers: np.ndarray) -> np.ndarray:
    """A mask of each place's second image, and of every third after it. Each of them has a match."""
    return count_within(numbers) % 3 == 1


def within(targets: np.ndarray, points: np.ndarray, distance: float) -> np.ndarray:
    """A mask of the `points` (n, 3) that have one of `targets` (m, 3) within `distance`."""
    tree = cKDTree(targets, balanced_tree=False)
    nearest, _ = tree.query(points, distance_upper_bound=distance + 1, workers=-1)  # the bound itself is excluded
    return nearest <= distance


def next_to(images: Places, chosen: np.ndarray) -> np.ndarray:
    """A mask of the `chosen` images and of all within the gap of one. A labelled place is taken whole."""
    is_near = within(images.ground[chosen], images.ground, images.gap)
    return is_near if images.labels is None else np.isin(images.place_keys, images.place_keys[is_near])


def hold_out_places(images: Places, numbers: np.ndarray, is_useful: np.ndarray, counts: dict[str, int]) -> np.ndarray:
    """Each image's split (n,). Each split in `counts` gets that many useful places, if the ground suffices.

    `numbers` (n,) are the images' places, and `is_useful` marks the places that count. Places are taken block by block,
    in the order of a hash, so they come from all over. The gap around them is left out, and the rest is `train`.
    """
    first_images = np.unique(numbers, return_index=True)[1]
    blocks, offsets = np.divmod(images.ground[first_images], BLOCK_GAPS * max(images.gap, 1))
    order = np.lexsort([np.linalg.norm(offsets, axis=1), _hashed(blocks)])
    splits = np.full(len(images), "train")
    is_free = np.ones(len(images), bool)
    for name, count in reversed(counts.items()):
        is_untouched = np.bincount(numbers, weights=~is_free) == 0
        free_places = order[is_untouched[order]]
        needed = np.searchsorted(np.cumsum(is_useful[free_places]), count) + 1
        taken = np.isin(numbers, free_places[:needed])
        with_gap = next_to(images, taken) & is_free
        splits[with_gap] = ""
        splits[taken] = name
        is_free[with_gap] = False
    return splits


def _hashed(blocks: np.ndarray) -> np.ndarray:
    mixed = blocks.astype(np.int64).view(np.uint64) @ HASH_FACTORS
    return (mixed ^ mixed >> 31) * HASH_FACTORS[1]
