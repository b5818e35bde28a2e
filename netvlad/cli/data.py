"""From a `data` config to splits that are ready to use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt

from netvlad.cli.options import Options, checked
from netvlad.errors import InputError
from netvlad.images.sizing import Size
from netvlad.images.survey import decoded_size, header_size, read_all, sound_images, survey
from netvlad.places.dbstruct import read_dbstruct
from netvlad.places.demo import make_demo
from netvlad.places.folders import read_folders
from netvlad.places.msls import read_msls
from netvlad.places.photos import read_photos
from netvlad.places.places import Places, Split
from netvlad.places.route import read_route
from netvlad.places.splitting import with_roles
from netvlad.places.table import read_table
from netvlad.whitening import spread

READERS: dict[str, Callable[..., Places]] = {
    "demo": make_demo,
    "folders": read_folders,
    "photos": read_photos,
    "table": read_table,
    "route": read_route,
    "msls": read_msls,
    **{name: partial(read_dbstruct, name) for name in ("pitts30k", "pitts250k", "tokyo247", "tokyotm")},
}
SYNTHETIC = "The data is synthetic: a generated street, which says nothing about real photos."
SAMPLED_IMAGES = 200


class DataOptions(Options):
    """The numbers among the readers' arguments."""

    model_config = ConfigDict(extra="allow")
    name: str
    radius: PositiveFloat = 25
    tolerance: NonNegativeFloat = 2
    train: PositiveInt = 1
    val: PositiveInt = 1
    test: PositiveInt = 1


def read_places(data: dict[str, Any]) -> Places:
    arguments = checked(DataOptions, data, "data.").model_dump(exclude_unset=True)
    return READERS[arguments.pop("name")](**arguments)


def held_out(places: Places, *preferred: str) -> Split:
    """The first of these splits that the data has, or else all of it."""
    places = with_roles(places)
    return places.split(next((name for name in preferred if name in places.split_names), "all"))


def sampled_sizes(splits: list[Split]) -> list[Size]:
    """The sizes of a few of the images, to plan with."""
    for split in splits:
        split.check_matchable()
    paths = [path for split in splits for path in split.paths]
    sample = [paths[row] for row in spread(len(paths), SAMPLED_IMAGES)]
    return list(survey(header_size, sample)[0].values()) or read_all(header_size, paths)


def readable(splits: list[Split], skip_damaged: bool, record: Path | None) -> tuple[list[Split], list[Size]]:
    """The splits without their damaged images, which are added to `record`, and the size of each image left."""
    for split in splits:
        split.check_matchable()
    paths = [path for split in splits for path in split.paths]
    sizes = sound_images(decoded_size, paths, skip_damaged, record)
    if damaged := {path for row, path in enumerate(paths) if row not in sizes}:
        splits = [_without(split, damaged) for split in splits]
    return splits, list(sizes.values())


def _without(split: Split, damaged: set[str]) -> Split:
    database, queries = (
        part[np.array([p not in damaged for p in part.paths])] for part in (split.database, split.queries)
    )
    if not (len(database) and len(queries)):
        raise InputError(f"The {split.name} split has no readable database images, or no readable queries.")
    lost = len(split.paths) - len(database) - len(queries)
    caveats = (f"{lost} damaged images were left out.",) if lost else ()
    return replace(split, database=database, queries=queries, caveats=split.caveats + caveats)
