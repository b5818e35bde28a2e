"""What the Python calls take as images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.images.arrays import holds_pixels, split_pixels
from netvlad.images.decode import Source
from netvlad.images.find import absolute, find_images, is_video

if TYPE_CHECKING:  # tracks and tables need SciPy, so they are imported only for a video or a file of positions
    from netvlad.places.footage import Footage
    from netvlad.places.locate import Position

Images = Source | Tensor | Iterable[Source | Tensor]


def as_list(images: Images) -> list[Source]:
    """A folder stands for its images, a batch for its own, and a video for its frames, as the commands take them."""
    sources = _one_by_one(images)
    if not _videos_among(sources):
        return sources
    from netvlad.places.footage import Footage

    return _with_frames(sources, Footage())


def with_positions(
    images: Images, positions: "Sequence[Position | None] | PathLike | None"
) -> "tuple[list[Source], Sequence[Position | None] | None]":
    """`as_list`, and a position or None for each image; or no list, if nothing gives one.

    `positions` is such a list, or a file: a table with a row for each image, or a track. By default a video's frames
    are placed by the track beside it.
    """
    if not (positions is None or isinstance(positions, str | os.PathLike)):
        return as_list(images), positions
    sources = _one_by_one(images)
    if positions is None and not _videos_among(sources):
        return sources, None
    from netvlad.places.footage import Footage
    from netvlad.places.geotagging import given_positions

    footage = Footage(positions, needs_positions=True)
    sources = _with_frames(sources, footage)
    paths = [absolute(source) if isinstance(source, str | os.PathLike) else "" for source in sources]
    if positions is not None and not all(paths):
        raise InputError(f"{positions} can place only images that are given as paths. Give a list of positions.")
    return sources, given_positions(footage, paths)


def _one_by_one(images: Images) -> list[Source]:
    """Each image, with a video still as its path."""
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        images = find_images([images]).values()
    given: Any = images
    if isinstance(given, str | bytes | os.PathLike | Image.Image) or holds_pixels(given):
        given = [given]
    sources: list[Source] = []
    for image in given:
        if holds_pixels(image):
            sources += split_pixels(image)
        elif isinstance(image, str | bytes | os.PathLike | Image.Image):
            sources.append(image)
        else:
            raise InputError(
                f"An image is a path, bytes, a PIL image, an array or a tensor, not {type(image).__name__}."
            )
    return sources


def _videos_among(sources: list[Source]) -> dict[int, str]:
    """Their absolute paths, by row."""
    paths = ((row, source) for row, source in enumerate(sources) if isinstance(source, str | os.PathLike))
    return {row: absolute(path) for row, path in paths if is_video(path)}


def _with_frames(sources: list[Source], footage: "Footage") -> list[Source]:
    videos = _videos_among(sources)
    frames = footage.frames_of(list(videos.values()))
    expanded: list[Source] = []
    for row, source in enumerate(sources):
        expanded += frames[videos[row]] if row in videos else [source]
    return expanded
