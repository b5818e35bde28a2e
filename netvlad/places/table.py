"""`data=table`: one row an image, with its path and its position or place."""

import logging
import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError, check_choice, listing
from netvlad.files import PathLike, write_csv
from netvlad.images.find import absolute
from netvlad.places.coordinates import has_coordinates, read_coordinates
from netvlad.places.exports import is_image
from netvlad.places.folders import IS_QUERY_WORDS, SPLIT_WORDS
from netvlad.places.places import UNKNOWN_VISIT, Places
from netvlad.places.sheet import BLANKS, Sheet
from netvlad.places.table_files import read_sheet
from netvlad.places.visits import DAY, UnclearClock, seconds_of, visits_from_labels, visits_from_seconds

log = logging.getLogger(__name__)

RADIUS = 25  # metres, as in the Pittsburgh, Tokyo and MSLS benchmarks
LEFT_OUT = "unused"  # in the split column
COMPASS = "n nne ne ene e ese se sse s ssw sw wsw w wnw nw nnw"
COMPASS_DEGREES = {point: 22.5 * step for step, point in enumerate(COMPASS.split())}
HAS_A_DATE = 1e8  # seconds; a smaller time is a time of day, or counts from the start of a recording


def read_table(
    path: PathLike, root: PathLike | None = None, radius: float = RADIUS, ground_truth: str = "auto"
) -> Places:
    """Relative image paths start from `root`, by default the table's folder. Rows with no fix are left out.

    `ground_truth` is `position` or `place`. `auto` takes the positions where the table has both.
    """
    check_choice("data.ground_truth", ground_truth, ["auto", "position", "place"])
    sheet = read_sheet(Path(path))
    if ground_truth == "place" or (ground_truth == "auto" and not has_coordinates(sheet)):
        truth = _labels(sheet, radius)
    else:
        if ground_truth == "auto" and "place" in sheet:
            log.info("Matches are judged by position. data.ground_truth=place uses the place column of %s.", path)
        sheet, truth = _rows_with_positions(sheet)
    if "" in sheet.columns["path"]:
        sheet.fail("path", sheet.columns["path"].index(""), "Give the image's path, or remove the row.")
    return Places(
        image_paths(sheet, root),
        splits=sheet.choices("split", SPLIT_WORDS | {LEFT_OUT: ""}) if "split" in sheet else None,
        is_query=sheet.choices("role", IS_QUERY_WORDS) if "role" in sheet else None,
        visits=_visits(sheet),
        headings=read_headings(sheet) if "heading" in sheet else None,
        radius=radius,
        **truth,
    )


def _labels(sheet: Sheet, radius: float) -> dict[str, Any]:
    """The arguments of `Places` for a table whose place column is the ground truth."""
    if "place" not in sheet:
        raise InputError(f"{sheet.path} has no place column. Add one, or leave out data.ground_truth.")
    truth: dict[str, Any] = {"labels": ["" if label.lower() in BLANKS else label for label in sheet.texts("place")]}
    if has_coordinates(sheet) and any(sheet.filled("x" if "latitude" not in sheet else "latitude")):
        locations, geographic = read_coordinates(sheet)
        truth |= {"locations": locations, "neighbour_radius": radius}
        if geographic is not None and np.isfinite(geographic).all():
            truth["geographic"] = geographic
    elif radius != RADIUS:
        raise InputError(f"data.radius has no effect on {sheet.path}, whose place labels decide. Leave it out.")
    return truth


def _rows_with_positions(sheet: Sheet) -> tuple[Sheet, dict[str, Any]]:
    """The rows that have a position, and those positions as arguments of `Places`."""
    positions, geographic = read_coordinates(sheet)
    located = ~np.isnan(positions).any(1)
    if not located.all():
        lost = [f"line {sheet.lines[row]}: {sheet.columns['path'][row]}" for row in np.flatnonzero(~located)]
        log.warning("Left out %d rows of %s with no position:%s", len(lost), sheet.path, listing(lost))
        sheet = sheet.only(np.flatnonzero(located).tolist())
    return sheet, {"positions": positions[located], "geographic": None if geographic is None else geographic[located]}


def image_paths(sheet: Sheet, root: PathLike | None = None) -> list[str]:
    """The absolute path of each row's image."""
    names = [name.replace("\\", "/") for name in sheet.texts("path")]
    base = absolute(root or sheet.path.parent)
    # OpenDroneMap and COLMAP name images from the project's images/ folder.
    if not root and Path(base, "images", names[0]).is_file() and not Path(base, names[0]).exists():
        base = f"{base}/images"
    paths = [os.path.normpath(os.path.join(base, name)) for name in names]  # noqa: PTH118
    return paths if is_image(names[0]) else _with_extensions(paths)


def _with_extensions(paths: list[str]) -> list[str]:
    """Metashape's labels lack the extension. It is added where just one image has that name."""
    files: dict[str, list[str]] = {}
    for folder in map(Path, {path.rpartition(os.sep)[0] for path in paths}):
        for file in folder.glob("*"):
            if is_image(file.name):
                files.setdefault(str(file.with_suffix("")), []).append(str(file))
    return [files[path][0] if len(files.get(path, [])) == 1 else path for path in paths]


