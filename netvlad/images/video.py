"""What a video file holds: the times of its frames, its keyframes, its orientation and its clock.

Times are whole milliseconds from the first frame, as the file stamps them, so a variable frame rate needs no care.
"""

import hashlib
import math
import threading
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from netvlad.errors import InputError, import_extra
from netvlad.images.find import printable
from netvlad.images.sizing import MAX_PIXELS, Size

# FFmpeg goes by content, and would follow a playlist that is named .mp4 to other files or to the network.
OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv", "protocol_whitelist": "file"}
MISSING_SECONDS = 0.5  # a video that ends this long before its header says was cut off
TRANSPORT_PACKETS = 188, 192  # bytes; a .ts or .mts file is made of these, and has no header that gives its length
FIRST_YEAR = 1990  # a clock that was never set says 1904 or 1970
TO_UPRIGHT = {  # by a, b, c and d of the display matrix, which takes (x, y) to (ax + cy, bx + dy)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}
_READING: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # so that many threads read a video once


class UnreadableVideo(InputError):
    """The message is the video's path and the reason."""


@dataclass(frozen=True, eq=False)
class Video:
    """A keyframe and the frames up to the next one are a group. Decoding can start only at a keyframe."""

    path: str
    times: np.ndarray  # (frames,) rising
    keyframes: np.ndarray  # (groups,) their timestamps, in ticks
    hashes: list[bytes]  # of the video up to the end of each group
    first_tick: int
    tick: Fraction  # in seconds
    stored_size: Size  # with square pixels, before the `turn`
    size: Size  # upright
    turn: Image.Transpose | None
    start: float  # seconds since 1970 by the camera's clock, or NaN
    is_cut_off: bool

    @property
    def seconds(self) -> float:
        """From the first frame to the last."""
        return int(self.times[-1]) / 1000

    def time_of(self, timestamp: int) -> int:
        """A timestamp in ticks as one of `times`."""
        return int(_milliseconds(timestamp - self.first_tick, self.tick))

    def has_frame(self, time: int) -> bool:
        return time <= self.times[-1] and self.times[self.times.searchsorted(np.int32(time))] == time

    def group_of(self, time: int) -> int:
        """The group in which decoding must start to reach this frame."""
        return int(self.keyframe_times.searchsorted(time, "right")) - 1

    def times_in(self, group: int) -> np.ndarray:
        """The times of a group's frames."""
        start, *stop = self.times.searchsorted(self.keyframe_times[group : group + 2].astype(np.int32))
        return self.times[start : stop[0] if stop else None]

    @cached_property
    def keyframe_times(self) -> np.ndarray:
        return _milliseconds(self.keyframes - self.first_tick, self.tick)


def _pyav() -> Any:
    return import_extra("av", "video", "PyAV, to read video")


def open_container(path: str) -> Any:
    """PyAV's container for a video file."""
    return _pyav().open(path, container_options=OPTIONS)


def video_stream(container: Any) -> Any:
    """The stream that a player would show, or None. A sound file's cover picture is none."""
    stream = container.streams.best("video")
    return None if stream is None or stream.disposition & stream.disposition.attached_pic else stream


def timestamp(packet: Any) -> int | None:
    """When a packet's frame is shown, in ticks. AVI stores only when it is decoded."""
    return packet.dts if packet.pts is None else packet.pts


def read_video(path: str) -> Video:
    """Read through the file at an absolute `path`, decoding only its first frame. That is done once while it stays."""
    av = _pyav()
    try:
        status = Path(path).stat()
        if not Path(path).is_file():  # reading a pipe might never end
            raise OSError("not a regular file")
        with _READING[path]:
            return _read_video(path, status.st_size, status.st_mtime_ns)
    except (av.FFmpegError, OSError) as error:
        reason = _why_no_video(path) if isinstance(error, av.FFmpegError) else error.strerror or error
        raise UnreadableVideo(f"{printable(path)}: {reason}") from error


def _why_no_video(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            is_mp4 = file.read(8)[4:] == b"ftyp"
    except OSError as error:
        return str(error.strerror)
    if is_mp4:
        return "cut off or damaged: it lacks the index that a camera writes last. A repair tool may rebuild it"
    return "not a video"


@cache
def _read_video(path: str, file_bytes: int, modified: int) -> Video:
    with open_container(path) as container:
        stream = video_stream(container)
        if stream is None:
            raise OSError("not a video: it has no pictures")
        if stream.codec_context is None:
            raise OSError("FFmpeg has no decoder for this video")
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise OSError(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
        packets = _Packets(container, stream)
        if packets.first_frame is None or not packets.shown:
            raise OSError("no frame of this video can be decoded")
        first_tick = min(packets.shown)
        times = np.unique(_milliseconds(np.array(packets.shown) - first_tick, stream.time_base)).astype(np.int32)
        is_cut_off = packets.ends_early or _is_shorter_than_stated(container, stream, packets, file_bytes)
        width = round(packets.first_frame.width * (stream.sample_aspect_ratio or 1))
        height = packets.first_frame.height
        turn = _turn(packets.first_frame)
        is_on_its_side = turn is not None and Image.new("1", (2, 1)).transpose(turn).width == 1
        return Video(
            path=path,
            times=times,
            keyframes=np.array(packets.keyframes),
            hashes=packets.hashes,
            first_tick=first_tick,
            tick=stream.time_base,
            stored_size=(width, height),
            size=(height, width) if is_on_its_side else (width, height),
            turn=turn,
            start=_start(container.metadata, _stated_seconds(container, stream) or int(times[-1]) / 1000),
            is_cut_off=is_cut_off,
        )


class _Packets:
    """One pass over a stream's packets, each of which holds one frame."""

    def __init__(self, container: Any, stream: Any) -> None:
        from av import FFmpegError

        self.shown, self.keyframes = array("q"), array("q")  # timestamps, in the order of the file
        self.hashes: list[bytes] = []
        self.first_frame: Any = None
        self.end = 0  # the timestamp at which the last frame ends
        self.ends_early = False
        self._hash = hashlib.sha256()
        try:
            for packet in container.demux(stream):
                if packet.is_keyframe and self.keyframes and (timestamp(packet) or 0) <= self.keyframes[-1]:
                    self.ends_early = True  # the clock starts again, as in files that were joined byte for byte
                    break
                self._add(packet)
        except FFmpegError:
            self.ends_early = True
        self.hashes.append(self._hash.digest())

    def _add(self, packet: Any) -> None:
        stamp = timestamp(packet)
        if packet.size:
            self.ends_early = packet.is_corrupt  # as the last packet is when only part of it was written
        if not (self.keyframes or packet.is_keyframe):  # a stream may start in the middle of a group
            return
        if self.first_frame is None:
            self.first_frame = next(iter(packet.decode()), None)
        if not packet.size or stamp is None or packet.is_corrupt:
            return
        if packet.is_keyframe:
            if self.keyframes:
                self.hashes.append(self._hash.digest())
            self.keyframes.append(stamp)
        self._hash.update(packet)
        if not packet.is_discard and stamp >= self.keyframes[0]:  # trimming on a phone only marks frames as discarded
            self.shown.append(stamp)
            self.end = max(self.end, stamp + (packet.duration or 0))


def _milliseconds(ticks: Any, tick: Fraction) -> Any:
    """Rounded down, exactly, for a number or an array."""
    return ticks * (1000 * tick.numerator) // tick.denominator


def _stated_seconds(container: Any, stream: Any) -> float:
    """The length that the file's header gives, or 0."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if stated := stream.metadata.get("DURATION"):  # Matroska's, as 01:02:03.456
        return sum(float(part) * 60**place for place, part in enumerate(reversed(stated.split(":"))))
    return (container.duration or 0) / 1e6


def _is_shorter_than_stated(container: Any, stream: Any, packets: _Packets, file_bytes: int) -> bool:
    if container.format.name == "mpegts":
        return all(file_bytes % size for size in TRANSPORT_PACKETS)
    if container.format.name == "avi":  # it counts ticks as frames
        return stream.frames * stream.time_base > packets.end * stream.time_base + MISSING_SECONDS
    return _stated_seconds(container, stream) > packets.end * stream.time_base + MISSING_SECONDS


def _turn(frame: Any) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return TO_UPRIGHT.get((a, b, c, d))


def _start(metadata: Mapping[str, str], seconds: float) -> float:
    """When the recording began, in seconds since 1970, or NaN. A time with no zone is taken as UTC."""
    apples = metadata.get("com.apple.quicktime.creationdate")  # this one survives exporting
    texts = (apples or metadata.get("creation_time", "")).split(";")  # FFmpeg joins a tag that stands twice
    try:
        created = datetime.fromisoformat(texts[0])
    except ValueError:
        return math.nan
    if created.year < FIRST_YEAR:
        return math.nan
    stamp = created.replace(tzinfo=created.tzinfo or UTC).timestamp()
    is_android = any(key.startswith("com.android.") for key in metadata)  # it stamps a file as it closes it
    return stamp - seconds if is_android else stamp
