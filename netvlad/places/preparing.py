"""From places to splits that are ready to use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.images.extraction import expect_frames
from netvlad.images.sizing import Size
from netvlad.images.survey import decoded_size, header_size, read_all, sound_images, survey
from netvlad.places.places import Places, Split
from netvlad.places.splitting import with_roles
from netvlad.work import spread

SAMPLED_IMAGES = 200


def held_out(places: Places, *preferred: str) -> Split:
    """The first of these splits that the data has, or else all of it."""
    name = next((name for name in preferred if name in places.split_names), "all")
    if name != "all":  # the other splits need no roles
        places = places[np.asarray(places.splits) == name]
    return with_roles(places).split(name)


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
    expect_frames(paths, keep=True)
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
