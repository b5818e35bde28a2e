"""Sharing work between the processes of a run. With one process, all of this is plain calling."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(compute: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    """`compute(rows)` on every rank, each having done its own part. The result has exactly `len(rows)` rows."""
    if world() == 1:
        return compute(rows)
    each = -(-len(rows) // world())
    mine = compute(np.resize(rows, each * world())[rank() * each : (rank() + 1) * each]).contiguous()
    parts = [torch.empty_like(mine) for _ in range(world())]
    dist.all_gather(parts, mine)
    return torch.cat(parts)[: len(rows)]


def average(values: Tensor) -> Tensor:
    if world() > 1:
        dist.all_reduce(values)
    return values / world()


def copy_from_first(tensor: Tensor) -> Tensor:
    if world() > 1:
        dist.broadcast(tensor.detach(), 0)
    return tensor


def wait_for_all() -> None:
    if world() > 1:
        dist.barrier()
