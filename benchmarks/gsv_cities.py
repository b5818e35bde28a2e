"""How soon training by place starts, on a generated set with as many names as GSV-Cities.

    python benchmarks/gsv_cities.py [--root DIR] [--data-only] [OVERRIDE ...]

The set is kept in `--root`. Its images are hard links to a few JPEGs of 64 x 48, so the figures are those of names,
splits and start-up, and not of decoding.
"""

import argparse
import csv
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import SCRATCH, command, show
from PIL import Image
from pytorch_lightning import Callback

from netvlad import Places
from netvlad.config import with_defaults
from netvlad.options import checked
from netvlad.places.splitting import with_splits
from netvlad.places.table import write_table
from netvlad.training.building import Objects
from netvlad.training.settings import TrainingSettings
from netvlad.training.splits import read_splits

IMAGES, PLACES, CITIES = 530_000, 62_000, 23
PICTURES = 200  # for each split, which must share none
STEP = 0.0015  # degrees between places: 100 m or more


def generate(root):
    random = np.random.default_rng(0)
    places = np.sort(np.concatenate([np.tile(np.arange(PLACES), 4), random.integers(PLACES, size=IMAGES - 4 * PLACES)]))
    numbers, cities = np.divmod(places, CITIES)
    centres = random.uniform([-40, -120], [50, 140], (CITIES, 2))
    degrees = centres[cities] + STEP * np.column_stack(np.divmod(numbers, 52)) + random.normal(0, 2e-5, (IMAGES, 2))
    dates = random.integers([2007, 1, 0], [2022, 13, 720], (IMAGES, 3))
    tables, paths, labels = {f"City{city}": [] for city in range(CITIES)}, [], []
    columns = zip(cities.tolist(), numbers.tolist(), dates.tolist(), degrees.tolist(), strict=True)
    for row, (index, place, (year, month, north), (lat, lon)) in enumerate(columns):
        city, pano = f"City{index}", f"{row:012x}_-{row % 997:08d}"
        tables[city].append((place, year, month, north, city, lat, lon, pano))
        name = f"{city}_{place:07d}_{year}_{month:02d}_{north:03d}_{lat}_{lon}_{pano}.{'JPG' if index % 2 else 'jpg'}"
        paths.append(f"{root}/Images/{city}/{name}")
        labels.append(f"{city}/{place}")
    for folder in ("Dataframes", "Pictures", *(f"Images/{city}" for city in tables)):
        (root / folder).mkdir(parents=True)
    for split in ("train", "val", "test", ""):
        for number in range(PICTURES):
            noise = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
            noise.resize((64, 48)).save(root / f"Pictures/{split}{number}.jpg")
    splits = with_splits(Places(paths, labels=labels, geographic=degrees)).splits
    for path, place, split in zip(paths, places.tolist(), splits.tolist(), strict=True):
        os.link(f"{root}/Pictures/{split}{place % PICTURES}.jpg", path)
    for city, rows in tables.items():
        with (root / f"Dataframes/{city}.csv").open("w", newline="") as file:
            header = ["place_id", "year", "month", "northdeg", "city_id", "lat", "lon", "panoid"]
            csv.writer(file).writerows([header, *rows])


class ExitAfterOneStep(Callback):
    def on_train_batch_end(self, *_):
        print(time.process_time(), flush=True)
        os._exit(0)


def data_stages(root):
    options = {"data": {"name": "gsv_cities", "root": root}, "recipe": "places", "output_dir": SCRATCH}
    settings, rows = checked(TrainingSettings, with_defaults("train", options)[0]), []

    def stage(name, function):
        wall, cpu = time.perf_counter(), time.process_time()
        result = function()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append([name, time.perf_counter() - wall, time.process_time() - cpu, peak])
        return result

    splits = stage("Reading and splitting", lambda: read_splits(settings, Objects()))
    stage("Leak check", splits.refuse_leaks)
    stage("Warnings", splits.warnings)
    stage("Writing split.csv", lambda: write_table(splits.recorded, SCRATCH / "split.csv"))
    print(f"{len(splits.by_place.paths):,} training images;", *(f"{s.name} {len(s.paths):,}" for s in splits.named))
    return rows


def whole_command(root, overrides):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    stop = "+callbacks.stop._target_=gsv_cities.ExitAfterOneStep"
    data = ["data=gsv_cities", f"data.root={root}", "recipe=places", "cache.enabled=false"]
    ran = command("train", *data, stop, f"output_dir={SCRATCH / 'run'}", *overrides)
    return ["train.py, to the end of its first step", ran.seconds, float(ran.output.split()[-1]), ran.megabytes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, default=SCRATCH / "gsv", help="made if it does not exist")
    parser.add_argument("--data-only", action="store_true", help="leave out the whole command")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    root = arguments.root.absolute()
    if not root.exists():
        with ProcessPoolExecutor(1, get_context("fork")) as apart:  # or its memory would count below
            apart.submit(generate, root).result()
    rows = data_stages(root)
    if not arguments.data_only:
        rows.append(whole_command(root, arguments.overrides))
    show(["", "Seconds", "CPU seconds", "Peak MB"], rows)