def read_headings(sheet: Sheet) -> np.ndarray:
    """The heading column (n,) in degrees or NaN, from numbers or from compass points such as `NE` and `south-west`."""
    headings = sheet.numbers(["heading"], small=True, strict=False)[:, 0]
    cells = sheet.filled("heading")
    for row in np.flatnonzero(np.isnan(headings)):
        point = re.sub(r"orth|outh|ast|est|[ _-]", "", cells[row].lower())  # leaves the initials
        headings[row] = COMPASS_DEGREES.get(point, np.nan)
    _warn_of_unreadable(sheet, "heading", [row for row in np.flatnonzero(np.isnan(headings)).tolist() if cells[row]])
    return headings


def _warn_of_unreadable(sheet: Sheet, column: str, rows: list[int]) -> None:
    if rows:
        cells = listing([sheet.describe(column, row) for row in rows])
        log.warning("%d rows of %s are used without their unreadable %s:%s", len(rows), sheet.path, column, cells)


def _visits(sheet: Sheet) -> np.ndarray | None:
    """Each row's visit (n,): from a column of sessions or sequences, or else from pauses in the times."""
    for column in ("session", "sequence"):
        labels = sheet.filled(column) if column in sheet else []
        if column == "sequence" and _counts_rows(labels):
            log.info("The %s column of %s only counts rows, so it names no visits.", column, sheet.path)
        elif any(labels):
            return visits_from_labels(labels)
    return visits_from_seconds(read_seconds(sheet))


def read_seconds(sheet: Sheet) -> np.ndarray | None:
    """Each row's time (n,) in seconds or NaN, from the time and date columns together. None if there are neither."""
    times, dates = _seconds(sheet, "time"), _seconds(sheet, "date")
    if times is None or dates is None:
        return dates if times is None else times
    if np.nanmax(times) < 1:  # a spreadsheet's time of day
        times = times * DAY
    midnights = dates // DAY * DAY
    return np.where(times > HAS_A_DATE, times, midnights + times)


def _counts_rows(labels: list[str]) -> bool:
    """Whether each row has its own number, or the numbers count up and start again with each walk."""
    if len(labels) < 3 or not all(label.isdecimal() for label in labels if label):
        return False
    numbers = np.array([float(label) for label in labels if label])
    distinct = len(np.unique(numbers))
    if distinct == len(numbers):
        return True
    mostly_counts_up = np.mean(np.diff(numbers) == 1) > 0.5
    return bool(distinct**2 > len(numbers) and mostly_counts_up)


def _seconds(sheet: Sheet, column: str) -> np.ndarray | None:
    """The column's times. A few odd ones are named and become NaN; a column of them is refused."""
    texts = sheet.filled(column) if column in sheet else []
    if not any(texts):
        return None
    unit = sheet.unit(column) if column == "time" else None
    if column == "time" and "date" in sheet and not unit and all(re.fullmatch(r"(\d{6})?", text) for text in texts):
        texts = [f"{text[:2]}:{text[2:4]}:{text[4:]}" if text else "" for text in texts]  # from hhmmss
    try:
        seconds = seconds_of(texts, unit, in_days=column == "date")
    except UnclearClock as error:
        advice = f"{error} Give the unit in the header, as in 'time (ms)' or 'time (days)'."
        sheet.fail(column, next(row for row, text in enumerate(texts) if text), advice)
    unread = [row for row in np.flatnonzero(np.isnan(seconds)).tolist() if texts[row]]
    if len(unread) > np.isfinite(seconds).sum():
        sheet.fail(column, unread[0], "Write a time such as 2024-05-31 14:30:00, or rename the column.")
    _warn_of_unreadable(sheet, column, unread)
    return seconds


def write_table(places: Places, path: PathLike) -> None:
    """Write a CSV file that `read_table` turns into the same places."""
    columns: dict[str, list[object]] = {"path": places.paths.tolist()}
    if places.labels is not None:
        columns["place"] = places.labels.tolist()
    elif places.geographic is None:
        columns |= zip("xyz", places.positions.T.tolist(), strict=True)
    else:
        columns |= zip(["latitude", "longitude"], places.geographic.T.tolist(), strict=True)
    if places.splits is not None:
        columns["split"] = [split or LEFT_OUT for split in places.splits.tolist()]
    if places.is_query is not None:
        columns["role"] = np.where(places.is_query, "query", "database").tolist()
    if places.visits is not None:
        columns["session"] = ["" if visit == UNKNOWN_VISIT else visit for visit in places.visits.tolist()]
    if places.headings is not None:
        columns["heading"] = ["" if np.isnan(heading) else heading for heading in places.headings.tolist()]
    write_csv(path, "split", chain([list(columns)], zip(*columns.values(), strict=True)))


def write_sources(sources: Mapping[str, Places], path: PathLike) -> None:
    """Write the source and the split of each image, for data sets that have splits and may share no other column."""
    rows = (
        (image, name, split or LEFT_OUT)
        for name, places in sources.items()
        for image, split in zip(places.paths, np.asarray(places.splits).tolist(), strict=True)
    )
    write_csv(path, "split", chain([("path", "source", "split")], rows))
