"""The folder of a training run. An earlier run there stays whole until its replacement is."""

from contextlib import suppress
from pathlib import Path

from omegaconf import OmegaConf

from netvlad import guard, signals
from netvlad.cli import output
from netvlad.cli.config import CONFIG_FILE, REPLACEMENT, Config
from netvlad.errors import InputError
from netvlad.files import write_text
from netvlad.places.places import Places
from netvlad.places.table import write_table
from netvlad.training.job import CHECKPOINT_FILE, MODEL_FILE

RUN_FILES = {**output.RESULTS, MODEL_FILE: "model", CHECKPOINT_FILE: "checkpoint", CONFIG_FILE: "config"}
DATA_FILES = {output.SPLIT: "split", output.SKIPPED: "skipped images"}  # `check` and `eval` write them too


def working_folder(folder: Path, resume: bool) -> Path:
    """Where the run writes: `folder`, or a subfolder while an earlier run is still there."""
    if resume:
        return folder / REPLACEMENT if (folder / REPLACEMENT / CONFIG_FILE).exists() else folder
    return folder / REPLACEMENT if any((folder / name).exists() for name in RUN_FILES) else folder


def check(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse a run that would cost the user anything in `folder`."""
    working = working_folder(folder, resume)
    files = RUN_FILES if resume and working == folder else RUN_FILES | DATA_FILES
    for place in {folder, working}:
        output.check_folder(place, files)
    if working != folder and not (resume or overwrite):
        raise InputError(
            f"{folder} already holds a run. Choose another output_dir, go on with resume={folder}, "
            "or replace it with overwrite=true."
        )
    if resume and (working / MODEL_FILE).exists() and not (working / CHECKPOINT_FILE).exists():
        raise InputError(
            f"{working} has a model but no {CHECKPOINT_FILE}, so its run cannot resume. "
            f"To train on from that model, use model={working / MODEL_FILE} with another output_dir."
        )


def begin(folder: Path, working: Path, config: Config, places: Places) -> None:
    """Record the run's options and data."""
    if not config["resume"] and working != folder:
        for name in [*RUN_FILES, output.SPLIT]:  # of a replacement that never finished
            (working / name).unlink(missing_ok=True)
    elif not config["resume"]:
        output.set_aside(working, [output.SPLIT])  # from `check`, perhaps with the user's changes
    write_text(working / CONFIG_FILE, "config", OmegaConf.to_yaml(config))
    if not (working / output.SPLIT).exists():
        write_table(places, working / output.SPLIT)


def finish(folder: Path, working: Path) -> None:
    """Put a finished replacement in the earlier run's place. Its config goes last, since `resume` follows that."""
    if working == folder:
        return
    with signals.held():
        for name, kind in (DATA_FILES | RUN_FILES).items():
            guard.check_replaceable(folder / name, kind)
            if (working / name).exists():
                (working / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            working.rmdir()
