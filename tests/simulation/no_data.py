"""Kernels for tensors that hold no data, with which peaks can be read at any size."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulation.kernels import KERNELS

_results = {}


def run(operation, args, kwargs):
    """Where a result depends on data that is not there, it is the largest that it could be."""
    name, first = operation.overloadpacket.__name__, args[0] if args else None
    if name == "_local_scalar_dense":
        return True if first.dtype == torch.bool else 1.0 if first.is_floating_point() else 2**30
    if name == "equal":
        return False
    if name == "_unique2":
        return tuple(first.new_empty(first.numel(), dtype=dtype) for dtype in (first.dtype, torch.int64, torch.int64))
    if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
        return torch.ones(first.shape, dtype=kwargs.get("dtype") or first.dtype)
    if name == "copy_":
        return first
    if not operation._schema.returns:  # it only changes values, as an optimiser does
        return None
    kernel = KERNELS.get(name, operation)
    if operation.is_view or operation._schema.is_mutable or name == "_unsafe_view":
        return kernel(*args, **kwargs)
    # Torch works most of these shapes out in slow Python, and they repeat.
    key = operation, *(_layout(value) if torch.is_tensor(value) else value for value in tree_leaves((args, kwargs)))
    if key not in _results:
        _results[key] = kernel(*args, **kwargs)
    return tree_map_only(torch.Tensor, _another, _results[key])


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


def _another(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
