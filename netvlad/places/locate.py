"""Positions for the images of a map."""

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.decode import Source
from netvlad.images.find import EXTENSIONS, absolute
from netvlad.images.survey import read_all

log = logging.getLogger(__name__)

Position = dict[str, float]  # latitude and longitude, or x, y and perhaps z, or both


def positions_of(images: Sequence[Source]) -> list[Position | None]:
    """From an `@` file name, else from EXIF or XMP."""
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
    """Each image's position, or None, with a warning, where the table has none.

    A row belongs to the image at its path or, failing that, to the only image whose path ends like it.
    """
    from netvlad.places.coordinates import read_coordinates
    from netvlad.places.table import image_paths
    from netvlad.places.table_files import read_sheet

    sheet = read_sheet(Path(table))
    metres, geographic = read_coordinates(sheet)
    keys, values = (("x", "y", "z"), metres) if geographic is None else (("latitude", "longitude"), geographic)
    located = np.isfinite(values).all(1).tolist()
    rows: dict[str, int] = {}
    conflicts = {}
    for row, path in enumerate(image_paths(sheet)):
        if path not in rows or not located[rows[path]]:
            rows[path] = row
        elif located[row] and (values[row] != values[rows[path]]).any():
            conflicts[path] = row
    images = [absolute(path) for path in paths]
    matches = {image: image for image in images if image in rows}
    matches |= _match_endings(list(set(images) - matches.keys()), [path for path in rows if path not in matches])
    if not matches:
        raise InputError(
            f"{table} names none of the images, or none without doubt: it has '{sheet.columns['path'][0]}', and the "
            f"images are like {images[0]}. Write its paths from its own folder."
        )
    for path in conflicts.keys() & matches.values():
        sheet.fail("path", conflicts[path], f"Line {sheet.lines[rows[path]]} gives it another position. Remove one.")
    found = {image: rows[path] for image, path in matches.items() if located[rows[path]]}
    if lost := [image for image in images if image not in found]:
        log.warning("%s gives no position for %d of the %d images:%s", table, len(lost), len(images), listing(lost))
    return [dict(zip(keys, values[found[image]].tolist(), strict=True)) if image in found else None for image in images]


def _match_endings(images: list[str], listed: list[str]) -> dict[str, str]:
    """Image to listed path, by file name, and by as many folders before it as it takes to leave one of each."""
    matches = {}
    bare = not any(path.lower().endswith(EXTENSIONS) for path in listed)  # as Metashape's labels are
    depth = 1
    while images and listed:
        groups: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for image in images:
            groups[_ending(image.rpartition(".")[0] if bare else image, depth)][0].append(image)
        for path in listed:
            groups[_ending(path, depth)][1].append(path)
        images, listed = [], []
        for ending, (ours, theirs) in groups.items():
            if len(ours) == len(theirs) == 1:
                if not _is_another_photo(theirs[0], ours[0]):
                    matches[ours[0]] = theirs[0]
            elif ours and theirs and len(ending) == depth:
                images += ours
                listed += theirs
        depth += 1
    return matches


def _ending(path: str, depth: int) -> tuple[str, ...]:
    return tuple(path.lower().rsplit(os.sep, depth)[-depth:])


def _is_another_photo(listed: str, image: str) -> bool:
    """A row for day/001.jpg, which exists, says nothing about night/001.jpg."""
    try:
        return not (Path(listed).samefile(image) or filecmp.cmp(listed, image, shallow=False))
    except OSError:
        return False
