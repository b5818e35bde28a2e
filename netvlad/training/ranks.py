"""Sharing work between the processes of a run. With one process, all of this is plain calling."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from netvlad import signals


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_share(rows: np.ndarray) -> np.ndarray:
    """This rank's part of `rows`. The last parts are padded, so that all are as long."""
    each = -(-len(rows) // world())
    return np.resize(rows, each * world())[rank() * each : (rank() + 1) * each]


def gather(values: Tensor, count: int) -> Tensor:
    """The values of all `count` rows, from each rank's values of its `own_share`."""
    if world() == 1:
        return values
    parts = [torch.empty_like(values) for _ in range(world())]
    dist.all_gather(parts, values.contiguous())
    return torch.cat(parts)[:count]


def average(values: Tensor) -> Tensor:
    if world() > 1:
        dist.all_reduce(values)
    return values / world()


def copy_from_first(tensor: Tensor) -> Tensor:
    if world() > 1:
        dist.broadcast(tensor.detach(), 0)
    return tensor


def largest(number: int) -> int:
    """The largest of the ranks' numbers. The hosts agree among themselves, so none waits for its GPU."""
    if world() == 1:
        return number
    numbers = torch.tensor(number)
    dist.all_reduce(numbers, dist.ReduceOp.MAX, _hosts(dist.group.WORLD))
    return int(numbers)


@cache
def _hosts(everyone: Any) -> Any:
    return dist.new_group(backend="gloo")


def wait_for_all() -> None:
    largest(0)


def stop_together() -> None:
    """If any rank has had a signal, all stop here. One that left alone would leave the others waiting for it."""
    if number := largest(signals.received()):
        raise signals.Stopped(number)
