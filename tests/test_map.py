import errno
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import command, ok, refused
from PIL import Image
from test_places import geotag

import netvlad
from netvlad.retrieval import matching, store


def search(*arguments):
    return [json.loads(line)["matches"] for line in ok("search", *arguments, "--json").out.splitlines()]


@pytest.fixture
def album(photos):
    """One photo of each of eight places."""
    Path("album").mkdir()
    for place, photo in enumerate(photos[:16:2]):
        shutil.copy(photo, f"album/{place}.jpg")
    return Path("album")


@pytest.mark.parametrize("kind", ["netvlad", "sift-bow", "sift-vlad"])
def test_a_map_answers_alone_and_verifies_any_method(model_files, album, kind):
    Image.open(album / "3.jpg").rotate(8, Image.Resampling.BICUBIC).crop((20, 15, 240, 180)).save("query.jpg")
    ok("index", shutil.copy(model_files[kind], "model"), album, "-o", "map")
    shutil.rmtree(album)
    Path("model").unlink()
    Path("map").rename("moved")
    ((first, second, *rest),) = search("moved", "query.jpg", "-k", 50, "--verify", "--picture", "matches.png")
    assert first["name"] == "3.jpg" and first["inliers"] > max(30, 2 * second["inliers"]) and len(rest) <= 6
    assert (np.asarray(Image.open("matches.png")) == (0, 255, 0)).all(2).sum() > 2000


def test_reranking_counts_the_backbones_own_inliers(model_files, album):
    ok("index", model_files["netvlad"], album, "-o", "map")
    ((first, second, third),) = search("map", album / "2.jpg", "--rerank", 2, "-k", 3)
    assert first["name"] == "2.jpg" and first["inliers"] > second["inliers"] and "inliers" not in third


@pytest.mark.parametrize("kind", ["netvlad", "sift-bow"])
def test_adding_in_steps_and_twice_equals_adding_once(model_files, album, revisits, kind):
    files = sorted(album.iterdir())
    for part in (files[:3], files[2:], files):
        added = ok("index", model_files[kind], *part, "-o", "steps").out
    assert "Added 0 of 8" in added
    ok("index", model_files[kind], album, "-o", "once")
    for stepped, once in zip(search("steps", *revisits[:3]), search("once", *revisits[:3]), strict=True):
        assert [m["score"] for m in stepped] == pytest.approx([m["score"] for m in once], abs=5e-3)


def test_images_are_known_by_content_not_name(model_files, photos):
    stored = netvlad.Map("map", netvlad.load(model_files["sift-bow"]))
    assert stored.add([photos[0], photos[2], photos[0]], names=["a", "a", "b"]) == 2


def test_two_images_never_share_a_name(model_files, photos, album):
    for folder, photo in (("day", photos[20]), ("night", photos[22])):
        Path(folder).mkdir()
        shutil.copy(photo, f"{folder}/3.jpg")
    for folder in ("day", "night", "night", "album"):
        ok("index", model_files["netvlad"], folder, "-o", "map")
    found = [matches[0]["name"] for matches in search("map", "day", "night", "album/3.jpg")]
    assert found == ["3.jpg", "night/3.jpg", "album/3.jpg"]
    stored = netvlad.Map("map")
    stored.add(Image.open(photos[24]), names=["3.jpg"])
    assert stored.search(photos[24])[0][0].name == "3.jpg#10"


@pytest.mark.parametrize("opened", [str, Image.open])
@pytest.mark.parametrize("at_once", [1, 7])
def test_a_repeated_frame_keeps_the_rows_in_step_with_the_frames(model_files, photos, opened, at_once):
    frames = [opened(photos[place]) for place in (0, 2, 2, 2, 4, 0, 6)]
    stored = netvlad.Map("map", netvlad.load(model_files["netvlad"]))
    assert sum(stored.add(frames[start : start + at_once]) for start in range(0, 7, at_once)) == 4
    again = netvlad.Map("map")
    assert [matches[0].row for matches in again.search(frames)] == [0, 1, 1, 1, 4, 0, 6]
    assert {match.row for match in again.search(frames[0], skip_recent=2)[0]} == {0, 1, 4}
    assert again.search(again.photo(4))[0][0].row == 4


def test_a_job_that_is_run_again_shifts_no_row(model_files, photos):
    for count in (3, 5):
        stored = netvlad.Map("map", netvlad.load(model_files["netvlad"]))
        for photo in photos[:count]:
            stored.add(photo)
    stored.add(photos[4], positions=[{"x": 0, "y": 0}])
    stored.add(photos[:7])
    assert [matches[0].row for matches in stored.search(photos[:7])] == list(range(7))


def test_an_open_map_sees_another_writers_images_and_positions(model_files, photos):
    reader = netvlad.Map("map", netvlad.load(model_files["netvlad"]))
    reader.add(photos[0])
    assert len(reader.search(photos[2])[0]) == 1
    for east in (5, 6):
        netvlad.Map("map").add([photos[0], photos[2]], positions=[{"Lat": 1, "lng": "2"}, {"x": east, "y": 0}])
        found = [matches[0].position for matches in reader.search([photos[0], photos[2]])]
        assert found == [{"latitude": 1, "longitude": 2}, {"x": east, "y": 0}] and len(reader) == 2


@pytest.mark.parametrize(
    "position", [(1, 2), {"lat": 1}, {"x": 1, "y": None}, {"lat": 100, "lon": 0}, {"x": 1, "y": 2, "floor": 3}, {}]
)
def test_a_position_that_would_be_lost_is_refused(model_files, photos, position):
    with pytest.raises(netvlad.InputError, match="position"):
        netvlad.Map("map", netvlad.load(model_files["netvlad"])).add(photos[0], positions=[position])


