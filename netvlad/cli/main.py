"""The `netvlad` command."""

import atexit
import gc
import io
import logging
import sys
import warnings
from importlib import import_module

import typer

from netvlad import guard, signals
from netvlad.cli import tools
from netvlad.errors import InputError

EXPERIMENTS = {
    "train": "Train NetVLAD on photos with positions.",
    "eval": "Compare a model with VLAD and bag of words.",
    "check": "Report on a data set before training on it.",
    "calibrate": "Set a model's threshold for unknown places.",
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
    """`sys.argv` is left as it is: under DDP, Lightning starts the other ranks with it."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    # Importing torch makes many objects that live to the end, and collecting among them only slows a command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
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


def _dispatch(arguments: list[str]) -> None:
    if arguments and arguments[0] in EXPERIMENTS:
        from netvlad.cli.config import configure

        name, *overrides = arguments
        if config := configure(name, overrides, EXPERIMENTS[name]):
            import_module(f"netvlad.cli.{name}").run(config)
    else:
        build_app()(arguments, prog_name="netvlad")
