"""The commands and readers that take videos and tracks."""

import json
import shutil
from pathlib import Path
from unittest import mock

import gpxpy
import numpy as np
import pytest
from conftest import TINY, metrics, ok, refused
from filming import METRE, NOON, film, metres_north, northwards, numbered, seconds, write_gpx
from PIL import Image

import netvlad
from netvlad import InputError
from netvlad.images.find import images_in

MODEL = Path(__file__).parent / "stored/2/cnn.safetensors"


def small(pictures):
    return [np.asarray(Image.open(path).resize((128, 96))) for path in pictures]


def street_video(name, pictures, start=NOON):
    """A picture a second, 30 m apart, with its track."""
    video = film(name, small(pictures), rate=1, start=start)
    write_gpx(Path(name).with_suffix(".gpx"), [northwards(range(len(pictures)), 30, start)])
    return video


def test_a_drive_is_indexed_once_and_found_again(photos):
    street_video("day.mp4", photos[:15]), street_video("back.mkv", photos[14::-1])
    netvlad.fit("sift-vlad", "day.mp4", words=8, device="cpu").save("m.safetensors")
    Path("day.gpx").rename("gps.gpx"), Path("back.gpx").unlink()
    index = ["index", "m.safetensors", "day.mp4", "--positions", "gps.gpx", "-o", "map"]
    assert "Added 15 of 15" in ok(*index).out and "Added 0 of 15" in ok(*index).out
    lines = [json.loads(line) for line in ok("search", "map", "back.mkv", "--json").out.splitlines()]
    assert [line["query"] for line in lines] == [f"back.mkv@{second:05d}.000.jpg" for second in range(15)]
    north = metres_north({line["query"]: line["matches"][0]["position"] for line in lines})
    np.testing.assert_allclose(north, 30 * np.arange(15)[::-1], atol=0.02)
    stored = netvlad.Map("map", device="cpu")
    assert [found[0].name for found in stored.search("back.mkv")] == [line["matches"][0]["name"] for line in lines]
    assert stored.add("day.mp4") == 0


def test_python_adds_a_video_with_its_track(photos):
    video, north = street_video("day.mp4", photos[:4]), [0, 30, 60, 90]
    stored = netvlad.Map("map", netvlad.load(MODEL))
    assert stored.add(Path(video)) == 4
    np.testing.assert_allclose(metres_north({image.name: image.position for image in stored}), north, atol=0.02)
    slower = write_gpx("slower.gpx", [northwards(range(4), 15)])
    assert stored.add(video, positions=slower) == 0
    np.testing.assert_allclose(metres_north(dict(enumerate(image.position for image in stored)))[3], 45, atol=0.02)
    with pytest.raises(InputError, match="given as paths"):
        stored.add(Image.open(photos[0]), positions=slower)


def test_a_searched_video_becomes_a_track_with_its_times(photos):
    video = street_video("day.mp4", photos)
    netvlad.Map("map", netvlad.fit("sift-vlad", video, words=8, device="cpu")).add(video)
    film("drive.mp4", np.repeat(small(photos[:12]), 2, axis=0), rate=2, start=NOON + 3600)
    search = ["search", "map", "drive.mp4", "--sequence", "--json", "-o", "drive.gpx", "--clock-offset", 60]
    first, again = (ok(*search).out for _ in range(2))
    assert first == again  # the estimate, which now lies beside the video, is not taken for its track
    lines = [json.loads(line) for line in first.splitlines()]
    assert seconds(line["query"] for line in lines) == list(range(12))
    points = [point for point, *_ in gpxpy.parse(Path("drive.gpx").read_text()).walk()]
    assert len(points) >= 10
    for point in points:
        time = point.time.timestamp() - NOON - 3660
        assert [time] == seconds([point.name]) and (point.latitude - 50) / METRE == pytest.approx(30 * time, abs=1)
    found = netvlad.Map("map", device="cpu").search("drive.mp4", sequence="offline")
    assert [matches[0].name for matches in found] == [line["matches"][0]["name"] for line in lines]
    assert len(ok("search", "map", "drive.mp4", "--every", "4s", "--json").out.splitlines()) == 3
    assert "no drive file that netvlad wrote" in refused("search", "map", "day.mp4", "-o", "day.gpx")


