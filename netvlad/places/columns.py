"""The columns that a table may have: their spellings, and the units and signs that a header can give them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netvlad.errors import InputError


def _words(values: Mapping[str, float]) -> dict[str, float]:
    """`{"m metre": 1}` as `{"m": 1, "metre": 1}`."""
    table: dict[str, float] = {}
    for words, value in values.items():
        table |= dict.fromkeys(words.split(), value)
    return table


METRES = _words(
    {
        "m metre metres meter meters": 1,
        "mm millimetres millimeters": 0.001,
        "cm centimetres centimeters": 0.01,
        "dm": 0.1,
        "km kilometres kilometers": 1000,
        "in inch inches": 0.0254,
        "ft foot feet": 0.3048,
        "usft ftus": 1200 / 3937,
        "yd yards": 0.9144,
        "mi miles": 1609.344,
    }
)
DEGREES = _words(
    {
        "deg degree degrees dd dms": 1,
        "rad radian radians": 180 / math.pi,
        "mrad": 0.18 / math.pi,
        "gon grad": 0.9,
        "e7": 1e-7,
        "semicircles": 180 / 2**31,
    }
)
SECONDS = _words(
    {
        "s sec secs second seconds": 1,
        "ms msec millis millisecond milliseconds": 1e-3,
        "us usec micros microsecond microseconds": 1e-6,
        "ns nsec nanos nanosecond nanoseconds": 1e-9,
        "min minutes": 60,
        "h hours": 3600,
        "days": 86_400,
    }
)
NORTH = _words({"n north northern": 1, "s south southern": -1})
EAST = _words({"e east eastern": 1, "w west western": -1})
# Words in a header's brackets that say where a number comes from, and so leave its unit as it is.
REMARK = re.compile(
    r"\d.*|(utm|wgs|epsg|etrs|nad|osgb)\d*|gps|gnss|rtk|zone|local|world|map|enu|east(ing)?|north(ing)?|up|"
    r"true|mag(netic)?|compass|decimal|optional|[xyz]|lat(itude)?|long?(itude)?"
)


class Column(NamedTuple):
    """One kind of column: the names that it goes by, and the factor that each word after its name stands for."""

    spellings: str  # without case or punctuation; of two in one header, the earlier wins
    units: Mapping[str, float] = {}
    signs: Mapping[str, float] = {}


COLUMNS = {
    "path": Column(
        "path filepath imagepath imgpath sourcefile filename file imagefile image imagename img photo name "
        "imagefilename photoname label photoid"
    ),
    "latitude": Column(
        "latitude lat gpslatitude gpslat ylatitude ylat ydeg ydegrees gpslatdeg fieldlatitude positionlat",
        DEGREES,
        NORTH,
    ),
    "longitude": Column(
        "longitude lon lng long gpslongitude gpslon gpslng xlongitude xlon xlong xdeg xdegrees gpslong gpslongdeg "
        "fieldlongitude positionlong",
        DEGREES,
        EAST,
    ),
    "north_south": Column("gpslatituderef latituderef latref latitudehemisphere lathemisphere latdir ns hemisphere"),
    "east_west": Column("gpslongituderef longituderef lonref lngref longitudehemisphere lonhemisphere londir ew"),
    "x": Column("x easting east utmeast utmeasting utmx posx positionx tx xeasting xeast xest", METRES),
    "y": Column("y northing north utmnorth utmnorthing utmy posy positiony ty ynorthing ynorth yest", METRES),
    "z": Column("z posz positionz tz", METRES),
    "qw": Column("qw"),
    "zone": Column("utmzone utmzonenumber zonenumber zone"),
    "band": Column("utmzoneletter zoneletter utmletter utmband latitudeband"),
    "place": Column("place placeid placelabel landmark landmarkid"),
    "split": Column("split set subset"),
    "role": Column("role"),
    "session": Column("session visit traversal run sessionid sequenceid"),
    "sequence": Column("sequence seq"),  # a visit, or only a count of the rows
    "date": Column("date gpsdatestamp"),
    "time": Column(
        "datetime timestamp datetimeoriginal capturedat time createdate gpsdatetime gpstimestamp gpstime", SECONDS
    ),
    "heading": Column("heading yaw bearing compass compassangle direction gpsimgdirection azimuth", DEGREES),
}
# A track must have a time. In a table of images these may be something else, such as a pose's translation `t[0]`.
TRACK_TIMES = "utc timeutc utctime datetimeutc unixtime t seconds sec secs elapsed elapsedtime secondselapsed"


class Header(NamedTuple):
    """One column as a file names it."""

    at: int  # its place in the row, from 0
    text: str
    spelling: str
    notes: tuple[str, ...]  # the words in its brackets or after its name
    repeated: bool = False  # another column has the same name


def find_columns(cells: Sequence[str], key: str = "path") -> dict[str, Header]:
    """The known columns of a header row. `GPS Latitude (deg)`, `EXIF:GPSLatitude` and `lat_deg` are all latitudes."""
    parsed = [_split_header(cell) for cell in cells]
    found = {}
    for name, column in COLUMNS.items():
        spellings = column.spellings.split()
        if name == key == "time":
            spellings += TRACK_TIMES.split()
        matches = []
        for at, (group, words, brackets) in enumerate(parsed):
            stem = list(words)  # less any units and hemispheres at its end
            while "".join(stem) not in spellings and stem and (stem[-1] in column.units or stem[-1] in column.signs):
                stem.pop()
            suffixes = words[len(stem) :]
            for spelling in ("".join(stem), "".join(words + brackets)):
                if spelling in spellings:
                    priority = spellings.index(spelling), group, suffixes
                    matches.append((priority, Header(at, cells[at].strip(), spelling, (*suffixes, *brackets))))
                    break
        if matches:
            (best_priority, best), *others = sorted(matches)
            found[name] = best._replace(repeated=any(priority == best_priority for priority, _ in others))
    return found


def _split_header(cell: str) -> tuple[str, list[str], list[str]]:
    """exiftool's group, the words of the name, and the words in brackets."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell.strip()).lower()
    text = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", text).replace("°", " deg ")
    text = re.sub(r"us[ _-](survey[ _])?f(ee|oo)?t|ft[ _]us", "usft", text)
    name, brackets = [*re.split(r"[(\[]", text, maxsplit=1), ""][:2]
    group, _, name = name.strip(": ").rpartition(":")
    return group, re.findall(r"[^\W_]+", name), re.findall(r"[^\W_]+", brackets)


