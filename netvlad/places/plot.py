"""Pictures of where a data set's images lie."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from netvlad.files import write_figure
from netvlad.places.places import Places

COLOURS = {"all": "C0", "train": "C0", "val": "C1", "test": "C2", "": "lightgrey"}


def plot_splits(places: Places, path: Path) -> None:
    """A map of the splits or, where places have labels, how many images each place has."""
    figure = Figure((8, 7), layout="constrained")
    axes = figure.subplots()
    splits = np.full(len(places), "all") if places.splits is None else places.splits
    if places.labels is None:
        _draw_map(axes, places, splits)
    else:
        _draw_sizes(axes, places, splits)
    figure.legend(loc="outside upper center", ncols=4)
    write_figure(path, figure, dpi=120)


def _draw_map(axes: Axes, places: Places, splits: np.ndarray) -> None:
    is_query = np.zeros(len(places), bool) if places.is_query is None else places.is_query
    plane = places.plane - places.plane.min(0)
    for name, colour in COLOURS.items():
        for role, rows, style in (("database", ~is_query, "o"), ("queries", is_query, "+")):
            points = plane[rows & (splits == name)]
            if len(points):
                axes.plot(*points.T, style, color=colour, markersize=4, alpha=0.5, label=f"{name or 'unused'} {role}")
    label_map(axes, places.unit)


def _draw_sizes(axes: Axes, places: Places, splits: np.ndarray) -> None:
    names = [name for name in COLOURS if (splits == name).any()]
    sizes = [np.unique(places.place_keys[splits == name], return_counts=True)[1] for name in names]
    largest = max(size.max() for size in sizes)
    labels = [f"{name or 'unused'}: {len(size):,} places" for name, size in zip(names, sizes, strict=True)]
    bin_width = largest // 40 + 1
    bins = np.arange(0.5, largest + bin_width, bin_width).tolist()
    axes.hist(sizes, bins, stacked=True, rwidth=0.9, label=labels, color=[COLOURS[name] for name in names])
    axes.set(xlabel="images of a place", ylabel="places")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def label_map(axes: Axes, unit: str) -> None:
    """Equal scales and plain numbers, for points that are counted from their south-west corner."""
    axes.set(aspect="equal", adjustable="datalim", xlabel=f"east ({unit})", ylabel=f"north ({unit})")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
