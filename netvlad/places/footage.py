"""Which frames to take from videos, and where they were taken."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.guard import KINDS
from netvlad.images.find import VIDEO_EXTENSIONS, absolute, is_video
from netvlad.images.frames import frame_names
from netvlad.images.survey import DamagedImages
from netvlad.images.video import UnreadableVideo, Video, read_video
from netvlad.places.clocks import OffTheTrack, video_start
from netvlad.places.exports import is_image
from netvlad.places.locate import Position, as_positions
from netvlad.places.table_files import read_sheet
from netvlad.places.tracks import Track, TrackFile, is_gpx
from netvlad.work import in_threads, progress

log = logging.getLogger(__name__)

# Sequence matching keeps up with a camera that passes six map images a frame: at the default spacings, 108 km/h.
EVERY_SECONDS = 1.0
EVERY_METRES = 5.0  # a fifth of the usual radius of a right answer, and more than GPS wanders at a standstill
TRACK_SUFFIXES = (".gpx", ".GPX", ".csv", ".CSV", ".tsv", ".xlsx")


class Spacing(NamedTuple):
    """How far apart frames are taken: by `metres` where there are positions, and by `seconds` elsewhere."""

    seconds: float
    metres: float | None


def read_spacing(every: str | None) -> Spacing:
    """From a text such as `2s` or `10m`, or the default."""
    if every is None:
        return Spacing(EVERY_SECONDS, EVERY_METRES)
    found = re.fullmatch(r"(\d*\.?\d+) ?([sm])", str(every))
    if not found:
        raise InputError(
            f"Cannot take a frame every '{every}'. Give --every (data.every among overrides) in seconds or metres, "
            "such as 2s or 10m. 0s takes every frame."
        )
    return Spacing(float(found[1]), None) if found[2] == "s" else Spacing(EVERY_SECONDS, float(found[1]))


class Footage:
    """Chooses the frames of videos, and remembers their `positions`.

    A video's track is the file `positions`, or else one beside it with the same stem. One that is only found there, and
    does not fit the video, is passed over with a note unless the caller `needs_positions`.
    """

    def __init__(
        self,
        positions: PathLike | None = None,
        every: str | None = None,
        clock_offset: float | None = None,
        needs_positions: bool = False,
    ) -> None:
        if clock_offset is not None and not abs(clock_offset) < 1e10:
            raise InputError(f"The clock offset must be a number of seconds, not {clock_offset}.")
        self.file = Path(positions) if positions else None
        self.spacing, self.clock_offset = read_spacing(every), clock_offset
        self.needs_track = every is not None and self.spacing.metres is not None
        self.needs_positions = needs_positions or self.needs_track
        self.positions: dict[str, Position] = {}  # by the paths of the frames that were chosen

    def frames_of(self, videos: Sequence[str]) -> dict[str, list[str]]:
        """For the video at each of these absolute paths, the paths of the frames to take."""
        chosen = self._times_to_take(_read_videos(videos))
        return {path: frame_names(path, times) for path, times in chosen.items()}

    def expand(self, files: Mapping[str, str], skip_damaged: bool = False) -> tuple[dict[str, str], list[str]]:
        """Name to path, with each video among `files` replaced by its frames; and the names of skipped videos."""
        paths = [path for path in files.values() if is_video(path)]
        chosen = self._times_to_take(_read_videos(paths, skip_damaged, are_all=len(paths) == len(files)))
        images: dict[str, str] = {}
        skipped = []
        for name, path in files.items():
            if path in chosen:
                images.update(zip(frame_names(name, chosen[path]), frame_names(path, chosen[path]), strict=True))
            elif is_video(path):
                skipped.append(name)
            else:
                images[name] = path
        return images, skipped

    def _times_to_take(self, videos: Sequence[Video]) -> dict[str, list[int]]:
        """By each video's path, in milliseconds."""
        if not videos:
            return {}
        timed = self._time(videos)
        chosen = {video.path: self._choose(video, *timed.get(video.path, (None, 0))).tolist() for video in videos}
        source = videos[0].path if len(videos) == 1 else f"{len(videos)} videos"
        log.info("Taking %d frames of %s", sum(map(len, chosen.values())), source)
        return chosen

    def _time(self, videos: Sequence[Video]) -> dict[str, tuple[Track, float]]:
        """By path, for each video that has a track: the track, and the time on it of the video's first frame."""
        timed, misfits = {}, []
        for video in videos:
            try:
                if track := self._track_of(video):
                    timed[video.path] = track, video_start(video, track, self.clock_offset)
                elif self.needs_track:
                    raise InputError(
                        f"Frames can be taken by distance only with a track, and {video.path} has none. Put "
                        f"{Path(video.path).stem}.gpx beside it (one that search wrote is an estimate, and does "
                        "not count), or take them by time, as in --every 1s."
                    )
            except InputError as error:
                is_a_clip_off_the_track = self.track_file and isinstance(error, OffTheTrack)  # as a day's first may be
                if (self.needs_positions or self.track_file) and not is_a_clip_off_the_track:
                    raise
                misfits.append(error)
        if self.track_file and misfits and not timed:
            raise misfits[0]
        if misfits:
            log.warning("Note: %d videos are used without a track:%s", len(misfits), listing(misfits))
        return timed

    @cached_property
    def track_file(self) -> TrackFile | None:
        """The file that was given, unless it has a row for each image."""
        return TrackFile(self.file) if self.file and not _lists_images(self.file) else None

    def _track_of(self, video: Video) -> Track | None:
        if self.track_file:
            return self.track_file.track(video.path)
        if (file := track_beside(video.path)) is None:
            return None
        try:
            return TrackFile(file).track(video.path)
        except InputError as error:
            raise InputError(f"{error} If that is not the track of {video.path}, rename it.") from error

    def _choose(self, video: Video, track: Track | None, start: float) -> np.ndarray:
        """The times of the frames to take."""
        if video.is_cut_off:
            log.warning("Note: %s is cut off after %.1f s. Its frames up to there are used.", video.path, video.seconds)
        times = times_every(video.times, self.spacing.seconds)
        if track is None:
            return times
        if self.spacing.metres is not None:
            metres = track.in_metres(track.coordinates_at(start + video.times / 1000))
            times = times_by_distance(video.times, metres, self.spacing)
        on_track = start + times / 1000
        given = track.headings_at(on_track)
        headings = np.where(np.isnan(given), track.courses_at(on_track), given)
        positions = as_positions(track.coordinates_at(on_track), headings)
        paths = frame_names(video.path, times.tolist())
        self.positions.update((path, found) for path, found in zip(paths, positions, strict=True) if found)
        if lost := [path for path, found in zip(paths, positions, strict=True) if not found]:
            log.warning(
                "%d of %d frames have no position: they lie outside %s, or in a gap of over %.0f s in it:%s",
                *(len(lost), len(paths), track.path, track.longest_step, listing(lost, 3)),
            )
        return times


