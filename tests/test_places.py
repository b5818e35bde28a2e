import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyproj
import pytest
from conftest import folders, ok, run
from PIL import Image
from scipy.io import savemat
from scipy.spatial.distance import cdist

from netvlad import InputError
from netvlad.places.check import overlap_warnings, position_warnings, split_warnings
from netvlad.places.dbstruct import read_dbstruct
from netvlad.places.folders import parse_name, read_folders
from netvlad.places.geography import earth_centred, from_utm, on_the_ground
from netvlad.places.msls import read_msls
from netvlad.places.photos import read_photos, read_tags
from netvlad.places.places import Places
from netvlad.places.route import read_route
from netvlad.places.splitting import with_roles, with_splits
from netvlad.places.table import read_table, write_table

EARTH = pyproj.Geod(ellps="WGS84")


def touch(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()


def geotag(path, latitude, longitude, time="2024:05:01 10:00:00", source=None):
    def sexagesimal(degrees):
        return int(abs(degrees)), int(abs(degrees) * 60 % 60), round(abs(degrees) * 3600 % 60, 5)

    exif = Image.Exif()
    exif[0x8825] = {1: "NS"[latitude < 0], 2: sexagesimal(latitude), 3: "EW"[longitude < 0], 4: sexagesimal(longitude)}
    exif[0x8769] = {0x9003: time}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.open(source) if source else Image.new("RGB", (8, 8))).save(path, exif=exif)


def at(xy, **columns):
    return Places(np.array([f"/{row}.jpg" for row in range(len(xy))], object), on_the_ground(np.array(xy)), **columns)


@pytest.mark.parametrize("start", [(0, 0), (-33.9, 151.2), (0.00005, 179.99995), (89.9999, 10), (51.5, -0.00005)])
def test_distances_are_geodesic_everywhere(start):
    longitudes, latitudes, _ = EARTH.fwd([start[1]] * 8, [start[0]] * 8, list(range(0, 360, 45)), [25] * 8)
    gaps = cdist(earth_centred(np.array([start])), earth_centred(np.c_[latitudes, longitudes]))
    assert gaps == pytest.approx(25, abs=1e-6)


def test_ground_truth_matches_all_pairs_and_includes_the_radius():
    xy = np.random.default_rng(0).integers(0, 40, (400, 2)) * 5.0 + [585_000.01, 4_477_000.25]
    split = at(xy, is_query=np.arange(400) < 100).split("all")
    near = cdist(xy[:100], xy[100:]) <= 25
    assert np.array_equal(split.positives, near.sum(1))
    assert set(zip(*split.pairs(25)[:2], strict=True)) == set(zip(*np.nonzero(near), strict=True))
    shuffled = [np.random.default_rng(seed).permutation(300)[:5] for seed in range(2000)]
    assert split.chance_recall(5) == pytest.approx(100 * np.mean([near[:, top].any(1) for top in shuffled]), abs=0.5)


def test_names_are_read_in_float64_and_across_zones():
    def name(role, latitude, longitude, zone, letter):
        east, north = pyproj.Proj(proj="utm", zone=zone, south=letter < "N", ellps="WGS84")(longitude, latitude)
        return f"a@b/Test/{role}/@{east:.3f}@{north:.3f}@{zone}@{letter}@.jpg"

    touch(name("Queries", 0.00005, -0.00005, 30, "N"), name("database", -0.00005, 0.00005, 31, "M"))
    touch(name("database", 0.00005, 5.99995, 31, "N"))  # the query's own numbers, a zone further east
    distances = read_folders("a@b").split("test").distances(np.array([[0, 1]]))[0]
    assert distances[0] == pytest.approx(EARTH.inv(-0.00005, 0.00005, 0.00005, -0.00005)[2], abs=0.01)
    assert distances[1] > 600_000
    touch("b/database/@585000.00@4477000.01@.jpg", "b/queries/@585000.00@4477025.02@.jpg")
    assert read_folders("b").split("all").positives.tolist() == [0]


