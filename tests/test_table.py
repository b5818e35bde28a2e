from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from netvlad import InputError
from netvlad.places.table import read_table

CLEAN = "path,latitude,longitude,time\nimg/é.jpg,51.5,-0.125,2024-05-13 10:00\nimg/b.jpg,-3.25,100.5,2024-05-14 10:00\n"


def read(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return read_table("t.csv")


def assert_clean(places):
    assert places.paths.tolist() == [str(Path.cwd() / "img" / name) for name in ("é.jpg", "b.jpg")]
    assert places.geographic.tolist() == [[51.5, -0.125], [-3.25, 100.5]]
    assert places.visits[0] != places.visits[1]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",", ";").replace(".", ",").replace(",jpg", ".jpg"),
        "Survey of May, with notes\n,,,\n" + CLEAN + ",,,\n",
        CLEAN.replace("path,latitude,longitude", "File Name,GPS Latitude (deg),LNG"),
        CLEAN.replace("51.5,-0.125", "51° 30' N,0.125 W"),
        CLEAN.replace("2024-05-13", "13/05/2024").replace("2024-05-14", "14/05/2024"),
        CLEAN.replace("2024-05-13 10:00", "1715594400000").replace("2024-05-14 10:00", "1715680800000"),
    ],
)
def test_tables_as_people_save_them(text):
    assert_clean(read(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(encoding):
    assert_clean(read(CLEAN, encoding))


@pytest.mark.parametrize("name", ["a.jpg", "夜.jpg", "№ 5 ✅.jpg"])
def test_short_utf8_files_are_not_taken_for_another_encoding(name):
    places = read(f"path,lat,lon\n{name},51.5,\N{MINUS SIGN}0.125\n")
    assert (Path(places.paths[0]).name, places.geographic[0, 1]) == (name, -0.125)


def test_a_clock_in_seconds_is_not_read_as_years():
    assert len(set(read("path,x,y,time\na.jpg,0,0,1899\nb.jpg,0,1,1900\nc.jpg,0,2,2001\n").visits)) == 1


def test_a_workbook_with_a_title():
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (
        ["Survey"],
        [],
        ["Image", "Lat", "Lon", "Date"],
        ["img\\é.jpg", 51.5, -0.125, datetime(2024, 5, 13)],
        ["img\\b.jpg", -3.25, 100.5, datetime(2024, 5, 14, 9)],
    ):
        book.active.append(row)
    book.save("t.xlsx")
    assert_clean(read_table("t.xlsx"))


@pytest.mark.parametrize(
    "numbers", ["693000.5;1.25", "693000,5;1,25", "693.000,5;1,250", "693,000.5;1.250", "693 000,5;1,25"]
)
def test_metric_columns(numbers):
    places = read(f"path;Easting;northing;z;Split;Role;heading\na.jpg;{numbers};3;Validation;Query;\n")
    assert places.positions.tolist() == [[693000.5, 1.25, 3]] and np.isnan(places.headings[0])
    assert (places.splits[0], places.is_query[0]) == ("val", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path;x;y\na.jpg;1,234;5\n", "line 2.*decimals or thousands"),
        ("path,lat,lon\na.jpg,51,5,-0,1\n", "line 2.*more cells"),
        ("path,lat,lon\na.jpg,1,2\nb.jpg,5l.5,2\n", "line 3: lat is '5l.5'"),
        ("path,lat,lon\na.jpg,0,0\nb.jpg,,\n", "No row has a position"),
        ("path,x (px),y (px)\na.jpg,1,2\n", r"unit of the column 'x \(px\)'"),
        ("path,lat,lat ref,lon\na.jpg,1,W,2\n", "lat ref is 'W'"),
        ("path,x,y,zone\na.jpg,5e5,0,30U\nb.jpg,5e5,0,31U\nc.jpg,5e5,0,\n", "line 4: zone"),
        ("path,x,y,time\n" + "".join(f"{i}.jpg,0,0,{2000 * i}\n" for i in range(9)), "time is '0'.*Give the unit"),
        ("Survey\npath,lat,east of Greenwich\na.jpg,1,2\n", "no longitude column. Line 2 has: path, lat, east of"),
        ("# timestamp tx ty tz qx qy qz qw\n1.5 0 0 0 0 0 0 1\n", "no path column.*timestamp, tx, ty"),
        ("a.jpg,48.2,16.3,85.2,0,0,0\n", "no header row.*a.jpg, 48.2, 16.3"),
        ("a.jpg 48.2 16.3 85.2\n", "no header row.*a.jpg, 48.2, 16.3"),
        ("name qw qx qy qz tx ty tz\na.jpg 1 0 0 0 1 2 3\n", "tx is usually a world-to-camera"),
        ("EPSG:1\na.jpg 1 2\n", "unknown coordinate system: EPSG:1"),
        ("", "is empty"),
        ("path,lat,lon\na.jpg,151.2,-33.9\n", "swapped"),
        ("path,lat,lon,role\na.jpg,1,2,boss\n", "boss.*database"),
        ("path,lat,lon,time\na.jpg,1,2,45425.4\nb.jpg,1,3,45426.4\n", "count of days, or seconds"),
        ("path,lat,lon,time\na.jpg,1,2,soon\n", "line 2: time is 'soon'"),
        ("path,lat,lat,lon\na.jpg,1,2,3\n", "two columns"),
        ("path,lat\na.jpg,1\n", "no header row"),
        ("path,lat,lon\n", "no rows"),
    ],
)
def test_doubtful_tables_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_spreadsheets_day_numbers_are_days_where_seconds_would_be_too_quick():
    days = [45425.40001, 45425.40003, 45425.40005, 45425.5, 45425.50002]
    rows = "".join(f"{row}.jpg,0,{row},{day}\n" for row, day in enumerate(days))
    assert read(f"path,x,y,time\n{rows}").visits.tolist() == [1, 1, 1, 2, 2]
