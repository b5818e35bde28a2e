"""Disk space for what is too large to hold in memory."""

import os
import tempfile
from pathlib import Path

import numpy as np


class ScratchFile:
    """A file in `folder` that has no name, so the system frees it however the process ends.

    Processes that share one give the same `name`, and remove it once all have opened the file.
    Plain reads and writes leave the pages to the system's cache; a memory map would count them as ours.
    """

    def __init__(self, folder: Path, name: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        if name:
            (folder / name).touch()
        self.file = (folder / name).open("r+b", 0) if name else tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def write(self, offset: int, values: np.ndarray) -> None:
        left = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            while len(left):
                written = os.pwrite(self.file.fileno(), left.data, offset)
                left, offset = left[written:], offset + written
        except OSError as error:
            raise OSError(
                f"Cannot write a scratch file in {self.folder}: {error.strerror}. Free some space, or set cache.dir."
            ) from error

    def read_into(self, target: np.ndarray, offset: int) -> None:
        """Fill a contiguous array. Threads may read at the same time."""
        if os.preadv(self.file.fileno(), [target.data], offset) != target.nbytes:
            raise OSError(f"A scratch file in {self.folder} was cut short. Set cache.dir to a local disk.")

    def close(self) -> None:
        self.file.close()
