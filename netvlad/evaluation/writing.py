"""Where results go: a folder, standard output and W&B."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netvlad.errors import only_a_warning
from netvlad.files import write_csv, write_json
from netvlad.outputs import METRICS, QUERIES, REPORT

if TYPE_CHECKING:
    from netvlad.evaluation.results import Outcomes
    from netvlad.model import Model

log = logging.getLogger(__name__)


def save_results(
    folder: Path, outcomes: "Outcomes", model: "Model | None", extra: dict[str, Any] | None = None
) -> None:
    """Write the files of `RESULTS`. `model` is the first method's.

    `extra` joins metrics.json, but for its `settings`. The report shows those, and the curves of its `training`.
    """
    from netvlad.evaluation import report, results

    extra = dict(extra or {})
    settings = extra.pop("settings", None)
    write_json(folder / METRICS, "metrics", results.as_json(outcomes) | extra)
    write_csv(folder / QUERIES, "results", results.query_rows(outcomes))
    report.write_report(folder / REPORT, outcomes, model, settings, extra.get("training"))


def announce(folder: Path, outcomes: "Outcomes", wandb_run: Any) -> None:
    """Say where the results are, and upload them. Call it once they are on disk, where no failure can lose them."""
    log.info("Results are in %s; open %s to see the matches.", folder, REPORT)
    if wandb_run:
        upload(wandb_run, {"": outcomes})


def upload(wandb_run: Any, data_sets: Mapping[str, "Outcomes"]) -> None:
    """Send each data set's results to W&B under its name, and finish the run."""
    from netvlad.evaluation import report

    with only_a_warning("Uploading the results to W&B"):
        for name, outcomes in data_sets.items():
            report.send_to_wandb(wandb_run, outcomes, f"{name}/" if name else "")
        wandb_run.finish()


def log_recalls(logger: Any, data_sets: Mapping[str, "Outcomes"]) -> None:
    """Log the recalls and the mAP to one of Lightning's loggers other than W&B's, which take only numbers."""
    with only_a_warning("Logging"):
        for name, outcomes in data_sets.items():
            for method, outcome in outcomes.items():
                figures = {f"recall@{rank}": value for rank, value in outcome.summary()["recall"].items()}
                if outcome.map is not None:
                    figures["map"] = outcome.map
                logger.log_metrics({f"{name}/{method}/{key}".lstrip("/"): value for key, value in figures.items()})
        logger.finalize("success")
