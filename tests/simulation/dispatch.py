"""Tensors that the dispatcher takes for CUDA's, and the rules that a card holds operations to."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from simulation import no_data
from simulation.kernels import KERNELS
from simulation.memory import card

CPU = torch.device("cpu")
WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "equal", "masked_select", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        card.allocate(inner.untyped_storage())
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=device, **layout)
        self.inner = inner
        return self

    def __repr__(self):
        return f"CardTensor({self.inner}, {self.device})"

    def numpy(self, force=False):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, dict(kwargs or {}))


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the card from none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, dict(kwargs or {}))


def dispatch(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    if name == "is_pinned":
        return not args[0].is_cuda and args[0].untyped_storage() in card.pinned
    if kwargs.pop("pin_memory", None) or name == "_pin_memory":
        result = args[0].clone() if name == "_pin_memory" else operation(*args, **kwargs)
        card.pinned.add(result.untyped_storage())
        return result
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    cards = {tensor.device for tensor in tensors if tensor.is_cuda}
    target = _numbered(kwargs["device"]) if kwargs.get("device") else next(iter(cards), CPU)
    if not cards and target.type != "cuda":
        return operation(*args, **kwargs)
    if name == "copy_":
        _check_copy(args[1], args[0].device, kwargs.get("non_blocking") or any(args[2:]))
    elif name == "_to_copy":
        _check_copy(args[0], target, kwargs.get("non_blocking"))
    else:
        _check_operands(name, args, tensors, cards)
    return _run(operation, name, args, kwargs, tensors, target)


def _numbered(device):
    device = torch.device(device)
    return torch.device("cuda", card.current) if device == torch.device("cuda") else device


def _check_copy(source, target, non_blocking):
    if source.is_cuda == (target.type == "cuda"):
        return
    if not source.is_cuda:
        card.uploaded += source.nbytes
    if not (non_blocking and source.untyped_storage() in card.pinned):
        card.wait("download" if source.is_cuda else "upload")


def _check_operands(name, args, tensors, cards):
    on_host = [
        tensor for tensor in tensors if not tensor.is_cuda and tensor.ndim
    ]  # a CPU scalar may join any operation
    values_on_host = any(tensor is value for tensor in on_host for value in args[2:3])
    if name in INDEXING and args[0].is_cuda and not values_on_host:
        if on_host:
            card.wait("CPU index")
        elif any(index is not None and index.dtype == torch.bool for index in args[1]):
            card.wait("mask")
    elif len(cards) > 1 or (cards and on_host):
        devices = [tensor.device for tensor in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
    if name in WAITS:
        card.wait(name)


def _run(operation, name, args, kwargs, tensors, target):
    if "device" in kwargs:
        kwargs["device"] = card.backing if target.type == "cuda" else target
    given = {id(tensor.inner if tensor.is_cuda else tensor): tensor for tensor in tensors}
    args, kwargs = tree_map_only(CardTensor, lambda tensor: tensor.inner, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        if card.backing == CPU:
            result = KERNELS.get(name, operation)(*args, **kwargs)
        else:
            result = no_data.run(operation, args, kwargs)

    def wrap(tensor):
        if operation._schema.is_mutable and id(tensor) in given:
            assert given[id(tensor)].shape == tensor.shape, f"{operation} resized its output"
            return given[id(tensor)]
        return CardTensor(tensor, target) if target.type == "cuda" else tensor

    return tree_map_only(torch.Tensor, wrap, result)