def test_routes_align_by_order_or_by_frame_number():
    touch(*(f"day/{i}.jpg" for i in range(40)), *(f"night/t{1000 + 7 * i}.jpg" for i in range(40)))
    assert read_route("day", "night").split("all").positives.tolist() == [3, 4, *[5] * 36, 4, 3]
    touch(*(f"dusk/{i}.jpg" for i in (0, 5, 11)), "dawn/a.jpg")
    assert read_route("day", "dusk").split("all").queries.positions[:, 0].tolist() == [0, 5, 11]
    with pytest.raises(InputError, match="40 frames"):
        read_route("day", "dawn")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
def test_exif_positions_and_visits(suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    geotag(f"p/a.{suffix}", -33.856784, -70.215297)
    geotag(f"p/b.{suffix}", 1.5, 2.5, "2024:05:01 10:10:00")
    geotag(f"p/c.{suffix}", 1.5, 2.5, "2024:05:01 18:00:00")
    geotag(f"p/no fix.{suffix}", 0, 0)
    Image.new("RGB", (8, 8)).save("p/no tags.jpg")
    places = read_photos("p")
    assert places.geographic[0] == pytest.approx([-33.856784, -70.215297], abs=1e-7)
    assert len(places) == 3 and places.visits[0] == places.visits[1] != places.visits[2]


@pytest.mark.parametrize("seed", range(5))
def test_automatic_splits_are_apart_and_queries_come_from_other_visits(seed):
    random = np.random.default_rng(seed)
    walk = np.cumsum(random.normal([4, 0], 4, (400, 2)), 0)
    xy = np.concatenate([walk, walk[50:] + random.normal(0, 3, (350, 2)), walk[:200:2] + 2])
    places = with_splits(at(xy, visits=np.repeat([0, 1, 2], [400, 350, 100])))
    assert places.split_names == ["train", "val", "test"] and not list(overlap_warnings(places))
    for split in map(places.split, places.split_names):
        assert len(split.queries) > 40 and split.positives.all()
        assert not split.same_visit(*split.pairs(25)[:2]).any()
    write_table(places, "split.csv")
    again = read_table("split.csv")
    assert all(
        np.array_equal(getattr(again, c), getattr(places, c)) for c in ("paths", "positions", "splits", "is_query")
    )


def test_splitting_with_little_to_go_on():
    street = at(np.c_[np.arange(300) * 5, np.zeros(300)])
    assert with_roles(street).is_query.mean() == pytest.approx(1 / 3)
    given = with_splits(replace(street, splits=np.repeat(["train", "test"], [250, 50])))
    assert given.split_names == ["train", "val", "test"] and (given.splits == "test").sum() == 50
    with pytest.raises(InputError, match="too little ground"):
        with_splits(street[np.arange(9)])


def test_warnings_name_what_is_wrong():
    geographic = np.array([[51.5, -0.1]] * 5 + [[0, 0], [-0.1, 51.5]])
    places = replace(at(geographic), positions=earth_centred(geographic), geographic=geographic)
    zero, swapped = position_warnings(places)
    assert "(0, 0)" in zero and "/5.jpg" in zero and "swapped" in swapped and "/6.jpg" in swapped
    split = at([[0, 0], [5, 0], [40, 0]], is_query=np.array([False, True, True]), visits=np.zeros(3, int)).split("all")
    lonely, chance, same_visit = split_warnings(split)
    assert "recall says little" in chance
    assert "radius of 40 m" in lonely and "same visit" in same_visit


def test_check_reports_and_fails_on_faults(street):
    assert "Ready to use" in ok("check", *folders(street), "output_dir=out").out
    assert Image.open("out/splits.png").width > 500 and len(read_table("out/split.csv")) == 279
    shutil.copytree(street / "images", "data")
    first, second, *_ = Path("data/train/queries").iterdir()
    shutil.copy(first, next(Path("data/val/queries").iterdir()))
    second.write_text("broken")
    ran = run("check", *folders("data"))
    assert ran.failed and all(part in ran.out for part in ("share 1 images", "duplicates", second.name))
    first.unlink()
    assert "1 damaged images would be left out" in ok("check", *folders("data"), "skip_damaged=true").out


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_wrong_root_is_not_taken_for_damage(command):
    Path("t.csv").write_text("path,x,y\n" + "".join(f"{row}.jpg,{10 * row},0\n" for row in range(300)))
    ran = run(command, "data=table", "data.path=t.csv")
    said = ran.out + ran.err
    assert ran.failed and "data.root" in said and "skip" not in said and said.count(".jpg") == 3


@pytest.mark.parametrize(
    ("database", "queries"), [("000/a.jpg", "queries_real/000/a.jpg"), ("images/000/a.png", "query/000/a.jpg")]
)
def test_dbstruct_layouts(database, queries):
    touch(f"root/{database}", f"root/{queries}", "root/datasets/readme")
    names, utm = np.array([["000/a.jpg"], ["000/b.jpg"]], object), np.array([[1.0, 2], [3, 4]])
    fields = {
        "dbImageFns": names,
        "utmDb": utm,
        "dbTimeStamp": [1, 2],
        "qImageFns": names,
        "utmQ": utm,
        "qTimeStamp": [1, 3],
    }
    savemat("root/datasets/tokyoTM_val.mat", {"dbStruct": fields})
    split = read_dbstruct("tokyotm", "root").split("val")
    assert [split.database.paths[0], split.queries.paths[0]] == [
        str(Path.cwd() / "root" / p) for p in (database, queries)
    ]
    assert split.database.positions[1].tolist() == [2, 4, 0] and split.positives.tolist() == [1, 2]


def test_msls_follows_the_official_protocol():
    def write(city, role, rows):
        folder = Path("m/train_val", city, role)
        folder.mkdir(parents=True)
        for name, header, line in [
            ("raw", "key,ca,pano", "{0},90,{2}"),
            ("postprocessed", "key,easting,northing", "{0},{1},0"),
            ("subtask_index", "all,n2d", "{3},False"),
        ]:
            (folder / f"{name}.csv").write_text("\n".join([f",{header}", *(f"0,{line.format(*row)}" for row in rows)]))

    for city, east in (("cph", 0), ("sf", 500), ("london", 0)):
        write(city, "database", [("d", east, False, True), ("pano", 900, True, True), ("other", east, False, False)])
        write(city, "query", [("near0", 9, False, True), ("near500", 509, False, True), ("by pano", 900, False, True)])
    places = read_msls("m")
    assert [Path(path).stem for path in places.split("val").paths] == ["d", "d", "near0", "near500"]
    assert places.split("val").positives.tolist() == [1, 1]
    assert [Path(path).stem for path in places.split("train").paths] == ["d", "other", "near0"]  # of any subtask
    with pytest.raises(InputError, match="No validation image"):
        read_msls("m", subtask="n2d")


@pytest.mark.parametrize(
    ("name", "split", "counts"),
    [
        ("pitts30k", "train", (10_000, 7_416, 1_017_792, 7_320, 7_128)),
        ("pitts30k", "val", (10_000, 7_608, 1_065_600, 7_248, 7_224)),
        ("pitts30k", "test", (10_000, 6_816, 968_448, 6_432, 6_312)),
        ("tokyo247", "test", (75_984, 315, 37_260, 315, 315)),
        ("tokyotm", "val", (49_056, 7_186, 1_734_048, 7_186, 7_186)),
    ],
)
def test_the_authors_splits_have_the_known_counts(real_data, name, split, counts):
    found = replace(read_dbstruct(name, real_data / "format_samples/dbstruct"), other_visits_only=False).split(split)
    queries, _, metres = found.pairs(10)
    close = len(set(queries)), len(set(queries[metres > 1]))
    assert (len(found.database), len(found.queries), found.positives.sum(), *close) == counts


def test_real_cameras_gps(real_data):
    assert read_tags(real_data / "format_samples/gps_photos/DSCN0010.jpg")[:2] == pytest.approx((43.467448, 11.885127))


def test_london_has_one_ground_truth_in_three_formats(real_data):
    named = read_folders(real_data / "london")
    geographic = from_utm(named.positions[:, :2], np.array([parse_name(path).zone for path in named.paths]))
    write_table(replace(named, geographic=geographic), "london.csv")
    for row, position in enumerate(geographic.tolist()):
        geotag(f"photos/{row}.jpg", *position)
    metres = cdist(named.positions[named.is_query], named.positions[~named.is_query])
    for other in (read_table("london.csv"), read_photos("photos")):
        near = np.zeros(metres.shape, bool)
        near[replace(other, is_query=named.is_query).split("all").pairs(25)[:2]] = True
        assert np.array_equal(near[abs(metres - 25) > 0.1], (metres <= 25)[abs(metres - 25) > 0.1])
