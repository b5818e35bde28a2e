"""Splits for training by place. Training needs no roles, so it keeps every image that validation and test can spare."""

import logging
from collections.abc import Mapping

import numpy as np

from netvlad.errors import InputError
from netvlad.places.grouping import count_within, hold_out_places, next_to, place_numbers, queries_by_place, within
from netvlad.places.places import Places
from netvlad.places.splitting import MAX_HELD_OUT, SHARES, choose_roles, held_out_counts, with_splits

log = logging.getLogger(__name__)

MAX_IMAGES_FOR_DISTRICTS = 100_000  # images; choosing roles among more compares too many neighbours
HELD_OUT_IMAGES = 10  # of one cell, so that dense data validates quickly


def with_held_out(places: Places, needs_validation: bool = True) -> Places:
    """All the images, with splits, and with roles outside training. An image that serves nothing is in no split.

    If validation is needed and missing, it is cut off the training images; so is a test split, if there are no splits.
    """
    splits = _splits(places).astype("U5")
    is_query = np.zeros(len(places), bool) if places.is_query is None else places.is_query.copy()
    training = splits == "train"
    if not training.any():
        raise InputError(f"The data has no train split, only: {', '.join(places.split_names)}.")
    used = np.flatnonzero(np.isin(splits, ["val", "test"]))
    if places.is_query is None and len(used):
        is_query[used], keep = choose_roles(places[used])
        splits[used[~keep]] = ""
    if needs_validation and "val" not in places.split_names:
        splits[training], is_query[training] = _cut(places[training])
    return places.with_columns(splits=splits, is_query=is_query)


def _cut(images: Places) -> tuple[np.ndarray, np.ndarray]:
    """Splits and roles (n,) for training images, or for images with no splits."""
    if images.labels is None:
        numbers = place_numbers(images)
        useful_places = (np.bincount(numbers) > 1).sum()
        if len(images) > MAX_IMAGES_FOR_DISTRICTS or useful_places * SHARES["val"] > MAX_HELD_OUT:
            return _cut_cells(images, numbers)
    # As the default recipe, `check` and `eval` cut it, so that their figures compare.
    is_query, keep = images.is_query, np.ones(len(images), bool)
    if is_query is None or not is_query.any():
        is_query, keep = choose_roles(images)
    splits = np.full(len(images), "", "U5")
    splits[keep] = with_splits(images.with_columns(is_query=is_query)[keep]).splits
    splits[~next_to(images, np.isin(splits, ["val", "test"]))] = "train"
    return splits, is_query


def _cut_cells(images: Places, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For large data with positions, of which a share would be far more than validation needs."""
    names = ["val", "test"] if images.splits is None else ["val"]
    is_useful = np.bincount(numbers) > 1  # a place needs a query and a database image
    splits = hold_out_places(images, numbers, is_useful, held_out_counts(int(is_useful.sum()), names))
    if not {"train", *names} <= set(np.unique(splits)):
        raise InputError(
            f"The {len(images):,} images cover too little ground for splits that lie {images.gap:g} {images.unit} "
            "apart. Lower data.radius, or give val_data."
        )
    held = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(splits, names)))
    splits[held[count_within(numbers[held]) >= HELD_OUT_IMAGES]] = ""
    is_query = np.zeros(len(images), bool) if images.is_query is None else images.is_query.copy()
    for name in names:
        rows = held[splits[held] == name]
        if len(np.unique(is_query[rows])) < 2:  # it has no roles of its own
            is_query[rows] = queries_by_place(numbers[rows])
    return splits, is_query


def without_overlap(sources: Mapping[str, Places]) -> dict[str, Places]:
    """Each source, less the training images that another one holds out, or that lie next to such an image."""
    held_out = {name: places[np.isin(_splits(places), ["val", "test"])] for name, places in sources.items()}
    result = {}
    for name, places in sources.items():
        is_near = np.zeros(len(places), bool)
        for other, held in held_out.items():
            if other == name or len(held) == 0:
                continue
            paths = set(held.paths)
            is_near |= np.fromiter((path in paths for path in places.paths), bool, len(places))
            if held.on_earth is not None and places.on_earth is not None:
                is_near |= within(held.on_earth, places.on_earth, held.gap)
        is_near &= _splits(places) == "train"
        if is_near.any():
            log.info("Left out %s images of %s, from ground that other data holds out.", f"{is_near.sum():,}", name)
        result[name] = places.with_columns(splits=np.where(is_near, "", _splits(places)))
    return result


def _splits(places: Places) -> np.ndarray:
    return np.full(len(places), "train") if places.splits is None else places.splits
