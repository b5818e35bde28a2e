"""Photos, routes and benchmark layouts as they come: their ground truth is read or refused, never guessed."""

from pathlib import Path

import numpy as np
import pytest
from conftest import ok
from PIL import Image
from scipy.io import savemat
from test_places import at, geotag, touch

from netvlad import InputError
from netvlad.places.dbstruct import read_dbstruct
from netvlad.places.folders import read_folders
from netvlad.places.locate import positions_of
from netvlad.places.photos import read_photos, read_tags
from netvlad.places.route import read_route
from netvlad.places.splitting import with_roles


def test_one_odd_time_does_not_stop_the_photos(caplog):
    for name, time in (("a", "2024:05:13 23:59:00"), ("b", "2024:05:14 24:08:19"), ("c", "2024:13:45 10:00:00")):
        geotag(f"p/{name}.jpg", 1, 2, time)
    assert read_photos("p").visits.tolist() == [1, 1, -1]
    assert "c.jpg: '2024:13:45" in caplog.text


def save_with_xmp(path, attributes="", elements=""):
    packet = (
        '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:e="http://ns.adobe.com/exif/1.0/">'
        f'<rdf:Description {attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    )
    Image.new("RGB", (8, 8)).save(path, xmp=packet.encode())


@pytest.mark.parametrize("path", ["a.jpg", "a.webp"])
@pytest.mark.parametrize(
    "xmp",
    [
        {"attributes": 'e:GPSLatitude="33,30.0S" e:GPSLongitude="70,15.0W"'},
        {"elements": "<e:GPSLatitude>33,30,0S</e:GPSLatitude><e:GPSLongitude>70,14,60W</e:GPSLongitude>"},
        {"attributes": 'e:GpsLatitude="-33.5" e:GpsLongtitude="-70.25"'},
    ],
)
def test_positions_in_xmp(path, xmp):
    save_with_xmp(path, **xmp)
    assert positions_of([path]) == [pytest.approx({"latitude": -33.5, "longitude": -70.25})]


def test_the_rest_of_xmp():
    position = 'e:GPSLatitude="1,0N" e:GPSLongitude="2,0E"'
    save_with_xmp("a.jpg", f'{position} e:GPSImgDirection="181/2" e:DateTimeOriginal="2024-05-13T10:00:00+02:00"')
    assert read_tags("a.jpg") == (1, 2, 90.5, "2024-05-13T10:00:00")
    save_with_xmp("shown.jpg", elements=f"<e:LocationShown><rdf:Description {position}/></e:LocationShown>")
    save_with_xmp("broken.jpg", elements="<")
    assert read_tags("shown.jpg") is None and read_tags("broken.jpg") is None


def test_queries_among_twins_and_why_there_are_none():
    street = np.c_[np.arange(12) * 60, np.zeros(12)]
    assert with_roles(at(np.concatenate([street, street + 2]))).is_query.tolist() == [False] * 12 + [True] * 12
    with pytest.raises(InputError, match=r"closest two are 60 m apart, over data\.radius=25"):
        with_roles(at(street))


def route(database, queries, **options):
    """For each query that has one, its number and that of the database frame at its place."""
    touch(*(f"a/{number}_cam0.jpg" for number in database), *(f"b/{number}_cam0.jpg" for number in queries))
    rows, matches, _ = read_route("a", "b", **options).split("all").pairs(0)
    return {queries[row]: database[match] for row, match in zip(rows, matches, strict=True)}


@pytest.mark.parametrize(
    ("database", "queries"),
    [
        (range(30), range(0, 30, 10)),
        (range(0, 30, 5), range(30)),
        (range(1, 30), range(0, 28)),
        (range(30), range(28)),
        (range(1, 30), [*range(9), *range(10, 30)]),
        ([*range(5), *range(10, 30)], [*range(20), *range(25, 30)]),
        ([1000, 1033, 1067, 1101, 1133], [1033, 1133]),
    ],
)
def test_routes_that_lack_frames_pair_by_number(database, queries):
    assert route(database, queries) == {number: number for number in queries if number in database}


def test_frames_that_both_folders_lack_leave_a_gap():
    route([0, 1, 2, 50, 51, 52], [2, 50])
    assert read_route("a", "b").split("all").positives.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("queries", "message", "pair_by", "first"),
    [
        (range(3), "only the first 3 of 30", "number", 0),
        (range(1, 16), "only the first 15 of 30", "number", 1),
        (range(5, 35), "pair them differently", "number", 5),
        (range(5, 35), "pair them differently", "order", 0),
        ([*range(100, 110), *range(115, 135)], "gaps at different places", "order", 0),
    ],
)
def test_doubtful_routes_are_refused_until_told(queries, message, pair_by, first):
    with pytest.raises(InputError, match=message):
        route(range(30), queries)
    assert route(range(30), queries, pair_by=pair_by)[queries[0]] == first


