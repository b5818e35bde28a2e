"""Where an experiment's results go: its folder, standard output and the logger."""

import logging
import secrets
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netvlad.cli.config import METRICS_FILE
from netvlad.errors import InputError, only_a_warning
from netvlad.files import write_csv, write_json
from netvlad.guard import check_output

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

    from netvlad.evaluation.results import Outcomes
    from netvlad.model import Model

log = logging.getLogger(__name__)

METRICS, QUERIES, REPORT, SKIPPED, SPLIT = (METRICS_FILE, "queries.csv", "report.html", "skipped.txt", "split.csv")
RESULTS = {METRICS: "metrics", QUERIES: "results", REPORT: "report"}  # with their kinds


def check_folder(folder: Path, files: Mapping[str, str]) -> None:
    """Before the work: each of these names in `folder` must be free, or hold an earlier output of its kind."""
    for name, kind in files.items():
        check_output(folder / name, kind)


def set_aside(folder: Path, names: Iterable[str]) -> None:
    """Move earlier results out of the way, and say so."""
    if present := [name for name in names if (folder / name).exists()]:
        earlier = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
        earlier.mkdir()
        for name in present:
            (folder / name).rename(earlier / name)
        log.warning("Moved the earlier %s to %s", ", ".join(present), earlier)


def create_logger(config: dict[str, Any]) -> "Logger":
    """A new W&B run's id is written into `config`, so that a resumed run continues it."""
    from pytorch_lightning.loggers import CSVLogger, WandbLogger

    options, folder = config["logger"], config["output_dir"]
    if options["name"] == "csv":
        return CSVLogger(folder, "logs")
    options["id"] = options["id"] or secrets.token_hex(4)
    return WandbLogger(
        options["run_name"],
        folder,
        offline=options["offline"],
        id=options["id"],
        project=options["project"],
        entity=options["entity"],
        config=config,
    )


def start_wandb(logger: "Logger") -> Any:
    """The logger's W&B run, if it has one. It starts before the work, so that a failed login costs none."""
    from pytorch_lightning.loggers import WandbLogger

    if not isinstance(logger, WandbLogger):
        return None
    try:
        Path(str(logger.save_dir)).mkdir(parents=True, exist_ok=True)
        return logger.experiment
    except Exception as error:  # W&B fails in any number of ways
        raise InputError(
            f"Cannot start the W&B run: {error}\nRun wandb login, or set logger.offline=true or logger=csv."
        ) from error


def write_results(
    folder: Path, outcomes: "Outcomes", model: "Model | None", extra: dict[str, Any] | None = None
) -> None:
    """Write the files of `RESULTS`, and print the table."""
    from netvlad.evaluation import report, results

    write_json(folder / METRICS, "metrics", results.as_json(outcomes) | (extra or {}))
    write_csv(folder / QUERIES, "results", results.query_rows(outcomes))
    print(results.as_text(outcomes))
    report.write_report(folder / REPORT, outcomes, model)


def announce(folder: Path, outcomes: "Outcomes", wandb_run: Any) -> None:
    """Once the results are on disk, where no failure here can lose them."""
    from netvlad.evaluation import report

    log.info("Results are in %s; open %s to see the matches.", folder, REPORT)
    if wandb_run:
        with only_a_warning("Uploading the results to W&B"):
            report.send_to_wandb(wandb_run, outcomes)
            wandb_run.finish()
