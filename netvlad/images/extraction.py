"""Decode the frames that threads ask for, in any order, with little more work than one pass over the video.

A frame can be reached only from the keyframe before it. So a decoder starts there, and on its way takes every frame of
that group which is expected to be asked for. Frames become JPEGs in a scratch file, since most are read again: for a
map's photo, or in the next epoch.
"""

import io
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from netvlad import signals
from netvlad.guard import PICTURE_MARK
from netvlad.images.frames import Frame, as_frame
from netvlad.images.video import Video, open_container, timestamp, video_stream
from netvlad.scratch import ScratchFile
from netvlad.work import CORES

DECODER_THREADS = min(CORES, 4)  # each holds a few whole frames, and more gain little on a group of 30
DECODERS = min(max(CORES // 2, 2), 8)  # groups that are decoded at once
JPEG_QUALITY = 95  # well above that of any camera's video
RECENT_FRAMES = 1024  # more than loading ever runs ahead of a network
DISK_SHARE = 0.25  # of what is free, for one scratch file


def frame_jpeg(frame: Frame) -> bytes:
    """A frame, upright and at its full size, as the content of a JPEG file."""
    return _extractor(os.getpid()).jpeg(frame)


def expect_frames(images: Iterable[object], keep: bool = False) -> None:
    """Say which images will be read. With `keep` they will be read again and again, so all stay that the disk holds."""
    if frames := [frame for frame in map(as_frame, images) if frame]:
        _extractor(os.getpid()).expect(frames, keep)


@cache
def _extractor(process: int) -> "Extractor":
    """A forked process must not use its parent's files and threads."""
    return Extractor()


class Decoder:
    """An open video, somewhere on its way through one group."""

    def __init__(self, video: Video) -> None:
        self.video = video
        self.container: Any = None
        self.pending: set[int] = set()  # the times that `frames` has yet to give
        self.frames: Iterator[tuple[int, bytes]] = iter(())

    def start(self, group: int, times: set[int]) -> None:
        """Make `frames` give the time and the JPEG of each of these frames of a group, but for damaged ones."""
        self.pending = times
        self.frames = self._frames(group)

    def _frames(self, group: int) -> Iterator[tuple[int, bytes]]:
        try:
            for frame in self._decode(self._packets_from(group)):
                if (time := self.video.time_of(frame.pts)) in self.pending:
                    self.pending.remove(time)
                    yield time, self._jpeg(frame)
        except Exception:
            self.pending = set()
            raise
        self.pending = set()

    def _open(self) -> Any:
        self.container = open_container(self.video.path)
        stream = video_stream(self.container)
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", DECODER_THREADS
        return stream

    def _packets_from(self, group: int) -> Iterator[Any]:
        """From the group's keyframe on. Seeking is inexact in some formats, so it may take an earlier aim."""
        stream = video_stream(self.container) if self.container else self._open()
        keyframe = self.video.keyframes[group]

        def is_too_early(packet: Any) -> bool:
            return not packet.is_keyframe or timestamp(packet) is None or timestamp(packet) < keyframe

        for aim in self.video.keyframes[group::-1][:3].tolist():
            self.container.seek(aim, stream=stream)
            packets = dropwhile(is_too_early, self.container.demux(stream))
            first = next(packets, None)
            if first is not None and timestamp(first) == keyframe:
                return chain([first], packets)
        stream = self._open()
        return dropwhile(is_too_early, self.container.demux(stream))

    def _decode(self, packets: Iterator[Any]) -> Iterator[Any]:
        """The pending frames, and the others that they are predicted from."""
        from av import InvalidDataError

        codec = video_stream(self.container).codec_context
        unsent = set(self.pending)
        for packet in packets:
            if not packet.size or timestamp(packet) is None:
                continue
            signals.check()
            packet.pts = timestamp(packet)
            time = self.video.time_of(packet.pts)
            codec.skip_frame = "DEFAULT" if time in unsent else "NONREF"
            with suppress(InvalidDataError):  # the frames after a damaged one may be whole
                yield from codec.decode(packet)
            unsent.discard(time)
            if not unsent:
                break
        with suppress(InvalidDataError):
            yield from codec.decode(None)  # those that the decoder still holds

    def _jpeg(self, frame: Any) -> bytes:
        width, height = self.video.stored_size
        image = frame.to_image(width=width, height=height)
        if self.video.turn is not None:
            image = image.transpose(self.video.turn)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=JPEG_QUALITY, comment=PICTURE_MARK)
        return buffer.getvalue()


Key = tuple[Video, int]  # a frame, by its time


class RecentFrames:
    """JPEGs in two scratch files. When the newer is full, the older is dropped."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir())
        self.files: list[tuple[ScratchFile, dict[Key, tuple[int, int]]]] = []  # each with its frames' offsets and sizes
        self.end = 0  # of the newer file
        self.keeps_all = False

    def __contains__(self, key: Key) -> bool:
        return any(key in spans for _, spans in self.files)

    def __getitem__(self, key: Key) -> bytes:
        file, (offset, size) = next((file, spans[key]) for file, spans in self.files if key in spans)
        content = np.empty(size, np.uint8)
        file.read_into(content, offset)
        return content.tobytes()

    def __setitem__(self, key: Key, jpeg: bytes) -> None:
        if not self.files or self._is_full():
            if len(self.files) == 2:
                self.files.pop(0)[0].close()
            self.files.append((ScratchFile(self.folder), {}))
            self.end = 0
        file, spans = self.files[-1]
        file.write(self.end, np.frombuffer(jpeg, np.uint8))
        spans[key] = self.end, len(jpeg)
        self.end += len(jpeg)

    def _is_full(self) -> bool:
        has_enough = len(self.files[-1][1]) >= RECENT_FRAMES and not self.keeps_all
        return has_enough or self.end > DISK_SHARE * shutil.disk_usage(self.folder).free


class Extractor:
    """The decoders and the recent frames of one process. Any thread may call it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards all of the below
        self.expected: defaultdict[str, set[int]] = defaultdict(set)  # times, by the video's path
        self.recent = RecentFrames()
        self.busy: set[tuple[Video, int]] = set()  # the groups that are being decoded
        self.idle: list[Decoder] = []  # the last used last

    def expect(self, frames: Iterable[Frame], keep: bool) -> None:
        with self.changed:
            self.recent.keeps_all |= keep
            for frame in frames:
                self.expected[frame.video_path].add(frame.time)

    def jpeg(self, frame: Frame) -> bytes:
        video = frame.video()
        key, group = (video, frame.time), video.group_of(frame.time)

        def can_go_on() -> bool:
            return key in self.recent or ((video, group) not in self.busy and len(self.busy) < DECODERS)

        with self.changed:
            self.changed.wait_for(can_go_on)
            if key in self.recent:
                return self.recent[key]
            decoder = self._decoder_for(video, group, frame.time)
            self.busy.add((video, group))
        try:
            for time, jpeg in decoder.frames:
                with self.changed:
                    self.recent[video, time] = jpeg
                    self.changed.notify_all()
                if time == frame.time:
                    return jpeg
            raise OSError("the video is damaged here")
        finally:
            with self.changed:
                self.busy.remove((video, group))
                self.idle = [*self.idle, decoder][-DECODERS:]
                self.changed.notify_all()

    def _decoder_for(self, video: Video, group: int, time: int) -> Decoder:
        """One that is on its way to this frame, or else one that is sent there."""
        for decoder in self.idle:
            if decoder.video is video and time in decoder.pending:
                self.idle.remove(decoder)
                return decoder
        finished = [decoder for decoder in self.idle if decoder.video is video and not decoder.pending]
        decoder = finished[0] if finished else Decoder(video)
        if finished:
            self.idle.remove(decoder)
        expected = self.expected[video.path].intersection(video.times_in(group).tolist())
        decoder.start(group, {time, *(other for other in expected if (video, other) not in self.recent)})
        return decoder
