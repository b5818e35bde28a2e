"""`data=msls`: Mapillary Street-Level Sequences, with the official validation protocol."""

import csv
from pathlib import Path

import numpy as np

from netvlad.errors import InputError, check_choice
from netvlad.files import PathLike
from netvlad.images.find import absolute
from netvlad.places.places import Places

VALIDATION_CITIES = ("cph", "sf")
SUBTASKS = ("all", "s2w", "w2s", "o2n", "n2o", "d2n", "n2d")  # between summer and winter, old and new, day and night
CITY_GAP = 1e6  # the files give no UTM zone, so each city gets a plane of its own


def read_msls(root: PathLike, cities: list[str] | None = None, subtask: str = "all", radius: float = 25) -> Places:
    """Read the training and validation cities of MSLS. Panoramas, and queries with no right answer, are dropped.

    `cities` limits the training cities. As in the official loader, `subtask` chooses among the validation images only.
    """
    check_choice("data.subtask", subtask, SUBTASKS)
    base = Path(absolute(root)) / "train_val"
    present = sorted(folder.parent.name for folder in base.glob("*/database"))
    if not present:
        raise InputError(
            f"There are no cities in {base}. data.root must hold train_val/CITY/{{database,query}}. "
            "For MSLS with @ names, as VPR-datasets-downloader leaves it, use data=folders."
        )
    for city in cities or []:
        check_choice("city", city, present)
    rows = []
    for number, city in enumerate(present):
        split = "val" if city in VALIDATION_CITIES else "train"
        if split == "train" and cities and city not in cities:
            continue
        for role in ("database", "query"):
            for path, east, north, heading in _read_images(base / city / role, subtask if split == "val" else None):
                rows.append((path, (east, north, number * CITY_GAP), split, role == "query", heading))
    has_validation = any(city in VALIDATION_CITIES for city in present)
    if not rows or (has_validation and not any(row[2] == "val" for row in rows)):
        raise InputError(f"No validation image in {base} belongs to data.subtask={subtask}.")
    paths, positions, splits, is_query, headings = map(np.array, zip(*rows, strict=True))
    places = Places(paths.astype(object), positions, splits, is_query, headings=headings, radius=radius)
    keep = ~is_query
    keep[is_query] = places.split("all").positives > 0
    return places[keep]


def _read_images(folder: Path, subtask: str | None) -> list[tuple[str, float, float, float]]:
    """The path, easting, northing and heading of each image in one role's folder."""

    def table(name: str) -> list[dict[str, str]]:
        return list(csv.DictReader((folder / f"{name}.csv").read_text(encoding="utf-8").splitlines()))

    try:
        raws = table("raw")
        chosen = [row[subtask].lower() == "true" for row in table("subtask_index")] if subtask else [True] * len(raws)
        return [
            (f"{folder}/images/{post['key']}.jpg", float(post["easting"]), float(post["northing"]), float(raw["ca"]))
            for raw, post, is_chosen in zip(raws, table("postprocessed"), chosen, strict=True)
            if is_chosen and raw["pano"].lower() != "true"
        ]
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the CSV files in {folder} ({error!r}). Unpack the metadata again.") from error
