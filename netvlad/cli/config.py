"""From Hydra overrides to a checked, plain config."""

import difflib
import os
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from netvlad import guard
from netvlad.cli.idle_options import refuse_idle_options
from netvlad.errors import InputError, check_choice
from netvlad.signals import Stopped

Config = dict[str, Any]

PACKAGE = Path(__file__).parents[1]
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
CONFIG_FILE, METRICS_FILE = "config.yaml", "metrics.json"
REPLACEMENT = "replacement"  # the subfolder where a run waits until it can take an earlier one's place
GROUPS = {name: name for name in ("data", "backbone", "recipe", "logger")} | {"val_data": "data", "test_data": "data"}
TOP_PATHS = {"output_dir", "model", "resume", "train", "test"}
NESTED_PATHS = {"root", "path", "database", "queries", "structs", "weights", "dir"}
FREE_ON_RESUME = (
    *("trainer.", "cache.", "checkpoint_minutes", "logger", "skip_damaged"),
    *("recipe.epochs", "recipe.patience", "whitening.", "unknown_precision"),
)
JOINED_FOLDER = "NETVLAD_RUN_FOLDER"  # how a parent hands its dated folder to the ranks that it starts


def configure(command: str, arguments: list[str], summary: str) -> Config | None:
    """The config to run with, or None where the arguments asked for help, a printout or a sweep."""
    flags = [argument for argument in arguments if argument.startswith("-")]
    for flag in flags:
        check_choice("option", flag, ["-h", "--help", "--cfg", "-m", "--multirun"])
    overrides = [_quoted(a) for a in arguments if a not in flags and (a != "job" or "--cfg" not in flags)]
    try:
        if {"-h", "--help"} & set(flags):
            print(_help(command, summary))
        elif "--cfg" in flags:
            print(OmegaConf.to_yaml(_compose(command, overrides)), end="")
        elif flags:
            _sweep(command, overrides)
        else:
            return _resolve(command, overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"{str(error).splitlines()[0]}. See: netvlad {command} --help") from error
    return None


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(override: str) -> str:
    """Hydra's grammar rejects many paths, and reads a folder named 2024_01 as a number."""
    key, equals, value = override.partition("=")
    if not equals and not override.startswith("~"):
        raise InputError(f"'{override}' is not an override. Write KEY=VALUE, with shell quotes around any spaces.")
    is_path = _key(key) in TOP_PATHS or ("." in key and key.rpartition(".")[2] in NESTED_PATHS)
    if not is_path or value == "null" or (value == "random" and key.endswith("weights")):
        return override
    if not value:
        raise InputError(f"{key} is empty. Give it a path.")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return f"{key}={QuotedString(str(Path(value).expanduser().absolute()), Quote.single).with_quotes()}"


def _choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))


def _keys(config: Any, prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")


def _compose(command: str, overrides: list[str]) -> DictConfig:
    groups = [override for override in overrides if _key(override) in GROUPS]
    values = [override for override in overrides if override not in groups]
    for override in groups:
        check_choice(_key(override), override.partition("=")[2], _choices(GROUPS[_key(override)]))
    groups = [f"data@{group}" if _key(group).endswith("_data") else group for group in groups]
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        try:
            return compose(command, groups + values)
        except HydraException:
            known = list(_keys(OmegaConf.to_container(compose(command, groups))))
            for key in (_key(override) for override in values if not override.startswith("+")):
                if key not in known:
                    raise InputError(_unknown_option(command, key, known)) from None
            raise


def _unknown_option(command: str, key: str, known: list[str]) -> str:
    like = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1, 0.75)
    hint = f" Did you mean {like[0]}?" if like else ""
    if key.startswith("data."):
        hint += f" This data takes: {', '.join(name for name in known if name.startswith('data.'))}."
    return f"Unknown option '{key}'.{hint} See: netvlad {command} --help"


def _resolve(command: str, overrides: list[str]) -> Config:
    resumed = [override for override in overrides if _key(override) == "resume" and override != "resume=null"]
    config = _resumed(str(_compose(command, resumed).resume), overrides) if resumed else _compose(command, overrides)
    if command == "train" and not resumed and _is_requeued(config):
        return _resolve(command, [*overrides, _quoted(f"resume={config.output_dir}")])
    if missing := OmegaConf.missing_keys(OmegaConf.create(OmegaConf.to_container(config))):
        raise InputError(f"Give a value for {' and '.join(f'{key}=...' for key in sorted(missing))}")
    if config.get("data", {}).get("name") == "demo" and "data.root" in map(_key, overrides) and not resumed:
        raise InputError(f"Say what data.root holds, with data=NAME: {', '.join(_choices('data'))}.")
    if command == "calibrate" and "data" not in map(_key, overrides):
        raise InputError(f"Say what to set the threshold on, with data=NAME: {', '.join(_choices('data'))}.")
    config.output_dir = config.output_dir or _dated_folder(command)
    plain: Any = OmegaConf.to_container(config, resolve=True)
    refuse_idle_options(command, plain, [_key(override) for override in overrides])
    guard.protect(_inputs(command, plain))
    return plain


