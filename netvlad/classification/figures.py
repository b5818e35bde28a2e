"""Pictures of a classifier's results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from netvlad.classification.experiment import CurvePoint
from netvlad.files import write_figure
from netvlad.images.decode import picture

EXAMPLES = 4
MAX_NUMBERED = 30  # classes; beyond this the cells are too small for their counts


def _save(figure: Figure, path: Path) -> None:
    write_figure(path, figure, dpi=110)


def draw_confusion_matrix(counts: np.ndarray, classes: Sequence[str], path: Path) -> None:
    side = min(4 + 0.3 * len(classes), 24)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, "Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(classes)), classes, rotation=90, parse_math=False)
    axes.set_yticks(range(len(classes)), classes, parse_math=False)
    axes.set(xlabel="predicted", ylabel="actual")
    for row, column in np.argwhere(counts) if len(classes) <= MAX_NUMBERED else []:
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    _save(figure, path)


def draw_confusions(confusions: dict[str, list[str]], path: Path) -> None:
    """A row of example images under each title."""
    figure = Figure((2.4 * EXAMPLES, 2.3 * len(confusions)), layout="constrained")
    for row, (title, paths) in zip(
        figure.subplots(len(confusions), EXAMPLES, squeeze=False), confusions.items(), strict=True
    ):
        row[0].set_title(title, loc="left", parse_math=False, fontsize=10)
        for axes in row:
            axes.set_axis_off()
        for axes, example in zip(row, paths, strict=False):
            axes.imshow(picture(example, 320 * 240))
    _save(figure, path)


def draw_curves(points: Sequence[CurvePoint], path: Path) -> None:
    names = list(dict.fromkeys(point.varied for point in points))
    figure = Figure((5 * len(names), 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values, accuracies = zip(*((p.value, p.accuracies) for p in points if p.varied == name), strict=True)
        axes.errorbar(values, np.mean(accuracies, 1), np.std(accuracies, 1), marker="o", capsize=4)
        axes.set(xscale="log", xlabel=name, ylabel="accuracy (%): mean and standard deviation")
        axes.set_xticks(values, map(str, values))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    _save(figure, path)
