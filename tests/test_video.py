"""Videos as images: which frame a name stands for, in any format, order and thread."""

import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from filming import NOON, av, film, number_of, numbered
from PIL import Image

from netvlad import InputError
from netvlad.images import extraction
from netvlad.images.batches import load_windows
from netvlad.images.decode import UnreadableImage, decode
from netvlad.images.find import find_images
from netvlad.images.frames import as_frame, frame_names
from netvlad.images.sizing import Sizing
from netvlad.images.survey import digest, digests, header_size
from netvlad.images.video import read_video
from netvlad.places.inputs import as_list
from netvlad.work import in_threads

WHOLE = Sizing(10**6, enlarge=False)
FORMATS = [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4"), ("b.avi", "mjpeg")]


def shown(path):
    return number_of(decode(path, WHOLE))


def all_frames(video):
    return frame_names(video, read_video(video).times.tolist())


@pytest.fixture(autouse=True)
def _no_frames_kept():
    extraction._extractor.cache_clear()


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_a_name_gives_its_frame_in_any_order_and_thread(name, codec):
    frames = all_frames(film(name, numbered(70), codec=codec, group=12))
    assert frames == sorted(frames) and frames[25].endswith(f"{name}@00002.500.jpg")
    order = random.Random(0).sample(range(70), 70)
    assert [shown(frames[number]) for number in order[:25]] == order[:25]
    extraction.expect_frames(frames)
    assert list(in_threads(shown, [frames[number] for number in order], workers=8)) == order


def test_frames_are_taken_by_their_own_times():
    times = [*range(0, 2000, 40), *range(2000, 4000, 500), 7300, 7400, 8100]
    frames = as_list(film("a.mp4", numbered(len(times)), times=times))
    assert [as_frame(frame).time for frame in frames] == [0, 1000, 2000, 3000, 7300, 8100]
    assert [times[shown(frame)] for frame in frames] == [0, 1000, 2000, 3000, 7300, 8100]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_upright(quarters, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    video = film(
        "a.mp4", [stored], prepare=lambda _, stream: stream.set_display_rotation(90 * quarters, hflip=mirrored)
    )
    expected = np.rot90(stored, quarters)[:, :: -1 if mirrored else 1]
    (frame,) = as_list(video)
    assert header_size(frame) == expected.shape[1::-1]
    assert np.abs(decode(frame, WHOLE).astype(int) - expected).mean() < 2


def test_pixels_become_square_and_keep_their_colours():
    def as_hd(_, stream):
        stream.codec_context.sample_aspect_ratio, stream.codec_context.colorspace = 2, 1  # BT.709

    video = film("a.mp4", [np.full((32, 32, 3), (30, 200, 60), np.uint8)], prepare=as_hd)
    with av.open(video) as container:
        y, u, v = (bytes(plane)[0] for plane in next(container.decode(video=0)).planes)
    y, u, v = (y - 16) * 255 / 219, (u - 128) * 255 / 224, (v - 128) * 255 / 224
    pixels = decode(as_list(video)[0], WHOLE)
    assert pixels.shape == (32, 64, 3)
    np.testing.assert_allclose(pixels[16, 32], [y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], atol=5)


def test_reading_in_order_seeks_once_a_group_and_later_reads_decode_nothing():
    frames = all_frames(film("a.mp4", numbered(200), group=50))[::7]
    with mock.patch.object(extraction.Decoder, "start", autospec=True, side_effect=extraction.Decoder.start) as start:
        windows = load_windows(shown, frames, Sizing(10**6), overlap=False, label="")
        assert [number for window in windows for number in window] == list(range(0, 200, 7))
        assert list(map(shown, reversed(frames))) == list(range(196, -1, -7))
    assert start.call_count == 4


def test_only_recent_frames_are_kept_unless_all_are_needed_again(monkeypatch):
    monkeypatch.setattr(extraction, "RECENT_FRAMES", 5)
    frames = all_frames(film("a.mp4", numbered(40), group=1000))
    for keep, most in (False, 10), (True, 40):
        extraction._extractor.cache_clear()
        extraction.expect_frames(frames, keep)
        assert list(map(shown, frames)) == list(range(40))
        assert sum(len(spans) for _, spans in extraction._extractor(extraction.os.getpid()).recent.files) == most
        assert shown(frames[3]) == 3


def test_a_frame_is_known_by_its_content():
    first = all_frames(film("a.mp4", numbered(30)))
    Path("copy.mp4").write_bytes(Path("a.mp4").read_bytes())
    before = digests(first)
    assert len(set(before.tolist())) == 30 and digest("copy.mp4@00001.000.jpg") == digest(first[10])
    film("a.mp4", numbered(90)[[0, *range(61, 90)]])  # it even starts alike
    assert not set(before.tolist()) & set(digests(first).tolist())
    assert shown(first[10]) == 70
    with pytest.raises(UnreadableImage, match=r"no frame at 1\.234 s"):
        header_size("a.mp4@00001.234.jpg")


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_a_cut_off_video_gives_what_it_has_and_says_so(name, codec, caplog):
    video = film(name, numbered(120), codec=codec, **({"movflags": "faststart"} if "mp4" in name else {}))
    assert len(as_list(video)) == 12 and "cut off" not in caplog.text
    content = Path(video).read_bytes()
    Path(video).write_bytes(content[: len(content) * 8 // 10 + 1])
    assert 5 <= len(as_list(video)) < 12 and f"{name} is cut off" in caplog.text
    frames = all_frames(video)
    extraction.expect_frames(frames)
    *numbers, last = map(shown, frames)
    assert numbers == [as_frame(frame).time // 100 for frame in frames[:-1]] and last > numbers[-1]


def test_what_is_no_video_is_named():
    Path("notes.mp4").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nwhole.ts\n#EXT-X-ENDLIST\n")
    Path("empty.mov").touch()
    film("whole.ts", numbered(5))
    Path("no-index.mp4").write_bytes(Path(film("a.mp4", numbered(50))).read_bytes()[:1500])
    reasons = {"notes.mp4": "not a video", "empty.mov": "not a video", "no-index.mp4": "cut off", "gone.avi": "No such"}
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{name}: {reason}"):
            as_list(name)


def test_the_missing_extra_is_named():
    video = film("a.mp4", numbered(2))
    with mock.patch.dict(sys.modules, av=None), pytest.raises(InputError, match=r"PyAV.*pip install '.\[video\]'"):
        as_list(video)


def test_a_folder_gives_its_videos_only_if_it_has_no_photos(caplog):
    for name in ("clip10.MP4", "clip2.MP4"):
        film(f"trip/{name}", numbered(15))
    assert [Path(frame).name for frame in as_list("trip")] == [
        f"clip{clip}.MP4@0000{second}.000.jpg" for clip in (2, 10) for second in (0, 1)
    ]
    Image.new("RGB", (8, 8)).save("trip/photo.jpg")
    assert list(find_images(["trip"])) == ["photo.jpg"] and "2 videos are left out" in caplog.text


@pytest.mark.parametrize(
    ("tags", "start"),
    [
        ({}, NOON),
        ({"com.android.version": "14"}, NOON - 3),
        ({"com.apple.quicktime.creationdate": "2024-05-31T13:00:00+0200"}, NOON - 3600),
        ({"creation_time": "1970-01-01T00:00:05Z"}, np.nan),
    ],
)
def test_a_video_starts_when_its_camera_says(tags, start):
    prepare = lambda container, _: container.metadata.update(tags)  # noqa: E731
    video = film("a.mp4", numbered(30), start=NOON, prepare=prepare, movflags="use_metadata_tags")
    np.testing.assert_equal(read_video(video).start, start)
