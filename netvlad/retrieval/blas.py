"""Keeping NumPy's matrix products on one thread while frames come one at a time.

OpenBLAS's threads spin for some tens of milliseconds after a product. They then take the cores from torch, and the
next frame's embedding lasts three times as long.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

FEW_IMAGES = 16  # the products for more are worth several threads

# The limit holds for the whole process, so the first caller sets it and the last one lifts it.
_lock, _limit, _callers = threading.Lock(), ExitStack(), 0


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(threading_layer="pthreads")


@contextmanager
def blas_threads_for(images: int) -> Iterator[None]:
    """Within the block, one thread if there are only a few `images`."""
    global _callers
    if images > FEW_IMAGES:
        yield
        return
    with _lock:
        if not _callers:
            _limit.enter_context(_openblas().limit(limits=1))
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _limit.close()
