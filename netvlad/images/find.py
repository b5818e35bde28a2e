"""Find image files and name them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from netvlad.errors import InputError
from netvlad.files import PathLike

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
HIDDEN = (".", "__MACOSX", "@eaDir")  # the last two hold macOS and Synology side files


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame2 before frame10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", text))], text


def images_in(folder: PathLike) -> list[str]:
    """Absolute paths of the images at any depth, in natural order. Hidden files are passed over."""
    if not Path(folder).is_dir():
        raise InputError(f"There is no folder {folder}. Check the path.")
    return list(_walk(absolute(folder), frozenset()))


def _walk(folder: str, above: frozenset[Path]) -> Iterator[str]:
    real = Path(folder).resolve()
    if real in above:  # a link back to a parent
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_order(entry.name)):
        if entry.name.startswith(HIDDEN):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        elif entry.name.lower().endswith(EXTENSIONS):
            yield entry.path


def absolute(path: PathLike) -> str:
    """Links stay unresolved: data sets often keep positions in the names of links."""
    return os.path.abspath(path)  # noqa: PTH100


def find_images(sources: Sequence[PathLike], root: PathLike | None = None) -> dict[str, str]:
    """Name to path, for any mix of files and folders.

    A name is the POSIX path relative to `root`, which defaults to the folder common to the sources.
    """
    paths: list[str] = []
    folders: list[PathLike] = []
    for source in map(absolute, sources):
        if Path(source).is_dir():
            paths += images_in(source)
            folders.append(source)
        elif Path(source).exists():
            paths.append(source)
            folders.append(Path(source).parent)
        else:
            raise InputError(f"There is no file or folder {source}. Check the path.")
    if not paths:
        raise InputError(f"There are no images in {', '.join(map(str, sources))}. Looked for: {' '.join(EXTENSIONS)}")
    root = absolute(root or os.path.commonpath(folders))
    for folder in folders:
        if not Path(folder).is_relative_to(root):
            raise InputError(f"{folder} is outside the root {root}. Give a root that holds every image.")
    return {Path(path).relative_to(root).as_posix(): path for path in paths}
