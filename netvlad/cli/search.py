"""`netvlad search`."""

import json
import logging
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from netvlad import guard
from netvlad.cli.arguments import (
    AsJson,
    ClockOffset,
    Device,
    Every,
    MapFolder,
    Root,
    SkipDamaged,
    Sources,
    Verify,
    check_room,
    gather,
)
from netvlad.images.find import natural_order

if TYPE_CHECKING:
    from netvlad.retrieval.answers import Matches

log = logging.getLogger(__name__)


def search(
    map_folder: MapFolder,
    sources: Sources,
    k: Annotated[int, Option("-k", min=1, help="Matches for each image.")] = 5,
    verify: Verify = False,
    rerank: Annotated[int, Option(min=0, help="Reorder this many by the backbone's local features.")] = 0,
    known_only: Annotated[bool, Option("--known-only", help="Drop the matches that are not known.")] = False,
    near: Annotated[str | None, Option(metavar="LAT,LON,METRES", help="Search only this close to a position.")] = None,
    sequence: Annotated[
        bool, Option("--sequence", help="The images are one drive, in the order of their names.")
    ] = False,
    online: Annotated[bool, Option("--online", help="A sequence whose frames use only their past.")] = False,
    drive: Annotated[
        Path | None, Option("-o", "--output", help="Write the positions to a .gpx or .geojson file.")
    ] = None,
    picture: Annotated[Path | None, Option(help="Draw the matches in this .jpg or .png file.")] = None,
    as_json: AsJson = False,
    root: Root = None,
    every: Every = None,
    clock_offset: ClockOffset = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
) -> None:
    """Find where photos, or a video's frames, were taken."""
    mode = "online" if online else "offline" if sequence else None
    images = gather(sources, root, skip_damaged, every, clock_offset)[0]
    if mode:
        images = {name: images[name] for name in sorted(images, key=natural_order)}

    from netvlad.retrieval.map import Map
    from netvlad.retrieval.map_index import memory_bytes
    from netvlad.retrieval.positions import checked_near, is_near

    area = checked_near(near)
    if picture:
        from netvlad.retrieval.picture import check_picture, draw_matches

        guard.protect(images.values())  # an earlier picture may be among them
        check_picture(picture, len(images), k)
    stored = Map(map_folder, device=device)
    if drive:
        from netvlad.retrieval.drive_file import check_drive_file

        check_drive_file(drive, (image.position for image in stored))
    check_room(stored.model, map_folder, memory=memory_bytes(stored.catalogue))
    results = stored.search(images.values(), k, verify, rerank, near=area, sequence=mode)
    if area and not is_near(*stored.catalogue.position_table(), area).any():
        log.warning("Note: no image of the map lies within --near %s. Check its signs and order.", near)
    for name, matches in zip(images, results, strict=True):
        if known_only:
            _drop_unknown(matches)
        print(_matches_json(name, matches) if as_json else _matches_text(name, matches))
    if drive:
        _write_drive(drive, images, results, clock_offset)
    if picture:
        draw_matches(stored, images, results, picture)


def _drop_unknown(matches: "Matches") -> None:
    if not (matches and matches[0].known):
        matches.position = None
    matches[:] = [match for match in matches if match.known]


def _matches_json(query: str, matches: "Matches") -> str:
    entries = []
    for match in matches:
        entry = {key: getattr(match, key) for key in ("name", "score", "confidence", "position", "inliers", "known")}
        entries.append({key: value for key, value in entry.items() if value is not None or key == "score"})
    return json.dumps({"query": query, "matches": entries, "position": matches.position})


def _matches_text(query: str, matches: "Matches") -> str:
    if not matches:
        return f"{query}: unknown place"
    if not any(match.known for match in matches):
        lines = [f"{query}: unknown place, the nearest are"]
    elif matches[0].known and matches.position:
        lines = [f"{query}: at {_position_text(matches.position)}"]
    else:
        lines = [query]
    for match in matches:
        score = "     -" if match.score is None else f"{match.score:.4f}"
        inliers = "" if match.inliers is None else f"  {match.inliers:4d} inliers"
        line = f"  {score}  {match.confidence:4.0%} sure{inliers}  {match.name}  {_position_text(match.position or {})}"
        lines.append(line.rstrip())
    return "\n".join(lines)


def _position_text(position: dict[str, float]) -> str:
    """Degrees to 6 places, and anything else to 2: both are about a centimetre or ten."""
    digits = {"latitude": 6, "longitude": 6}
    return ", ".join(f"{key} {round(value, digits.get(key, 2))}" for key, value in position.items())


def _write_drive(path: Path, images: dict[str, str], results: list["Matches"], clock_offset: float | None) -> None:
    from netvlad.places.geotagging import capture_times
    from netvlad.retrieval.drive_file import write_drive

    positions = [matches.position if matches and matches[0].known else None for matches in results]
    confidences = [matches[0].confidence if matches else 0.0 for matches in results]
    seconds = capture_times(list(images.values()), clock_offset).tolist()
    times = [None if math.isnan(time) else datetime.fromtimestamp(round(time, 3), UTC) for time in seconds]
    write_drive(path, list(images), positions, confidences, times)
    log.info("Wrote %s, with the %d of %d images whose place is known", path, sum(map(bool, positions)), len(images))
