"""`data=table`: one row an image, with its path and position."""

import logging
import os
import re
from pathlib import Path

import numpy as np

from netvlad.errors import listing
from netvlad.files import PathLike, write_csv
from netvlad.images.find import absolute
from netvlad.places.coordinates import read_coordinates
from netvlad.places.exports import is_image
from netvlad.places.folders import IS_QUERY_WORDS, SPLIT_WORDS
from netvlad.places.places import UNKNOWN_VISIT, Places
from netvlad.places.sheet import Sheet
from netvlad.places.table_files import read_sheet
from netvlad.places.visits import DAY, UnclearClock, seconds_of, visits_from_labels, visits_from_seconds

log = logging.getLogger(__name__)

LEFT_OUT = "unused"
COMPASS = "n nne ne ene e ese se sse s ssw sw wsw w wnw nw nnw"
COMPASS_DEGREES = {point: 22.5 * step for step, point in enumerate(COMPASS.split())}
HAS_A_DATE = 1e8  # seconds; a smaller time is a time of day, or counts from the start of a recording


def read_table(path: PathLike, root: PathLike | None = None, radius: float = 25) -> Places:
    """Relative image paths start from `root`, by default the table's folder. Rows with no fix are left out."""
    sheet = read_sheet(Path(path))
    positions, geographic = read_coordinates(sheet)
    located = ~np.isnan(positions).any(1)
    if not located.all():
        lost = [f"line {sheet.lines[row]}: {sheet.columns['path'][row]}" for row in np.flatnonzero(~located)]
        log.warning("Left out %d rows of %s with no position:%s", len(lost), path, listing(lost))
        sheet = sheet.only(np.flatnonzero(located).tolist())
    if "" in sheet.columns["path"]:
        sheet.fail("path", sheet.columns["path"].index(""), "Give the image's path, or remove the row.")
    return Places(
        np.array(image_paths(sheet, root), object),
        positions[located],
        splits=sheet.choices("split", SPLIT_WORDS | {LEFT_OUT: ""}) if "split" in sheet else None,
        is_query=sheet.choices("role", IS_QUERY_WORDS) if "role" in sheet else None,
        visits=_visits(sheet),
        headings=_headings(sheet) if "heading" in sheet else None,
        geographic=None if geographic is None else geographic[located],
        radius=radius,
    )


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


def _headings(sheet: Sheet) -> np.ndarray:
    """From numbers, or from points of the compass such as `NE` and `south-west`."""
    headings = sheet.numbers(["heading"], small=True, strict=False)[:, 0]
    cells = sheet.filled("heading")
    for row in np.flatnonzero(np.isnan(headings)):
        point = re.sub(r"orth|outh|ast|est|[ _-]", "", cells[row].lower())
        headings[row] = COMPASS_DEGREES.get(point, np.nan)
    _name_unread(sheet, "heading", [row for row in np.flatnonzero(np.isnan(headings)).tolist() if cells[row]])
    return headings


def _name_unread(sheet: Sheet, column: str, rows: list[int]) -> None:
    if rows:
        cells = listing([sheet.describe(column, row) for row in rows])
        log.warning("%d rows of %s are used without their unreadable %s:%s", len(rows), sheet.path, column, cells)


def _visits(sheet: Sheet) -> np.ndarray | None:
    for column in ("session", "sequence"):
        labels = sheet.filled(column) if column in sheet else []
        if column == "sequence" and _counts_rows(labels):
            log.info("The %s column of %s only counts rows, so it names no visits.", column, sheet.path)
        elif any(labels):
            return visits_from_labels(labels)
    times, dates = _seconds(sheet, "time"), _seconds(sheet, "date")
    if times is None or dates is None:
        return visits_from_seconds(dates if times is None else times)
    if np.nanmax(times) < 1:  # a spreadsheet's time of day
        times = times * DAY
    return visits_from_seconds(np.where(times > HAS_A_DATE, times, dates // DAY * DAY + times))


def _counts_rows(labels: list[str]) -> bool:
    """Whether each row has its own number, or the numbers count up and start again with each walk."""
    if len(labels) < 3 or not all(label.isdecimal() for label in labels if label):
        return False
    numbers = np.array([float(label) for label in labels if label])
    distinct = len(np.unique(numbers))
    return distinct == len(numbers) or (distinct**2 > len(numbers) and np.mean(np.diff(numbers) == 1) > 0.5)


def _seconds(sheet: Sheet, column: str) -> np.ndarray | None:
    """The column's times. A few odd ones are named and become NaN; a column of them is refused."""
    texts = sheet.filled(column) if column in sheet else []
    if not any(texts):
        return None
    unit = sheet.unit(column) if column == "time" else None
    if column == "time" and "date" in sheet and not unit and all(re.fullmatch(r"(\d{6})?", text) for text in texts):
        texts = [text and f"{text[:2]}:{text[2:4]}:{text[4:]}" for text in texts]
    try:
        seconds = seconds_of(texts, unit, in_days=column == "date")
    except UnclearClock as error:
        advice = f"{error} Give the unit in the header, as in 'time (ms)' or 'time (days)'."
        sheet.fail(column, next(row for row, text in enumerate(texts) if text), advice)
    unread = [row for row in np.flatnonzero(np.isnan(seconds)).tolist() if texts[row]]
    if len(unread) > np.isfinite(seconds).sum():
        sheet.fail(column, unread[0], "Write a time such as 2024-05-31 14:30:00, or rename the column.")
    _name_unread(sheet, column, unread)
    return seconds


def write_table(places: Places, path: PathLike) -> None:
    """A table that `read_table` turns into the same places."""
    columns: dict[str, list[object]] = {"path": places.paths.tolist()}
    if places.geographic is None:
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
    write_csv(path, "split", [list(columns), *zip(*columns.values(), strict=True)])
