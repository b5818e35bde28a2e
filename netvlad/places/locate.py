"""Positions for the images of a map."""

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.decode import Source
from netvlad.images.find import EXTENSIONS, absolute
from netvlad.images.frames import as_frame
from netvlad.images.survey import read_all
from netvlad.places.coordinates import read_coordinates
from netvlad.places.geography import from_utm
from netvlad.places.sheet import Sheet

log = logging.getLogger(__name__)

Position = dict[str, float]  # latitude and longitude, or x, y and perhaps z, or both; and the heading if it is known


def as_positions(coordinates: np.ndarray, headings: np.ndarray) -> list[Position | None]:
    """From latitude and longitude (n, 2) or metres (n, 3), and degrees (n,). NaN stands for unknown."""
    keys = ("latitude", "longitude") if coordinates.shape[1] == 2 else ("x", "y", "z")
    is_located = np.isfinite(coordinates).all(1).tolist()
    return [
        with_heading(dict(zip(keys, values, strict=True)), heading) if located else None
        for values, heading, located in zip(coordinates.tolist(), headings.tolist(), is_located, strict=True)
    ]


def with_heading(position: Position, heading: float) -> Position:
    """With a heading from 0 to 360, unless it is NaN."""
    return position | {"heading": heading % 360} if np.isfinite(heading) else position


def positions_of(images: Sequence[Source]) -> list[Position | None]:
    """From an `@` file name, else from EXIF or XMP. A video's frame has neither."""
    from netvlad.places.folders import parse_name  # the readers import SciPy, which a search does without
    from netvlad.places.photos import read_tags

    names = [parse_name(str(image)) if isinstance(image, str | os.PathLike) else None for image in images]
    positions = [name and with_heading({"x": name.east, "y": name.north}, name.heading) for name in names]
    if zoned := {row: name for row, name in enumerate(names) if name and name.zone}:
        east_north = np.array([(name.east, name.north) for name in zoned.values()])
        geographic = from_utm(east_north, np.array([name.zone for name in zoned.values()]))
        for row, (latitude, longitude) in zip(zoned, geographic, strict=True):
            positions[row] = {"latitude": latitude, "longitude": longitude, **(positions[row] or {})}
    photos = [row for row, name in enumerate(names) if not name and not as_frame(images[row])]
    for row, tags in zip(photos, read_all(read_tags, [images[row] for row in photos]), strict=True):
        positions[row] = tags and with_heading({"latitude": tags.latitude, "longitude": tags.longitude}, tags.heading)
    return positions


def name_unplaced(file: Path, images: Sequence[str], positions: Sequence[Position | None]) -> None:
    """Warn of the images to which `file` gave no position."""
    if lost := [image for image, position in zip(images, positions, strict=True) if not position]:
        log.warning("%s gives no position for %d of the %d images:%s", file, len(lost), len(images), listing(lost))


def positions_in_table(table: PathLike, paths: Sequence[str]) -> list[Position | None]:
    """Each image's position, or None, with a warning, where the table has none.

    A row belongs to the image at its path or, failing that, to the only image whose path ends like it.
    """
    from netvlad.places.table_files import read_sheet

    return positions_in_sheet(read_sheet(Path(table)), paths)


def positions_in_sheet(sheet: Sheet, paths: Sequence[str]) -> list[Position | None]:
    """`positions_in_table`, for a table that has been read."""
    from netvlad.places.table import image_paths, read_headings

    metres, geographic = read_coordinates(sheet)
    values = metres if geographic is None else geographic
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
            f"{sheet.path} names none of the images, or none without doubt: it has '{sheet.columns['path'][0]}', and "
            f"the images are like {images[0]}. Write its paths from its own folder."
        )
    for path in conflicts.keys() & matches.values():
        sheet.fail("path", conflicts[path], f"Line {sheet.lines[rows[path]]} gives it another position. Remove one.")
    listed = as_positions(values, read_headings(sheet) if "heading" in sheet else np.full(len(values), np.nan))
    positions = [listed[rows[matches[image]]] if image in matches else None for image in images]
    name_unplaced(sheet.path, images, positions)
    return positions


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
