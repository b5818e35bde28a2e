"""The NetVLAD authors' Pittsburgh and Tokyo splits, from their dbStruct files."""

from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.images.find import absolute
from netvlad.places.checked import SPLITS
from netvlad.places.geography import on_the_ground
from netvlad.places.places import Places

TOKYO247_VIEWS = 12  # database images that are cut from each panorama, and listed together
DATABASE_FOLDERS = ["images", "database", "."]
QUERY_FOLDERS = ["queries_real", "queries", "query", "247query_subset_v2"]


def read_dbstruct(name: str, root: PathLike, structs: PathLike | None = None, radius: float = 25) -> Places:
    """The splits of `name` whose .mat files are in `structs`: by default `root/datasets` or `root` itself."""
    base = Path(absolute(root))
    if not base.is_dir():
        raise InputError(f"There is no folder {root}. Check data.root.")
    folders = [Path(structs)] if structs else [base / "datasets", base]
    files = _find_structs(name, folders)
    paths: list[str] = []
    positions, splits, is_query, dates = [], [], [], []
    for split, file in files.items():
        struct = _read_struct(file)
        for query, names, utm, date in (
            (False, "dbImageFns", "utmDb", "dbTimeStamp"),
            (True, "qImageFns", "utmQ", "qTimeStamp"),
        ):
            listed = np.atleast_1d(struct[names]).tolist()
            if query:
                found = _query_paths(name, base, listed, has_images=any(Path(path).is_file() for path in paths[-100:]))
            else:
                found = _image_paths(base, listed, DATABASE_FOLDERS)
            paths += found
            positions.append(struct[utm].reshape(2, -1).T)
            splits += [split] * len(found)
            is_query += [query] * len(found)
            dates += np.atleast_1d(struct.get(date, [])).tolist()
    return Places(
        np.array(paths, object),
        on_the_ground(np.concatenate(positions)),
        splits=np.array(splits),
        is_query=np.array(is_query),
        visits=np.array(dates, int) if dates else None,
        radius=radius,
        panoramas=np.arange(len(paths)) // TOKYO247_VIEWS if name == "tokyo247" else None,
        other_visits_only=bool(dates),
    )


def _find_structs(name: str, folders: list[Path]) -> dict[str, Path]:
    """The .mat file of each split of `name` that has one."""
    present: dict[str, Path] = {}
    for folder in folders:
        present |= {file.name.lower(): file for file in folder.glob("*.mat")}
    wanted = {"test": "tokyo247.mat"} if name == "tokyo247" else {split: f"{name}_{split}.mat" for split in SPLITS}
    files = {split: present[file] for split, file in wanted.items() if file in present}
    if not files:
        raise InputError(
            f"Found none of {', '.join(wanted.values())} in {' or '.join(map(str, folders))}. "
            "Put the authors' dbStruct files there, or name their folder with data.structs=DIR."
        )
    return files


def _read_struct(file: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    try:
        struct = loadmat(file, squeeze_me=True)["dbStruct"]
        fields = {field: struct[field].item() for field in struct.dtype.names}
        for required in ("dbImageFns", "utmDb", "qImageFns", "utmQ"):
            if required not in fields:
                raise KeyError(required)
        return fields
    except Exception as error:  # scipy reports a damaged file in many ways
        raise InputError(f"{file} is damaged or holds no dbStruct ({error!r}). Download it again.") from error


def _query_paths(name: str, base: Path, names: list[str], has_images: bool) -> list[str]:
    """Pittsburgh's queries have the names of other, database images, so they must come from a folder of their own."""
    is_pittsburgh = name.startswith("pitts")
    paths = _image_paths(base, names, QUERY_FOLDERS if is_pittsburgh else QUERY_FOLDERS + DATABASE_FOLDERS)
    if has_images and name != "tokyotm" and not any(Path(path).is_file() for path in paths):
        folder = base / ("queries_real" if is_pittsburgh else "query")
        raise InputError(f"The queries, such as {names[0]}, are missing. Unpack their own download into {folder}/.")
    return paths


def _image_paths(base: Path, names: list[str], folders: list[str]) -> list[str]:
    """The first image shows which of the usual layouts this is. Tokyo 24/7's .jpg names are .png on disk."""
    layouts = [(base / folder, suffix) for folder in folders for suffix in (".jpg", ".png")]
    stems = [name.removesuffix(".jpg") for name in names]
    usual = next((layout for layout in layouts if layout[0].is_dir()), layouts[0])
    folder, suffix = next((layout for layout in layouts if (layout[0] / (stems[0] + layout[1])).is_file()), usual)
    return [f"{folder}/{stem}{suffix}" for stem in stems]
