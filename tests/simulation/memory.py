"""The card's books: its memory, its uploads, and where the host waited for it."""

import os
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path

import torch

CALLERS = {"netvlad", "pytorch_lightning"}


class Card:
    """Several cards share one set of books."""

    def __init__(self):
        self.count = int(os.environ.get("SIMULATED_CUDA_COUNT", 1))
        self.total = int(float(os.environ.get("SIMULATED_CUDA_GB", 12)) * 2**30)
        self.capability = tuple(map(int, os.environ.get("SIMULATED_CUDA_CC", "8.6").split(".")))
        self.backing = torch.device("cpu")  # with "meta", tensors hold no data and can have any size
        self.live = self.peak = self.uploaded = 0  # bytes
        self.waits, self.forbids_waits = Counter(), False
        self.storages, self.pinned = weakref.WeakSet(), weakref.WeakSet()
        self.thread, self.lock = threading.local(), threading.RLock()

    @property
    def current(self):
        return getattr(self.thread, "index", 0)

    def allocate(self, storage):
        with self.lock:
            if storage in self.storages:
                return
            if self.live + storage.nbytes() > self.total:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
            self.storages.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        with self.lock:
            self.live -= size

    def wait(self, why):
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] not in CALLERS:
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {why}"] += 1
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {why}")


card = Card()
