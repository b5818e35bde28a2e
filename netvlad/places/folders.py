"""`data=folders`: positions in file names, as gmberton/VPR-datasets-downloader writes them."""

import logging
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.find import absolute, images_in
from netvlad.places.geography import earth_centred, from_utm, on_the_ground
from netvlad.places.places import Places
from netvlad.places.visits import visits_from_times

log = logging.getLogger(__name__)

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
IS_QUERY_WORDS = {
    **dict.fromkeys(["database", "db", "reference", "ref", "gallery", "map"], False),
    **dict.fromkeys(["queries", "query", "q"], True),
}
LAYOUT = "data=folders expects ROOT/images/{train,val,test}/{database,queries}/; for photos with GPS, use data=photos."


class NameFields(NamedTuple):
    """What an `@` name says about its image."""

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
    except ValueError:
        return None
    try:
        heading = float(parts[9] or "nan")
    except ValueError:
        heading = math.nan
    if not (math.isfinite(east + north) and 0 <= zone <= 60):
        return None
    return NameFields(east, north, -zone if "" < parts[4].upper() < "N" else zone, heading, parts[13])


def read_folders(root: PathLike, radius: float = 25, queries: PathLike | None = None) -> Places:
    """`root/images/{train,val,test}/{database,queries}/`. The `images` and split levels are optional.

    `queries` chooses among folders such as `queries_night`: by name in each split that has one, or by path.
    """
    folders = _split_folders(root)
    chosen = _chosen_queries(folders, Path(queries)) if queries else {}
    roles = {split: _role_folders(folder, chosen.get(split)) for split, folder in folders.items()}
    if "val" in roles and "test" in roles and _resolved(roles["val"]) == _resolved(roles["test"]):
        log.warning("Note: there is no separate test split: %s and %s are linked.", folders["test"], folders["val"])
        del roles["test"]
    rows: list[tuple[str, str, bool]] = []
    for split, (database, query_folder) in roles.items():
        needed = [(database or folders[split] / "database", False), (query_folder or folders[split] / "queries", True)]
        if split == "train" and not query_folder:  # as in SF-XL; they are chosen later, if at all
            needed = [(database or folders[split], False)]
        for folder, is_query in needed:
            paths = images_in(folder) if folder.is_dir() else []
            if not paths:
                raise InputError(f"There are no images in {folder}. {LAYOUT}")
            rows += [(path, split, is_query) for path in paths]
    return _places(rows, radius)


def _split_folders(root: PathLike) -> dict[str, Path]:
    """By split; the one split of data that has none is ""."""
    top = _subfolders(root)
    base = top.get("images") or top.get("processed") or Path(root)
    folders = {SPLIT_WORDS[name]: path for name, path in _subfolders(base).items() if name in SPLIT_WORDS}
    if "processed" in top and "train" not in folders and Path(root, "raw/train").is_dir():  # SF-XL
        folders["train"] = Path(root, "raw/train")
    if folders:
        return folders
    # SF-XL's test folder, given as the root, is still a test split: it is not there to be cut into three.
    is_benchmark = Path(absolute(base)).name.lower() == "test" and "queries_v1" in _subfolders(base)
    return {"test" if is_benchmark else "": base}


def _query_folders(folder: Path) -> dict[str, Path]:
    return {name: path for name, path in _subfolders(folder).items() if IS_QUERY_WORDS.get(name.partition("_")[0])}


def _chosen_queries(folders: dict[str, Path], wanted: Path) -> dict[str, Path]:
    """The splits to which `data.queries` applies, each with its folder."""
    if wanted.is_dir():
        owners = [split for split, folder in folders.items() if folder.samefile(Path(absolute(wanted)).parent)]
        return {next(split for split in ("test", "val", "train", "") if split in (owners or folders)): wanted}
    # The command line turns a bare name into a path from the working directory.
    name = wanted.name.lower()
    offered = {split: _query_folders(folder) for split, folder in folders.items()}
    chosen = {split: path for split, own in offered.items() if (path := own.get(name) or own.get(f"queries_{name}"))}
    if not chosen:
        names = ", ".join(sorted({path.name for own in offered.values() for path in own.values()})) or "none"
        raise InputError(f"data.queries: there is no folder {wanted.name}. The data's query folders are: {names}.")
    return chosen


def _role_folders(folder: Path, chosen: Path | None) -> tuple[Path | None, Path | None]:
    """One split's database and queries, where it has them."""
    roles = {IS_QUERY_WORDS[name]: path for name, path in _subfolders(folder).items() if name in IS_QUERY_WORDS}
    offered = _query_folders(folder)
    queries = chosen or roles.get(True)
    if offered and not queries:
        names = ", ".join(path.name for path in offered.values())
        queries = next(iter(offered.values())) if len(offered) == 1 else offered.get("queries_v1")  # SF-XL's usual set
        if not queries:
            raise InputError(f"{folder} has several query folders: {names}. Choose one with data.queries=NAME.")
        log.warning("Note: the queries are %s. data.queries=NAME chooses among: %s.", queries, names)
    return roles.get(False), queries


def _resolved(folders: tuple[Path | None, ...]) -> list[Path | None]:
    return [folder and folder.resolve() for folder in folders]


def _places(rows: list[tuple[str, str, bool]], radius: float) -> Places:
    paths, splits, queries = map(list, zip(*rows, strict=True))
    parsed = [parse_name(path) for path in paths]
    if unnamed := [path for path, found in zip(paths, parsed, strict=True) if found is None]:
        raise InputError(f"These names have no coordinates. Write them as @east@north@...@.jpg:{listing(unnamed)}")
    east, north, zones, headings, times = zip(*filter(None, parsed), strict=True)
    positions, geographic = _locate(np.column_stack([east, north]), np.array(zones), paths)
    return Places(
        np.array(paths, object),
        positions,
        splits=np.array(splits) if splits[0] else None,
        is_query=np.array(queries),
        visits=visits_from_times(times, paths),
        headings=np.array(headings),
        geographic=geographic,
        radius=radius,
        utm_zone=zones[0] if len(set(zones)) == 1 else 0,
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
