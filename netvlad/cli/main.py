"""The `netvlad` command."""

import atexit
import ctypes
import gc
import io
import logging
import platform
import sys
import warnings
from importlib import import_module

import typer

from netvlad import guard, signals
from netvlad.cli import tools
from netvlad.errors import InputError
from netvlad.registry import import_users_modules

EXPERIMENTS = {
    "train": "Train NetVLAD on photos with positions.",
    "eval": "Compare a model with VLAD and bag of words.",
    "check": "Report on a data set before training on it.",
    "calibrate": "Fit a model's confidence to your own data.",
    "classify": "Train and test a scene classifier.",
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Visual place recognition. COMMAND --help shows a command's options.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, summary in EXPERIMENTS.items():  # listed here, but their overrides go to Hydra
        app.command(name, help=summary)(lambda: None)
    for name, tool in tools.COMMANDS.items():
        app.command(name)(tool)
    return app


def main(command: str | None = None) -> None:
    """`command` is that of a script such as `train.py`, whose arguments do not name it."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    # Importing torch makes many objects that live to the end, and collecting among them only slows a command.
    gc.set_threshold(100_000)
    atexit.register(_skip_the_last_collection)
    _reuse_freed_memory()
    log = logging.getLogger("netvlad")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file name that is not UTF-8 keeps its own bytes
    warnings.filterwarnings("ignore", module="PIL")  # odd EXIF, and sizes that our own limit decides on
    try:
        with signals.handled(), guard.new_command():
            _dispatch(arguments)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except signals.Stopped as stop:
        log.error("Stopped by %s. %s", stop.signal.name, stop.way_on)
        sys.exit(128 + stop.signal)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which --help must not wait to import
            raise
        sys.exit(
            "Error: The GPU ran out of memory. If another program took it, choose a free GPU. For training, lower "
            "cache.device_share, or start anew with a lower recipe.batch_queries or backbone.pixels."
        )


def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # it would list its uncollected objects as leaks
        gc.freeze()


def _reuse_freed_memory() -> None:
    """By default glibc unmaps each freed image or activation, and faulting the next one in can cost a fifth more."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 64 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


def _dispatch(arguments: list[str]) -> None:
    import_users_modules()
    if arguments and arguments[0] in EXPERIMENTS:
        from netvlad.cli.hydra_app import run_app

        name, *overrides = arguments
        run_app(name, overrides, EXPERIMENTS[name], lambda config: import_module(f"netvlad.cli.{name}").run(config))
    else:
        build_app()(arguments, prog_name="netvlad")
