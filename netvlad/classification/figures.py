"""Pictures of a classifier's results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps

from netvlad.classification.experiment import CurvePoint
from netvlad.files import write_figure
from netvlad.images.decode import picture

DPI = 110
MAX_NUMBERED = 30  # classes; beyond this the cells are too small for their counts
EXAMPLES = 4  # of each confusion
TILE, GAP, TITLE = (256, 208), 8, 28  # in pixels: an example's width and height, the room around it, a title's height


def draw_confusion_matrix(counts: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """From counts (C, C), whose rows are the actual classes. A cell's shade is its share of the row."""
    inches = min(4 + 0.3 * len(classes), 24)
    figure = Figure((inches, inches), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set_xticks(range(len(classes)), classes, rotation=90, parse_math=False)
    axes.set_yticks(range(len(classes)), classes, parse_math=False)
    axes.set(xlabel="predicted", ylabel="actual")
    if len(classes) <= MAX_NUMBERED:
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, in_layout=False)
    write_figure(path, figure, DPI)


def draw_confusions(confusions: dict[str, list[str]], path: Path) -> None:
    """A row of example images under each title. They are placed by pixel: laying out axes for them is slow."""
    column_width, row_height = TILE[0] + GAP, TITLE + TILE[1] + GAP
    width, height = GAP + EXAMPLES * column_width, len(confusions) * row_height
    figure = Figure((width / DPI, height / DPI), dpi=DPI)
    for row, (title, paths) in enumerate(confusions.items()):
        top = height - row * row_height - TITLE  # of the images; Matplotlib counts from the bottom
        figure.text(GAP / width, (top + GAP) / height, title, parse_math=False)
        for column, example in enumerate(paths[:EXAMPLES]):
            image = ImageOps.contain(picture(example, TILE[0] * TILE[1]), TILE)
            figure.figimage(np.asarray(image), GAP + column * column_width, top - image.height)
    write_figure(path, figure, DPI)


def draw_curves(points: Sequence[CurvePoint], path: Path) -> None:
    """Accuracy against each setting that was varied, side by side."""
    names = list(dict.fromkeys(point.varied for point in points))
    figure = Figure((5 * len(names), 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values = [point.value for point in points if point.varied == name]
        accuracies = np.array([point.accuracies for point in points if point.varied == name])
        axes.errorbar(values, accuracies.mean(1), accuracies.std(1), marker="o", capsize=4)
        axes.set(xscale="log", xlabel=name, ylabel="accuracy (%): mean and standard deviation")
        axes.set_xticks(values, map(str, values))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    write_figure(path, figure, DPI)
