"""Disk space for what is too large to hold in memory."""

import io
import os
import tempfile
import threading
from pathlib import Path

import numpy as np


class ScratchFile:
    """A file in `folder` that has no name, so the system frees it however the process ends.

    With a `name`, other processes can open it too, and it lasts until it is removed.
    Plain reads and writes leave the pages to the system's cache; a memory map would count them as ours.
    """

    def __init__(self, folder: Path, name: str | None = None, read_only: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock = folder, threading.Lock()
        if name and not read_only:
            (folder / name).touch()
        if name:
            self.file = io.FileIO(folder / name, "rb" if read_only else "r+b")
        else:
            self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def write(self, offset: int, values: np.ndarray) -> None:
        """Write an array's bytes at `offset`. Threads may write at the same time."""
        unwritten = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            with self.lock:
                self.file.seek(offset)
                while len(unwritten):
                    unwritten = unwritten[self.file.write(unwritten.data) :]
        except OSError as error:
            raise OSError(
                f"Cannot write a scratch file in {self.folder}: {error.strerror}. "
                "Free some space, or use another disk: train and eval take cache.dir."
            ) from error

    def read_into(self, target: np.ndarray, offset: int) -> None:
        """Fill a contiguous array with the bytes from `offset` on. Threads may read at the same time."""
        if hasattr(os, "preadv"):
            count = os.preadv(self.file.fileno(), [target.data], offset)
        else:  # on Windows, they take turns
            with self.lock:
                self.file.seek(offset)
                count = self.file.readinto(target.data)
        if count != target.nbytes:
            raise OSError(f"A scratch file in {self.folder} was cut short. Set cache.dir to a local disk.")

    def close(self) -> None:
        """Close the file. One with no name is then gone."""
        self.file.close()
