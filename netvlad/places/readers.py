"""Data sets by name."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt

from netvlad.config import NESTED_PATHS
from netvlad.errors import InputError
from netvlad.options import Options, checked
from netvlad.places.dbstruct import read_dbstruct
from netvlad.places.demo import make_demo
from netvlad.places.folders import read_folders
from netvlad.places.gsv_cities import read_gsv_cities
from netvlad.places.labelled import read_place_folders
from netvlad.places.msls import read_msls
from netvlad.places.photos import read_photos
from netvlad.places.places import Places
from netvlad.places.route import read_route
from netvlad.places.table import read_table
from netvlad.places.videos import read_videos
from netvlad.registry import Registry

READERS = Registry(
    "reader",
    {
        "demo": make_demo,
        "folders": read_folders,
        "photos": read_photos,
        "videos": read_videos,
        "table": read_table,
        "places": read_place_folders,
        "route": read_route,
        "msls": read_msls,
        "gsv_cities": read_gsv_cities,
        **{name: partial(read_dbstruct, name) for name in ("pitts30k", "pitts250k", "tokyo247", "tokyotm")},
    },
)
register_reader = READERS.register


class DataOptions(Options):
    """The numbers among the built-in readers' arguments. The defaults that count are the readers' own."""

    model_config = ConfigDict(extra="allow")
    radius: PositiveFloat = 25
    tolerance: NonNegativeFloat = 2
    clock_offset: float | None = None
    train: PositiveInt = 1
    val: PositiveInt = 1
    test: PositiveInt = 1


def read(name: str, **arguments: Any) -> Places:
    """A data set, by the name and the options that `data=` takes: `read("folders", root=DIR)`."""
    return read_places({"name": name, **arguments})


def read_also(also: Mapping[str, Any] | None) -> dict[str, Places]:
    """The further data sets of a config, by name."""
    for name, data in (also or {}).items():
        if not isinstance(data, dict) or not ({"name", "_target_"} & set(data)):
            raise InputError(f"Say what also.{name} holds, with +data@also.{name}=NAME.")
    return {name: read_places(data) for name, data in (also or {}).items()}


def read_places(data: Mapping[str, Any]) -> Places:
    """The data that a config names by `name` or `_target_`."""
    options = dict(data)
    if not (options.get("name") or options.get("_target_")):
        raise InputError("Say which reader to use, with data._target_=MODULE.FUNCTION or data.name=NAME.")
    if options.get("name") in READERS.built_in and not options.get("_target_"):
        options = checked(DataOptions, options, "data.").model_dump(exclude_unset=True)
        for key in NESTED_PATHS:
            if isinstance(options.get(key), str | os.PathLike):
                options[key] = str(Path(options[key]).expanduser())
    places = READERS.create(options)
    if not isinstance(places, Places):
        raise InputError(f"A reader must return netvlad.Places, and this one gave a {type(places).__name__}.")
    if not len(places):
        raise InputError("The reader found no images. Check its options.")
    return places
