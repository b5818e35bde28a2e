"""Videos and GPX tracks for tests."""

from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netvlad.images.frames import as_frame

av = pytest.importorskip("av", reason="needs the extra `video`")

NOON = datetime(2024, 5, 31, 12, tzinfo=UTC).timestamp()
METRE = 1 / 111_229  # in degrees of latitude, at 50 north
BITS = 10


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def numbered(count):
    """Pictures (48, 160, 3) that show their number as black and white bars."""
    bits = (np.arange(count)[:, None] >> np.arange(BITS)) & 1
    return np.broadcast_to((255 * bits).astype(np.uint8).repeat(16, 1)[:, None, :, None], (count, 48, 160, 3))


def number_of(pixels):
    bars = np.asarray(pixels)[24, 8::16, 0] > 127
    return int((bars << np.arange(BITS)).sum())


def film(path, pictures, rate=10, times=None, start=None, codec="libx264", group=25, prepare=None, **options):
    """`pictures` are arrays or paths. `times` are milliseconds, and `start` the creation time in seconds since 1970."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        if start:
            container.metadata["creation_time"] = iso(start)
        settings = {"crf": "18", "sc_threshold": "0", "preset": "veryfast"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate, settings)
        encoder = stream.codec_context
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.gop_size, encoder.max_b_frames = group, 0 if codec == "mjpeg" else 2
        if times is not None:
            encoder.time_base = Fraction(1, 1000)
        for number, picture in enumerate(pictures):
            pixels = np.asarray(Image.open(picture)) if isinstance(picture, str) else np.ascontiguousarray(picture)
            if not number:
                encoder.height, encoder.width = pixels.shape[:2]
                if prepare:
                    prepare(container, stream)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(Path(path).absolute())


def northwards(seconds, speed=10, start=NOON):
    """Time, latitude and longitude of a drive from 50 N, 8 E, at each of `seconds`."""
    return [(start + second, 50 + speed * second * METRE, 8) for second in seconds]


def write_gpx(path, *tracks, stamp=iso):
    """Each track is a list of segments, and each segment a list of time, latitude and longitude."""

    def segment(points):
        rows = (f'<trkpt lat="{lat}" lon="{lon}"><time>{stamp(time)}</time></trkpt>' for time, lat, lon in points)
        return f"<trkseg>{''.join(rows)}</trkseg>"

    body = "".join(f"<trk><name>Große Runde</name>{''.join(map(segment, track))}</trk>" for track in tracks)
    Path(path).write_text(f'<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1">{body}</gpx>', "utf-8")
    return str(path)


def seconds(frames):
    return [as_frame(frame).time / 1000 for frame in frames]


def metres_north(frames):
    return [position and (position["latitude"] - 50) / METRE for position in frames.values()]
