"""Positions as a map takes and stores them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netvlad.errors import InputError
from netvlad.places.locate import Position

KEYS = ("latitude", "longitude", "x", "y", "z")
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
    return keys, np.array([[(position or {}).get(key, np.nan) for key in keys] for position in positions], float)


def as_position(keys: Sequence[str], values: np.ndarray) -> Position | None:
    """One row of `as_table`."""
    return {key: value for key, value in zip(keys, values.tolist(), strict=True) if math.isfinite(value)} or None
