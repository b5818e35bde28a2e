"""The data of training by place: GSV-Cities, cutting into places, holding out and mixing."""

import csv
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, folders, metrics, ok, refused
from scipy.spatial.distance import cdist, pdist

import netvlad
from netvlad import InputError, Places
from netvlad.config import with_defaults
from netvlad.options import checked
from netvlad.places import holding_out, splitting
from netvlad.places.place_set import cut_into_places
from netvlad.places.splitting import with_splits
from netvlad.training import place_batches, splits
from netvlad.training.building import Objects
from netvlad.training.settings import TrainingSettings

SETTINGS = checked(TrainingSettings, with_defaults("train", {"recipe": "places", "output_dir": "out"})[0])
HEADER = "place_id,year,month,northdeg,city_id,lat,lon,panoid\n"


def split(places, *also, **objects):
    return splits.read_splits(SETTINGS, Objects(places, also=dict(zip("abc", also, strict=False)), **objects))


def names(count, prefix=""):
    return [f"/{prefix}{row}.jpg" for row in range(count)]


def road(count, each, spacing, prefix="", **columns):
    east = np.repeat(np.arange(count) * spacing + 1.0, each)
    return Places(names(len(east), prefix), np.column_stack([east, 0 * east]), **columns)


def on_a_meridian(count, metres, prefix, start=51.0, **columns):
    """Labelled places of three images."""
    labels = np.repeat(np.arange(count), 3)
    degrees = np.column_stack([start + labels * metres / 111_250, 0 * labels])
    return Places(names(len(labels), prefix), labels=labels, geographic=degrees, **columns)


@pytest.fixture
def gsv(street):
    """Two cities whose place ids are the same, with each trap of the format."""
    places = netvlad.read("folders", root=street)
    places = places[places.splits == "train"]
    Path("gsv/Dataframes").mkdir(parents=True)
    for row, (path, east) in enumerate(zip(places.paths, places.positions[:, 0], strict=True)):
        place, is_paris = divmod(round((east - places.positions[:, 0].min()) / 60), 2)
        city, city_id, extension = ("Paris", "PRS", "JPG") if is_paris else ("London", "London", "jpg")
        table, latitude = Path(f"gsv/Dataframes/{city}.csv"), 51 - 3 * is_paris + place / 512
        line = f"{place},2015,5,{4 * row},{city_id},{latitude}0,-0.00001,_a-{row}_b\n"
        table.write_text((table.read_text() if table.exists() else HEADER) + line)
        name = f"{city_id}_{place:07d}_2015_05_{4 * row:03d}_{latitude}_-1e-05__a-{row}_b.{extension}"
        Path("gsv/Images", city).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"gsv/Images/{city}/{name}")
    return ["data=gsv_cities", "data.root=gsv"]


def test_gsv_cities_is_read_and_its_faults_are_named(gsv):
    places = netvlad.read("gsv_cities", root="gsv")
    assert len(places) == 160 and len(set(places.labels)) == 40 and all(map(os.path.isfile, places.paths))
    assert set(netvlad.read("gsv_cities", root="gsv", cities=["Paris"]).geographic[:, 0].round()) == {48}
    assert "Ready to use." in ok("check", *gsv, "output_dir=checked").out
    assert "Choose from: London, Paris" in refused("check", *gsv, "data.cities=[Rome]")
    assert "must hold Dataframes" in refused("check", gsv[0], "data.root=gsv/Images")
    Path(places.paths[0]).unlink()
    with pytest.raises(InputError, match=r"(?s)1 of the 160 .*skip_missing.*London_0000000_2015_05"):
        netvlad.read("gsv_cities", root="gsv")
    assert len(netvlad.read("gsv_cities", root="gsv", skip_missing=True)) == 159
    for text, message in ((HEADER + "1,2015\n", "line 2 of"), ("place_id\n", "no column year")):
        Path("gsv/Dataframes/Paris.csv").write_text(text)
        with pytest.raises(InputError, match=message):
            netvlad.read("gsv_cities", root="gsv")


