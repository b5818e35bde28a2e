"""Disk space for what is too large to hold in memory."""

import os
import tempfile
import threading
from pathlib import Path

import numpy as np


class ScratchFile:
    """A file in `folder` that has no name, so the system frees it however the process ends.

    Processes that share one give the same `name`, and remove it once all have opened the file.
    Plain reads and writes leave the pages to the system's cache; a memory map would count them as ours.
    """

    def __init__(self, folder: Path, name: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock = folder, threading.Lock()
        if name:
            (folder / name).touch()
        self.file = (folder / name).open("r+b", 0) if name else tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def write(self, offset: int, values: np.ndarray) -> None:
        left = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            with self.lock:
                self.file.seek(offset)
                while len(left):
                    left = left[self.file.write(left.data) :]
        except OSError as error:
            raise OSError(
                f"Cannot write a scratch file in {self.folder}: {error.strerror}. Free some space, or set cache.dir."
            ) from error

    def read_into(self, target: np.ndarray, offset: int) -> None:
        """Fill a contiguous array. Threads may read at the same time."""
        if hasattr(os, "preadv"):
            count = os.preadv(self.file.fileno(), [target.data], offset)
        else:  # on Windows, they take turns
            with self.lock:
                self.file.seek(offset)
                count = self.file.readinto(target.data)
        if count != target.nbytes:
            raise OSError(f"A scratch file in {self.folder} was cut short. Set cache.dir to a local disk.")

    def close(self) -> None:
        self.file.close()
