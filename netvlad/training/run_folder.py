"""The folder of a training run. An earlier run there stays whole until its replacement is."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from netvlad import guard, outputs, signals
from netvlad.config import GROUPS, Config
from netvlad.errors import InputError
from netvlad.outputs import CHECKPOINT, CONFIG, MODEL

if TYPE_CHECKING:
    from netvlad.places.places import Places

REPLACEMENT = "replacement"  # the subfolder where a run waits until it can take an earlier one's place
FROM_PYTHON = "python"  # the name of data that `netvlad.train` was given
FREE_ON_RESUME = (  # prefixes of the options that a resumed run may change
    "trainer.",
    "callbacks",
    "cache.",
    "checkpoint_minutes",
    "logger",
    "skip_damaged",
    "recipe.epochs",
    "recipe.patience",
    "whitening.",
    "unknown_precision",
)
# File names, each with its kind in `guard.KINDS`.
RUN_FILES = {**outputs.RESULTS, MODEL: "model", CHECKPOINT: "checkpoint", CONFIG: "config"}
DATA_FILES = {outputs.SPLIT: "split", outputs.ALSO: "split", outputs.SKIPPED: "skipped images"}  # not only of runs


def working_folder(folder: Path, resume: bool) -> Path:
    """Where the run writes: `folder`, or a subfolder while an earlier run is still there."""
    if resume:
        is_replacing = (folder / REPLACEMENT / CONFIG).exists()
    else:
        is_replacing = any((folder / name).exists() for name in RUN_FILES)
    return folder / REPLACEMENT if is_replacing else folder


def check(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse a run that would overwrite anything in `folder` that it may not, or that cannot resume there."""
    working = working_folder(folder, resume)
    files = RUN_FILES if resume and working == folder else RUN_FILES | DATA_FILES
    for place in {folder, working}:
        outputs.check_folder(place, files)
    if working != folder and not (resume or overwrite):
        raise InputError(
            f"{folder} already holds a run. Choose another output_dir, go on with resume={folder}, "
            "or replace it with overwrite=true."
        )
    if resume and (working / MODEL).exists() and not (working / CHECKPOINT).exists():
        raise InputError(
            f"{working} has a model but no {CHECKPOINT}, so its run cannot resume. "
            f"To train on from that model, use model={working / MODEL} with another output_dir."
        )


def begin(folder: Path, working: Path, config: Config, places: "Places", also: Mapping[str, "Places"]) -> None:
    """Write the run's config.yaml and its splits to its `working` folder."""
    from netvlad.files import write_text
    from netvlad.places.table import write_sources, write_table

    if not config["resume"] and working != folder:
        for name in [*RUN_FILES, outputs.SPLIT, outputs.ALSO]:  # of a replacement that never finished
            (working / name).unlink(missing_ok=True)
    elif not config["resume"]:
        outputs.set_aside(working, [outputs.SPLIT, outputs.ALSO])  # from `check`, perhaps with the user's changes
    # A new run may start from this file, and must not then take this one's place.
    write_text(working / CONFIG, "config", OmegaConf.to_yaml(config | {"resume": None, "overwrite": False}))
    if not (working / outputs.SPLIT).exists():
        write_table(places, working / outputs.SPLIT)
    if also and not (working / outputs.ALSO).exists():
        write_sources(also, working / outputs.ALSO)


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


def newest_config(folder: Path) -> Path | None:
    """The config.yaml of the latest run in `folder`, which may be an unfinished replacement."""
    for path in (folder / REPLACEMENT / CONFIG, folder / CONFIG):
        if path.is_file():
            return path
    return None


def how_to_resume(folder: Path, from_python: bool) -> str:
    """The sentence that tells the user how to go on with the stopped run in `folder`."""
    if from_python:
        return f"Go on by making the same call with resume={str(folder)!r}."
    return f"Go on with: netvlad train resume={shlex.quote(str(folder))}"


def resumed_config(asked: Config, given: list[str]) -> Config:
    """The config of the run in `asked["resume"]`. The `given` keys may change how it runs, but not what it learns."""
    folder, newest = asked["resume"], newest_config(Path(asked["resume"]))
    if newest is None:
        raise InputError(f"There is no run to resume in {folder}: it has no {CONFIG}.")
    if not guard.KINDS["config"](newest):
        raise InputError(f"There is no run to resume in {folder}: netvlad did not write {newest}.")
    if asked["output_dir"] not in (None, folder):
        raise InputError(f"A run resumes in its own folder, so output_dir has no effect. Copy {folder} there first.")
    config: Any = OmegaConf.load(newest)
    if config.data.get("name") == FROM_PYTHON and asked["data"].get("name") != FROM_PYTHON:
        raise InputError(f"netvlad.train started the run in {folder}. {how_to_resume(folder, from_python=True)}")
    _upgrade(config)
    planned_epochs = config.trainer.max_epochs
    wanted = OmegaConf.create(asked)
    for key in sorted(set(given) - {"resume", "output_dir", "overwrite"}):
        compared = f"{key}.name" if key in GROUPS else key
        old, new = OmegaConf.select(config, compared), OmegaConf.select(wanted, compared)
        if old == new:
            continue
        if not key.startswith(FREE_ON_RESUME):
            raise InputError(
                f"The run in {folder} has {compared}={old}, and resume cannot change it to {new}. "
                f"To go on from its weights in a new run, use model={folder}/{MODEL}."
            )
        OmegaConf.update(config, key, OmegaConf.select(wanted, key), merge=False)
    if "recipe.epochs" in given and "trainer.max_epochs" not in given:
        config.trainer.max_epochs = asked["recipe"]["epochs"]
    if config.trainer.max_epochs > planned_epochs and "recipe.patience" not in given:
        config.recipe.patience = None  # or a run that stopped early could not go on
    config.output_dir = config.resume = folder
    plain: Any = OmegaConf.to_container(config)
    return plain


def _upgrade(config: Any) -> None:
    """Bring an earlier release's config.yaml up to date, in place."""
    if config.recipe.name == "paper" and "project" not in config.whitening and config.whitening.dim == 4096:
        config.whitening.dim, config.whitening.project = None, True  # as 0.2.0 meant it: at most
    config.recipe.pop("transformer_output", None)  # backbone.output_layer holds its value
    config.setdefault("aggregator", {"name": "netvlad"})