def unit_of(name: str, header: Header, where: object) -> float | None:
    """What turns the column's numbers into metres, degrees or seconds. None if the header gives no unit."""
    column = COLUMNS[name]
    # `in` means inches only at the end, not in `x in cm` or `x (in UTM)`.
    for note in header.notes:
        if note in column.units and (note != "in" or header.notes[-1] == "in"):
            return column.units[note]
    understood = any(note in column.signs or REMARK.fullmatch(note) for note in header.notes)
    if header.notes and not understood and name != "time":
        short = ", ".join(unit for unit in column.units if len(unit) < 4)
        raise InputError(f"{where}: the unit of the column '{header.text}' is unknown. Write one of: {short}.")
    return None


def is_south_or_west(name: str, header: Header) -> bool:
    """Whether the header says that positive numbers lie south or west, as in `longitude (W)`."""
    signs = COLUMNS[name].signs
    return {signs[note] for note in header.notes if note in signs} == {-1}


def missing_columns(found: Mapping[str, Header], key: str = "path") -> list[str]:
    """What a table with these columns still needs. A row needs its position, and the column `key`: path or time."""
    geographic = [name for name in ("latitude", "longitude") if name not in found]
    metric = [name for name in ("x", "y") if name not in found]
    position = min(geographic, metric, key=len)
    if "place" in found and len(position) == 2:  # half a position is more likely a misspelling
        position = []
    has_key = key in found or (key == "time" and "date" in found)
    return position if has_key else [key, *position]
