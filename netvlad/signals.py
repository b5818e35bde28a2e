"""Stopping on a signal: at once, or as soon as the work in hand is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# Ctrl-C, a kill or a scheduler's time limit, a closed terminal, and SLURM's call to requeue.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


class Stopped(BaseException):
    """A signal asked the command to stop. Like `KeyboardInterrupt`, it unwinds and so cleans up."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        self.way_on = "Run the same command again."


@dataclass
class _State:
    received: int = 0
    holds: int = 0
    second_interrupt: Any = signal.SIG_DFL


_state = _State()


def _receive(number: int, frame: object) -> None:
    _state.received = _state.received or number
    if number == signal.SIGINT:
        signal.signal(number, _state.second_interrupt)
    check()


@contextmanager
def handled(second_interrupt: Any = signal.SIG_DFL) -> Iterator[None]:
    """In this block, a stop signal raises `Stopped`, and by default a second Ctrl-C kills outright.

    A signal that is ignored, as under nohup, stays ignored.
    """
    _state.second_interrupt = second_interrupt
    ours = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    heeded = [number for number in ours if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, _receive) for number in heeded}
    try:
        yield
    finally:
        _state.received = 0
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def held() -> Iterator[None]:
    """Delay any stop signal until this block has ended."""
    _state.holds += 1
    try:
        yield
    finally:
        _state.holds -= 1
    check()


@contextmanager
def on_a_signal_say(way_on: str) -> Iterator[None]:
    """Tell the user how to go on, should this block be stopped."""
    try:
        yield
    except Stopped as stop:
        stop.way_on = way_on
        raise


def received() -> int:
    """The signal that is waiting, or 0."""
    return _state.received


def check() -> None:
    """Raise `Stopped` if a signal has come and is not held. Threads get no signals, so their long work calls it."""
    if _state.received and not _state.holds:
        raise Stopped(_state.received)
