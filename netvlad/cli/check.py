"""`netvlad check`."""

import logging
from pathlib import Path

import numpy as np
from tabulate import tabulate

from netvlad.cli import output
from netvlad.cli.config import Config
from netvlad.cli.data import read_places
from netvlad.errors import InputError, listing
from netvlad.images.survey import DamagedImages, decoded_size, survey
from netvlad.places.check import (
    copied_queries,
    duplicates,
    plot_splits,
    position_warnings,
    quick_warnings,
    refuse_shared_images,
)
from netvlad.places.places import Split
from netvlad.places.splitting import with_splits
from netvlad.places.table import write_table

log = logging.getLogger(__name__)

PLOT = "splits.png"
FILES = {PLOT: "figure", output.SPLIT: "split"}


def run(config: Config) -> None:
    """Prints every finding, and fails if training would."""
    folder = Path(config["output_dir"])
    output.check_folder(folder, FILES)
    places = read_places(config["data"])
    read = places.paths.tolist()
    notes, faults = list(position_warnings(places)), []
    try:
        places = with_splits(places)
        splits = [places.split(name) for name in places.split_names]
        print(tabulate(map(_summary, splits), "keys", floatfmt=".1f", intfmt=","))
        print(f"\nPositives and chance are for a radius of {places.radius:g} {places.unit}.")
        if unused := len(read) - sum(len(split.paths) for split in splits):
            print(f"{unused:,} images are left out, to keep splits apart and queries away from their own visit.")
        notes += quick_warnings(places)
        notes += [note for split in splits for note in copied_queries(split)]
        refuse_shared_images(splits)
        for split in splits:
            split.check_matchable()
    except InputError as error:
        faults.append(str(error))
    if same := [" = ".join(read[row] for row in rows) for rows in duplicates(read)]:
        notes.append(f"{len(same)} images have duplicates:{listing(same)}")
    if damage := survey(decoded_size, read)[1]:
        faults.append(str(DamagedImages(list(damage.values()))))
    for finding in [*(f"Note: {note}" for note in dict.fromkeys(notes)), *(f"Fault: {fault}" for fault in faults)]:
        print(finding)
    output.set_aside(folder, FILES)
    plot_splits(places, folder / PLOT)
    write_table(places, folder / output.SPLIT)
    log.info("Wrote %s and %s to %s", PLOT, output.SPLIT, folder)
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
