"""From the config that Hydra composed for a job to a checked, plain one."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from netvlad import guard
from netvlad.config import GROUPS, Config, as_list, choices, compose, flatten, with_absolute_paths
from netvlad.errors import InputError
from netvlad.idle_options import refuse_idle_options
from netvlad.outputs import METRICS
from netvlad.training import run_folder


def key_of(override: str) -> str:
    """The option that an override sets. For `data@val_data=NAME` that is `val_data`."""
    return override.partition("=")[0].lstrip("+~").rpartition("@")[2]


def job_config(command: str, composed: DictConfig, from_files: bool) -> Config:
    """The checked, plain config of a job, with absolute paths. For a resumed run it is that run's own.

    `from_files` says that the user's own config files may have set options.
    """
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    written = _container(composed)  # with its interpolations unresolved
    given = [key_of(override) for override in hydra.overrides.task]
    if from_files and not GROUPS.keys().isdisjoint(hydra.runtime.choices):
        given += _changed_keys(command, written)
    if composed.get("output_dir") is None:
        composed.output_dir = composed.get("resume") or str(folder)
    config = with_absolute_paths(_container(composed, resolve=True), Path(hydra.runtime.cwd))
    if not config.get("resume") and Path(config["output_dir"]).resolve() != folder.resolve():
        raise InputError("output_dir and hydra.run.dir are the same setting, and differ. Give only one of them.")
    if command == "train" and not config["resume"] and _is_requeued(config):
        config["resume"] = config["output_dir"]
    if config.get("resume"):
        config = run_folder.resumed_config(config, given)
    else:
        if hydra.runtime.choices.get("data") == "demo" and (config["data"].get("_target_") or "data.name" in given):
            # The user's reader takes the demo's place, and none of its options.
            own_options = {key: value for key, value in config["data"].items() if f"data.{key}" in given}
            config["data"] = {"name": None} | own_options
        _check_complete(command, config, given)
    for key in _only_referred_to(command, written):
        config.pop(key, None)
    refuse_idle_options(command, config, given)
    guard.protect(_inputs(command, config))
    return config


def _container(config: DictConfig, resolve: bool = False) -> Any:
    return OmegaConf.to_container(config, resolve=resolve)


def _changed_keys(command: str, written: Config) -> list[str]:
    """The options that differ from those of our own files."""
    chosen = HydraConfig.get().runtime.choices
    ours = [f"{group}={chosen[group]}" for group in GROUPS if chosen.get(group) in choices(group)]
    defaults = dict(flatten(_container(compose(command, ours))))
    return [key for key, value in flatten(written) if key not in defaults or defaults[key] != value]


def _only_referred_to(command: str, written: Config) -> list[str]:
    """Keys of the user's own, such as `paths` in `${paths.data}`, which have done their work."""
    referred = set(re.findall(r"\$\{(\w+)[.}]", str(written))) & set(written)
    own = referred - {"output_dir", *GROUPS}
    return sorted(own - set(map(str, compose(command)))) if own else []


def _check_complete(command: str, config: Config, given: list[str]) -> None:
    """Refuse a config that lacks a required value, or that would fall back on the demo by mistake."""
    if missing := [f"{key}=..." for key, value in flatten(config) if value == "???"]:
        raise InputError(f"Give a value for {' and '.join(sorted(missing))}")
    data, kinds = config.get("data", {}), ", ".join(choices("data"))
    if data.get("name") == "demo" and "data.root" in given:
        raise InputError(f"Say what data.root holds, with data=NAME: {kinds}.")
    if command == "calibrate" and data.get("name") == "demo" and "data" not in given:
        raise InputError(f"Say what to set the threshold on, with data=NAME: {kinds}.")


def _inputs(command: str, config: Config) -> Iterator[str]:
    """The files that a command reads, besides images. The model that `calibrate` is given is its output."""
    if command != "calibrate":
        yield from as_list(config.get("model"))
    yield from (value for key, value in flatten(config) if key.endswith((".path", ".weights")))


def _is_requeued(config: Config) -> bool:
    """SLURM runs a requeued job's command again as it was, and it should go on, not start anew or be refused."""
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return False
    newest = run_folder.newest_config(Path(config["output_dir"]))
    # A finished run may be the very one that it is to overwrite.
    return newest is not None and not (config["overwrite"] and newest.with_name(METRICS).exists())
