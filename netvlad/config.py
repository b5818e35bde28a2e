"""The defaults in `configs/`, and the objects that a config names by `_target_`."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netvlad.errors import InputError
from netvlad.registry import locate

if TYPE_CHECKING:
    from omegaconf import DictConfig

Config = dict[str, Any]

PACKAGE = Path(__file__).parent
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
# The options that choose a file, each with its folder in `configs/`.
GROUPS = {name: name for name in ("data", "backbone", "aggregator", "recipe", "logger")}
GROUPS |= {"val_data": "data", "test_data": "data"}
# The options that name a file or a folder: at the top of a config, and within a group.
TOP_PATHS = {"output_dir", "model", "resume", "train", "test"}
NESTED_PATHS = {"root", "path", "database", "queries", "structs", "weights", "dir"}


def choices(group: str) -> list[str]:
    """The names that a group can take: those of the files in its folder of `configs/`."""
    return sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))


def choosing(group: str, name: str) -> str:
    """Hydra's override for choosing a file, which for `val_data` comes from the folder `data`."""
    return f"{group}={name}" if GROUPS[group] == group else f"{GROUPS[group]}@{group}={name}"


def compose(command: str, overrides: Sequence[str] = ()) -> "DictConfig":
    """A command's config. It leaves alone the Hydra app that it may be called from."""
    import hydra
    from hydra.core.global_hydra import GlobalHydra

    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONFIGS), job_name=command, version_base="1.3"):
            return hydra.compose(command, list(overrides))
    finally:
        GlobalHydra.instance().hydra = outer


def with_defaults(command: str, options: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """A command's config with the `options` of a Python call, and the keys that those set.

    A group takes the name of one of its files, or a dict of changes whose `name` may choose the file.
    """
    from omegaconf import OmegaConf

    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in flatten(options)}
    chosen = {}  # the file of each group
    for group, folder in GROUPS.items():
        key = group if isinstance(values.get(group), str) else f"{group}.name"
        if values.get(key) in choices(folder):
            chosen[group] = values.pop(key)
        elif key in values:  # a kind that has no file
            values[f"{group}.name"] = values.pop(key)
    config = compose(command, [choosing(group, name) for group, name in chosen.items()])
    known = set(map(str, config))
    if command == "train":
        known |= set(GROUPS)  # val_data and test_data are absent until they are chosen
    unknown = [key for key in values if key.partition(".")[0] not in known]
    if unknown:
        raise InputError(f"Unknown option '{unknown[0]}'. Choose from: {', '.join(sorted(known - {'data'}))}.")
    OmegaConf.set_struct(config, False)
    for key, value in values.items():
        if value != {} and not (value is None and key in GROUPS):
            OmegaConf.update(config, key, value, merge=False)
    plain = OmegaConf.to_container(config, resolve=True)
    return with_absolute_paths(plain, Path.cwd()), [*chosen, *values]


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_path(key: str, value: object) -> bool:
    """Whether that value of the option `key` names a file or a folder."""
    group, _, name = key.rpartition(".")
    if not isinstance(value, str) or (name == "weights" and value == "random") or value == "???":
        return False
    if not group:
        return name in TOP_PATHS
    return name in NESTED_PATHS and not group.startswith(("callbacks", "recipe"))


def with_absolute_paths(value: Any, start: Path, key: str = "") -> Any:
    """The config `value` with its relative paths joined to `start`, so that it means the same in any folder."""
    if isinstance(value, dict):
        return {name: with_absolute_paths(x, start, f"{key}.{name}" if key else name) for name, x in value.items()}
    if isinstance(value, list):
        return [with_absolute_paths(entry, start, key) for entry in value]
    if value == "" and is_path(key, value):
        raise InputError(f"{key} is empty. Give it a path.")
    return str(start / Path(value).expanduser()) if is_path(key, value) else value


def dated_folder(command: str) -> Path:
    """A new folder's name under outputs/, for a command that was given no `output_dir`."""
    return Path("outputs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}").absolute()


def is_dated(folder: Path) -> bool:
    """Whether `dated_folder` gave this name."""
    return re.search(r"/outputs/[a-z]+-\d{8}-\d{6}-[0-9a-f]{4}$", folder.as_posix()) is not None


def instantiate(value: Any, option: str) -> Any:
    """`value`, with an object in place of each dict that has a `_target_`."""
    if isinstance(value, list):
        return [instantiate(entry, option) for entry in value]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: instantiate(entry, f"{option}.{name}") for name, entry in value.items()}
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as create

    locate(value["_target_"])
    try:
        return create(value, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot create {option}, a {value['_target_']}: {error.__cause__ or error}") from error


def as_list(value: Any) -> list[Any]:
    """Callbacks, loggers or plugins as a list. They may come singly, listed, or by name in a dict; null removes one."""
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        value = [value]
    return [entry for entry in value if entry is not None]
