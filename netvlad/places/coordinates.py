"""A table's positions, with its units, hemispheres, UTM zones and coordinate system applied."""

import re

import numpy as np

from netvlad.errors import InputError
from netvlad.places.columns import EAST, NORTH, is_south_or_west
from netvlad.places.geography import earth_centred, from_projection, from_utm
from netvlad.places.sheet import BLANKS, Sheet

UTM_EASTINGS = 100_000, 900_000  # metres: every zone lies between these
BAND_S_NORTHINGS = 3_500_000, 4_500_000  # 32 to 40 degrees north
ZONE = re.compile(r"(?:UTM)?\s*(?:ZONE)?\s*(-?)0?([1-9]|[1-5]\d|60)(?:\.0)?\s*(NORTH|SOUTH|[C-X]?)")
NO_SIGN = dict.fromkeys(BLANKS | {"unknown ()"}, 1.0)  # the last is exiftool's, for an empty tag


def has_coordinates(sheet: Sheet) -> bool:
    """Whether the table has latitude and longitude, or x and y. It may have place labels instead."""
    return ("latitude" in sheet and "longitude" in sheet) or ("x" in sheet and "y" in sheet)


def read_coordinates(sheet: Sheet) -> tuple[np.ndarray, np.ndarray | None]:
    """Metres (n, 3), and latitude and longitude (n, 2) if they are known. A row with no fix is NaN."""
    if not has_coordinates(sheet):
        raise InputError(f"{sheet.path} has no positions. Add the columns latitude and longitude, or x and y.")
    geographic: np.ndarray | None
    if "latitude" in sheet and "longitude" in sheet:
        names = ["latitude", "longitude"]
        geographic = _degrees(sheet)
    else:
        names = ["y", "x"]
        positions, geographic = _metres(sheet)
    if geographic is not None:
        for row, place in np.argwhere(np.abs(geographic) > [90, 360]).tolist():
            advice = "That is out of range for degrees. Are the columns swapped, or in metres (name them x and y)?"
            sheet.fail(names[place], row, advice)
        geographic[~geographic.any(1)] = np.nan  # receivers with no fix write zeros
        positions = earth_centred(geographic)
    if np.isnan(positions).any(1).all():
        sheet.fail(names[0], 0, "No row has a position: each is empty, or at (0, 0).")
    return positions, geographic


def _degrees(sheet: Sheet) -> np.ndarray:
    geographic = sheet.numbers(["latitude", "longitude"], small=True)
    south = _marked_negative(sheet, "north_south", NORTH) | is_south_or_west("latitude", sheet.headers["latitude"])
    west = _marked_negative(sheet, "east_west", EAST) | is_south_or_west("longitude", sheet.headers["longitude"])
    negative = np.column_stack([south, west])
    geographic[negative] = -np.abs(geographic[negative])  # not a change of sign: exiftool may give a minus and an S
    return geographic


def _marked_negative(sheet: Sheet, column: str, signs: dict[str, float]) -> np.ndarray:
    """The rows whose hemisphere column says south or west. A column of numbers, such as nanoseconds, is no such."""
    if column not in sheet or sheet.columns[column][0].isdecimal():
        return np.zeros(len(sheet.lines), bool)
    return sheet.choices(column, signs | NO_SIGN) < 0


def _metres(sheet: Sheet) -> tuple[np.ndarray, np.ndarray | None]:
    """`read_coordinates` for a table of x and y."""
    if sheet.headers["x"].spelling == "tx" and "qw" in sheet and sheet.headers["qw"].at < sheet.headers["x"].at:
        raise InputError(
            f"{sheet.path}: after qw, the column tx is usually a world-to-camera translation, not a position. "
            "Give COLMAP's own images.txt or, if these are the cameras' positions, name the columns x, y and z."
        )
    has_height = "z" in sheet and any(sheet.filled("z"))
    positions = np.zeros((len(sheet.lines), 3))
    names = ["x", "y", "z"] if has_height else ["x", "y"]
    positions[:, : len(names)] = sheet.numbers(names)
    at_origin = ~positions[:, :2].any(1)
    eastings = positions[np.isfinite(positions[:, 0]) & ~at_origin, 0]
    is_utm = bool(len(eastings)) and UTM_EASTINGS[0] < np.quantile(eastings, 0.01) < UTM_EASTINGS[1]
    if is_utm:  # where (0, 0) is no place
        positions[at_origin] = np.nan
    if sheet.projection:
        return _projected(sheet, positions)
    if is_utm and "zone" in sheet:
        return positions, _across_zones(sheet, positions[:, :2])
    return positions, None


def _projected(sheet: Sheet, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """`read_coordinates` for x and y in the coordinate system that the file names."""
    own_units = [sheet.unit("x") or 1, sheet.unit("y") or 1]  # the coordinate system has its unit already
    try:
        geographic, unit = from_projection(positions[:, :2] / own_units, sheet.projection)
    except ValueError as error:
        raise InputError(
            f"{sheet.path} names an unknown coordinate system: {sheet.projection[:80]}. Write one such as EPSG:4326."
        ) from error
    if geographic is not None:
        geographic[np.isnan(positions[:, :2]).any(1)] = np.nan
    if not sheet.unit("x"):
        positions = positions * unit
    return positions, geographic


def _across_zones(sheet: Sheet, east_north: np.ndarray) -> np.ndarray | None:
    """Latitude and longitude, if the rows lie in several UTM zones. Within one, the numbers serve as they stand."""
    texts = sheet.filled("zone")
    if "band" in sheet:
        texts = [zone + band for zone, band in zip(texts, sheet.filled("band"), strict=True)]
    distinct, inverse = np.unique(texts, return_inverse=True)
    found = [ZONE.fullmatch(text.upper()) for text in distinct]
    zones = np.array([int(zone[1] + zone[2]) if zone else 0 for zone in found])[inverse]
    letters = np.array([zone[3] if zone else "" for zone in found])[inverse]
    south = (letters == "SOUTH") | ((letters != "") & (letters < "N"))  # the bands C to M
    # S is a band in the north, or stands for south. The northings tell which.
    northings = east_north[letters == "S", 1]
    if ((northings < BAND_S_NORTHINGS[0]) | (northings > BAND_S_NORTHINGS[1])).any():
        south |= letters == "S"
    south |= _marked_negative(sheet, "north_south", NORTH)
    zones = np.where(south, -np.abs(zones), zones)
    located = np.isfinite(east_north).all(1)
    if len(np.unique(zones[located & (zones != 0)])) <= 1:
        return None
    for row in np.flatnonzero(located & (zones == 0)).tolist():
        sheet.fail("zone", row, "The rows lie in several UTM zones, so each needs its own, such as 30U.")
    geographic = np.full_like(east_north, np.nan)
    geographic[located] = from_utm(east_north[located], zones[located])
    return geographic
