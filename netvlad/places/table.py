"""`data=table`: one row an image, with its path and position."""

import os
from pathlib import Path

import numpy as np

from netvlad.files import PathLike, write_csv
from netvlad.images.find import absolute
from netvlad.places.folders import IS_QUERY_WORDS, SPLIT_WORDS
from netvlad.places.geography import earth_centred, on_the_ground
from netvlad.places.places import UNKNOWN_VISIT, Places
from netvlad.places.sheet import Sheet, read_sheet
from netvlad.places.visits import DaysOrSeconds, visits_from_labels, visits_from_times

SPELLINGS = {
    "path": "path filepath imagepath imgpath sourcefile filename file imagefile image imagename img photo name",
    "latitude": "latitude lat gpslatitude gpslat",
    "longitude": "longitude lon lng long gpslongitude gpslon gpslng",
    "x": "x easting east utmeast utmeasting utmx posx positionx tx",
    "y": "y northing north utmnorth utmnorthing utmy posy positiony ty",
    "z": "z posz positionz tz",
    "split": "split set subset",
    "role": "role",
    "session": "session visit sequence seq traversal run sessionid sequenceid",
    "time": "datetime timestamp datetimeoriginal capturedat date time",
    "heading": "heading yaw bearing compass compassangle direction gpsimgdirection",
}
LEFT_OUT = "unused"


def _complete(columns: set[str]) -> bool:
    return "path" in columns and (columns >= {"latitude", "longitude"} or columns >= {"x", "y"})


def read_table(path: PathLike, root: PathLike | None = None, radius: float = 25) -> Places:
    """Relative image paths start from `root`, by default the table's folder."""
    sheet = read_sheet(
        Path(path),
        {name: words.split() for name, words in SPELLINGS.items()},
        _complete,
        "a path, and either latitude and longitude or x and y",
    )
    has = sheet.columns.__contains__
    names = sheet.texts("path")
    if "" in names:
        sheet.fail("path", names.index(""), "Give the image's path, or remove the row.")
    base = absolute(root or Path(path).parent)
    paths = [os.path.normpath(os.path.join(base, name.replace("\\", "/"))) for name in names]  # noqa: PTH118
    geographic = _geographic(sheet) if has("latitude") and has("longitude") else None
    if geographic is not None:
        positions = earth_centred(geographic)
    else:
        positions = sheet.numbers(["x", "y", "z"]) if has("z") else on_the_ground(sheet.numbers(["x", "y"]))
    return Places(
        np.array(paths, object),
        positions,
        splits=sheet.choices("split", SPLIT_WORDS | {LEFT_OUT: ""}) if has("split") else None,
        is_query=sheet.choices("role", IS_QUERY_WORDS) if has("role") else None,
        visits=_visits(sheet),
        headings=sheet.numbers(["heading"], small=True, optional=True)[:, 0] if has("heading") else None,
        geographic=geographic,
        radius=radius,
    )


def _geographic(sheet: Sheet) -> np.ndarray:
    geographic = sheet.numbers(["latitude", "longitude"], small=True)
    for row, place in np.argwhere(np.abs(geographic) > [90, 360]):
        advice = "That is out of range for degrees. Are the columns swapped, or in metres (name them x and y)?"
        sheet.fail(["latitude", "longitude"][place], row, advice)
    return geographic


def _visits(sheet: Sheet) -> np.ndarray | None:
    if "session" in sheet.columns:
        return visits_from_labels(sheet.columns["session"])
    times = sheet.columns.get("time", [])
    try:
        return visits_from_times(times)
    except ValueError as error:
        doubt = "That could be a spreadsheet's count of days, or seconds. " * isinstance(error, DaysOrSeconds)
        sheet.fail("time", times.index(str(error)), f"{doubt}Write a time such as 2024-05-31 14:30:00.")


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