def test_positions_come_from_names_exif_or_a_table(model_files, photos, album):
    geotag("gps.jpg", 48.5, -2.25, source=photos[20])
    named = shutil.copy(photos[22], "@500000@0@31@N@.jpg")
    Path("t.csv").write_text("path,x,y,z\nalbum/1.jpg,4,5,6\n")
    ok("index", model_files["sift-bow"], "gps.jpg", named, album, "-o", "map", "--positions", "t.csv")
    assert [
        matches[0].get("position") for matches in search("map", "gps.jpg", named, "album/1.jpg", "album/2.jpg")
    ] == [
        pytest.approx({"latitude": 48.5, "longitude": -2.25}),
        pytest.approx({"latitude": 0, "longitude": 3, "x": 500000, "y": 0}),
        {"x": 4, "y": 5, "z": 6},
        None,
    ]


@pytest.mark.parametrize("kind", ["sift-bow", "sift-vlad"])
def test_an_image_with_no_features_matches_nothing(model_files, album, kind):
    Image.new("RGB", (200, 200)).save(album / "blank.jpg")
    ok("index", model_files[kind], album, "-o", "map")
    blank, other = search("map", album / "blank.jpg", album / "0.jpg", "-k", 20, "--verify")
    assert blank == [] and "blank.jpg" not in [match["name"] for match in other]
    assert "no local features" in refused("fit", kind, album / "blank.jpg", "-o", "model")


@pytest.mark.parametrize("kind", ["netvlad", "sift-bow"])
def test_loop_closure_skips_recent_frames(model_files, photos, kind):
    stored = netvlad.Map("map", netvlad.load(model_files[kind]))
    for number, frame in enumerate(map(Image.open, photos[:8])):
        assert all(match.row < number - 3 for match in stored.search(frame, skip_recent=3)[0])
        stored.add(frame)
    assert stored.search(photos[1], skip_recent=3)[0][0].name == "1"


def test_unknown_places(model_files, album, photos):
    model = netvlad.load(model_files["netvlad"])
    netvlad.Map("map", model).add(sorted(album.iterdir()))
    assert "unknown place" in ok("search", "map", photos[25]).out
    assert [len(matches) for matches in search("map", photos[0], photos[25], "--known-only")] == [1, 0]


def test_compress_is_accepted_at_any_size_and_keeps_no_photos(model_files, photos):
    ok("index", model_files["netvlad"], *photos[:3], "-o", "map", "--compress")
    ((best,),) = search("map", photos[1], "-k", 1)
    assert best["name"] == Path(photos[1]).name and best["score"] == pytest.approx(1, abs=1e-3)
    assert "keeps no photo" in refused("search", "map", photos[1], "--verify")


def test_wrong_and_damaged_maps_get_a_message(model_files, album):
    ok("index", model_files["netvlad"], album, "-o", "map", "--no-photos")
    assert "another model" in refused("index", model_files["sift-bow"], album, "-o", "map")
    assert "not a map" in refused("index", model_files["sift-bow"], album, "-o", album)
    assert "no map" in refused("search", "absent", album)
    segment = Path("map/segments/000000.safetensors")
    content = segment.read_bytes()
    for spoiled in (content[:-9], content[:20_000] + b"spoiled" + content[20_007:]):
        segment.write_bytes(spoiled)
        assert "damaged" in refused("search", "map", album)
    Path("map/manifest.json").write_text("{")
    assert "damaged" in refused("search", "map", album)


def test_a_full_disk_leaves_the_old_map_whole(model_files, album, photos, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ok("index", model_files["sift-bow"], album, "-o", "map")
    with monkeypatch.context() as patch:
        patch.setattr(store, "write_json", full)
        assert "No space" in refused("index", model_files["sift-bow"], *photos[20:], "-o", "map")
    assert len(netvlad.Map("map")) == 8 and search("map", album / "4.jpg")[0][0]["name"] == "4.jpg"
    assert "holds 18" in ok("index", model_files["sift-bow"], *photos[20:], "-o", "map").out


def test_two_writers_lose_nothing(model_files, photos):
    writers = [
        subprocess.Popen(command("index", model_files["sift-bow"], *part, "-o", "map"))
        for part in (photos[:20], photos[10:])
    ]
    assert [writer.wait(120) for writer in writers] == [0, 0] and len(netvlad.Map("map")) == 30


def test_pairs(model_files, photos, monkeypatch):
    monkeypatch.setattr(matching, "HELD_IMAGES", 6)
    for place, turn in np.ndindex(2, 3):
        Image.open(photos[10 * place]).rotate(5 * turn, Image.Resampling.BICUBIC).save(f"{place}-{turn}.jpg")
    assert "15 possible, 15 tried." in ok("pairs", model_files["sift-bow"], ".", "-o", "pairs.txt").out
    printed = ok("pairs", model_files["netvlad"], ".", "-o", "pairs.txt", "--verify").out
    assert "6 verified" in printed and "2 connected components, of 3, 3" in printed
    assert all(line[0] == line[8] for line in Path("pairs.txt").read_text().splitlines())
    shutil.copy(photos[0], "a b.jpg")
    assert "a b.jpg" in refused("pairs", model_files["netvlad"], ".", "-o", "pairs.txt")


def test_fit_from_the_command_line(photos):
    assert "2,000 words" in ok("fit", "sift-bow", *photos, "-o", "model", "--words", 2000).out
    assert "--overwrite" in refused("fit", "sift-bow", *photos, "-o", "model")
    assert "too few" in refused("fit", "sift-bow", photos[0], "-o", "other", "--words", 100_000)
    assert "sift-vlad" in refused("fit", "orb-bow", photos[0], "-o", "other")
