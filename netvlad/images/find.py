"""Find image and video files, and name them."""

import errno
import logging
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from netvlad.errors import InputError, listing
from netvlad.files import PathLike

log = logging.getLogger(__name__)

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv"),
)
HIDDEN = (".", "__MACOSX", "@eaDir")  # the last two hold macOS and Synology side files


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame2 before frame10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", text))], text


def printable(path: PathLike) -> str:
    """A path for a message. Bytes that are not UTF-8 appear as \\xe9."""
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_video(path: PathLike) -> bool:
    """By its name."""
    return os.fsdecode(path).lower().endswith(VIDEO_EXTENSIONS)


def images_in(folder: PathLike, extensions: tuple[str, ...] = EXTENSIONS) -> list[str]:
    """Absolute paths of the images at any depth, or of the files with other `extensions`, in natural order.

    Hidden files are passed over. So are loops of links, folders that cannot be read, pipes and the like, which a
    warning names. An image that is out of reach, such as a link whose target is gone, stays for the image check.
    """
    passed_over: list[str] = []
    try:
        paths = list(_walk(absolute(folder), extensions, (), passed_over))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"There is no folder {printable(folder)}. Check the path.") from error
    except OSError as error:
        raise InputError(
            f"Cannot read the folder {printable(folder)}: {error.strerror}. Check the path and its permissions."
        ) from error
    if passed_over:
        log.warning("Passed over %d items in %s:%s", len(passed_over), printable(folder), listing(passed_over, 100))
    return paths


def _walk(folder: str, extensions: tuple[str, ...], above: tuple[Path, ...], passed_over: list[str]) -> Iterator[str]:
    """`above` holds the real paths of the folders that led here."""
    real = Path(os.path.realpath(folder))
    if any(parent.is_relative_to(real) for parent in above):
        passed_over.append(f"{printable(folder)}: a link back to a folder above it")
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_order(entry.name)):
        if entry.name.startswith(HIDDEN):
            continue
        named_as_image = entry.name.lower().endswith(extensions)
        try:
            if entry.is_file():  # known from the listing, so millions of files need no call each
                if named_as_image:
                    yield entry.path
            elif stat.S_ISDIR(entry.stat().st_mode):
                yield from _walk(entry.path, extensions, (*above, real), passed_over)
            elif named_as_image:
                passed_over.append(f"{printable(entry.path)}: not a regular file")
        except OSError as error:
            if named_as_image and error.errno != errno.ELOOP:
                yield entry.path
            else:
                passed_over.append(f"{printable(entry.path)}: {error.strerror}")


def absolute(path: PathLike) -> str:
    """Links stay unresolved: data sets often keep positions in the names of links."""
    return os.path.abspath(path)  # noqa: PTH100


def _photos_or_videos_in(folder: str) -> list[str]:
    """A video among photos is most often a stray one from the same phone."""
    paths = images_in(folder, EXTENSIONS + VIDEO_EXTENSIONS)
    photos = [path for path in paths if not is_video(path)]
    if photos and len(photos) < len(paths):
        videos = [printable(path) for path in paths if is_video(path)]
        log.warning(
            "Note: %s has photos, so its %d videos are left out. Name a video itself to use it:%s",
            *(printable(folder), len(videos), listing(videos, 3)),
        )
    return photos or paths


def find_images(sources: Sequence[PathLike], root: PathLike | None = None) -> dict[str, str]:
    """Name to path, for any mix of files and folders. A video stands as one file, whose frames are yet to be chosen.

    A folder stands for its photos or, if it has none, for its videos.
    A name is the POSIX path relative to `root`, which defaults to the folder common to the sources.
    """
    paths: list[str] = []
    folders: list[PathLike] = []
    for source in map(absolute, sources):
        if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises where it has no permission)
            paths += _photos_or_videos_in(source)
            folders.append(source)
        elif os.path.lexists(source):  # a broken link is a damaged image, which can be skipped
            paths.append(source)
            folders.append(Path(source).parent)
        else:
            raise InputError(f"There is no file or folder {printable(source)}. Check the path.")
    if not paths:
        looked_for = " ".join(EXTENSIONS + VIDEO_EXTENSIONS)
        raise InputError(f"There are no images in {', '.join(map(str, sources))}. Looked for: {looked_for}")
    root = absolute(root or os.path.commonpath(folders))
    for folder in folders:
        if not Path(folder).is_relative_to(root):
            raise InputError(f"{folder} is outside the root {root}. Give a root that holds every image.")
    return {Path(path).relative_to(root).as_posix(): path for path in paths}
