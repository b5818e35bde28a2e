"""The report's pictures."""

import io

import numpy as np
import torch
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from PIL import Image

from netvlad.aggregation import ResidualSum, unit
from netvlad.evaluation.recall import RANKS, Outcome, precision_curve
from netvlad.evaluation.results import Outcomes
from netvlad.images.decode import decode, reduced_jpeg
from netvlad.model import Model

HIT, MISS = "#1a7f5a", "#d1432b"
OVERLAY_PIXELS = 480 * 320


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def curves(outcomes: Outcomes) -> bytes:
    """Recall@N, and the precision and recall of best matches as the score threshold falls."""
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    ranks = range(1, RANKS[-1] + 1)
    for name, outcome in outcomes.items():
        left.plot(ranks, [outcome.recall(rank) for rank in ranks], label=name)
        _, precision, found = precision_curve(outcome.ranking.scores[:, 0], outcome.right[:, 0])
        right.plot(100 * found / (outcome.split.positives > 0).sum(), 100 * precision)
    left.set(xlabel="N", ylabel="Recall@N (%)", xticks=RANKS, ylim=(0, 101))
    right.set(xlabel="Recall of queries that have a match (%)", ylabel="Precision (%)", xlim=(0, 100), ylim=(0, 101))
    left.legend(frameon=False, loc="lower right")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    return _png(figure)


def hits_by_position(outcome: Outcome) -> bytes:
    figure = Figure((10, 5), layout="constrained")
    axes = figure.subplots()
    split, hit = outcome.split, outcome.right[:, 0]
    possible = split.positives > 0
    for label, rows, marker, colour in (
        ("hit", hit, "o", HIT),
        ("miss", ~hit & possible, "x", MISS),
        ("no possible match", ~possible, "s", "grey"),
    ):
        axes.plot(*split.queries.plane[rows].T, marker, color=colour, markersize=4, label=f"{label} ({rows.sum():,})")
    unit_name = split.queries.unit
    axes.set(aspect="equal", adjustable="datalim", xlabel=f"east ({unit_name})", ylabel=f"north ({unit_name})")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _png(figure)


@torch.no_grad()
def cluster_overlay(model: Model, path: str) -> bytes:
    """The image with each region tinted by the cluster that it mostly goes to."""
    assert isinstance(model.aggregation, ResidualSum)
    pixels = decode(path, model.sizing)
    descriptors = unit(model.features(torch.tensor(pixels[None], device=model.device)).descriptors)
    clusters = model.aggregation.assign(descriptors, descriptors.new_ones(1)).argmax(2).cpu().numpy()
    grid = clusters.reshape(pixels.shape[0] // model.features.stride, -1)
    # Steps of the golden ratio keep neighbouring cluster numbers far apart in hue.
    colours = hsv_to_rgb(np.stack([grid * 0.618 % 1, 0.6 + 0.4 * (grid % 2), 1 - 0.25 * (grid % 3)], 2))
    tint = Image.fromarray((255 * colours).astype(np.uint8)).resize(pixels.shape[1::-1], Image.Resampling.NEAREST)
    return reduced_jpeg(Image.blend(Image.fromarray(pixels), tint, 0.45), OVERLAY_PIXELS)
