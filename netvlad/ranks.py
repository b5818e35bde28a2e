"""Sharing work between the processes, or ranks, of a training run. With one process, nothing is exchanged."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from netvlad import signals


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def own_share(rows: np.ndarray) -> np.ndarray:
    """This rank's part of `rows`. The last parts are padded, so that all are as long."""
    per_rank = math.ceil(len(rows) / world())
    return np.resize(rows, (world(), per_rank))[rank()]


def gather(values: Tensor, count: int) -> Tensor:
    """The values of all `count` rows, from each rank's values of its `own_share`."""
    if world() == 1:
        return values
    parts = [torch.empty_like(values) for _ in range(world())]
    dist.all_gather(parts, values.contiguous())
    return torch.cat(parts)[:count]


def gather_with_gradients(values: Tensor, count: int) -> Tensor:
    """`gather`, for a loss that every rank computes whole. Each gets the gradient of its own rows.

    DDP then averages the ranks' gradients where their sum is wanted, so they are scaled up here.
    """
    if world() == 1:
        return values
    parts = list(gather(values.detach(), len(values) * world()).chunk(world()))
    parts[rank()] = values.detach() + world() * (values - values.detach())  # the same values, a larger gradient
    return torch.cat(parts)[:count]


def average(values: Tensor) -> Tensor:
    """The mean over the ranks. With several, `values` is overwritten by the sum."""
    if world() > 1:
        dist.all_reduce(values)
    return values / world()


def copy_from_first(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with that of rank 0, and return it."""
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


def any_of(condition: bool) -> bool:
    """Whether `condition` holds on any rank."""
    return largest(int(condition)) > 0


@cache
def _hosts(everyone: Any) -> Any:
    return dist.new_group(backend="gloo")


def wait_for_all() -> None:
    """A barrier among the hosts, which does not wait for their GPUs."""
    largest(0)


def stop_together() -> None:
    """If any rank has had a signal, all stop here. One that left alone would leave the others waiting for it."""
    if number := largest(signals.received()):
        raise signals.Stopped(number)