def test_embed_fit_and_pairs_take_a_video(photos):
    video = street_video("day.mp4", photos[:6])
    ok("embed", MODEL, video, "-o", "out.npz", "--every", "2s")
    with np.load("out.npz") as file:
        assert file["names"].tolist() == [f"day.mp4@0000{second}.000.jpg" for second in (0, 2, 4)]
        np.testing.assert_allclose(file["embeddings"], netvlad.load(MODEL).embed(video)[::2], atol=0.02)
    ok("fit", "sift-vlad", video, "--words", 4, "-o", "m.safetensors")
    for _ in range(2):
        assert "6 frames to pairs-frames" in ok("pairs", "m.safetensors", video, "-k", 2, "-o", "pairs.txt").out
    assert set(Path("pairs.txt").read_text().split()) == {file.name for file in Path("pairs-frames").iterdir()}
    assert Image.open("pairs-frames/day.mp4@00003.000.jpg").size == (128, 96)
    Image.new("RGB", (8, 8)).save("pairs-frames/day.mp4@00003.000.jpg")
    assert "no picture file that netvlad wrote" in refused("pairs", MODEL, video, "-o", "pairs.txt")


def test_commands_name_what_is_wrong_with_videos(drive, undated, photos):
    Path("notes.mp4").write_text("no video")
    assert "notes.mp4: not a video" in refused("index", MODEL, drive, "notes.mp4", "-o", "map")
    assert "notes.mp4: not a video" in refused("embed", MODEL, "notes.mp4", "--skip-damaged", "-o", "out.npz")
    ok("embed", MODEL, drive, "notes.mp4", "--every", "20s", "--skip-damaged", "-o", "out.npz")
    assert np.load("out.npz")["skipped"].tolist() == ["notes.mp4"]
    assert "has none" in refused("index", MODEL, drive, "--every", "5m", "-o", "map")
    assert "such as 2s or 10m" in refused("index", MODEL, drive, "--every", "5", "-o", "map")
    assert "none among the images" in refused("index", MODEL, photos[0], "--every", "5s", "-o", "map")
    assert not Path("map").exists()


def test_videos_with_tracks_train_and_evaluate(street):
    pictures = images_in(street / "images/train/database")[::2]
    street_video("drives/monday.mp4", pictures), street_video("drives/friday.mp4", pictures[:-1], NOON + 86_400)
    film("drives/no-track.mp4", numbered(2))
    places = netvlad.read("videos", root="drives")
    assert np.bincount(places.visits).tolist() == [39, 40] and not places.headings.any()
    ok("train", "data=videos", "data.root=drives", *TINY, "trainer.max_epochs=1", "output_dir=out")
    assert metrics()["methods"]["netvlad"]["recall"]["1"] == 100
    shutil.copy("drives/monday.mp4", "drives/copy.mp4"), shutil.copy("drives/monday.gpx", "drives/copy.gpx")
    with pytest.raises(InputError, match="are the same video"):
        netvlad.read("videos", root="drives")


def test_a_route_of_videos_goes_by_tracks_or_else_by_order(photos, revisits):
    street_video("r/database/a.mp4", photos[:15]), street_video("r/queries/b.mp4", revisits[:9])
    videos = {"database": "r/database/a.mp4", "queries": "r/queries/b.mp4"}
    for places in (netvlad.read("route", **videos), netvlad.read("videos", root="r")):
        assert places.unit == "m" and places.is_query.tolist() == [False] * 15 + [True] * 9
    Path("r/queries/b.gpx").unlink()
    with pytest.raises(InputError, match=r"15 frames .* 9.*pair_by=order"):
        netvlad.read("route", **videos)
    places = netvlad.read("route", **videos, pair_by="order", every="2s")
    assert places.unit == "frames" and places.positions[:, 0].tolist() == [*range(8), *range(5)]


def test_index_and_pairs_need_no_model(photos):
    fit_for = mock.Mock(return_value=netvlad.load(MODEL))
    with mock.patch("netvlad.fitting.fit_for", fit_for), mock.patch("netvlad.retrieval.own_model.fit_for", fit_for):
        with mock.patch("netvlad.cli.index._check_room", side_effect=InputError("stopped")):
            refused("index", *photos[:3], "-o", "map")
        assert "Added 3 of 3" in ok("index", *photos[:3], "-o", "map").out
        assert "Added 2 of 5" in ok("index", *photos[:5], "-o", "map").out
        ok("pairs", *photos[:3], "-o", "pairs.txt")
        assert [call.args[:2] for call in fit_for.call_args_list] == [("map", photos[:3]), ("pairs", photos[:3])]
        assert netvlad.Map("map").fingerprint == netvlad.load(MODEL).fingerprint
        Path("model.pt").write_text("weights")
        for mistake in ("modle.safetensors", "model.safetensor", "model.pt", "map"):
            assert mistake in refused("index", mistake, *photos[:3], "--skip-damaged", "-o", "other")
        assert "no images" in refused("index", MODEL, "-o", "other")
        assert fit_for.call_count == 2
