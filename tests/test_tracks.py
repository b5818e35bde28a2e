"""Tracks: the positions of frames and photos, and the commands and readers that use them."""

import json
import shutil
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from unittest import mock

import gpxpy
import numpy as np
import pytest
from conftest import TINY, metrics, ok, refused
from filming import METRE, NOON, film, iso, northwards, numbered, write_gpx
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

import netvlad
from netvlad import InputError
from netvlad.images.find import images_in
from netvlad.images.frames import as_frame
from netvlad.places.footage import Footage, video_frames
from netvlad.places.geotagging import capture_times, given_positions
from netvlad.places.inputs import as_list, with_positions
from netvlad.places.locate import positions_of

MODEL = Path(__file__).parent / "stored/2/cnn.safetensors"


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """Forty seconds at five frames a second, from noon, and with no date."""
    folder = tmp_path_factory.mktemp("films")
    return [film(folder / f"{start}.mp4", numbered(200), rate=5, start=start) for start in (NOON, None)]


@pytest.fixture
def drive(films):
    return shutil.copy(films[0], "drive.mp4")


@pytest.fixture
def undated(films):
    return shutil.copy(films[1], "undated.mp4")


def seconds(frames):
    return [as_frame(frame).time / 1000 for frame in frames]


def metres_north(frames):
    return [position and (position["latitude"] - 50) / METRE for position in frames.values()]


def assert_drives_north(frames, speed=10, since=0):
    np.testing.assert_allclose(metres_north(frames), speed * (np.array(seconds(frames)) + since), atol=0.02)


def test_frames_are_taken_by_distance_and_face_the_way_of_travel(drive):
    write_gpx("drive.gpx", [northwards(range(-30, 90))])
    frames = video_frames(drive, every="10m")
    assert seconds(frames) == list(range(40))
    assert_drives_north(frames)
    assert {position["heading"] for position in frames.values()} == {0}
    assert seconds(video_frames(drive))[:3] == [0, 0.6, 1.2] and as_list(drive) == list(video_frames(drive))
    assert seconds(video_frames(drive, every="15s")) == [0, 15, 30]
    assert with_positions(drive, None) == (list(video_frames(drive)), list(video_frames(drive).values()))


def test_a_standstill_gives_no_frames_however_the_fix_wanders(drive):
    along = np.interp(range(41), [0, 10, 30, 40], [0, 100, 100, 200])
    along[11:30] += np.random.default_rng(0).uniform(-0.7, 0.7, 19)
    write_gpx("drive.gpx", [[(NOON + second, 50 + metres * METRE, 8) for second, metres in enumerate(along)]])
    assert not [time for time in seconds(video_frames(drive)) if 10.5 < time < 30]
    assert ["heading" in position for position in video_frames(drive, every="20s").values()] == [True, False]


def test_nothing_is_placed_in_a_gap_or_beyond_the_track(drive, caplog):
    write_gpx("drive.gpx", [northwards(range(25, 36))], [northwards(range(5)), northwards(range(7, 11))])
    frames = video_frames(drive, every="10m")
    lost = [time for time, position in zip(seconds(frames), frames.values(), strict=True) if not position]
    assert lost == [*range(11, 25), *range(36, 40)] and "18 of 40 frames have no position" in caplog.text
    assert_drives_north({path: position for path, position in frames.items() if position})


def test_of_two_recordings_of_one_time_only_one_counts(drive):
    other = [(time + 0.5, latitude, 8.001) for time, latitude, _ in northwards(range(5, 20))]
    write_gpx("drive.gpx", [northwards(range(41))], [other])
    assert {position["longitude"] for position in video_frames(drive).values()} == {8}


def test_a_track_crosses_the_antimeridian(drive):
    east = [179.9995 + 1e-4 * second for second in range(0, 41, 4)]
    write_gpx("drive.gpx", [[(NOON + 4 * step, -17, (lon + 180) % 360 - 180) for step, lon in enumerate(east)]])
    positions = list(video_frames(drive, every="1s").values())
    longitudes = np.array([position["longitude"] for position in positions])
    np.testing.assert_allclose(longitudes % 360, 179.9995 + 1e-4 * np.arange(40), atol=1e-9)
    assert np.abs(longitudes).max() <= 180 and all(abs(position["heading"] - 90) < 0.01 for position in positions)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("zone", [timezone(timedelta(hours=5, minutes=30)), None])
