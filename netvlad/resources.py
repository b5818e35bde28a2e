"""The memory and disk that are free, and whether a job's needs fit in them."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from netvlad.errors import InputError

log = logging.getLogger(__name__)

GB = 10**9
CPU = torch.device("cpu")
BATCH_MEMORY = GB // 2  # for the images that are being decoded and embedded
CONTROL_GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroups version 2 and 1


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a GPU, or in main memory."""
    if device.type == "cuda":
        kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_by_torch
    granted = [max(limit - _memory_in_use(), 0) for limit in _memory_limits()]
    return min([psutil.virtual_memory().available, *granted])


def _memory_in_use() -> int:
    return psutil.Process().memory_info().rss


def _memory_limits() -> Iterator[int]:
    """SLURM and containers grant less than the machine has, through Linux's control groups."""
    if not OWN_GROUPS.exists():
        return
    for line in OWN_GROUPS.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in LIMIT_FILES:
            continue
        own = Path(group.lstrip("/"))
        for folder in [own, *own.parents]:
            file = CONTROL_GROUPS / controller / folder / LIMIT_FILES[controller]
            limit = file.read_text().strip() if file.exists() else "max"
            if limit.isdigit():
                yield int(limit)


def free_disk(folder: Path) -> int:
    """The bytes left where `folder` is, or would be made."""
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in [folder, *folder.parents] if path.exists())).free


def folder_bytes(folder: Path) -> int:
    """The size of all files below `folder`, which need not exist."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # another job may be using the folder
                size += Path(parent, name).stat().st_size
    return size


@dataclass(frozen=True)
class Needs:
    """The bytes that a job cannot do without, beyond what the process already holds.

    A GPU's batches are left out: they shrink to fit.
    """

    compute: float = 0  # on the device that computes
    memory: float = 0  # in main memory, whatever the device
    disk: float = 0

    def __or__(self, later: "Needs") -> "Needs":
        """The needs of this job and then a later one."""
        return Needs(max(self.compute, later.compute), max(self.memory, later.memory), max(self.disk, later.disk))

    def before(self, later: "Needs") -> "Needs":
        """The needs of this job and then a later one, where this one's files stay."""
        return replace(self | later, disk=self.disk + later.disk)

    def __add__(self, other: "Needs") -> "Needs":
        """The needs of two jobs at once."""
        return Needs(self.compute + other.compute, self.memory + other.memory, self.disk + other.disk)

    def main_memory(self, device: torch.device) -> float:
        """The bytes of main memory when the job computes on `device`."""
        return self.memory + (self.compute if device.type == "cpu" else 0)

    def check(
        self, device: torch.device, folder: Path, less_memory: str = "", less_disk: str = "", quiet_below: float = 0
    ) -> None:
        """Log what is needed and what is free, or raise `InputError` if the job cannot fit.

        `folder` is where its files go. `less_memory` and `less_disk` are advice on how to need less. Needs below
        `quiet_below` bytes are not logged.
        """
        resources = []
        if device.type == "cuda" and self.compute > 0:
            resources.append(("GPU memory", self.compute, free_memory(device), less_memory))
        if self.main_memory(device) > 0:  # as a whole, which is what a scheduler must be asked for
            needed, free = self.main_memory(device) + BATCH_MEMORY, free_memory(CPU)
            resources.append(("main memory", _memory_in_use() + needed, _memory_in_use() + free, less_memory))
        if self.disk > 0:
            resources.append((f"disk in {folder}", self.disk, free_disk(folder), less_disk))
        for name, needed, free, advice in resources:
            if needed > free:
                raise InputError(f"This needs about {amount(needed)} of {name}, and has {amount(free)}. {advice}")
        if resources and max(self.compute, self.memory, self.disk) >= quiet_below:
            parts = [f"{amount(needed)} of {name} ({amount(free)} available)" for name, needed, free, _ in resources]
            log.info("Needs about %s", ", ".join(parts))


def amount(size: float) -> str:
    """A number of bytes for a message, in GB or MB."""
    return f"{size / GB:,.1f} GB" if size >= GB else f"{max(size / 10**6, 1):.0f} MB"
