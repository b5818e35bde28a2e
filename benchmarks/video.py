"""Indexing a 1080p video: `video.py MODEL [speed] [memory]`. It needs the `ffmpeg` program, with libx264.

`speed` compares it with extracting a frame a second by ffmpeg and indexing the folder. `memory` reads the peak for
videos of two lengths.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SCRATCH, command, show
from photos import crops, mosaics

RATE = 30
CLIP_FRAMES = 307  # a prime, so that repeats of the clip give other frames each second, and seldom a keyframe
SECONDS = 120
MINUTES = 20, 40  # both fill every buffer: a map commits 1,024 images at a time
ROUNDS = 2


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)], check=True)


def dash_cam_clip():
    """A pan over photos as a dash cam stores it: H.264 at 16 Mbit/s, a keyframe each second, and no B-frames."""
    (sheet,) = mosaics(crops(64, 640, 480), 1)
    pan = f"format=yuv420p,loop={CLIP_FRAMES}:1,setpts=N/{RATE}/TB,crop=1920:1080:6*n:2*n,noise=alls=4:allf=t"
    encoding = "-c:v", "libx264", "-preset", "superfast", "-b:v", "16M", "-g", RATE, "-bf", 0
    ffmpeg("-framerate", RATE, "-i", sheet, "-vf", pan, "-frames:v", CLIP_FRAMES, *encoding, SCRATCH / "clip.mp4")
    return SCRATCH / "clip.mp4"


def repeated(clip, seconds, slowed=1):
    video = SCRATCH / f"{seconds}.mp4"
    ffmpeg("-stream_loop", -1, "-i", clip, "-frames:v", seconds * RATE // slowed, "-c", "copy", SCRATCH / "loop.mp4")
    ffmpeg("-itsscale", slowed, "-i", SCRATCH / "loop.mp4", "-c", "copy", video)
    (SCRATCH / "loop.mp4").unlink()
    return video


def index(model, source, images):
    finished = command("index", model, source, "-o", tempfile.mkdtemp(dir=SCRATCH))
    assert finished.output.startswith(f"Added {images:,} of"), finished.output
    return finished


def extract_and_index(model, video):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH))
    ffmpeg("-i", video, "-vf", "fps=1", "-q:v", 2, folder / "%05d.jpg")
    index(model, folder, SECONDS)


def clocks():
    """Wall seconds, and the CPU seconds of the processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])


def speed(model, clip):
    video = repeated(clip, SECONDS)
    ways = {
        "ffmpeg, then index the folder": lambda: extract_and_index(model, video),
        "index the video": lambda: index(model, video, SECONDS),
    }
    best = dict.fromkeys(ways, np.inf)
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = clocks()
            way()
            best[name] = np.minimum(best[name], clocks() - start)
    show([f"{SECONDS} s of 1080p", "seconds", "CPU seconds"], [[name, *times] for name, times in best.items()])


def memory(model, clip):
    """The clip is slowed to a frame a second, which saves decoding the frames that are not taken."""
    peaks = [index(model, repeated(clip, 60 * minutes, slowed=RATE), 60 * minutes).megabytes for minutes in MINUTES]
    show(["minutes of 1080p", "peak MB"], zip(MINUTES, peaks, strict=True))


if __name__ == "__main__":
    model_file, *parts = sys.argv[1:]
    short_clip = dash_cam_clip()
    for part in parts or ["speed", "memory"]:
        {"speed": speed, "memory": memory}[part](model_file, short_clip)
