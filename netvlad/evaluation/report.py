"""One HTML file that records a run or a comparison, and opens offline."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from netvlad import __version__
from netvlad.config import flatten
from netvlad.evaluation import charts, results
from netvlad.evaluation.clusters import cluster_pictures
from netvlad.evaluation.gallery import Entry, compared, gallery
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.results import Outcomes
from netvlad.files import write_text
from netvlad.images.decode import UnreadableImage, picture, reduced_jpeg
from netvlad.model import Model
from netvlad.work import in_threads

THUMBNAIL_PIXELS = 200 * 140
HARDEST_PLACES = 10
SECRET = re.compile(r"(^|[._])(api_?key|key|token|password|secret)$", re.IGNORECASE)  # reports get passed around


def write_report(
    path: Path,
    outcomes: Outcomes,
    model: Model | None,
    settings: Mapping[str, Any] | None = None,
    training: Mapping[str, Any] | None = None,
) -> None:
    """`model` is the first method's. `training` holds `best_epoch`, `epochs` and perhaps `steps`."""
    entries, first = gallery(outcomes), next(iter(outcomes.values()))
    has_labels = first.split.database.labels is not None
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"data_url": _data_url, "file_name": lambda path: Path(path).name}
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    page = template.render(
        compared=list(compared(outcomes)),
        table=results.table_rows(outcomes),
        differences=results.difference_rows(outcomes),
        paired=results.PAIRED,
        protocol=results.protocol_lines(outcomes),
        caveats=results.protocol(outcomes)["caveats"],
        training=charts.training_curves(training) if training and training["epochs"] else None,
        curves=charts.curves(outcomes),
        positions=None if has_labels else charts.hits_by_position(first),
        hardest=_hardest_places(first) if has_labels else None,
        clusters=cluster_pictures(first, model),
        gallery=entries,
        thumbnails=_thumbnails(entries),
        queries=len(first.split.queries),
        depth=first.ranking.ids.shape[1],
        settings=list(_settings(settings or {})),
        version=__version__,
    )
    write_text(path, "report", page)


def _data_url(content: bytes) -> str:
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _thumbnails(entries: list[Entry]) -> dict[str, bytes | None]:
    """By path. Descriptors can be scored where their images are not at hand."""

    def thumbnail(path: str) -> bytes | None:
        try:
            return reduced_jpeg(path, THUMBNAIL_PIXELS, 70)
        except UnreadableImage:
            return None

    shown = {entry.path for entry in entries} | {entry.wanted.path for entry in entries if entry.wanted}
    shown |= {match.path for entry in entries for matches in entry.methods.values() for match in matches}
    paths = sorted(shown)
    return dict(zip(paths, in_threads(thumbnail, paths), strict=True))


def _hardest_places(outcome: Outcome) -> list[list[str]]:
    """A table of the places whose queries do worst."""
    labels = outcome.split.queries.labels
    assert labels is not None
    place, counts = outcome.stretches, np.bincount(outcome.stretches)
    recalls, precisions = (100 * np.bincount(place, outcome.per_query(rank)) / counts for rank in (1, None))
    rows = [["place", "queries", "database images", "R@1", "mAP"]]
    for number in np.argsort(precisions, kind="stable")[:HARDEST_PLACES]:
        query = (place == number).argmax()
        sizes = f"{counts[number]:,}", f"{outcome.split.positives[query]:,}"
        rows.append([labels[query] or "no place", *sizes, f"{recalls[number]:.0f}", f"{precisions[number]:.1f}"])
    return rows


def _settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each option under the name that overrides it."""
    for key, value in flatten(settings):
        if SECRET.search(key):
            yield key, "(hidden)"
        else:
            yield key, str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def send_to_wandb(run: Any, outcomes: Outcomes, prefix: str = "") -> None:
    """The figures, the curves and the gallery's best matches, under names that start with `prefix`."""
    import wandb

    entries, rows = gallery(outcomes), []
    thumbnails = _thumbnails(entries)
    for entry in entries:
        for name, matches in entry.methods.items():
            for match in matches[:1]:
                pair = thumbnails[entry.path], thumbnails[match.path]
                images = (wandb.Image(picture(image, THUMBNAIL_PIXELS)) if image else None for image in pair)
                rows.append([name, *images, match.score, match.where, match.right])
    logged: dict[str, Any] = {
        "curves": wandb.Image(picture(charts.curves(outcomes), 10**7)),
        "gallery": wandb.Table(columns=["method", "query", "best match", "score", "distance", "right"], data=rows),
    }
    for name, outcome in outcomes.items():
        group = f"{outcome.split.name}/{name}"
        logged |= {f"{group}/recall@{rank}": value for rank, value in outcome.summary()["recall"].items()}
        if outcome.map is not None:
            logged[f"{group}/map"] = outcome.map
    run.log({prefix + key: value for key, value in logged.items()})