def test_gpx_is_read_in_any_zone_and_encoding(drive, zone, encoding):
    def stamp(time):
        return datetime.fromtimestamp(time, zone or UTC).replace(tzinfo=zone).isoformat()

    file = Path(write_gpx("drive.gpx", [northwards(range(41))], stamp=stamp))
    file.write_text(file.read_text("utf-8"), encoding)
    assert_drives_north(video_frames(drive))


@pytest.mark.parametrize(
    ("header", "stamp"),
    [
        ("time", iso),
        ("timestamp (ms)", lambda time: int(1000 * time)),
        ("seconds", lambda time: time - NOON),
        ("time", lambda time: iso(time)[11:19]),
        ("time", lambda time: f"00:{time - NOON:04.1f}"),
        ("time(millisecond)", lambda time: 1000 * (time - NOON)),
        ("date,time", lambda time: f"31.05.2024,{iso(time)[11:19]}"),
        ("video,path,t", lambda time: f"x,drive.mp4,{time - NOON}"),
    ],
)
def test_a_table_is_a_track(drive, header, stamp):
    rows = [f"{stamp(time)},{latitude},{longitude}" for time, latitude, longitude in northwards(range(41))]
    Path("gps.csv").write_text("\n".join([f"{header},lat,lon", *reversed(rows)]))
    assert_drives_north(video_frames(drive, "gps.csv"))


def test_times_of_day_run_on_past_midnight():
    start = NOON + 12 * 3600 - 10
    rows = [f"{iso(time)[11:19]},{lat},{lon}" for time, lat, lon in northwards(range(-30, 60), start=start)]
    Path("late.csv").write_text("\n".join(["time,lat,lon", *rows]))
    assert_drives_north(video_frames(film("late.mp4", numbered(30), rate=1, start=start)))


def test_a_date_with_the_day_first_is_read_or_named():
    start = datetime(2024, 3, 5, 12, tzinfo=UTC).timestamp()
    video = film("a.mp4", numbered(10), rate=1, start=start)
    fixes = northwards(range(11), start=start)
    rows = "".join(f"05.03.2024 {iso(time)[11:19]},{lat},{lon}\n" for time, lat, lon in fixes)
    Path("a.csv").write_text(f"time,lat,lon\n{rows}")
    assert_drives_north(video_frames(video))
    Path("a.csv").write_text(f"time,lat,lon\n{rows.replace('05.03.', '05/03/')}")
    with pytest.raises(InputError, match=r"2024-05-03.*day first, write them as 2024-03-05"):
        video_frames(video)


def test_milliseconds_do_not_pass_for_seconds(drive):
    rows = "".join(f"{100 * step},{50 + step * METRE},8\n" for step in range(400))
    Path("drive.csv").write_text(f"time,lat,lon\n{rows}")
    with pytest.raises(InputError, match=r"milliseconds.*time \(ms\)"):
        video_frames(drive)
    Path("drive.csv").write_text(f"time (ms),lat,lon\n{rows}")
    assert_drives_north(video_frames(drive))


def test_a_table_in_metres_gives_its_own_headings(undated):
    Path("undated.csv").write_text("time;x;y;heading\n" + "".join(f"{t};{2 * t};0;{t - 11}\n" for t in range(0, 41, 2)))
    positions = list(video_frames(undated, every="1s").values())
    assert positions[10:12] == [{"x": 20, "y": 0, "z": 0, "heading": 359}, {"x": 22, "y": 0, "z": 0, "heading": 0}]


def test_a_track_of_another_time_is_refused_with_both_spans(drive, caplog):
    write_gpx("drive.gpx", [northwards(range(-60, 100), start=NOON - 7200)])
    spans = "2024-05-31 12:00:00 to 2024-05-31 12:00:39 UTC.*2024-05-31 09:59:00 to 2024-05-31 10:01:39 UTC"
    with pytest.raises(InputError, match=f"drive.mp4.*{spans}.* -7200 as --clock-offset"):
        video_frames(drive)
    assert_drives_north(video_frames(drive, clock_offset=-7200))
    assert seconds(as_list(drive)) == list(range(40))  # as a search takes it
    assert "without a track" in caplog.text


