"""Long work: threads and progress."""

import io
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tqdm import tqdm

from netvlad import signals

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Lines(io.TextIOBase):
    """Each redrawing of a bar as a line of its own, for log files."""

    def write(self, text: str) -> int:
        line = text.strip()
        return sys.stderr.write(f"{line}\n") if line else 0


def progress(label: str, total: int, unit: str = "image", done: int = 0) -> tqdm:
    """A bar on standard error. It stays hidden for quick jobs, and is sparing in log files."""
    in_a_log = {} if sys.stderr.isatty() else {"file": _Lines(), "mininterval": 10, "position": 0, "ncols": 0}
    # Of several processes, only the first draws.
    silent = any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    return tqdm(desc=label, total=total, initial=done, unit=unit, delay=1, leave=False, disable=silent, **in_a_log)


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = CORES, ahead: int = 4 * CORES
) -> Iterator[Result]:
    """`map` on threads, in order, that runs at most `ahead` items before its consumer."""

    def unless_stopped(item: Item) -> Result:
        signals.check()
        return function(item)

    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                pending.append(pool.submit(unless_stopped, item))
                if len(pending) > ahead or pending[0].done():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def slices(count: int, step: int) -> list[slice]:
    """The indices below `count`, in slices of `step`. The last may be shorter."""
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [index * count // taken for index in range(taken)]
