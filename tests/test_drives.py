"""Drives as users give them: to a map, a localiser, a loop closer, `search` and `eval`."""

import gc
import json
from pathlib import Path

import gpxpy
import numpy as np
import pytest
from conftest import metrics, ok, refused
from PIL import Image
from routes import views, wall

import netvlad
from netvlad.retrieval.sequence import MODES

PLACES = 40
WALL, OTHER_WALL = wall(0, PLACES), wall(1, PLACES)
DEGREES = 1e-4  # of latitude from one place to the next
# It stops, passes a tunnel, and changes speed.
DRIVE = np.array([2, 3, 4, 5, 6, 6, 6, 6, 7, 8, 9, 10, 11, 12, 13, 15, 17, 19, 21, 23, 23.5, 24, 24.5, 25])
TUNNEL = [11, 12]


def save(pictures, folder):
    Path(folder).mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(Path(folder, f"{number}.png"))
    return folder


def drive():
    frames = views(WALL, DRIVE, seed=1)
    return [0 * frame if number in TUNNEL else frame for number, frame in enumerate(frames)]


@pytest.fixture(scope="module")
def models():
    options = {"images": views(WALL, range(0, PLACES, 2)), "pixels": 96 * 128, "device": "cpu"}
    return {kind: netvlad.fit(kind, **options) for kind in ("sift-bow", "sift-vlad")}


@pytest.fixture(scope="module")
def located(models, tmp_path_factory):
    """A map with positions, whose images were added in no order."""
    places = netvlad.Map(tmp_path_factory.mktemp("located") / "map", models["sift-vlad"])
    order = np.random.default_rng(0).permutation(PLACES)
    positions = [{"latitude": 50 + place * DEGREES, "longitude": 8} for place in order]
    places.add(views(WALL, order), list(map(str, order)), positions)
    return places


def check_drive(names, known):
    assert np.abs(np.array(names, float) - DRIVE).max() <= 1.5
    assert not np.array(known)[TUNNEL].any()
    assert np.delete(known, TUNNEL)[2:].all()


@pytest.mark.parametrize("mode", MODES)
def test_bags_of_words_follow_a_map_with_no_positions(models, mode):
    places = netvlad.Map("map", models["sift-bow"])
    places.add(views(WALL, range(PLACES)))
    best = [matches[0] for matches in places.search(drive(), sequence=mode)]
    check_drive([match.name for match in best], [match.known for match in best])
    assert best[TUNNEL[0]].score is None
    with pytest.raises(netvlad.InputError, match="online"):
        places.search(drive(), sequence="both")


def test_the_command_prints_the_drive_and_writes_it_with_a_break_at_the_tunnel(located):
    search = ["search", located.store.folder, save(drive(), "drive"), "--json"]
    lines = list(map(json.loads, ok(*search, "--sequence", "-o", "drive.gpx").out.splitlines()))
    assert [line["query"] for line in lines] == [f"{number}.png" for number in range(len(DRIVE))]
    check_drive([line["matches"][0]["name"] for line in lines], [line["position"] is not None for line in lines])
    before, after = gpxpy.parse(Path("drive.gpx").read_text()).tracks[0].segments
    latitudes = [point.latitude for point in before.points + after.points]
    np.testing.assert_allclose(latitudes, 50 + np.delete(DRIVE, TUNNEL) * DEGREES, rtol=0, atol=1.1 * DEGREES)

    ok(*search, "--sequence", "--online", "-o", "drive.geojson")
    shapes = [feature["geometry"] for feature in json.loads(Path("drive.geojson").read_text())["features"]]
    assert [shape["type"] for shape in shapes].count("LineString") == 2
    assert shapes[-1]["coordinates"] == pytest.approx([8, 50 + 25 * DEGREES], abs=1.1 * DEGREES)
    assert ".geojson" in refused(*search, "--sequence", "-o", "drive.kml")


def test_a_drive_keeps_to_the_images_that_may_be_searched(located):
    frames = drive()[:14]
    near = located.search(frames, k=50, near=(50, 8, 95), sequence="online")
    assert {int(match.name) for matches in near for match in matches} == set(range(9))
    early = located.search(frames, k=50, skip_recent=15, sequence="offline")
    assert max(match.row for matches in early for match in matches) == PLACES - 16


def test_a_localiser_answers_as_an_online_search_does(located):
    localiser, frames = netvlad.Localiser(located.store.folder), drive()[:14]
    for frame, expected in zip(frames, located.search(frames, sequence="online"), strict=True):
        matches = localiser.locate(frame)
        assert matches[0].name == expected[0].name
        assert matches[0].confidence == pytest.approx(expected[0].confidence, abs=1e-3)
        assert (matches.position is None) == (expected.position is None)
    localiser.reset()
    assert localiser.locate(frames[TUNNEL[0]]) == []
    with pytest.raises(netvlad.InputError, match="one frame"):
        localiser.locate(frames)