def test_a_video_that_is_dated_at_its_end_or_not_at_all(drive, undated):
    write_gpx("same.gpx", [northwards(range(41), start=NOON - 39.8)])
    for video in (drive, undated):
        assert_drives_north(video_frames(video, "same.gpx"))
    write_gpx("long.gpx", [northwards(range(300))])
    with pytest.raises(InputError, match=r"does not say when.*40 s.*299 s.*--clock-offset"):
        video_frames(undated, "long.gpx")
    assert_drives_north(video_frames(undated, "long.gpx", clock_offset=100), since=100)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gpx", '<gpx><trk><trkseg><trkpt lat="1" lon="2"/></trkseg></trk></gpx>', "no track points with times"),
        ("a.gpx", '<gpx><trk><trkseg><trkpt lat="1" lon', "Cannot read a.gpx as GPX"),
        ("a.gpx", "", "a.gpx"),
        ("a.csv", "lat,lon\n1,2\n", "no time column"),
        ("a.csv", "time,lat,lon\n0,1,2\n0,1,3\n", "fewer than two"),
        ("a.csv", "time,lat,lon\n" + "5/31/2024 12:00,1,2\n5/31/2024 12:01,1,3\n" * 3, "lack their seconds"),
        ("a.csv", "time (s),lat,lon\n1717156800000,1,2\n1717156801000,1,3\n", "Check the unit"),
        ("a.csv", "file,time,lat,lon\nb.mp4,0,1,2\nb.mp4,1,1,3\n", "no row for .*drive.mp4"),
    ],
)
def test_a_file_that_is_no_track_says_why(drive, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        video_frames(drive, name)


def photo(name, time="", zone="", gps=None):
    exif = Image.Exif()
    exif.get_ifd(IFD.Exif).update({Base.DateTimeOriginal: time, Base.SubsecTimeOriginal: "50"} if time else {})
    exif.get_ifd(IFD.Exif).update({Base.OffsetTimeOriginal: zone} if zone else {})
    exif.get_ifd(IFD.GPSInfo).update(gps or {})
    Image.new("RGB", (32, 32)).save(name, exif=exif)
    return str(Path(name).absolute())


def test_a_track_places_photos_that_have_only_a_time(drive):
    track = write_gpx("walk.gpx", [northwards(range(60))])
    own = {GPS.GPSLatitude: (1, 0, 0), GPS.GPSLongitude: (2, 0, 0), GPS.GPSImgDirection: 45}
    zoned, local = photo("a.jpg", "2024:05:31 14:00:10", "+02:00"), photo("b.jpg", "2024:05:31 14:00:20")
    found = given_positions(Footage(track), [zoned, photo("c.jpg", "2024:05:31 12:00:30", gps=own), photo("d.jpg")])
    assert found == [
        {"latitude": pytest.approx(50 + 105 * METRE, abs=1e-9), "longitude": 8},
        {"latitude": 1, "longitude": 2, "heading": 45},
        None,
    ]
    with pytest.raises(InputError, match=r"photos were taken from 2024-05-31 14:00:20.*-7200"):
        given_positions(Footage(track), [local])
    (found,) = given_positions(Footage(track, clock_offset=-7200), [local])
    assert found["latitude"] == pytest.approx(50 + 205 * METRE, abs=1e-9)
    np.testing.assert_equal(
        capture_times([zoned, "d.jpg", f"{drive}@00002.400.jpg"]), NOON + np.array([10.5, np.nan, 2.4])
    )


def test_headings_come_from_names_and_tables():
    assert positions_of(["@5@6@@@@@@@-90@@@@@@.jpg", "@5@6@.jpg"]) == [
        {"x": 5, "y": 6, "heading": 270},
        {"x": 5, "y": 6},
    ]
    Path("t.csv").write_text("path,x,y,bearing\na.jpg,1,2,NE\nb.jpg,3,4,\n")
    found = given_positions(Footage("t.csv"), [photo("a.jpg"), photo("b.jpg")])
    assert [position.get("heading") for position in found] == [45, None]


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
    with mock.patch("netvlad.fitting.fit_for", return_value=netvlad.load(MODEL)) as fit_for:
        with mock.patch("netvlad.cli.index._check_room", side_effect=InputError("stopped")):
            refused("index", *photos[:3], "-o", "map")
        assert "Added 3 of 3" in ok("index", *photos[:3], "-o", "map").out
        assert "Added 27 of 30" in ok("index", Path(photos[0]).parent, "-o", "map").out
        ok("pairs", *photos[:3], "-o", "pairs.txt")
        assert [call.args[:2] for call in fit_for.call_args_list] == [("map", photos[:3]), ("pairs", photos[:3])]
        assert netvlad.Map("map").fingerprint == netvlad.load(MODEL).fingerprint
        Path("model.pt").write_text("weights")
        for mistake in ("modle.safetensors", "model.safetensor", "model.pt", "map"):
            assert mistake in refused("index", mistake, *photos[:3], "--skip-damaged", "-o", "other")
        assert "no images" in refused("index", MODEL, "-o", "other")
        assert fit_for.call_count == 2
