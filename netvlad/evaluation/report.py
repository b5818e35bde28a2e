"""One HTML file that shows a comparison and opens offline."""

import base64
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from netvlad.aggregation import ResidualSum
from netvlad.evaluation import charts
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.results import Outcomes, protocol_lines, table_rows
from netvlad.features.backbone import Backbone
from netvlad.files import write_text
from netvlad.images.decode import picture, reduced_jpeg
from netvlad.model import Model
from netvlad.whitening import spread
from netvlad.work import in_threads

GALLERY_EACH = 16  # failures, disagreements and hits: the file's size does not grow with the split's
MATCHES_SHOWN = 4
CLUSTER_PAIRS = 3
THUMBNAIL_PIXELS = 200 * 140


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _compared(outcomes: Outcomes) -> dict[str, Outcome]:
    """The first method, and bag of words beside it where that was run."""
    first, *others = outcomes
    return {name: outcomes[name] for name in [first, *[name for name in others if name.endswith("bow")][:1]]}


def _gallery(outcomes: Outcomes) -> list[dict[str, Any]]:
    compared = _compared(outcomes)
    hits = np.array([outcome.right[:, 0] for outcome in compared.values()])
    failed, disagree = ~hits[0], hits[0] != hits[-1]
    kinds = [np.flatnonzero(kind) for kind in (failed, disagree, ~failed)]
    rows = sorted({int(kind[place]) for kind in kinds for place in spread(len(kind), GALLERY_EACH)})
    split = next(iter(compared.values())).split
    return [
        {
            "path": split.queries.paths[row],
            "failed": failed[row],
            "disagree": disagree[row],
            "impossible": split.positives[row] == 0,
            "methods": {name: list(_matches(outcome, row)) for name, outcome in compared.items()},
        }
        for row in rows
    ]


def _matches(outcome: Outcome, row: int) -> Iterator[dict[str, Any]]:
    split = outcome.split
    for image, distance in zip(outcome.ranking.ids[row, :MATCHES_SHOWN], outcome.distances[row], strict=False):
        if image >= 0:
            label = f"{distance:,.0f} {split.database.unit}"
            yield {"path": split.database.paths[image], "distance": label, "right": distance <= split.radius}


def _cluster_pictures(outcome: Outcome, model: Model | None) -> list[str]:
    if not (model and isinstance(model.features, Backbone) and isinstance(model.aggregation, ResidualSum)):
        return []
    rows = np.flatnonzero(outcome.right[:, 0]) if outcome.right[:, 0].any() else np.arange(1)
    split, pictures = outcome.split, []
    for row in rows[spread(len(rows), CLUSTER_PAIRS)]:
        for path in (split.queries.paths[row], split.database.paths[outcome.ranking.ids[row, 0]]):
            pictures.append(_data_url(charts.cluster_overlay(model, path), "jpeg"))
    return pictures


def write_report(path: Path, outcomes: Outcomes, model: Model | None) -> None:
    gallery, first = _gallery(outcomes), next(iter(outcomes.values()))
    shown = [[entry, *(match for matches in entry["methods"].values() for match in matches)] for entry in gallery]
    paths = sorted({image["path"] for images in shown for image in images})
    thumbnails = in_threads(lambda path: _data_url(reduced_jpeg(path, THUMBNAIL_PIXELS, 70), "jpeg"), paths)
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = (
        Environment(autoescape=True, trim_blocks=True)
        .from_string(template)
        .render(
            compared=list(_compared(outcomes)),
            table=table_rows(outcomes),
            protocol=protocol_lines(outcomes),
            curves=_data_url(charts.curves(outcomes), "png"),
            positions=_data_url(charts.hits_by_position(first), "png"),
            gallery=gallery,
            queries=len(first.split.queries),
            thumbnails=dict(zip(paths, thumbnails, strict=True)),
            clusters=_cluster_pictures(first, model),
            file_name=lambda path: Path(path).name,
        )
    )
    write_text(path, "report", page)


def send_to_wandb(run: Any, outcomes: Outcomes) -> None:
    import wandb

    rows = []
    for entry in _gallery(outcomes):
        for name, matches in entry["methods"].items():
            for match in matches[:1]:
                images = (wandb.Image(picture(image["path"], THUMBNAIL_PIXELS)) for image in (entry, match))
                rows.append([name, *images, match["distance"], bool(match["right"])])
    first = next(iter(outcomes.values()))
    recalls = {
        f"{first.split.name}/{name}/recall@{rank}": value
        for name, outcome in outcomes.items()
        for rank, value in outcome.summary()["recall"].items()
    }
    gallery = wandb.Table(columns=["method", "query", "best match", "distance", "right"], data=rows)
    run.log(recalls | {"curves": wandb.Image(picture(charts.curves(outcomes), 10**7)), "gallery": gallery})
