"""`python train.py` and `netvlad train`."""

import shlex
from pathlib import Path

from netvlad.config import Config, is_dated
from netvlad.evaluation.results import as_text
from netvlad.outputs import MODEL
from netvlad.signals import Stopped
from netvlad.training.cluster import requeue_if_asked
from netvlad.training.experiment import run_experiment


def run(config: Config) -> None:
    """Train, and print the test results. After the demo, suggest what to try next."""
    folder = Path(config["output_dir"])
    try:
        finished = run_experiment(config)
    except Stopped as stop:
        if config["resume"] or not is_dated(folder):  # a requeued job would make itself another folder
            requeue_if_asked(stop.signal)
        raise
    print(as_text(finished.outcomes))
    if config["data"].get("name") == "demo" and not config["data"].get("_target_"):
        print(_next_steps(folder, Path(config["data"]["root"])))


def _next_steps(folder: Path, street: Path) -> str:
    def shown(path: Path) -> str:
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    model, stored, test = shown(folder / MODEL), shown(folder / "map"), street / "images" / "test"
    query = min((test / "queries").iterdir())
    return f"""
Next, try:
  netvlad embed {model} {shown(test)} -o {shown(folder / "embeddings.npz")}
  netvlad index {model} {shown(test / "database")} -o {stored}
  netvlad search {stored} {shown(query)}
  netvlad train data=photos data.root=YOUR_PHOTOS"""