def test_a_mixed_run_records_every_source_and_eval_finds_its_test_split(gsv, street, monkeypatch):
    monkeypatch.setattr(place_batches, "MIN_EPOCH_STEPS", 1)
    for place, path in enumerate(sorted((street / "images/val/database").iterdir())):
        Path(f"albums/{place // 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"albums/{place // 2}/{place}.jpg")
    tiny = [option for option in TINY if "batch_queries" not in option]
    mixed = [*gsv, *tiny, "+data@also.albums=places", "also.albums.root=albums", "recipe.epochs=1", "output_dir=out"]
    assert "Add recipe=places" in refused("train", *mixed)
    assert f"{28 + (place + 1) // 2} places" in ok("train", *mixed, "recipe=places").err
    with Path("out/split-also.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {(row["source"], row["split"]) for row in rows} == {("also.albums", "train")}
    assert {row["path"] for row in rows} == {str(path.absolute()) for path in Path("albums").glob("*/*")}
    ok("eval", "model=out/model.safetensors", *gsv, "baselines=[]", "output_dir=again")
    assert metrics("again")["methods"]["netvlad"]["recall"] == metrics()["methods"]["netvlad"]["recall"]
    assert metrics("again")["protocol"]["split"] == "test"


def test_cells_are_no_wider_than_the_radius_anywhere_on_earth():
    random = np.random.default_rng(0)
    towns = np.repeat([[51.5, 0], [-51.5, 179.9], [1, 100], [69, 19]], 500, axis=0)
    degrees, headings = towns + random.normal(0, 2e-4, towns.shape), random.uniform(-360, 360, 2000)
    images = cut_into_places(Places(names(2000), geographic=degrees, headings=headings))
    assert len(images.paths) > 1200 and np.bincount(images.places).min() == 2 and (np.diff(images.places) >= 0).all()
    for place in range(images.places[-1] + 1):
        rows = [int(path[1:-4]) for path in images.paths[images.places == place]]
        assert pdist(images.positions[images.places == place]).max() <= 1 and np.ptp(headings[rows] % 360) < 45
    stacked = Places(names(4), [[0, 0, 0], [1, 1, 0], [0, 0, 1e6], [1, 1, 1e6]])  # as MSLS's cities are
    assert cut_into_places(stacked).places.tolist() == [0, 0, 1, 1]


def test_frames_and_labels_are_places_and_the_rest_is_counted(caplog):
    route = cut_into_places(road(5, 2, 1, unit="frames", radius=2))
    assert route.places.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] and np.ptp(route.positions[:, 0]) == 2
    with caplog.at_level(logging.INFO, "netvlad"):
        labelled = cut_into_places(Places(names(6), labels=["a", "", "b", "a", "", ""]))
    assert labelled.paths.tolist() == ["/0.jpg", "/3.jpg"]
    assert "3 training images of data that have no label" in caplog.text and "1 training images" in caplog.text


def test_training_with_no_queries_keeps_every_image():
    """Roles would drop the database images that lie beside a query of their own visit."""
    images = [("train/37.76", 15 * (row // 2) + row % 2, "201906") for row in range(24)]
    images += [("train/37.76", east, "202001") for east in (166, 167, 181, 182, 196, 197)]
    images += [(f"val/{role}", east, "") for role in ("database", "queries") for east in (5000, 6000)]
    for folder, east, time in images:
        Path("sf", folder).mkdir(parents=True, exist_ok=True)
        Path("sf", folder, f"@{550005 + east}@4180000@10@S@@@@@0@@@@{time}@@.jpg").touch()
    places = netvlad.read("folders", root="sf")
    assert len(with_splits(places)) < len(places)
    found = split(places)
    assert len(found.by_place.paths) == 30 and found.train.positives.all() and found.test is None
    assert len(found.recorded) == len(places) and not any("train" in note for note in found.warnings())


def test_small_data_is_held_out_as_the_default_recipe_does():
    places = road(60, 3, 20)
    found, default = split(places), with_splits(places)
    assert found.val.paths == default.split("val").paths and found.test.paths == default.split("test").paths
    assert set(default.split("train").paths) <= set(found.by_place.paths)
    assert len(split(places, val_data=road(5, 3, 60, "other")).by_place.paths) == len(places)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_large_data_gives_up_few_places_and_none_beside_training(is_labelled, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_HELD_OUT", 20)
    monkeypatch.setattr(holding_out, "MAX_HELD_OUT", 20)
    monkeypatch.setattr(splits, "MAX_SAMPLES", 100)
    places = on_a_meridian(600, 15, "") if is_labelled else road(600, 3, 15)
    found = split(places)
    ground = {name: places.ground[found.recorded.splits == name] for name in ("train", "val", "test")}
    assert len(found.val.paths) == len(found.test.paths) == 60 and found.val.positives.all()
    assert (
        min(cdist(ground[a], ground[b]).min() for a, b in (("train", "val"), ("train", "test"), ("val", "test"))) > 25
    )
    assert len(found.by_place.paths) == len(ground["train"]) > 0.9 * len(places)
    sampled = np.bincount(found.by_place.places[np.isin(found.by_place.paths, found.train.paths)])
    assert sorted(sampled[sampled > 0]) == [1] + [3] * 33 and found.train.positives.all()


def test_labelled_neighbours_are_not_negatives():
    rows = "".join(f"{row}.jpg,{row // 2},{[0, 10, 100, ''][row // 2]},0\n" for row in range(8))
    Path("t.csv").write_text(f"path,place,x,y\n{rows}")
    for radius, neighbours in ((25, 1), (5, 0), (200, 3)):
        images = cut_into_places(netvlad.read("table", path="t.csv", ground_truth="place", radius=radius))
        assert (pdist(images.positions[::2]) <= 1).sum() == neighbours
    with pytest.raises(InputError, match="too little ground"):
        split(on_a_meridian(20, 1, ""))


def test_mixed_sources_share_only_the_earth():
    own = np.repeat(["train", "val", "test"], [24, 6, 6])
    first, twin = on_a_meridian(12, 100, "first", splits=own), on_a_meridian(12, 100, "twin", start=51.00005)
    found = split(first, twin, road(12, 3, 100, "road", splits=own), road(8, 3, 100, "lane"))
    images = found.by_place
    sources = np.array([path[1:5] for path in images.paths])
    assert (np.bincount(images.places) == 3).all() and images.places[-1] == 31  # the twin lost the held-out ground
    assert (found.also["also.a"].splits == "").sum() == 12 and all("first" in path for path in found.val.paths)
    near = np.argwhere((cdist(images.positions, images.positions) <= 1) & (sources[:, None] < sources))
    assert {tuple(pair) for pair in sources[near].tolist()} == {("firs", "twin")} and len(near) == 8 * 9
    assert found.train.positives.all() and sorted(found.train.paths) == sorted(images.paths)


def test_names_with_a_utm_zone_lie_on_the_earth():
    for role in ("database", "queries"):
        Path("d", role).mkdir(parents=True)
        Path("d", role, "@500000@5649824.9@31@U@.jpg").touch()
    known = Places(names(1), geographic=[[51, 3]])
    assert cdist(netvlad.read("folders", root="d").on_earth, known.on_earth).max() < 1


@pytest.mark.parametrize("how", ["link", "symlink", "copy"])
def test_a_leak_is_found_outside_the_sample_with_no_other_image_opened(how, monkeypatch):
    monkeypatch.setattr(splits, "MAX_SAMPLES", 4)
    paths = [Path(f"{row // 2}/{row}.jpg") for row in range(40)]
    for row, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{row:02d}")
    found = split(Places(paths, labels=np.arange(40) // 2))
    unopened, opened, read = sorted(set(found.by_place.paths) - set(found.train.paths)), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(str(path)) or read(path))
    found.refuse_leaks()
    assert opened and not set(opened) & set(unopened)
    original = Path(found.test.paths[0])
    leak = Path(unopened[0]).with_name(original.name if how == "copy" else "new.jpg")
    {"link": os.link, "symlink": os.symlink, "copy": shutil.copy}[how](original, leak)
    found.by_place.paths[found.by_place.paths == unopened[0]] = str(leak)
    with pytest.raises(InputError, match="share 1 images"):
        found.refuse_leaks()


def test_a_list_of_places_is_mixed_from_python(street):
    places = netvlad.read("folders", root=street)
    with pytest.raises(InputError, match="only by place"):
        netvlad.train([places, places])
    with pytest.raises(InputError, match=r"also\.1 has no training images"):
        netvlad.train([places, places[places.splits == "val"]], recipe="places")
    assert "+data@also.x=" in refused("train", *folders(street), "recipe=places", "+also.x.root=.")