def video_frames(
    video: PathLike, positions: PathLike | None = None, every: str | None = None, clock_offset: float | None = None
) -> dict[str, Position | None]:
    """The frames that the commands take from a video: each one's path, which any call takes, and its position.

    `positions` is a GPX file or a table of times and positions; by default, one beside the video with its name.
    `every` is a spacing such as `"2s"` or `"10m"`, and `clock_offset` the seconds to add to the camera's clock.
    """
    if not is_video(video):
        raise InputError(f"{video} is not named as a video is. Its name must end in: {' '.join(VIDEO_EXTENSIONS)}")
    footage = Footage(positions, every, clock_offset, needs_positions=True)
    (frames,) = footage.frames_of([absolute(video)]).values()
    return {path: footage.positions.get(path) for path in frames}


def _lists_images(file: Path) -> bool:
    try:
        return not is_gpx(file) and any(map(is_image, read_sheet(file).columns["path"]))
    except InputError:
        return False


def track_beside(video: str) -> Path | None:
    """The GPX file or the table that has a video's name. A drive that `search` wrote is an estimate, and no track."""
    files = (Path(video).with_suffix(suffix) for suffix in TRACK_SUFFIXES)
    return next((file for file in files if file.is_file() and not KINDS["drive"](file)), None)


def times_every(times: np.ndarray, seconds: float) -> np.ndarray:
    """Of rising `times` (n,) in milliseconds, the first in each span of `seconds`. With 0, all of them."""
    spans = times // max(1000 * seconds, 1)
    return times[np.diff(spans, prepend=-1) > 0]


def times_by_distance(times: np.ndarray, metres: np.ndarray, spacing: Spacing) -> np.ndarray:
    """Of frames at `times` (n,) and positions (n, 3), each that lies far enough from the last one taken.

    The distance is a straight line, since GPS's wandering would add up to a long path at a standstill. Frames whose
    position is NaN are taken by time.
    """
    assert spacing.metres is not None
    is_located = ~np.isnan(metres[:, 0])
    taken, last = [], None
    for row in np.flatnonzero(is_located).tolist():
        position = metres[row].tolist()
        if last is None or math.dist(position, last) >= spacing.metres - 1e-3:  # whatever the rounding of a fix
            taken.append(times[row])
            last = position
    # A track seldom starts and stops on the very frame, and the few frames beyond it show nothing new.
    located, lost = times[is_located], times_every(times[~is_located], spacing.seconds)
    margin = 1000 * spacing.seconds
    is_far = located.searchsorted(lost - margin, "right") == located.searchsorted(lost + margin)
    return np.union1d(np.array(taken, times.dtype), lost[is_far])


def _read_videos(paths: Sequence[str], skip_damaged: bool = False, are_all: bool = True) -> list[Video]:
    """Files that are no videos are all named: in an error, or with `skip_damaged` in a warning.

    Where these `are_all` of the input, one must be whole.
    """

    def read(path: str) -> Video | str:
        try:
            return read_video(path)
        except UnreadableVideo as error:
            return str(error)

    videos, reasons = [], []
    with progress("Reading videos", len(paths), "video") as bar:
        for found in in_threads(read, paths):
            if isinstance(found, Video):
                videos.append(found)
            else:
                reasons.append(found)
            bar.update()
    if reasons and (not skip_damaged or (are_all and not videos)):
        raise DamagedImages(reasons)
    if reasons:
        log.warning("Skipping %d damaged videos:%s", len(reasons), listing(reasons))
    return videos
