"""The real data sets as splits. Settings are chosen on `TUNING`, and `REPORTING` is read when the work is done."""

import os
from pathlib import Path

import numpy as np
from common import SCRATCH, data

import netvlad
from netvlad.evaluation.measure import SplitStorage, encode_split


def london(split):
    return netvlad.read("folders", root=data("london")).split(split)


def route(database, queries, tolerance):
    return netvlad.read("route", database=data(database), queries=data(queries), tolerance=tolerance)


def nordland(first, end):
    frames = route("nordland/summer", "nordland/winter", 1)
    return frames[np.isin(frames.positions[:, 0], np.arange(first, end))].split("all")


TUNING = {"london val": lambda: london("val"), "nordland to 899": lambda: nordland(0, 900)}
REPORTING = {
    "london": lambda: london("test"),
    "night": lambda: route("gardens_point/day_right", "gardens_point/night_right", 2).split("all"),
    "corridor": lambda: route("corridor/ref", "corridor/query", 2).split("all"),
    "landmarks": lambda: netvlad.read("table", path=data("landmarks/places.csv")).split("all"),
    "nordland": lambda: nordland(900, 1788),
}


def encoded(model, name):
    """A set with the model's descriptors and local records. NETVLAD_DESCRIPTORS names a folder that keeps them."""
    folder = Path(os.environ.get("NETVLAD_DESCRIPTORS", SCRATCH), name)
    folder.mkdir(parents=True, exist_ok=True)
    return encode_split(model, SplitStorage((TUNING | REPORTING)[name](), folder, resumable=True))
