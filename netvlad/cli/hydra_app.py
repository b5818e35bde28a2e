"""The commands that Hydra runs: `train`, `eval`, `check`, `calibrate` and `classify`."""

import difflib
import inspect
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from netvlad import launcher
from netvlad.cli import sweep
from netvlad.cli.config import job_config, key_of
from netvlad.config import CONFIGS, GROUPS, Config, choices, choosing, compose, dated_folder, flatten, is_path
from netvlad.errors import InputError
from netvlad.registry import Maker, Registry

FLAGS_WITH_VALUES = {"--cfg", "-c", "--package", "-p", "--info", "-i", "--shell-completion", "-sc"}
LIST_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|(?:\$\{[^}]*\}|[^,])+)""")  # up to a comma outside quotes and ${...}


@dataclass
class Invocation:
    """One command. Hydra's launchers copy it to wherever a job runs."""

    command: str
    flags: list[str]  # that say where the config is
    dated: Path  # the folder to use if the user names none
    folder: Path | None = None  # of the run or the sweep, once Hydra has chosen it
    new_folders: list[Path] = field(default_factory=list)  # that Hydra made for it, innermost first


_current: Invocation  # Hydra creates its callbacks itself, so `NoteFolder` finds the command here


class NoteFolder(Callback):
    """Hydra makes a run's folder before the run can refuse its options. This notes what to take back."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Note the folder of a single run."""
        self._note(config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Note the folder of a sweep."""
        self._note(config.hydra.sweep.dir)

    def _note(self, folder: str) -> None:
        with suppress(OmegaConfBaseException):  # Hydra reports it next
            _current.folder = Path(str(folder)).absolute()
            _current.new_folders = [path for path in (_current.folder, *_current.folder.parents) if not path.exists()]


def run_app(command: str, arguments: list[str], summary: str, run: Callable[[Config], object]) -> None:
    """Let Hydra do what `arguments` ask. A single run calls `run` with its checked, plain config."""
    global _current
    config_flags, flags, overrides = _parse(arguments)
    invocation = _current = Invocation(command, config_flags, dated_folder(command))
    _store_settings(invocation, summary)
    argv = sys.argv
    mistakes: list[Exception] = []

    def job(config: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            assert invocation.folder is not None
            return sweep.run_job(command, invocation.flags, sweep.records_in(invocation.folder, invocation.dated))
        sys.argv = argv  # Lightning starts the other ranks with it
        try:
            if HydraConfig.get().runtime.output_dir == str(invocation.dated) and _was_launched():
                raise InputError("Processes that a launcher starts must share a folder. Give output_dir=DIR.")
            run(job_config(command, config, from_files=bool(invocation.flags)))
        except (InputError, OSError, OmegaConfBaseException) as error:
            mistakes.append(error)  # raised here, Hydra would put a line of its own before the message
        return None

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"))  # errors are worded below
        stack.enter_context(mock.patch.object(sys, "argv", [f"netvlad {command}", *overrides, *config_flags, *flags]))
        # Since Python 3.14 argparse checks help texts at once, and fails on one that Hydra 1.3 makes lazily.
        stack.enter_context(mock.patch.object(ArgumentParser, "_check_help", create=True))
        stack.callback(_tidy, invocation)
        try:
            hydra.main(str(CONFIGS), command, version_base="1.3")(job)()
            if mistakes:
                raise mistakes[0]
        except FileExistsError as error:
            if not (invocation.folder and invocation.folder.is_file()):
                raise
            way_out = f"resume= and output_dir= name a folder, such as {invocation.folder.parent}"
            raise InputError(f"{invocation.folder} is a file, and {way_out}.") from error
        except (HydraException, OmegaConfBaseException) as error:
            raise InputError(f"{_reword(command, error, overrides)} See: netvlad {command} --help") from error


def _was_launched() -> bool:
    """Whether torchrun or srun started this process as one of several."""
    return launcher.detect().world > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1


def _tidy(invocation: Invocation) -> None:
    """Print a sweep's table, and remove the folders that Hydra made and nothing was written to."""
    if invocation.folder:
        sweep.print_table(sweep.records_in(invocation.folder, invocation.dated))
    with suppress(OSError):
        for folder in invocation.new_folders:
            folder.rmdir()  # only while they are empty


def _parse(arguments: list[str]) -> tuple[list[str], list[str], list[str]]:
    """The flags that say where the config is, Hydra's other flags, and the overrides, quoted for Hydra."""
    parser = ArgumentParser("netvlad", add_help=False, allow_abbrev=False)
    for name in ("path", "name", "dir"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", dest=name)
    parser.add_argument("-c", "--cfg", nargs="?", const="job")
    where, rest = parser.parse_known_args(arguments)
    if where.name and Path(where.name).is_file():  # such as OUT/config.yaml
        where.path, where.name = str(Path(where.name).parent), Path(where.name).name
    if where.path:  # Hydra would look for it beside this module, and no longer find our groups
        where.path, where.dir = str(Path(where.path).absolute()), where.dir or str(CONFIGS)
    given = {"--config-path": where.path, "--config-name": where.name, "--config-dir": where.dir}
    config_flags = [f"{flag}={value}" for flag, value in given.items() if value]
    flags = [f"--cfg={where.cfg}"] if where.cfg else []
    overrides = ["hydra/env=netvlad", "hydra.output_subdir=null"]  # config.yaml is the record, once the run may begin
    resumes = any(word.startswith("resume=") and word != "resume=null" for word in rest)
    for previous, word in zip(["", *rest], rest, strict=False):
        if word.startswith("-") or previous in FLAGS_WITH_VALUES:
            flags.append(word)
        else:
            overrides.append(_for_hydra(word, resumes))
    return config_flags, flags, overrides


def _for_hydra(override: str, resumes: bool) -> str:
    """An override as Hydra needs it. Its grammar rejects many paths, and reads a folder named 2024_01 as a number."""
    spelled, equals, value = override.partition("=")
    key = key_of(override)
    if not equals:
        if not override.startswith("~"):
            raise InputError(f"'{override}' is not an override. Write KEY=VALUE, with shell quotes around any spaces.")
        return override
    if spelled in GROUPS:
        return choosing(spelled, value)
    if resumes and "." in key and "@" not in spelled and not key.startswith("hydra."):
        spelled = f"++{key}"  # the run's own config says which options there are
    if key == "model" and re.fullmatch(r"\[.*\]", value) and not Path(value).exists():
        paths = LIST_ITEM.findall(value[1:-1])
        return f"{spelled}=[{','.join(_quoted(path.strip()) for path in paths)}]"
    if is_path(key, value) and value != "null":
        value = _quoted(value)
    return f"{spelled}={value}"


def _quoted(path: str) -> str:
    if len(path) > 1 and path[0] == path[-1] and path[0] in "'\"":
        path = path[1:-1]
    return QuotedString(path, Quote.single).with_quotes()


def _store_settings(invocation: Invocation, summary: str) -> None:
    """Hydra's settings for our commands, which any config or override can change, and the users' registered kinds."""

    def run_folder(*, _root_: DictConfig) -> str:
        return str(Path(str(_root_.get("resume") or _root_.get("output_dir") or invocation.dated)).expanduser())

    OmegaConf.register_new_resolver("netvlad.folder", run_folder, replace=True)
    console = {"class": "logging.StreamHandler", "stream": "ext://sys.stderr"}
    log_file = {"class": "logging.FileHandler", "filename": "${hydra.runtime.output_dir}/job.log", "delay": True}
    quiet = {"handlers": {"console": console, "file": log_file}, "root": {"level": "WARNING", "handlers": ["console"]}}
    settings = {
        "run": {"dir": "${netvlad.folder:}"},
        "sweep": {"dir": "${netvlad.folder:}"},
        "job": {"name": invocation.command},
        "job_logging": quiet,
        "hydra_logging": {"handlers": {"console": console}},
        "callbacks": {"netvlad": {"_target_": f"{__name__}.NoteFolder"}},
        "help": {"template": _help(invocation.command, summary)},
    }
    store = ConfigStore.instance()
    store.store("netvlad", settings, "hydra/env", package="hydra")
    for group, name, options in _registered_choices():
        store.store(name, options, group)


def _registered_choices() -> Iterator[tuple[str, str, Config]]:
    """The group, name and options of each aggregator and reader that the user has registered."""
    for role, group in (("aggregator", "aggregator"), ("reader", "data")):
        if role in Registry.by_role:
            for (name, _), maker in Registry.by_role[role].added.items():
                yield group, name, {"name": name} | _options_of(maker)


def _options_of(maker: Maker) -> Config:
    """The arguments that a config can set, with their defaults. Hydra's `???` marks one that must be given."""
    function = maker.__init__ if inspect.isclass(maker) else maker
    options: Config = {}
    for argument in inspect.signature(function).parameters.values():
        is_named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        default = "???" if argument.default is argument.empty else argument.default
        if is_named and argument.name not in ("self", "dim") and isinstance(default, str | float | int | None):
            options[argument.name] = default
    return options


def _help(command: str, summary: str) -> str:
    defaults = (CONFIGS / f"{command}.yaml").read_text(encoding="utf-8")
    groups = [f"  {group}={'|'.join(choices(group))}" for group in GROUPS if f"- {group}:" in defaults]
    # The template passes through OmegaConf and then through string.Template.
    escaped = "\n".join([*groups, "", "Options and defaults:", defaults]).replace("${", "$\\${")
    return (
        f"Usage: netvlad {command} [KEY=VALUE]... [--cfg job] [--multirun] [--config-dir DIR]\n\n{summary}\n\n"
        f"--cfg job prints the options in force, and {CONFIGS} explains them. --hydra-help has Hydra's flags.\n\n"
        f"{escaped}"
    )


def _reword(command: str, error: Exception, overrides: list[str]) -> str:
    """Hydra's error as one sentence, with the choices or the option that the user may have meant."""
    message = str(error).strip().splitlines()[0].rstrip(".")
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and "/" in error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        hint = f" Choose from: {', '.join(error.options)}." if error.options else ""
        return f"Unknown {group} '{name}'.{hint} For your own DIR/{group}/{name}.yaml, give --config-dir DIR."
    unknown = re.match(r"Could not override '(?:\w+@)?([\w.]+)'", message)
    if not unknown:
        return f"{message}."
    key = unknown[1]
    if key in GROUPS:
        return f"{key}= is an option of netvlad train, and {command} has none like it."
    known: list[str] = []
    with suppress(HydraException):
        groups = [override for override in overrides if key_of(override) in GROUPS]
        known = [name for name, _ in flatten(OmegaConf.to_container(compose(command, groups)))]  # type: ignore[arg-type]
    group = f"{key.partition('.')[0]}."
    if "." in key and group[:-1] in GROUPS:  # data.root is no answer to val_data.root
        known = [name for name in known if name.startswith(group)]
    like = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1, 0.75)
    hint = f" Did you mean {like[0]}?" if like else f" To add one, write +{key}=..."
    if known and GROUPS.get(group[:-1]) == "data":
        hint += f" This data takes: {', '.join(known)}."
    return f"Unknown option '{key}'.{hint}"
