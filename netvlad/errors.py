"""The one exception for a user's mistakes, and helpers that word it."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

log = logging.getLogger(__name__)


class InputError(ValueError):
    """A bad file or option. The message names it and the way out; commands print it with no traceback."""


def listing(items: Sequence[object], most: int = 10) -> str:
    """Indented lines to end a message with."""
    rest = [f"... and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {what} '{value}'. Choose from: {', '.join(choices)}.")


@contextmanager
def only_a_warning(what: str) -> Iterator[None]:
    """For loggers and uploads, whose failure must not cost the work that they report."""
    try:
        yield
    except Exception as error:  # W&B fails in any number of ways
        log.warning("Note: %s failed (%s). The results on disk are not affected.", what, error)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}. In the netvlad checkout, run: pip install '.[{extra}]'") from error
