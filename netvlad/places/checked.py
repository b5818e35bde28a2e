"""The columns of `Places` from what a user's reader gives: lists, paths and arrays, each checked."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.images.find import absolute

SPLITS = ("train", "val", "test")
KEY_BITS = 21  # of a place's hash in each of three coordinates, so that the three fit an int64
KEY_SHIFTS = KEY_BITS * np.arange(3)
PLACE_GAP = 1000.0  # the least distance between two places' stand-in positions


def paths_column(paths: Any) -> np.ndarray:
    """The paths (n,), made absolute, as str objects."""
    if isinstance(paths, str | os.PathLike):
        raise InputError(f"Places needs a list of image paths, not the one path {paths}.")
    try:
        texts = list(map(os.fsdecode, paths))
    except TypeError as error:
        raise InputError(f"The paths of Places must be text or Path objects: {error}.") from error
    return np.array([text if text.startswith("/") else absolute(text) for text in texts], object)


def column(name: str, values: Any, count: int, kind: type, holds: str) -> np.ndarray | None:
    """The column `name` as an array (count,) of `kind`: bool, int or float. `holds` says that in words, for errors."""
    if values is None:
        return None
    array = np.asarray(values)
    _check_length(name, array, count)
    is_flags = kind is bool and array.dtype.kind in "iu" and np.isin(array, (0, 1)).all()
    has_right_type = count == 0 or is_flags or np.can_cast(array.dtype, kind, "same_kind")
    if array.ndim > 1 or not has_right_type:
        raise InputError(f"The {name} of Places must be {holds}, one for each image, and start with {array[0]}.")
    return array.astype(kind, copy=False)


def splits_column(values: Any, count: int) -> np.ndarray | None:
    """Each image's split (count,): one of `SPLITS`, or an empty text."""
    if values is None:
        return None
    splits = np.asarray(values, str)
    _check_length("splits", splits, count)
    unknown = splits[~np.isin(splits, [*SPLITS, ""])]
    if len(unknown):
        raise InputError(
            f"Places has the split '{unknown[0]}'. Write {', '.join(SPLITS)}, or '' to leave an image out."
        )
    return splits


def coordinates(
    name: str, values: Any, paths: np.ndarray, widths: Sequence[int], may_be_unknown: bool = False
) -> np.ndarray:
    """The column `name` in float64 (n, width), for any of `widths`. It must be finite, unless it `may_be_unknown`."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} of Places must be rows of numbers: {error}.") from error
    if array.ndim != 2 or len(array) != len(paths) or array.shape[1] not in widths:
        shapes = " or ".join(str((len(paths), width)) for width in widths)
        raise InputError(f"The {name} of Places must have a row for each path: the shape {shapes}, not {array.shape}.")
    lost = paths[~np.isfinite(array).all(1)].tolist()
    if lost and not may_be_unknown:
        raise InputError(f"{len(lost)} images have {name} that are not finite. Leave them out:{listing(lost)}")
    return array


def geographic_column(values: Any, paths: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2) in degrees, checked to be in range."""
    degrees = coordinates("geographic coordinates", values, paths, [2])
    if beyond := paths[(np.abs(degrees) > [90, 360]).any(1)].tolist():
        raise InputError(
            f"{len(beyond)} images lie beyond the range of degrees. Give latitude first, or give metres as "
            f"positions:{listing(beyond)}"
        )
    return degrees


def labels_column(values: Any, count: int) -> np.ndarray:
    """The place labels (count,) as str objects. None and NaN become the empty label."""
    labels = np.array(values.tolist() if hasattr(values, "tolist") else values, object)
    _check_length("labels", labels, count)
    if labels.ndim > 1:
        raise InputError("The labels of Places must be one text or number for each image. Join a label's parts.")
    return np.array(["" if label is None or label != label else str(label) for label in labels], object)


def stand_in_positions(labels: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """(n, 3): one spot for each label, far from all others, and one for each image that has no label.

    Ground truth and mining then need no second form. A spot is a hash of the label, so any two sets agree on it.
    """
    names = [label or f"\0{path}" for label, path in zip(labels, paths, strict=True)]
    hashes = {name: hashlib.blake2b(os.fsencode(name), digest_size=8).digest() for name in set(names)}
    keys = np.frombuffer(b"".join(hashes[name] for name in names), "<i8")
    grid_points = (keys[:, None] >> KEY_SHIFTS) % 2**KEY_BITS
    return PLACE_GAP * grid_points


def place_keys(positions: np.ndarray) -> np.ndarray:
    """(n,) int64 from stand-in positions: equal for the images of one place, and in no meaningful order."""
    grid_points = (positions / PLACE_GAP).astype(np.int64)
    return (grid_points << KEY_SHIFTS).sum(1)


def _check_length(name: str, array: np.ndarray, count: int) -> None:
    if array.ndim == 0 or len(array) != count:
        raise InputError(f"Places has {count:,} paths and {array.size:,} {name}. Give one for each path.")
