"""`data=folders`: positions in file names, as gmberton/VPR-datasets-downloader writes them."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.find import images_in
from netvlad.places.geography import earth_centred, from_utm, on_the_ground
from netvlad.places.places import Places
from netvlad.places.visits import visits_from_times

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
IS_QUERY_WORDS = {
    **dict.fromkeys(["database", "db", "reference", "ref", "gallery", "map"], False),
    **dict.fromkeys(["queries", "query", "q"], True),
}


class NameFields(NamedTuple):
    east: float
    north: float
    zone: int  # negative south of the equator; 0 if not given
    heading: float
    time: str


def parse_name(path: str) -> NameFields | None:
    """The fields of `@east@north@zone@letter@lat@lon@pano@tile@heading@pitch@roll@height@time@note@.jpg`."""
    parts = path.rpartition(os.sep)[2].rpartition(".")[0].split("@") + [""] * 14
    try:
        east, north, zone = float(parts[1]), float(parts[2]), int(parts[3] or 0)
        heading = float(parts[9] or "nan")
    except ValueError:
        return None
    if not (math.isfinite(east + north) and 0 <= zone <= 60):
        return None
    return NameFields(east, north, -zone if "" < parts[4].upper() < "N" else zone, heading, parts[13])


def read_folders(root: PathLike, radius: float = 25) -> Places:
    """`root/images/{train,val,test}/{database,queries}/`. The `images` and split levels are optional."""
    base = _subfolders(root).get("images", root)
    inside = _subfolders(base)
    split_folders = [(SPLIT_WORDS[name], path) for name, path in inside.items() if name in SPLIT_WORDS]
    rows: list[tuple[str, str, bool]] = []
    for split, folder in split_folders or [("", Path(base))]:
        roles = {IS_QUERY_WORDS[name]: path for name, path in _subfolders(folder).items() if name in IS_QUERY_WORDS}
        for is_query in (False, True):
            role_folder = roles.get(is_query, folder / ("queries" if is_query else "database"))
            paths = images_in(role_folder) if is_query in roles else []
            if not paths:
                raise InputError(
                    f"There are no images in {role_folder}. data=folders expects "
                    "ROOT/images/{train,val,test}/{database,queries}/; for photos with GPS, use data=photos."
                )
            rows += [(path, split, is_query) for path in paths]
    paths, splits, queries = map(list, zip(*rows, strict=True))
    parsed = [parse_name(path) for path in paths]
    if unnamed := [path for path, found in zip(paths, parsed, strict=True) if found is None]:
        raise InputError(f"These names have no coordinates. Write them as @east@north@...@.jpg:{listing(unnamed)}")
    east, north, zones, headings, times = zip(*filter(None, parsed), strict=True)
    positions, geographic = _locate(np.column_stack([east, north]), np.array(zones), paths)
    try:
        visits = visits_from_times(times)
    except ValueError as error:
        raise InputError(f"A name in {root} has the time '{error}'. Write it as YYYYMMDD_hhmmss.") from error
    return Places(
        np.array(paths, object),
        positions,
        splits=np.array(splits) if split_folders else None,
        is_query=np.array(queries),
        visits=visits,
        headings=np.array(headings),
        geographic=geographic,
        radius=radius,
    )


def _subfolders(folder: PathLike) -> dict[str, Path]:
    if not Path(folder).is_dir():
        raise InputError(f"There is no folder {folder}. Check data.root.")
    return {path.name.lower(): path for path in sorted(Path(folder).iterdir()) if path.is_dir()}


def _locate(east_north: np.ndarray, zones: np.ndarray, paths: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """Within one zone the numbers are used as they stand, as published results use them."""
    if len(set(zones.tolist()) - {0}) <= 1:
        return on_the_ground(east_north), None
    geographic = from_utm(east_north, np.where(zones == 0, 1, zones))
    if lost := [paths[row] for row in np.flatnonzero((zones == 0) | ~np.isfinite(geographic).all(1))]:
        raise InputError(f"The images lie in several UTM zones, so these need a valid one:{listing(lost)}")
    return earth_centred(geographic), geographic