def _inputs(command: str, config: Config) -> Iterator[str | None]:
    """The files that a command reads, besides images. The model that `calibrate` is given is its output."""
    yield None if command == "calibrate" else config.get("model")
    yield from ((config.get(group) or {}).get(key) for group in GROUPS for key in ("path", "weights"))


def _is_requeued(config: DictConfig) -> bool:
    """SLURM runs a requeued job's command again as it was, and it should go on, not start anew or be refused."""
    if not (config.output_dir and int(os.environ.get("SLURM_RESTART_COUNT", 0))):
        return False
    newest = _newest_config(config.output_dir)
    # A finished run may be the very one that it is to overwrite.
    return newest is not None and not (config.overwrite and newest.with_name(METRICS_FILE).exists())


def _newest_config(folder: str) -> Path | None:
    return next((path for name in (REPLACEMENT, "") if (path := Path(folder, name, CONFIG_FILE)).is_file()), None)


def is_dated(folder: Path) -> bool:
    """Whether this process chose the folder, for want of an output_dir."""
    return os.environ.get(JOINED_FOLDER) == str(folder)


def _dated_folder(command: str) -> str:
    if "LOCAL_RANK" in os.environ and JOINED_FOLDER in os.environ:
        return os.environ[JOINED_FOLDER]
    if max(int(os.environ.get(name, 1)) for name in ("SLURM_NTASKS", "WORLD_SIZE")) > 1:
        raise InputError("Processes that a launcher starts must share a folder. Give output_dir=DIR.")
    os.environ[JOINED_FOLDER] = str(
        Path("outputs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}").absolute()
    )
    return os.environ[JOINED_FOLDER]


def _resumed(folder: str, overrides: list[str]) -> DictConfig:
    """The run's own config. Overrides may repeat it, or change how it runs, but not what it learns."""
    newest = _newest_config(folder)
    if newest is None:
        raise InputError(f"There is no run to resume in {folder}: it has no {CONFIG_FILE}.")
    if not guard.KINDS["config"](newest):
        raise InputError(f"There is no run to resume in {folder}: netvlad did not write {newest}.")
    config: Any = OmegaConf.load(newest)
    if config.recipe.name == "paper" and "project" not in config.whitening and config.whitening.dim == 4096:
        config.whitening.dim, config.whitening.project = None, True  # as 0.2.0 meant it: at most
    planned = config.trainer.max_epochs
    given = {_key(override) for override in overrides} - {"resume", "output_dir", "overwrite"}
    implied = [f"{key}={config[key].name}" for key in GROUPS if key in config and key not in {"backbone", *given}]
    asked = _compose("train", implied + overrides)
    if asked.output_dir not in (None, folder):
        raise InputError(f"A run resumes in its own folder, so output_dir has no effect. Copy {folder} there first.")
    for key in sorted(given):
        compared = f"{key}.name" if key in GROUPS else key
        old, new = OmegaConf.select(config, compared), OmegaConf.select(asked, compared)
        if old != new:
            if not key.startswith(FREE_ON_RESUME):
                raise InputError(
                    f"The run in {folder} has {compared}={old}, and resume cannot change it to {new}. "
                    f"To go on from its weights in a new run, use model={folder}/model.safetensors."
                )
            OmegaConf.update(config, key, OmegaConf.select(asked, key), merge=False)
    config.trainer.max_epochs = asked.recipe.epochs if "recipe.epochs" in given else config.trainer.max_epochs
    if config.trainer.max_epochs > planned and "recipe.patience" not in given:
        config.recipe.patience = None  # or a run that stopped early could not go on
    config.output_dir = config.resume = folder
    return config


def _sweep(command: str, overrides: list[str]) -> None:
    """Each job is a process with plain overrides, so that its DDP ranks rerun that job and not the sweep."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

    jobs = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)[0]
    folders = [Path(_compose(command, job).output_dir or "") for job in jobs]
    root = _dated_folder(command) if folders[0] == Path() else ""
    failed = []
    for number, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        varied = " ".join(override for override in job if override not in overrides)
        print(f"Job {number}: {varied}", flush=True)
        own = [*job, f"output_dir={Path(root, folder, str(number))}"]
        if _run_job([sys.executable, "-m", "netvlad", command, *own]):
            failed.append(str(number))
    if failed:
        raise InputError(f"Of the sweep's {len(jobs)} jobs, these failed: {', '.join(failed)}.")


def _run_job(arguments: list[str]) -> int:
    """A signal is passed on, so that the job can save its checkpoint."""
    with subprocess.Popen(arguments) as job:
        try:
            return job.wait()
        except Stopped as stop:
            job.terminate()
            stop.way_on = "The sweep's later jobs have not run."
            raise


def _help(command: str, summary: str) -> str:
    text = (CONFIGS / f"{command}.yaml").read_text(encoding="utf-8")
    groups = [f"  {group}={'|'.join(_choices(group))}" for group in GROUPS if f"- {group}:" in text]
    usage = f"Usage: netvlad {command} [KEY=VALUE]... [--cfg job] [--multirun]\n\n{summary}"
    more = "\n".join([*groups, f"--cfg job prints the options of those that you choose; {CONFIGS} explains them."])
    return "\n\n".join([usage, *([f"Choices:\n{more}"] if groups else []), f"Options and defaults:\n{text}"])