def test_a_localiser_follows_a_map_that_changes(models):
    places = netvlad.Map("map", models["sift-bow"])
    localiser, frames = netvlad.Localiser(places), views(WALL, range(PLACES), seed=1)
    assert localiser.locate(frames[0]) == []
    for first in (0, 20):
        added = range(first, first + 20)
        places.add(views(WALL, added), positions=[{"x": 5 * place, "y": 0} for place in added])
        assert [localiser.locate(frames[place])[0].row for place in added[5:9]] == list(added[5:9])
    places.remove(["0", "1", "2"])
    assert [localiser.locate(frames[place]).position["x"] for place in (29, 30)] == [145, 150]


def test_loops_close_on_every_later_lap_and_nowhere_else(models):
    closer = netvlad.LoopCloser(models["sift-vlad"], skip_recent=5)
    first_lap = [*[0] * 8, *range(1, 12), *[12] * 12, *np.arange(12.2, 15, 0.2), *range(15, PLACES)]
    assert closer.add(views(WALL, first_lap)) == []
    assert closer.add(np.zeros((3, 96, 128, 3), np.uint8)) == []
    stored, walked = len(closer.map), [*first_lap, *[np.nan] * 3]
    assert stored <= len(set(first_lap))
    for seed, lap in enumerate([np.arange(17.2, 32), np.arange(32, 17, -1.0)], 1):
        loops = [loop for frame in views(WALL, lap, seed) for loop in closer.add(frame)]
        walked += list(lap)
        assert len(loops) >= 0.8 * len(lap)
        assert all(abs(walked[loop.frame] - walked[loop.earlier]) <= 1.5 for loop in loops)
    assert len(closer.map) <= stored + 6
    assert closer.add(views(OTHER_WALL, range(12))) == []


def test_a_stored_map_closes_loops_with_an_earlier_walk(models):
    frames = save(views(WALL, range(25)), "walk")
    assert netvlad.LoopCloser(netvlad.Map("map", models["sift-bow"])).add(frames) == []
    loops = netvlad.LoopCloser("map").add(frames)
    assert [(loop.frame, loop.earlier) for loop in loops] == [(25 + place, place) for place in range(2, 25)]
    assert loops[-1].name.endswith("24.png")


def test_a_loop_closer_with_no_map_leaves_nothing_behind(models):
    models["sift-bow"].save("model.safetensors")
    closer = netvlad.LoopCloser("model.safetensors")
    closer.add(views(WALL, [0]))
    folder = Path(closer.map.store.folder)
    assert folder.exists()
    del closer
    gc.collect()
    assert not folder.exists()
    with pytest.raises(netvlad.InputError, match="skip_recent"):
        netvlad.LoopCloser(models["sift-bow"], skip_recent=-1)


@pytest.mark.parametrize("mode", MODES)
def test_eval_adds_a_row_that_crosses_a_tunnel(models, mode):
    frames = [0 * frame if 10 <= place < 14 else frame for place, frame in enumerate(views(WALL, range(20), seed=1))]
    route = [f"data.database={save(views(WALL, range(20)), 'day')}", f"data.queries={save(frames, 'night')}"]
    models["sift-vlad"].save("model.safetensors")
    ok("eval", "model=model.safetensors", "data=route", *route, "baselines=[]", f"sequence={mode}", "output_dir=out")
    recalls = {name: method["recall"]["1"] for name, method in metrics()["methods"].items()}
    assert recalls["sift-vlad"] == 80
    assert recalls["sift-vlad+sequence"] == 100


def test_eval_says_that_names_which_sort_by_position_are_no_drive(models, street):
    places = netvlad.read("folders", root=street)
    outcome = netvlad.evaluate(models["sift-bow"], places, baselines=[], sequence="online")["sift-bow+sequence"]
    assert any("sort by position" in caveat for caveat in outcome.split.caveats)


def test_eval_tells_the_filter_nothing_of_where_the_queries_are(models):
    paths = sorted(Path(save(views(WALL, [*range(20), *range(4, 14)]), "all")).iterdir(), key=lambda p: int(p.stem))

    def ranked(query_places, **rules):
        positions = np.outer([*range(20), *query_places], [10, 0])
        places = netvlad.Places(paths, positions, is_query=np.arange(30) >= 20, **rules)
        return netvlad.evaluate(models["sift-bow"], places, baselines=[], sequence="offline")["sift-bow+sequence"]

    honest, scrambled = ranked(range(4, 14)), ranked(range(19, 9, -1))
    assert honest.ranking.ids[:, 0].tolist() == list(range(4, 14))
    np.testing.assert_array_equal(honest.ranking.ids, scrambled.ranking.ids)
    own_visit = ranked(range(4, 14), visits=[0] * 10 + [1] * 20, other_visits_only=True)
    assert own_visit.ranking.ids.max() == 9
