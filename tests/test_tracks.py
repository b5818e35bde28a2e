"""Tracks: the positions of frames and photos."""

from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from filming import METRE, NOON, film, iso, metres_north, northwards, numbered, seconds, write_gpx
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from netvlad import InputError
from netvlad.places.footage import Footage, video_frames
from netvlad.places.geotagging import capture_times, given_positions
from netvlad.places.inputs import as_list, with_positions
from netvlad.places.locate import positions_of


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
