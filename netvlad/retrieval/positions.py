"""Positions as a map takes and stores them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netvlad.errors import InputError
from netvlad.places.geography import earth_centred
from netvlad.places.locate import Position

KEYS = ("latitude", "longitude", "x", "y", "z", "heading")
SHORT_KEYS = {"lat": "latitude", "lon": "longitude", "lng": "longitude", "long": "longitude"}
SHORT_KEYS |= {"easting": "x", "northing": "y"}
LIMITS = {"latitude": 90, "longitude": 360}


def checked_position(given: Any) -> Position | None:
    """A caller's position under the map's own keys. What would be lost or misread is refused."""
    if given is None:
        return None
    advice = "Give a dict with latitude and longitude in degrees, or with x, y and perhaps z in metres; or None."
    if not isinstance(given, Mapping):
        raise InputError(f"{given!r} is no position. {advice}")
    position: Position = {}
    for spelling, value in given.items():
        key = SHORT_KEYS.get(str(spelling).lower(), str(spelling).lower())
        if key not in KEYS or key in position:
            raise InputError(f"A map cannot store {spelling!r} of the position {given!r}. {advice}")
        try:
            position[key] = float(value)
        except (TypeError, ValueError):
            position[key] = math.nan
        if not (math.isfinite(position[key]) and abs(position[key]) <= LIMITS.get(key, math.inf)):
            raise InputError(f"The {spelling} of the position {given!r} is no number, or is out of range. {advice}")
    pairs = [len(position.keys() & pair) for pair in ({"latitude", "longitude"}, {"x", "y"})]
    if 1 in pairs or 2 not in pairs:
        raise InputError(f"The position {given!r} lacks a coordinate. {advice}")
    return position


def as_table(positions: Sequence[Position | None]) -> tuple[list[str], np.ndarray]:
    """The keys that any position has, and the values (n, keys), with NaN where one lacks a key."""
    keys = [key for key in KEYS if any(position and key in position for position in positions)]
    return keys, np.array(
        [[(position or {}).get(key, np.nan) for key in keys] for position in positions], float
    ).reshape(len(positions), len(keys))


def as_position(keys: Sequence[str], values: np.ndarray) -> Position | None:
    """One row of `as_table`."""
    return {key: value for key, value in zip(keys, values.tolist(), strict=True) if math.isfinite(value)} or None


def as_metres(keys: Sequence[str], values: np.ndarray) -> np.ndarray:
    """A table of positions as points (n, 3) whose Euclidean distance is real, with NaN where an image has none.

    Latitude and longitude go first, and are measured from the Earth's centre. Otherwise x, y and z keep their unit.
    """
    columns = dict(zip(keys, values.T, strict=True))
    points = np.full((len(values), 3), np.nan)
    if "x" in columns:
        heights = np.nan_to_num(columns.get("z", np.zeros(len(values))))
        points = np.column_stack([columns["x"], columns["y"], heights + 0 * columns["x"]])
    if "latitude" in columns:
        has_degrees = np.isfinite(columns["latitude"])
        points[has_degrees] = earth_centred(np.column_stack([columns["latitude"], columns["longitude"]])[has_degrees])
    return points


class Near(NamedTuple):
    """A rough position: latitude, longitude and metres; or in a map with no degrees, x, y and a radius."""

    first: float
    second: float
    radius: float


def checked_near(given: Any) -> Near | None:
    """A caller's three numbers, or the text `LAT,LON,METRES`."""
    if given is None:
        return None
    try:
        near = Near(*map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        near = None
    if near is None or not np.isfinite(near).all() or near.radius <= 0:
        raise InputError(f"near takes a latitude, a longitude and metres above 0, as 51.5,-0.12,300. It got {given!r}.")
    return near


def is_near(keys: Sequence[str], values: np.ndarray, near: Near) -> np.ndarray:
    """(n,) bool for a table of positions. An image with none is not near."""
    columns = dict(zip(keys, values.T, strict=True))
    if "latitude" in columns and abs(near.first) <= LIMITS["latitude"] and abs(near.second) <= LIMITS["longitude"]:
        offsets = as_metres(keys, values) - earth_centred(np.array([near[:2]]))
    elif "x" in columns:
        offsets = np.column_stack([columns["x"], columns["y"]]) - near[:2]
    elif "latitude" in columns:
        raise InputError(
            f"{near.first:g},{near.second:g} is no latitude and longitude. Give them in degrees, in that order."
        )
    else:
        raise InputError(
            "The map has no positions, so nothing is near. Give them with: netvlad index --positions TABLE"
        )
    return np.linalg.norm(offsets, axis=1) <= near.radius
