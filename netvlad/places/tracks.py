"""A track: where a camera was at each of many times, from GPX or from a table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from functools import cached_property
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.images.find import is_video
from netvlad.places.coordinates import read_coordinates
from netvlad.places.geography import earth_centred
from netvlad.places.sheet import Sheet
from netvlad.places.table import read_headings, read_seconds
from netvlad.places.table_files import read_sheet
from netvlad.places.visits import DAY

# A pause of more than GAP_STEPS of the track's usual steps is a gap, within these limits in seconds. In 10 s a car
# rounds a corner, and a logger that saves power writes a fix every minute or two.
GAP_STEPS, GAP_LIMITS = 3, (10, 120)
LATEST_TIME = 1e11  # seconds: the year 5138
SAME_TIME = 0.002  # seconds; frames are timed to a millisecond
# Metres in which a direction shows. GPS wanders by a metre at a standstill, and a robot's odometry does not.
LEAST_MOVE = {"geographic": 1.5, "metres": 0.05}
MINUTES_AND_SECONDS = re.compile(r"(\d+):(\d\d(?:[.,]\d+)?)")
HEADING_SECONDS = 1  # the direction of travel is taken from this long before a frame to this long after


@dataclass(frozen=True, eq=False)
class Track:
    """At least two fixes, in the order of their times."""

    path: Path
    times: np.ndarray  # (n,) seconds since 1970, or since midnight, or since a recording began
    coordinates: np.ndarray  # (n, 2) latitude and longitude, or (n, 3) metres
    headings: np.ndarray  # (n,) degrees, or NaN

    @property
    def is_geographic(self) -> bool:
        """Whether the coordinates are degrees."""
        return self.coordinates.shape[1] == 2

    @cached_property
    def longest_step(self) -> float:
        """In seconds. Between fixes that are further apart, the position is unknown."""
        usual = np.quantile(np.diff(self.times), 0.5, method="lower")
        return float(np.clip(GAP_STEPS * usual, *GAP_LIMITS))

    def coordinates_at(self, times: np.ndarray) -> np.ndarray:
        """(m, 2 or 3) for `times` (m,), interpolated; NaN outside the track and in its gaps."""
        before, share = self._between(times)
        first, step = self.coordinates[before], self.coordinates[before + 1] - self.coordinates[before]
        if not self.is_geographic:
            return first + share[:, None] * step
        coordinates = first + share[:, None] * _wrapped(step)  # the short way, which may cross the antimeridian
        return np.where(np.abs(coordinates) > 180, _wrapped(coordinates), coordinates)

    def headings_at(self, times: np.ndarray) -> np.ndarray:
        """(m,) degrees from the track's own headings, or NaN."""
        before, share = self._between(times)
        return (self.headings[before] + share * _wrapped(self.headings[before + 1] - self.headings[before])) % 360

    def courses_at(self, times: np.ndarray) -> np.ndarray:
        """(m,) the direction of travel in degrees, clockwise from north or from the y axis; NaN at a standstill."""
        here = self.coordinates_at(times)
        earlier, later = (self.coordinates_at(times + shift) for shift in (-HEADING_SECONDS, HEADING_SECONDS))
        earlier, later = np.where(np.isnan(earlier), here, earlier), np.where(np.isnan(later), here, later)
        if self.is_geographic:
            north, east = _wrapped(later - earlier).T
            east = east * np.cos(np.radians(here[:, 0]))
        else:
            east, north = (later - earlier).T[:2]
        distances = np.linalg.norm(self.in_metres(later) - self.in_metres(earlier), axis=1)
        has_moved = (distances >= LEAST_MOVE["geographic" if self.is_geographic else "metres"]) & ~np.isnan(here[:, 0])
        return np.where(has_moved, np.degrees(np.arctan2(east, north)) % 360, np.nan)

    def in_metres(self, coordinates: np.ndarray) -> np.ndarray:
        """(m, 3), in which straight-line distance is real distance."""
        return earth_centred(coordinates) if self.is_geographic else coordinates

    def _between(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each time, the fix before it (m,) and the share (m,) of the way to the next, or NaN."""
        before = np.clip(self.times.searchsorted(times) - 1, 0, len(self.times) - 2)
        start, stop = self.times[before], self.times[before + 1]
        is_inside = (start <= times) & (times <= stop) & (stop - start <= self.longest_step)
        is_at_a_fix = np.minimum(np.abs(times - start), np.abs(times - stop)) <= SAME_TIME
        return before, np.where(is_inside | is_at_a_fix, np.clip((times - start) / (stop - start), 0, 1), np.nan)


def _wrapped(degrees: np.ndarray) -> np.ndarray:
    """From -180 to 180."""
    return (degrees + 180) % 360 - 180


def is_gpx(path: Path) -> bool:
    """By its name."""
    return path.suffix.lower() == ".gpx"


class TrackFile:
    """GPX, or a table of times and positions. A table may also say which video each row belongs to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tracks: dict[str, Track] = {}  # by the name of a video, or under "" for any
        if is_gpx(path):
            self.tracks[""] = _read_gpx(path)
            return
        sheet = read_sheet(path, key="time")
        if "path" in sheet and is_video(sheet.columns["path"][0]):
            rows = defaultdict(list)
            for row, name in enumerate(sheet.texts("path")):
                rows[name.replace("\\", "/").removeprefix("./")].append(row)
            self.tracks = {name: _read_table(sheet.only(own)) for name, own in rows.items()}
        else:
            self.tracks[""] = _read_table(sheet)

    def track(self, video: str = "") -> Track:
        """The track of the video at this path, or that of photos."""
        parts = Path(video).as_posix().split("/")
        for first in range(len(parts) + 1):  # the longest ending first
            if track := self.tracks.get("/".join(parts[first:])):
                return track
        raise InputError(
            f"{self.path} names videos, such as {next(iter(self.tracks))}, and has no row for {video or 'photos'}."
        )


def _read_table(sheet: Sheet) -> Track:
    times = _read_times(sheet)
    metres, geographic = read_coordinates(sheet)
    headings = read_headings(sheet) if "heading" in sheet else np.full(len(times), np.nan)
    return _track(sheet.path, times, metres if geographic is None else geographic, headings)


def _read_times(sheet: Sheet) -> np.ndarray:
    """Each row's time (n,) in seconds, or NaN."""
    column = "time" if "time" in sheet else "date"
    cells = list(filter(None, sheet.filled(column)))
    if "date" not in sheet and all(map(MINUTES_AND_SECONDS.fullmatch, cells)):  # as a player shows them
        return np.array([_in_seconds(cell) for cell in sheet.filled(column)])
    times = read_seconds(sheet)
    if times is None or not cells:
        sheet.fail(column, 0, "A track needs the time of each position.")
    known = times[np.isfinite(times)]
    if np.abs(known).max() > LATEST_TIME:
        sheet.fail(column, 0, "That is thousands of years. Check the unit in the header, as in 'time (ms)'.")
    if len(known) > 2 * len(np.unique(known)) and not (known % 60).any():
        sheet.fail(column, 0, "The times lack their seconds, which a spreadsheet may drop. Give the logger's own file.")
    is_time_of_day = ":" in cells[0] and known.max() <= DAY
    return _across_midnight(times) if is_time_of_day else times


def _in_seconds(cell: str) -> float:
    """From minutes and seconds, or NaN."""
    found = MINUTES_AND_SECONDS.fullmatch(cell)
    return 60 * int(found[1]) + float(found[2].replace(",", ".")) if found else np.nan


def _across_midnight(times: np.ndarray) -> np.ndarray:
    """Times of day (n,). Those before a pause of over 12 hours, as from 00:10 to 23:50, belong to the next day."""
    ordered = np.unique(times[np.isfinite(times)])
    before_pause = ordered[:-1][np.diff(ordered) > DAY / 2]
    return np.where(times <= before_pause[0], times + DAY, times) if len(before_pause) else times


def _read_gpx(path: Path) -> Track:
    import gpxpy
    from charset_normalizer import from_path

    if not path.is_file():
        raise InputError(f"There is no track at {path}. Check the path.")
    try:
        gpx = gpxpy.parse(str(from_path(path).best() or "").lstrip())
    except (gpxpy.gpx.GPXException, ValueError) as error:
        raise InputError(f"Cannot read {path} as GPX: {error}. Export it again.") from error
    segments: list[Sequence] = [segment.points for track in gpx.tracks for segment in track.segments]
    fixes = _joined([_timed_fixes(points) for points in segments or [route.points for route in gpx.routes]])
    if not len(fixes):
        raise InputError(
            f"{path} has no track points with times, so it cannot say where the camera was when. "
            "Export the recorded track, not a planned route."
        )
    return _track(path, fixes[:, 0], fixes[:, 1:], np.full(len(fixes), np.nan))


def _timed_fixes(points: Sequence) -> np.ndarray:
    """Time, latitude and longitude (n, 3). GPX counts a time with no zone as UTC, and no fix is written as (0, 0)."""
    fixes = [
        (point.time.replace(tzinfo=point.time.tzinfo or UTC).timestamp(), point.latitude, point.longitude)
        for point in points
        if point.time and (point.latitude or point.longitude)
    ]
    return np.array(fixes, float).reshape(-1, 3)


def _joined(segments: list[np.ndarray]) -> np.ndarray:
    """Where two segments cover one time, the earlier counts: taking turns between them would zigzag."""
    joined, end = [np.empty((0, 3))], -np.inf
    for fixes in sorted(filter(len, segments), key=lambda fixes: np.median(fixes[:10, 0])):
        joined.append(fixes[fixes[:, 0] > end])
        end = max(end, fixes[-1, 0])
    return np.concatenate(joined)


def _track(path: Path, times: np.ndarray, coordinates: np.ndarray, headings: np.ndarray) -> Track:
    """From fixes in any order. Those that lack a time or a position, or repeat a time, are left out."""
    rows = np.flatnonzero(np.isfinite(times) & np.isfinite(coordinates).all(1))
    rows = rows[np.unique(times[rows], return_index=True)[1]]
    if len(rows) < 2:
        raise InputError(f"{path} has positions for fewer than two different times, so it is no track.")
    return Track(path, times[rows], coordinates[rows], headings[rows])
