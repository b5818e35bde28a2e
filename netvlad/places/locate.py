"""Positions for the images of a map."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from netvlad.files import PathLike
from netvlad.images.decode import Source
from netvlad.images.survey import read_all

Position = dict[str, float]  # latitude and longitude, or x, y and perhaps z, or both


def positions_of(images: Sequence[Source]) -> list[Position | None]:
    """From an `@` file name, else from EXIF."""
    from netvlad.places.folders import parse_name
    from netvlad.places.geography import from_utm
    from netvlad.places.photos import read_tags

    named = [None if isinstance(image, bytes | Image.Image) else parse_name(str(image)) for image in images]
    positions: list[Position | None] = [found and {"x": found.east, "y": found.north} for found in named]
    if zoned := {row: found for row, found in enumerate(named) if found and found.zone}:
        table = np.array([found[:3] for found in zoned.values()])
        for row, (latitude, longitude) in zip(zoned, from_utm(table[:, :2], table[:, 2].astype(int)), strict=True):
            positions[row] = {"latitude": latitude, "longitude": longitude, **(positions[row] or {})}
    unnamed = [row for row, found in enumerate(named) if not found]
    for row, tags in zip(unnamed, read_all(read_tags, [images[row] for row in unnamed]), strict=True):
        positions[row] = tags and {"latitude": tags.latitude, "longitude": tags.longitude}
    return positions


def positions_in_table(table: PathLike, paths: Sequence[str]) -> list[Position | None]:
    from netvlad.errors import InputError
    from netvlad.places.table import read_table

    places = read_table(table)
    keys = ("x", "y", "z") if places.geographic is None else ("latitude", "longitude")
    values = places.positions if places.geographic is None else places.geographic
    known = {path: dict(zip(keys, row, strict=True)) for path, row in zip(places.paths, values.tolist(), strict=True)}
    if not any(path in known for path in paths):
        raise InputError(f"{table} names none of the images. Its paths start from its own folder.")
    return [known.get(path) for path in paths]
