"""The files in an experiment's folder."""

import logging
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from netvlad.guard import check_output

log = logging.getLogger(__name__)

METRICS, QUERIES, REPORT, SKIPPED, SPLIT = ("metrics.json", "queries.csv", "report.html", "skipped.txt", "split.csv")
CONFIG, MODEL, CHECKPOINT = "config.yaml", "model.safetensors", "checkpoint.pt"
ALSO = "split-also.csv"  # of the data that a run mixed in
RESULTS = {METRICS: "metrics", QUERIES: "results", REPORT: "report"}  # with their kinds


def check_folder(folder: Path, files: Mapping[str, str]) -> None:
    """Before the work: each of these names in `folder` must be free, or hold an earlier output of its kind."""
    for name, kind in files.items():
        check_output(folder / name, kind)


def set_aside(folder: Path, names: Iterable[str]) -> None:
    """Move those of `names` that are in `folder` to a new subfolder `earlier-N`, and say so."""
    present = [name for name in names if (folder / name).exists()]
    if not present:
        return
    candidates = (folder / f"earlier-{number}" for number in count(1))
    earlier = next(path for path in candidates if not path.exists())
    earlier.mkdir()
    for name in present:
        (folder / name).rename(earlier / name)
    log.warning("Moved the earlier %s to %s", ", ".join(present), earlier)
