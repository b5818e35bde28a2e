"""The jobs of a `--multirun`, and the table that ends it."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from tabulate import tabulate

from netvlad.cli.config import key_of
from netvlad.errors import InputError
from netvlad.outputs import METRICS
from netvlad.signals import on_a_signal_say

log = logging.getLogger(__name__)


def records_in(folder: Path, dated: Path) -> Path:
    """The folder where a sweep's jobs leave their rows of the table. A launcher may run them on other machines."""
    return folder / f".jobs-{dated.name}"


def run_job(command: str, flags: list[str], records: Path) -> float | None:
    """Run Hydra's current job, and return its first figure for a sweeper to maximise.

    It gets a process with plain overrides, so that its DDP ranks rerun this job and not the sweep.
    """
    hydra = HydraConfig.get()
    number, folder = int(hydra.job.num), Path(hydra.runtime.output_dir)
    overrides = [override for override in hydra.overrides.task if key_of(override) != "output_dir"]
    kept = [override for override in hydra.overrides.hydra if key_of(override) == "hydra.searchpath"]
    own = [f"output_dir={folder}", f"hydra.run.dir={folder}", "hydra.mode=RUN", f"hydra.job.num={number}"]
    arguments = [sys.executable, "-m", "netvlad", command, *flags, *overrides, *kept, *own]
    with subprocess.Popen(arguments, cwd=hydra.runtime.cwd) as job, on_a_signal_say("Later jobs have not run."):
        try:
            job.wait()
        finally:
            job.terminate()  # when the sweep is stopped, so that the job saves its checkpoint
    figures = {} if job.returncode else _figures(folder)
    records.mkdir(parents=True, exist_ok=True)
    record = {"job": number, "overrides": overrides, "figures": figures, "failed": bool(job.returncode)}
    (records / f"{number}.json").write_text(json.dumps(record), encoding="utf-8")
    if job.returncode:
        raise InputError(f"Job {number} of the sweep failed. Its message is above, or in its launcher's log.")
    return next(iter(figures.values()), None)


def _figures(folder: Path) -> dict[str, float]:
    """The headline results in a job's folder. Validation comes first, so that no sweeper tunes on the test split."""
    metrics: dict[str, Any] = json.loads((folder / METRICS).read_bytes()) if (folder / METRICS).exists() else {}
    figures = {}
    if "validation" in metrics:
        figures["val R@1"] = metrics["validation"]["recall"]["1"]
    if "methods" in metrics:
        first, split = next(iter(metrics["methods"].values())), metrics["protocol"]["split"]
        figures |= {f"{split} R@{rank}": first["recall"][rank] for rank in ("1", "5")}
    if "accuracy" in metrics:
        figures["accuracy"] = metrics["accuracy"]
    return figures


def print_table(records: Path) -> None:
    """Print a row for each job that ended, with the overrides that set it apart, and remove the records."""
    if not records.is_dir():
        return
    jobs = sorted((json.loads(file.read_bytes()) for file in records.iterdir()), key=lambda job: job["job"])
    shutil.rmtree(records)
    shared = set.intersection(*(set(job["overrides"]) for job in jobs))
    rows = []
    for job in jobs:
        own = [override for override in job["overrides"] if override not in shared]
        varied = {key_of(override): override.partition("=")[2] for override in own}
        figures = {name: f"{value:.1f}" for name, value in job["figures"].items()}
        rows.append({"job": job["job"], **varied, **figures, "status": "failed" if job["failed"] else "done"})
    print(f"\n{tabulate(rows, 'keys', disable_numparse=True)}")
