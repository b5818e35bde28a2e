"""A video's frames as images. A frame has a path, such as `/data/drive.mp4@00062.500.jpg`, though it has no file.

The path holds the video and the frame's time in seconds, so it means the same in any process, table or map.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from netvlad.images.find import VIDEO_EXTENSIONS, absolute, printable
from netvlad.images.video import UnreadableVideo, Video, read_video

FRAME_ENDING = re.compile(r"(\d{5,6})\.(\d{3})\.jpg")


class Frame(NamedTuple):
    """One frame of a video."""

    video_path: str
    time: int  # milliseconds from the video's first frame

    def video(self) -> Video:
        """Its video, which must still have this frame."""
        video = read_video(self.video_path)
        if not video.has_frame(self.time):
            raise UnreadableVideo(f"{printable(self.video_path)}: it has no frame at {self.time / 1000:.3f} s")
        return video

    def digest(self) -> bytes:
        """A hash that tells it from any other frame, whatever the video is called. Nothing is decoded."""
        video = self.video()
        return hashlib.sha256(video.hashes[video.group_of(self.time)] + f"{self.time} {video.turn}".encode()).digest()


def frame_names(video: str, times: Iterable[int]) -> list[str]:
    """The names of the frames at `times` (milliseconds), from a video's name; or their paths, from its path."""
    return [f"{video}@{time // 1000:05d}.{time % 1000:03d}.jpg" for time in times]


def as_frame(image: object) -> Frame | None:
    """The frame that a path stands for. None for any other image, such as a frame that was written to a file."""
    if not isinstance(image, str | os.PathLike):
        return None
    video, _, ending = os.fsdecode(image).rpartition("@")
    found = FRAME_ENDING.fullmatch(ending)
    if not (found and video.lower().endswith(VIDEO_EXTENSIONS)) or os.path.lexists(image):
        return None
    return Frame(absolute(video), int(found[1] + found[2]))


def file_of(path: str) -> str:
    """The file that holds an image: its own, or its video."""
    frame = as_frame(path)
    return frame.video_path if frame else path
