"""A localised drive as GPX or GeoJSON, for a map viewer."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import gpxpy.gpx

from netvlad.errors import InputError
from netvlad.files import PathLike, write_json, write_text
from netvlad.guard import check_output
from netvlad.places.locate import Position

ENDINGS = (".gpx", ".geojson")
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Fix(NamedTuple):
    """A frame whose place is known."""

    name: str
    latitude: float
    longitude: float
    confidence: float
    time: datetime | None


def check_drive_file(path: PathLike, positions: Iterable[Position | None] | None = None) -> None:
    """Refuse, before the work, what `write_drive` could not write. `positions` are those of the map's images."""
    if Path(path).suffix.lower() not in ENDINGS:
        raise InputError(f"A drive is written as GPX or GeoJSON, so {path} must end in {' or '.join(ENDINGS)}.")
    if positions is not None and not any(map(_has_degrees, positions)):
        raise InputError(
            f"{path} needs latitude and longitude, and the map has none. Index its images again with --positions "
            "in degrees, or use --json, which gives positions as the map has them."
        )
    check_output(Path(path), "drive")


def write_drive(
    path: PathLike,
    names: Sequence[str],
    positions: Sequence[Position | None],
    confidences: Sequence[float],
    times: Sequence[datetime | None] | None = None,
) -> None:
    """Write a point for each frame, joined into lines. An unknown frame has the position None, and breaks the line."""
    check_drive_file(path, positions if any(positions) else None)
    frames = zip(names, positions, confidences, [None] * len(names) if times is None else times, strict=True)
    fixes = [_fix(*frame) for frame in frames]
    lines = [list(filter(None, run)) for is_known, run in groupby(fixes, key=bool) if is_known]
    if Path(path).suffix.lower() == ".gpx":
        write_text(path, "drive", _gpx(lines))
    else:
        write_json(path, "drive", _geojson(lines))


def _has_degrees(position: Position | None) -> bool:
    return position is not None and "latitude" in position


def _fix(name: str, position: Position | None, confidence: float, time: datetime | None) -> Fix | None:
    if position is None or not _has_degrees(position):
        return None
    longitude = (position["longitude"] + 180) % 360 - 180  # a map also takes 0 to 360
    if time and time.tzinfo:
        time = time.astimezone(UTC)
    return Fix(
        name, round(float(position["latitude"]), 8), round(float(longitude), 8), round(float(confidence), 3), time
    )


def _gpx(lines: list[list[Fix]]) -> str:
    def point(fix: Fix) -> gpxpy.gpx.GPXTrackPoint:
        name, comment = NOT_IN_XML.sub("\ufffd", fix.name), f"confidence {fix.confidence}"
        return gpxpy.gpx.GPXTrackPoint(fix.latitude, fix.longitude, time=fix.time, name=name, comment=comment)

    track = gpxpy.gpx.GPXTrack()
    track.segments = [gpxpy.gpx.GPXTrackSegment(list(map(point, line))) for line in lines]
    document = gpxpy.gpx.GPX()
    document.creator, document.tracks = "netvlad", [track]
    return document.to_xml() + "\n"


def _geojson(lines: list[list[Fix]]) -> dict[str, Any]:
    def feature(kind: str, coordinates: list[Any], **properties: Any) -> dict[str, Any]:
        return {"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates}, "properties": properties}

    features = [
        feature("LineString", [[fix.longitude, fix.latitude] for fix in line], first=line[0].name, last=line[-1].name)
        for line in lines
        if len(line) > 1
    ]
    for line in lines:
        for name, latitude, longitude, confidence, time in line:
            stamp = time.isoformat() if time else None
            features.append(feature("Point", [longitude, latitude], name=name, confidence=confidence, time=stamp))
    return {"type": "FeatureCollection", "generator": "netvlad", "features": features}
