"""`netvlad check`: inspect a data set as training would, and write its splits as a table and a map."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from netvlad import outputs
from netvlad.config import Config
from netvlad.errors import InputError, listing
from netvlad.images.survey import DamagedImages, decoded_size, survey
from netvlad.options import Options, checked
from netvlad.places.check import copied_queries, duplicates, position_warnings, quick_warnings, refuse_shared_images
from netvlad.places.places import Split
from netvlad.places.plot import plot_splits
from netvlad.places.readers import read_places
from netvlad.places.splitting import with_splits
from netvlad.places.table import write_table

log = logging.getLogger(__name__)

PLOT = "splits.png"
FILES = {PLOT: "figure", outputs.SPLIT: "split"}


class CheckOptions(Options):
    data: dict[str, Any]
    output_dir: Path
    skip_damaged: bool


def run(config: Config) -> None:
    """Prints every finding, and fails if training would."""
    options = checked(CheckOptions, config)
    folder = options.output_dir
    outputs.check_folder(folder, FILES)
    places = read_places(options.data)
    paths = places.paths.tolist()  # before splitting leaves any out
    notes = list(position_warnings(places))
    faults = []
    try:
        places = with_splits(places)
        splits = [places.split(name) for name in places.split_names]
        print(tabulate(map(_summary, splits), "keys", floatfmt=".1f", intfmt=","))
        print(f"\nPositives and chance count the database images {places.rule}.")
        if unused := len(paths) - sum(len(split.paths) for split in splits):
            print(f"{unused:,} images are left out, to keep splits apart and queries away from their own visit.")
        notes += quick_warnings(places)
        for split in splits:
            notes += copied_queries(split)
        refuse_shared_images(splits)
        for split in splits:
            split.check_matchable()
    except InputError as error:
        faults.append(str(error))
    same = [" = ".join(paths[row] for row in rows) for rows in duplicates(paths)]
    if same:
        notes.append(f"{len(same)} images have duplicates:{listing(same)}")
    sound, damage = survey(decoded_size, paths)
    if damage and sound and options.skip_damaged:
        notes.append(f"{len(damage)} damaged images would be left out:{listing(list(damage.values()))}")
    elif damage:
        faults.append(str(DamagedImages(list(damage.values()), are_all=not sound)))
    for note in dict.fromkeys(notes):
        print(f"Note: {note}")
    for fault in faults:
        print(f"Fault: {fault}")
    outputs.set_aside(folder, FILES)
    plot_splits(places, folder / PLOT)
    write_table(places, folder / outputs.SPLIT)
    log.info("Wrote %s and %s to %s", PLOT, outputs.SPLIT, folder)
    if faults:
        raise InputError("The data has faults that would stop training. They are listed above.")
    print("Ready to use." if "train" in places.split_names else "Ready to use for evaluation. It has no train split.")


def _summary(split: Split) -> dict[str, object]:
    return {
        "split": split.name,
        "database": len(split.database),
        "queries": len(split.queries),
        "median positives": int(np.median(split.positives)),
        "queries with none": int((split.positives == 0).sum()),
        "chance R@1": split.chance_recall(1),
    }