def test_routes_that_count_from_0_and_from_1_pair_by_order():
    assert route(range(5), range(1, 6)) == {number + 1: number for number in range(5)}


def test_pittsburghs_database_never_stands_in_for_its_queries():
    touch("p/000/a.jpg", "p/000/b.jpg")
    names, utm = np.array([["000/a.jpg"], ["000/b.jpg"]], object), np.array([[1.0, 2], [3, 4]])
    savemat("p/pitts30k_test.mat", {"dbStruct": {"dbImageFns": names, "utmDb": utm, "qImageFns": names, "utmQ": utm}})
    for _ in ("absent", "empty"):
        with pytest.raises(InputError, match="queries_real"):
            read_dbstruct("pitts30k", "p")
        Path("p/queries_real").mkdir(exist_ok=True)
    touch("p/queries_real/000/a.jpg")
    assert all("queries_real" in path for path in read_dbstruct("pitts30k", "p").split("test").queries.paths)


def fill(*folders, north=0, time="201906"):
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for east in range(0, 240, 60):
            name = f"{folder}/@{east}@{north}@10@S@@@@@@@@@{time}@@.png"
            Image.fromarray(np.random.default_rng(list(name.encode())).integers(0, 255, (8, 8), np.uint8)).save(name)


def query_folders(places):
    return [Path(places.split(name).queries.paths[0]).parent.name for name in places.split_names]


def test_a_test_split_that_is_a_link_to_validation(caplog):
    fill("m/train/database", "m/train/queries", "m/val/database", "m/val/queries")
    Path("m/test").symlink_to("val")
    assert read_folders("m").split_names == ["train", "val"] and "no separate test split" in caplog.text


def test_sf_xl(caplog):
    fill("sf/raw/train/database/37.76", north=1000)
    fill(*(f"sf/processed/{name}" for name in ("val/database", "val/queries", "test/database")))
    fill("sf/processed/test/queries_night", "sf/processed/test/queries_v1")
    assert query_folders(with_roles(read_folders("sf"))) == ["queries", "queries_v1"] and "is left out" in caplog.text
    assert read_folders("sf/processed/test").split_names == ["test"]
    fill("sf/raw/train/database/37.76", north=1003, time="202001")
    places = with_roles(read_folders("sf", queries="queries_night"))
    assert query_folders(places) == ["37.76", "queries", "queries_night"]
    assert places.split("train").positives.tolist() == [1] * 4


def test_svox_and_the_choice_of_queries():
    fill(*(f"s/images/{split}/{name}" for split in ("train", "test") for name in ("gallery", "queries", "queries_sun")))
    fill("mine", "t/database", "t/queries_rain", "t/queries_snow")
    assert query_folders(read_folders("s")) == ["queries", "queries"]
    assert query_folders(read_folders("s", queries=Path("queries_sun").absolute())) == ["queries_sun"] * 2
    assert query_folders(read_folders("s", queries="s/images/train/queries_sun")) == ["queries_sun", "queries"]
    assert query_folders(read_folders("s", queries="mine")) == ["queries", "mine"]
    with pytest.raises(InputError, match=r"no folder queries_fog.*queries, queries_sun"):
        read_folders("s", queries="queries_fog")
    with pytest.raises(InputError, match=r"queries_rain, queries_snow.*data\.queries"):
        read_folders("t")
    ok("check", "data=folders", "data.root=s", "data.queries=queries_sun", "data.radius=5", "output_dir=out")
    assert "test/queries_sun" in Path("out/split.csv").read_text()
