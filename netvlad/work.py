"""Long work: threads and progress."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress(label: str, total: int, unit: str = "image") -> tqdm:
    """A bar on standard error. It stays hidden for quick jobs, and is sparing in log files."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        disable=os.environ.get("LOCAL_RANK", "0") != "0",
    )


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = CORES, ahead: int = 4 * CORES
) -> Iterator[Result]:
    """`map` on threads, in order, that runs at most `ahead` items before its consumer."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > ahead or pending[0].done():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
