"""Which name in another tool's file stands for which image."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netvlad.errors import InputError, listing

log = logging.getLogger(__name__)


def match_names(names: Sequence[str], paths: Sequence[str], file: Path) -> np.ndarray:
    """For each of `paths`, the row (n,) of the longest name that the path ends in.

    Names from another machine lose as many of their shared first folders as it takes for any to fit.
    """
    names = [_plain(name) for name in names]
    rows = _rows_by_ending(names, [_plain(path) for path in paths])
    is_from_elsewhere = bool(names) and (rows < 0).all()
    if is_from_elsewhere:
        rows = _rows_under_another_root(names, paths)
    if missing := [paths[image] for image in np.flatnonzero(rows < 0).tolist()]:
        raise InputError(
            f"{file} has no descriptor for {len(missing):,} of the {len(paths):,} images. Its names are like "
            f"'{names[0] if names else ''}', and an image's path must end in its name. Describe the database and the "
            f"queries in one file, or choose another split. It lacks:{listing(missing)}"
        )
    _refuse_ambiguous(names, paths, rows, file)
    if is_from_elsewhere:
        log.warning("Note: '%s' in %s is taken for %s, and the rest likewise.", names[rows[0]], file, paths[0])
    return rows


def _rows_under_another_root(names: list[str], paths: Sequence[str]) -> np.ndarray:
    """`_rows_by_ending`, after dropping the names' shared first folders one by one until any of them fits."""
    plain_paths = [_plain(path) for path in paths]
    root = ""
    for folder in posixpath.commonpath(names).split("/"):
        root += f"{folder}/"
        rows = _rows_by_ending([name.removeprefix(root) for name in names], plain_paths)
        if (rows >= 0).any():
            image = int((rows >= 0).argmax())
            if not _has_sibling(paths[image], names[rows[image]].removeprefix(root), folder):
                return rows
            break
    return np.full(len(paths), -1)


def _refuse_ambiguous(names: list[str], paths: Sequence[str], rows: np.ndarray, file: Path) -> None:
    copies = Counter(names)
    owners: dict[int, str] = {}
    unclear = []
    for row, path in zip(rows.tolist(), paths, strict=True):
        if copies[names[row]] > 1:
            unclear.append(f"'{names[row]}' stands {copies[names[row]]} times")
        elif owners.setdefault(row, path) != path:
            unclear.append(f"'{names[row]}' fits {owners[row]} and {path}")
    if unclear:
        raise InputError(
            f"The names in {file} are ambiguous. Write each once, with enough of its folders to tell the images "
            f"apart, as in database/1.jpg and queries/1.jpg:{listing(list(dict.fromkeys(unclear)))}"
        )


def _has_sibling(path: str, ending: str, folder: str) -> bool:
    """Whether `folder` lies beside the one that `ending` starts from: train/1.jpg is no name for test/1.jpg."""
    own = Path(path).parents[ending.count("/")]
    return (own.parent / folder).is_dir() and not (own.is_dir() and own.samefile(own.parent / folder))


def _plain(path: str) -> str:
    """With forward slashes, and without the dots or the slash that it may start with."""
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _rows_by_ending(names: list[str], paths: list[str]) -> np.ndarray:
    """For each path, the row of the longest name that it ends in, or -1."""
    row_of = {name: row for row, name in enumerate(names)}
    depths = sorted({name.count("/") + 1 for name in names}, reverse=True)
    rows = np.full(len(paths), -1)
    for image, path in enumerate(paths):
        parts = path.split("/")
        endings = ("/".join(parts[-depth:]) for depth in depths)
        rows[image] = next((row_of[ending] for ending in endings if ending in row_of), -1)
    return rows
