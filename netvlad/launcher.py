"""One `embed`, `index` or `eval` as several processes, started by torchrun or srun.

Outside `joined`, or with no launcher, all of this is plain calling. Only small Python values pass between the
processes; descriptors go through a folder that they share. Training is Lightning's to start, and uses `ranks`.
"""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from netvlad import signals
from netvlad.errors import InputError

log = logging.getLogger(__name__)

JOIN_TIMEOUT = timedelta(minutes=10)  # importing torch from a busy network disk can take minutes
WORK_TIMEOUT = timedelta(days=20)  # one rank may work alone for hours; one that dies is noticed at once, by its socket
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch and interactive steps from here
RUN_ALONE = "To run a process by itself, unset WORLD_SIZE and SLURM_STEP_ID for it."


class Launch(NamedTuple):
    """This process among those that were started together."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0  # among those on its machine
    address: str = "env://"  # where they meet


@dataclass
class _State:
    launch: Launch
    group: Any = None


_state = _State(Launch())


def detect() -> Launch:
    """This process's rank, by torchrun's or SLURM's variables. Under SLURM it is alone unless srun started it."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    rank, step = int(env.get("SLURM_PROCID", 0)), int(env.get("SLURM_STEP_ID", -1))
    in_a_shell = rank == 0 and os.isatty(0)  # after `srun --pty bash`, the other tasks never run the command
    if not 0 <= step < FIRST_SPECIAL_STEP or in_a_shell:
        return Launch()
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],big1 starts with gpu07
    port = 15000 + (16 * int(env.get("SLURM_JOB_ID", 0)) + step) % 16000  # steps and jobs may share a node
    address = f"tcp://{env.get('MASTER_ADDR', first_node)}:{env.get('MASTER_PORT', port)}"
    world = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    return Launch(rank, world, int(env.get("SLURM_LOCALID", 0)), address)


@contextmanager
def joined() -> Iterator[None]:
    """In this block the launcher's processes share their work, and only the first one logs. All must enter it."""
    launch = detect()
    if launch.world == 1:
        yield
        return
    import torch.distributed as dist

    package_log = logging.getLogger("netvlad")
    level = package_log.level
    if launch.rank > 0:
        package_log.setLevel(logging.ERROR)
    log.info("Joining %d processes", launch.world)
    try:
        dist.init_process_group(
            "gloo", init_method=launch.address, timeout=JOIN_TIMEOUT, world_size=launch.world, rank=launch.rank
        )
        _state.launch, _state.group = launch, dist.new_group(timeout=WORK_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The {launch.world} processes of this job cannot meet: {str(error).splitlines()[0]}\n"
            f"Set MASTER_ADDR and MASTER_PORT to the first machine and a free port. {RUN_ALONE}"
        ) from error
    try:
        yield
        from_all(None)  # no rank reports success before the first has written the results
    finally:
        _state.launch, _state.group = Launch(), None
        dist.destroy_process_group()
        package_log.setLevel(level)


def is_joined() -> bool:
    """Whether this process is sharing its work with others."""
    return _state.group is not None


def is_first() -> bool:
    """Whether this process is the one that prints and writes results."""
    return _state.launch.rank == 0


def own_share(count: int) -> slice:
    """This process's part of `count` items. The parts follow each other in the order of the ranks."""
    rank, world = _state.launch[:2]
    return slice(count * rank // world, count * (rank + 1) // world)


def own_device(names: str) -> str:
    """Among several processes, this one's device out of `auto`, `cuda` or a list with commas. Alone, `names`."""
    if not is_joined():
        return names
    import torch

    from netvlad.devices import pick_devices

    devices = pick_devices("auto" if names == "cuda" and torch.cuda.is_available() else names)
    device = devices[_state.launch.local_rank % len(devices)]  # srun may show each task only its own GPU
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return str(device)


def from_all[Result](value: Result) -> list[Result]:
    """Each process's `value`, in the order of the ranks. It waits for all of them."""
    if not is_joined():
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * _state.launch.world
    with _reporting_lost_processes():
        dist.all_gather_object(values, value, _state.group)
    return values


def on_first[Result](function: Callable[[], Result]) -> Result:
    """The first process calls `function`, as if it were alone. The others wait, and all return its result."""
    if not is_joined():
        return function()
    import torch.distributed as dist

    launch, group = _state.launch, _state.group
    result: list[Any] = [None]
    if is_first():
        _state.launch, _state.group = Launch(), None
        try:
            result = [function()]
        finally:
            _state.launch, _state.group = launch, group
    with _reporting_lost_processes():
        dist.broadcast_object_list(result, 0, group)
    return result[0]


def check_same(value: object, what: str) -> None:
    """Refuse to go on unless all processes have the same `value`. `what` names it for the user."""
    if any(other != value for other in from_all(value)):
        raise InputError(f"The processes of this job differ in {what}. Give them all the same. {RUN_ALONE}")


def check_shared(folder: Path) -> None:
    """Refuse to go on unless `folder` is one and the same for all processes, and not a local disk of each machine."""
    if not is_joined():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".netvlad-", dir=folder) as mark:
        names = from_all(Path(mark.name).name)
        sees_all_marks = all((folder / name).exists() for name in names)
        if not all(from_all(sees_all_marks)):
            raise InputError(f"The processes of this job do not see the same {folder}. Use a disk that they share.")


@contextmanager
def _reporting_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        signals.check()
        raise OSError("Another process of this job has stopped. See its message, and start the job again.") from error
