"""`data=gsv_cities`: GSV-Cities (Ali-bey et al., 2022), as amaralibey/gsv-cities describes it."""

import csv
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError, check_choice, listing
from netvlad.files import PathLike
from netvlad.images.find import absolute
from netvlad.places.places import Places

log = logging.getLogger(__name__)

# northdeg is no heading: the views of one place, which all face one way, have unrelated values.
COLUMNS = ("place_id", "year", "month", "northdeg", "city_id", "lat", "lon", "panoid")
# A name is known by all but its latitude and longitude, whose last digits depend on what printed them.
NAME = re.compile(r"[^.]+?_(\d{7}_\d{4}_\d\d_-?\d+)_[^_]+_[^_]+_(.+)\.jpe?g", re.IGNORECASE)
LAYOUT = "data.root must hold Dataframes/CITY.csv and Images/CITY/."


class Row(NamedTuple):
    """One image that a city's table lists. `is_present` says whether its file was found."""

    path: str
    label: str
    latitude: float
    longitude: float
    is_present: bool


def read_gsv_cities(root: PathLike, cities: list[str] | str | None = None, skip_missing: bool = False) -> Places:
    """Read GSV-Cities as labelled places, each labelled `CITY/PLACE_ID`.

    `cities` are names of files in `Dataframes/`; by default all. Missing images are refused, unless `skip_missing`.
    """
    base = Path(absolute(root))
    present = sorted(table.stem for table in base.glob("Dataframes/[!.]*.csv"))
    if not present or not (base / "Images").is_dir():
        raise InputError(f"There is no GSV-Cities in {base}. {LAYOUT}")
    chosen = [cities] if isinstance(cities, str) else cities or present
    for city in chosen:
        check_choice("city", city, present)
    rows: list[Row] = []
    for city in present:
        if city in chosen:
            rows += _read_city(base, city)
    missing = [row.path for row in rows if not row.is_present]
    if len(missing) == len(rows):
        raise InputError(f"{base / 'Images'} holds none of the images that Dataframes/ lists. {LAYOUT}")
    if missing and not skip_missing:
        raise InputError(
            f"{len(missing):,} of the {len(rows):,} images that Dataframes/ lists are missing. Unpack them again, "
            f"choose whole cities with data.cities=[...], or go on with data.skip_missing=true:{listing(missing)}"
        )
    if missing:
        log.warning("Left out %s missing images:%s", f"{len(missing):,}", listing(missing))
    paths, labels, latitudes, longitudes, _ = zip(*(row for row in rows if row.is_present), strict=True)
    return Places(paths, labels=labels, geographic=np.column_stack([latitudes, longitudes]))


def _read_city(base: Path, city: str) -> Iterator[Row]:
    table = base / "Dataframes" / f"{city}.csv"
    folders: dict[str, dict[str, str]] = {}  # the files of each city_id
    seen = set()
    try:
        with table.open(newline="", encoding="utf-8-sig") as file:
            lines = csv.reader(file)
            header = next(lines, [])
            if absent := [name for name in COLUMNS if name not in header]:
                raise InputError(f"{table} has no column {absent[0]}. GSV-Cities' are {','.join(COLUMNS)}.")
            columns = [header.index(name) for name in COLUMNS]
            for cells in filter(None, lines):
                place, year, month, north, city_id, latitude, longitude, panorama = [cells[at] for at in columns]
                if city_id not in folders:  # some copies name the folder as the table, and not by city_id
                    folders[city_id] = _files_in(base / "Images" / city_id) or _files_in(base / "Images" / city)
                numbers = f"{int(place):07d}_{int(year):04d}_{int(month):02d}_{int(north):03d}"
                found = folders[city_id].get(f"{numbers}_{panorama}")
                path = found or f"{base}/Images/{city_id}/{city_id}_{numbers}_{latitude}_{longitude}_{panorama}.jpg"
                if path not in seen:
                    seen.add(path)
                    yield Row(path, f"{city}/{int(place)}", float(latitude), float(longitude), bool(found))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    except (ValueError, IndexError, csv.Error) as error:
        raise InputError(f"Cannot read line {lines.line_num} of {table} ({error}). Unpack it again.") from error


def _files_in(folder: Path) -> dict[str, str]:
    """The path of each image, by the numbers and the panorama in its name. One listing spares a call for each file."""
    names = map(NAME.fullmatch, sorted(os.listdir(folder))) if folder.is_dir() else []  # noqa: PTH208
    prefix = f"{folder}{os.sep}"
    return {f"{name[1]}_{name[2]}": prefix + name[0] for name in names if name}
