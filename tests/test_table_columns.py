"""Units, hemispheres, zones, clocks and sheets of a table, and the exports of survey tools."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
from test_places import touch
from test_table import read

from netvlad import InputError
from netvlad.places.locate import positions_in_table
from netvlad.places.table import read_seconds, read_table
from netvlad.places.table_files import read_sheet


def table(header, cells):
    return read(f"path,x,y,{header}\n" + "".join(f"{row}.jpg,{row},0,{cell}\n" for row, cell in enumerate(cells)))


def names(places):
    return [Path(path).name for path in places.paths]


def test_a_track_needs_a_time_and_no_path():
    Path("track.csv").write_text("t (ms),x,y\n500,0,0\n1500,3,4\n")
    assert read_seconds(read_sheet(Path("track.csv"), key="time")).tolist() == [0.5, 1.5]
    Path("track.csv").write_text("path,x,y\na.jpg,0,0\n")
    with pytest.raises(InputError, match="no time column"):
        read_sheet(Path("track.csv"), key="time")
    assert table("t[0],t[1]", ["1,2", "3,4"]).visits is None


def gap(places):
    return np.linalg.norm(places.positions[0] - places.positions[1])


@pytest.mark.parametrize(
    ("unit", "metres"),
    [
        *[(" (cm)", 1), ("_mm", 0.1), (" [km]", 1e5), (" in feet", 30.48), ("Cm", 1), (" (in)", 2.54)],
        *[(" (US survey ft)", 30.480061), (" (UTM m)", 100), (" (in UTM)", 100), ("/km", 1e5)],
    ],
)
def test_lengths_are_converted(unit, metres):
    assert gap(read(f"path,x{unit},y{unit}\na.jpg,0,0\nb.jpg,60,80\n")) == pytest.approx(metres)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("lat (rad),lon (rad)", f"{np.radians(-33.5)},{np.radians(-70.25)}"),
        ("latitudeE7,longitudeE7", "-335000000,-702500000"),
        ("Latitude (°S),Longitude (deg W)", "33.5,70.25"),
        ("Latitude (N/S),Longitude (E/W)", "-33.5,-70.25"),
        ("x (deg),y (deg)", "-70.25,-33.5"),
        ("GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef", "33.5,S,70.25,W"),
        ("GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef", "-33.5,South,70 deg 15' W,West"),
        ("Composite:GPSLatitude,EXIF:GPSLatitude,Composite:GPSLongitude", "-33.5,33.5,-70.25"),
        ("lat,N/S,lon,E/W", "33.5,s,70.25,w"),
    ],
)
def test_angles_and_hemispheres(header, cells):
    assert read(f"SourceFile,{header}\na.jpg,{cells}\n").geographic[0] == pytest.approx([-33.5, -70.25])


@pytest.mark.parametrize(
    ("latitude", "header", "zone"),
    [
        *[(51, "zone", "{}U"), (51, "UTM zone", "{}"), (35, "zone", "{}S"), (-20, "zone", "{}S")],
        *[(-20, "zone,zone letter", "{},K"), (-53, "zone,hemisphere", "{},S")],
    ],
)
def test_neighbours_across_utm_zones(latitude, header, zone):
    rows = ""
    for number, longitude in ((30, -0.0001), (31, 0.0001)):
        east, north = pyproj.Proj(proj="utm", zone=number, south=latitude < 0, ellps="WGS84")(longitude, latitude)
        rows += f"{number}.jpg,{east},{north},{zone.format(number)}\n"
    places = read(f"path,easting,northing,{header}\n{rows}")
    assert places.geographic == pytest.approx(np.array([[latitude, -0.0001], [latitude, 0.0001]]), abs=1e-7)


def test_the_origin_is_a_place_except_in_utm():
    assert names(read("path,x,y\na.jpg,0,0\nb.jpg,500000,5700000\n")) == ["b.jpg"]
    assert len(read("path,x,y\na.jpg,0,0\nb.jpg,5,0\nc.jpg,500000,0\n")) == 3


def test_a_zone_of_a_building_is_no_utm_zone():
    assert gap(table("zone", [1, 2])) == 1


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("time (ms)", [0, 2000, 4_000_000, 4_002_000]),
        ("timestamp_ns", [0, 2 * 10**9, 4 * 10**12, 4002 * 10**9]),
        ("time [µs]", [0, 2 * 10**6, 4 * 10**9, 4002 * 10**6]),
        ("time (min)", [0, 1, 60, 61]),
        ("time (days)", [45425.4, 45425.41, 45426.4, 45426.41]),
        ("timestamp", [(1_715_594_400 + second) * 10**9 for second in (0, 2, 4000, 4002)]),
        ("date", [45425, 45425, 45426, 45426]),
        ("date,time", ["2024-05-13,10:00:00", "2024-05-13,10:01:00", "2024-05-13,20:00:00", "2024-05-13,20:01:00"]),
        ("date,time", ["13/05/2024,11:59 PM", "14/05/2024,12:01 AM", "15/05/2024,12:02 AM", "15/05/2024,12:03 AM"]),
        ("date,time", ["20240513,095900", "20240513,100100", "20240513,200000", "20240513,200100"]),
        ("date,time", ["45425,0.4", "45425,0.401", "45425,0.8", "45425,0.801"]),
        ("date,timestamp", [f"2024-05-13,2024-05-13 {time}" for time in ("10:00", "10:01", "20:00", "20:01")]),
        ("time", ["2024:05:13 23:59:00", "2024:05:14 24:08:19", "2024-05-14 23:50", "2024-05-14 24:00:00"]),
        ("seq,time", ["0,0", "1,5", "2,9000", "3,9005"]),
        ("seq,run", ["0,a", "1,a", "2,b", "3,b"]),
        ("seq", [7, 7, 8, 8]),
    ],
)
def test_two_visits(header, cells):
    first, second, third, fourth = table(header, cells).visits
    assert first == second != third == fourth


def test_a_row_counter_that_starts_again_names_no_visits():
    visits = table("seq,time", [f"{row % 10},{row // 10 * 9000 + row}" for row in range(20)]).visits
    assert visits.tolist() == [1] * 10 + [2] * 10


def test_headings():
    headings = table("direction", ["NE", "south-west", "NNW", "12.5", "NA", "ahead"]).headings
    np.testing.assert_equal(headings, [45, 225, 337.5, 12.5, np.nan, np.nan])
    assert table("yaw (rad)", [np.pi]).headings == pytest.approx([180])


def test_odd_rows_are_named_and_passed_over(caplog):
    rows = ["a.jpg,1,2,2024-05-13 10:00", "b.jpg,,,", "c.jpg,0,0,", "d.jpg,1,2,NA", "e.jpg,0,2,2024-05-13 25:61"]
    places = read("\n".join(["path,lat,lon,time", *rows]))
    assert names(places) == ["a.jpg", "d.jpg", "e.jpg"] and places.visits.tolist() == [1, -1, -1]
    assert all(part in caplog.text for part in ("line 3: b.jpg", "line 4: c.jpg", "line 6: time is '2024-05-13 25:61'"))


def test_every_sheet_of_a_workbook(caplog):
    def workbook(*sheets):
        book = pytest.importorskip("openpyxl").Workbook()
        for rows in sheets:
            sheet = book.create_sheet()
            for row in rows:
                sheet.append(row)
        book.save("t.xlsx")
        return read_table("t.xlsx")

    first = [["path", "x", "y"], ["a.jpg", 1, 2]]
    places = workbook(first, [["c.jpg", 5, 6]], [["y", "x", "file", "time"], [4, 3, "b.jpg", 9]], first, [["z.jpg"]])
    assert names(places) == ["a.jpg", "c.jpg", "b.jpg"] and places.positions[:, 0].tolist() == [1, 5, 3]
    assert "sheet 'Sheet5' of t.xlsx is not read" in caplog.text
    with pytest.raises(InputError, match=r"Sheet2.*x column"):
        workbook(first, [["path", "x (cm)", "y (cm)"], ["b.jpg", 1, 2]])


EAST, NORTH = pyproj.Proj("EPSG:32733")(16.3, -20.5)
FEET = "+proj=utm +zone=33 +south +datum=WGS84 +units=ft"


@pytest.mark.parametrize(
    "text",
    [
        "EPSG:4326\na.jpg 16.3 -20.5 210.5 0 0 0 0.02 0.03 label\n",
        f"WGS84 UTM 33S\na.jpg\t{EAST}\t{NORTH}\n",
        f"{FEET}\na.jpg {EAST / 0.3048} {NORTH / 0.3048} 9\n",
        f"# CoordinateSystem: {pyproj.CRS(4326).to_wkt('WKT1_GDAL')}\n"
        "#Label,X/Longitude,Y/Latitude,Z/Altitude,Error_(m),X_est,Y_est\na,16.3,-20.5,9,1,16,-20\n#Total error,,,,1\n",
        f"# CoordinateSystem: {pyproj.CRS(32733).to_wkt('WKT1_GDAL')}\n"
        f"#Label\tX/Easting\tY/Northing\tZ/Altitude\na.jpg\t{EAST}\t{NORTH}\t9\n",
    ],
    ids=["odm", "odm utm", "odm feet", "metashape", "metashape utm"],
)
def test_exports_that_name_their_coordinate_system(text):
    touch("a.jpg")
    places = read(text)
    assert names(places) == ["a.jpg"] and places.geographic[0] == pytest.approx([-20.5, 16.3])


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 1000 2000 0\n",
        "a.jpg,1000,2000,0\n",
        "imageName X Y Z Omega Phi Kappa\na.jpg   1000 2000\t0 1 2 3 \n",
        "# name x (km) y (km)\n# b.jpg 5 5\na.jpg 1 2\n",
        "# Cameras (1)\n# PhotoID, X, Y, Z, Omega, Phi, Kappa\na\t1000\t2000\t0\t1\t2\t3\n",
        "#cameras 1\n#name,x,y,alt,heading,pitch,roll,f,px,py\na.jpg,1000,2000,7,90,0,0,24,0,0\n",
        # Turned by 90 degrees about z, so t = -R c = (2000, -1000, 0).
        "# Image list\n#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME\n"
        f"1 {0.5**0.5} 0 0 {0.5**0.5} 2000 -1000 0 1 a.jpg\n{'1.5 2.5 -1 ' * 20_000}\n",
    ],
    ids=["colmap list", "pix4d positions", "pix4d cameras", "comments", "metashape opk", "realityscan", "colmap"],
)
def test_exports_in_metres(text):
    touch("a.jpg")
    places = read(text)
    assert names(places) == ["a.jpg"] and places.positions[0] == pytest.approx([1000, 2000, 0])


def test_a_projects_images_folder_is_found():
    touch("images/a.jpg")
    assert Path(read("EPSG:4326\na.jpg 1 2\n").paths[0]).is_file()


def eastings(rows, paths):
    Path("t.csv").write_text("\n".join(["path,x,y", *(f"{row},0" for row in rows)]))
    return [position and position["x"] for position in positions_in_table("t.csv", paths)]


def test_a_maps_images_are_matched_by_the_ends_of_their_paths(caplog):
    rows = ["p/a.jpg,1", "C:\\old\\B.JPG,2", "day/c.jpg,3", "night/c.jpg,4", "d.jpg,5", "day/e.jpg,6", "night/e.jpg,"]
    paths = ["p/a.jpg", "p/b.jpg", "p/night/c.jpg", "p/day/c.jpg", "p/1/d.jpg", "p/2/d.jpg", "p/night/e.jpg", "q/a.jpg"]
    assert eastings(rows, paths) == [1, 2, 4, 3, None, None, None, None]
    assert "no position for 4 of the 8 images" in caplog.text and "p/2/d.jpg" in caplog.text
    assert eastings(["a,1"], ["p/a.jpg"]) == [1]


def test_a_row_is_not_given_to_another_photo_of_the_same_name():
    for name, content in (("day/a.jpg", "day"), ("night/a.jpg", "night"), ("copy/a.jpg", "day")):
        touch(name)
        Path(name).write_text(content)
    assert eastings(["day/a.jpg,1"], ["copy/a.jpg"]) == [1]
    with pytest.raises(InputError, match="names none of the images"):
        eastings(["day/a.jpg,1"], ["night/a.jpg"])
    with pytest.raises(InputError, match=r"line 3.*Line 2 gives it another position"):
        eastings(["day/a.jpg,1", "day/a.jpg,2"], ["day/a.jpg"])
