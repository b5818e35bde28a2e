"""Photos' and frames' times, and the positions that a user's track or table gives them."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.images.decode import Source
from netvlad.images.find import is_video
from netvlad.images.frames import as_frame
from netvlad.images.survey import read_all
from netvlad.places.clocks import check_overlap, on_clock_of
from netvlad.places.footage import Footage
from netvlad.places.locate import Position, as_positions, name_unplaced, positions_in_sheet, positions_of
from netvlad.places.photos import ZONE, read_time
from netvlad.places.sheet import Sheet
from netvlad.places.table import HAS_A_DATE
from netvlad.places.table_files import read_sheet
from netvlad.places.tracks import Track, TrackFile, is_gpx
from netvlad.places.visits import UnclearClock, seconds_of

log = logging.getLogger(__name__)


def capture_times(images: Sequence[Source], clock_offset: float | None = None) -> np.ndarray:
    """When each photo or frame was taken (n,), in seconds since 1970; NaN where its file does not say.

    A time with no zone is taken as UTC. `clock_offset` is added to all.
    """
    frames = [as_frame(image) for image in images]
    times = np.array([frame.video().start + frame.time / 1000 if frame else np.nan for frame in frames])
    photos = [row for row, frame in enumerate(frames) if not frame]
    times[photos] = _seconds(read_all(read_time, [images[row] for row in photos]))
    return times + (clock_offset or 0)


def _seconds(texts: Sequence[str]) -> np.ndarray:
    try:
        seconds = seconds_of(texts)
    except UnclearClock:
        return np.full(len(texts), np.nan)
    return np.where(seconds > HAS_A_DATE, seconds, np.nan)


def given_positions(footage: Footage, paths: Sequence[str]) -> list[Position | None] | None:
    """What the tracks and the file of `footage` say of these photos and of the frames that it chose, if anything."""
    found: dict[str, Position | None] = dict(footage.positions)
    others = [path for path in paths if path not in found and not (as_frame(path) and footage.track_file)]
    if footage.file and others:
        source = _table_or_track(footage.file)
        if isinstance(source, Track):
            found.update(zip(others, positions_on_track(source, others, footage.clock_offset), strict=True))
        else:
            found.update(zip(others, positions_in_sheet(source, others), strict=True))
    return [found.get(path) for path in paths] if found else None


def _table_or_track(file: Path) -> Sheet | Track:
    """A table with a row for each image, or else a track."""
    if is_gpx(file):
        return TrackFile(file).track()
    try:
        sheet = read_sheet(file)
    except InputError as no_paths:
        try:
            read_sheet(file, key="time")
        except InputError:
            raise no_paths from None
        return TrackFile(file).track()
    names = sheet.columns["path"]
    is_a_loggers_name = len(set(names)) == 1 < len(names) and "time" in sheet  # of the trip or the device
    return TrackFile(file).track() if is_a_loggers_name or is_video(names[0]) else sheet


def positions_on_track(track: Track, photos: Sequence[str], clock_offset: float | None = None) -> list[Position | None]:
    """Where the track was when each photo was taken. A photo with a position of its own keeps that."""
    positions = positions_of(photos)
    rows = [row for row, position in enumerate(positions) if not position]
    if not rows:
        return positions
    texts = read_all(read_time, [photos[row] for row in rows])
    times = on_clock_of(track, _seconds(texts) + (clock_offset or 0))
    if np.isnan(times).all():
        raise InputError(
            f"The track {track.path} places photos by their times, and those such as {photos[rows[0]]} have none in "
            "their EXIF or XMP. Give a table with the path and the position of each."
        )
    check_overlap("The photos were taken", times[~np.isnan(times)], track, clock_offset)
    if clock_offset is None and not any(map(ZONE.search, texts)):
        log.warning("Note: the photos' times name no zone, and are taken as UTC. --clock-offset corrects a local time.")
    for row, position in zip(rows, as_positions(track.coordinates_at(times), track.headings_at(times)), strict=True):
        positions[row] = position
    name_unplaced(track.path, photos, positions)
    return positions
