"""The one exception for a user's mistakes, and helpers that word it."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

log = logging.getLogger(__name__)


class InputError(ValueError):
    """A bad file or option. The message names it and the way out; commands print it with no traceback."""


class DownloadError(InputError):
    """Pretrained weights are not cached and cannot be fetched. A caller may know a better way out."""


def listing(items: Sequence[object], most: int = 10) -> str:
    """The first `most` items as indented lines, to end a message with."""
    rest = [f"... and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError`, with the choices, unless `value` is one of them. `what` names the option."""
    if value not in choices:
        raise InputError(f"Unknown {what} '{value}'. Choose from: {', '.join(choices)}.")


@contextmanager
def only_a_warning(what: str) -> Iterator[None]:
    """Turn a failure in the block into a warning. It is for loggers and uploads, which must not cost the work."""
    try:
        yield
    except Exception as error:  # W&B fails in any number of ways
        log.warning("Note: %s failed (%s). The results on disk are not affected.", what, error)


def import_extra(module: str, extra: str, name: str = "") -> ModuleType:
    """Import an optional module, or say which extra of the package installs it. `name` is what users know it by."""
    try:
        return import_module(module)
    except ImportError as error:
        way_out = f"Install netvlad with its extra '{extra}'. In a clone, run: pip install '.[{extra}]'"
        raise InputError(f"This needs {name or module}. {way_out}") from error
