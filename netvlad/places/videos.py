"""`data=videos`: a folder of videos, each with a track beside it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.extraction import expect_frames
from netvlad.images.find import VIDEO_EXTENSIONS, absolute, images_in
from netvlad.images.frames import file_of
from netvlad.images.video import read_video
from netvlad.places.folders import IS_QUERY_WORDS, SPLIT_WORDS
from netvlad.places.footage import Footage, track_beside
from netvlad.places.places import Places

log = logging.getLogger(__name__)


def read_videos(
    root: PathLike, radius: float = 25, every: str | None = None, clock_offset: float | None = None
) -> Places:
    """Each video is one visit. Folders such as `train` or `queries` give splits and roles, if every video is in one.

    Videos with no track, and frames that their track does not place, are named and left out.
    """
    found = images_in(root, VIDEO_EXTENSIONS)
    if not found:
        raise InputError(f"There are no videos in {root}. Looked for: {' '.join(VIDEO_EXTENSIONS)}")
    videos = [path for path in found if track_beside(path)]
    if not videos:
        raise InputError(
            f"No video in {root} has a track. Put a GPX file, or a table of times and positions, beside each: "
            f"{Path(found[0]).stem}.gpx for {Path(found[0]).name}."
        )
    if lost := [path for path in found if not track_beside(path)]:
        log.warning("Left out %d videos with no track of the same name beside them:%s", len(lost), listing(lost))
    folders = [Path(path).relative_to(absolute(root)).parts[:-1] for path in videos]
    splits, is_query = _named_by_folders(folders, SPLIT_WORDS), _named_by_folders(folders, IS_QUERY_WORDS)
    return places_of_videos(videos, radius, every, clock_offset, splits, is_query)


def _named_by_folders(folders: Sequence[Sequence[str]], words: Mapping[str, Any]) -> list[Any] | None:
    """For each video, what the first of its folders that is among `words` stands for. None unless all have one."""
    found = [next((words[name.lower()] for name in names if name.lower() in words), None) for names in folders]
    return None if None in found else found


def places_of_videos(
    videos: Sequence[str],
    radius: float,
    every: str | None,
    clock_offset: float | None,
    splits: Sequence[str] | None = None,
    is_query: Sequence[bool] | None = None,
) -> Places:
    """The frames that the videos' tracks place. `splits` and `is_query` have a value for each video."""
    footage = Footage(None, every, clock_offset, needs_positions=True)
    paths = [path for frames in footage.frames_of(videos).values() for path in frames if path in footage.positions]
    _refuse_copies(videos)
    positions = [footage.positions[path] for path in paths]
    if not positions:
        raise InputError(f"The tracks place no frame of videos such as {videos[0]}. Check data.clock_offset.")
    in_degrees = {"latitude" in position for position in positions}
    if len(in_degrees) > 1:
        raise InputError("Some tracks have latitude and longitude, and others x and y. Give all in the same way.")
    column, keys = ("geographic", ("latitude", "longitude")) if True in in_degrees else ("positions", ("x", "y", "z"))
    coordinates: dict[str, Any] = {column: [[position[key] for key in keys] for position in positions]}
    numbers = {video: number for number, video in enumerate(videos)}
    visits = np.array([numbers[file_of(path)] for path in paths])
    expect_frames(paths, keep=True)
    return Places(
        paths,
        splits=None if splits is None else np.array(splits)[visits],
        is_query=None if is_query is None else np.array(is_query)[visits],
        visits=visits,
        headings=[position.get("heading", np.nan) for position in positions],
        radius=radius,
        **coordinates,
    )


def _refuse_copies(videos: Sequence[str]) -> None:
    """A copy would count as a second visit, in which any method finds every frame."""
    first_with: dict[bytes, str] = {}
    for video in videos:
        content = read_video(video).hashes[-1]
        if content in first_with:
            raise InputError(f"{first_with[content]} and {video} are the same video. Leave one out.")
        first_with[content] = video
