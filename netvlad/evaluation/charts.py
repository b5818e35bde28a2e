"""The report's charts, each as the bytes of a PNG file."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from scipy import ndimage

from netvlad.evaluation.recall import RANKS, Outcome, precision_curve
from netvlad.evaluation.results import Outcomes
from netvlad.places.plot import label_map
from netvlad.work import spread

HIT, MISS, FAINT = "#1a7f5a", "#d1432b", "#c3c9d0"
WIDTH = 11  # inches, which fill the page
MAX_MAP_POINTS = 20_000  # of the database, in a map
MAX_AREAS = 6
LOSS_POINTS = 40  # of the smoothed curve
AREA_GRID = 64  # areas lie at least this share of the whole apart


def _png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def training_curves(training: Mapping[str, Any]) -> bytes:
    """The loss by step, or else by epoch, and the validation recalls by epoch."""
    figure = Figure((WIDTH, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs, steps = training["epochs"], training.get("steps")
    if steps:
        at, losses = np.array([(step["step"], step["loss"]) for step in steps], float).T
        points = len(at) if len(at) < 2 * LOSS_POINTS else LOSS_POINTS
        parts = np.array_split(np.arange(len(at)), points)
        left.plot(at, losses, color=FAINT, linewidth=0.8)
        left.plot([at[part].mean() for part in parts], [losses[part].mean() for part in parts], ".-")
    else:
        trained = [epoch for epoch in epochs if "loss" in epoch]
        left.plot([epoch["epoch"] for epoch in trained], [epoch["loss"] for epoch in trained], "o-")
    left.set(title="Training loss", xlabel="step" if steps else "epoch")
    for rank in RANKS[:3]:
        scored = [epoch for epoch in epochs if f"recall@{rank}" in epoch]
        recalls = [epoch[f"recall@{rank}"] for epoch in scored]
        right.plot([epoch["epoch"] for epoch in scored], recalls, "o-", markersize=4, label=f"R@{rank}")
    right.axvline(training["best_epoch"], color="grey", linestyle=":", label="saved epoch")
    right.set(title="Validation recall, before whitening (%)", xlabel="epoch (0: before training)")
    right.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _png(figure)


def curves(outcomes: Outcomes) -> bytes:
    """Recall@N; the precision of best matches as the score threshold falls; and how far off those matches are."""
    split = next(iter(outcomes.values())).split
    figure = Figure((WIDTH, 3.8), layout="constrained")
    has_distances = split.database.labels is None
    panels = figure.subplots(1, 3 if has_distances else 2)
    by_rank, by_score = panels[:2]
    ranks = range(1, RANKS[-1] + 1)
    for outcome in outcomes.values():
        by_rank.plot(ranks, [outcome.recall(rank) for rank in ranks])
        _, precision, found = precision_curve(outcome.ranking.scores[:, 0], outcome.right[:, 0])
        by_score.plot(100 * found / (split.positives > 0).sum(), 100 * precision)
    # Matplotlib would read a name between dollars as a formula.
    names = [name.replace("$", r"\$") for name in outcomes]
    figure.legend(list(by_rank.lines), names, frameon=False, loc="outside upper center", ncols=min(len(names), 5))
    by_rank.set(xlabel="N", ylabel="Recall@N (%)", xticks=RANKS, ylim=(0, 101))
    by_score.set(xlabel="Recall, as the score threshold falls (%)", ylabel="Precision of best matches (%)")
    by_score.set(xlim=(0, 100), ylim=(0, 101))
    if has_distances:
        _draw_recall_by_distance(panels[2], outcomes)
    return _png(figure)


def _draw_recall_by_distance(axes: Axes, outcomes: Outcomes) -> None:
    """Recall@1 for distance thresholds from a tenth of the radius to 40 times it."""
    split = next(iter(outcomes.values())).split
    limits = (split.radius or 1) * np.geomspace(0.1, 40, 200)
    for outcome in outcomes.values():
        within = np.searchsorted(np.sort(outcome.distances[:, 0]), limits, side="right")
        axes.plot(limits, 100 * within / len(split.queries))
    axes.axvline(max(split.radius, limits[0]), color="grey", linestyle=":")
    axes.set(xscale="log", xlabel=f"distance ({split.database.unit})", ylabel="Best matches within it (%)")
    axes.set(ylim=(0, 101))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))


def hits_by_position(outcome: Outcome) -> bytes:
    """A map of hits and misses, or along a route the frame that each query is matched to."""
    figure = _along_route(outcome) if outcome.split.database.unit == "frames" else _on_maps(outcome)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4)
    return _png(figure)


def _draw_queries(axes: Axes, outcome: Outcome, points: np.ndarray, shown: np.ndarray) -> None:
    """Mark the queries at `points` (Q, 2) as hits or misses. Only the `shown` are drawn; the legend counts all."""
    hit, possible = outcome.right[:, 0], outcome.split.positives > 0
    size = 5 if shown.sum() < 2000 else 2
    kinds = [("hit", hit, "o", HIT), ("miss", ~hit & possible, "x", MISS), ("no possible match", ~possible, "s", "k")]
    for label, rows, marker, colour in kinds:
        if rows.any():
            style: Any = {"color": colour, "markersize": size, "label": f"{label} ({rows.sum():,})"}
            axes.plot(*points[rows & shown].T, marker, fillstyle="full" if label == "hit" else "none", **style)


def _along_route(outcome: Outcome) -> Figure:
    figure = Figure((WIDTH, 4.5), layout="constrained")
    axes, split, best = figure.subplots(), outcome.split, outcome.ranking.ids[:, 0]
    frames = np.column_stack([split.queries.positions[:, 0], split.database.positions[best, 0]])
    _draw_queries(axes, outcome, frames, best >= 0)
    axes.set(xlabel="query frame", ylabel="frame of its best match")
    return figure


def _on_maps(outcome: Outcome) -> Figure:
    """A map for each area that has queries. On one map of them all, each would be a dot."""
    split = outcome.split
    database, queries = split.planes
    database = database[spread(len(database), MAX_MAP_POINTS)]
    shown = areas(queries, split.radius)
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    width, height = np.ptp(queries, axis=0) + max(split.radius, 1)
    tall = np.clip(WIDTH * height / width, 2.5, 7.5) if len(shown) == 1 else rows * 3.5
    figure = Figure((WIDTH, tall + 0.5), layout="constrained")
    for number, inside in enumerate(shown, 1):
        axes, margin = figure.add_subplot(rows, columns, number), 2 * split.radius
        low, high = queries[inside].min(0) - margin, queries[inside].max(0) + margin
        near = database[((database >= low) & (database <= high)).all(1)]
        axes.plot(*(near - low).T, "o", color=FAINT, markersize=8, markeredgewidth=0, label="database")
        _draw_queries(axes, outcome, queries - low, inside)
        label_map(axes, split.database.unit)
        if len(shown) > 1:
            axes.set_title(f"{inside.sum():,} queries, {outcome.right[inside, 0].mean():.0%} hits", size=10)
    if hidden := len(queries) - sum(int(inside.sum()) for inside in shown):
        figure.supxlabel(f"{hidden:,} queries in smaller areas are not shown.", size=10)
    return figure


def areas(points: np.ndarray, radius: float) -> list[np.ndarray]:
    """Masks (n,) of the fullest groups of points that lie far apart, or one of all if a single map shows them well."""
    extent = np.ptp(points, axis=0).max()
    cell_side = max(extent / AREA_GRID, 4 * radius, 1e-9)
    cells = ((points - points.min(0)) // cell_side).astype(int)
    occupied = np.zeros(cells.max(0) + 1, bool)
    occupied[*cells.T] = True
    components, _ = ndimage.label(occupied, np.ones((3, 3)))  # diagonal neighbours are connected too
    area = components[*cells.T]
    numbers, counts = np.unique(area, return_counts=True)
    fullest = numbers[np.argsort(-counts, kind="stable")[:MAX_AREAS]]
    masks = [area == number for number in fullest]
    one_fills_the_map = np.ptp(points[masks[0]], axis=0).max() > extent / 2
    too_many_hidden = np.sum(masks) < 0.8 * len(points)
    if one_fills_the_map or too_many_hidden:
        return [np.ones(len(points), bool)]
    return masks
