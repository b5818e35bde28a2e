"""CPU stand-ins for the kernels that only a card has, or that act otherwise on one."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def widened(kernel):
    """Sums in float32 as a card does, which is also many times faster on a CPU."""

    def run(*args, **kwargs):
        dtype, *others = {value.dtype for value in args if isinstance(value, torch.Tensor)}
        if others:
            raise RuntimeError(f"{kernel} takes one dtype, not {dtype} and {others}")
        wide = torch.promote_types(dtype, torch.float32)
        result = kernel(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(wide), args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)

    return run


def poisoned(kernel):
    """A card's new memory holds whatever was there. NaN makes any use of it show."""

    def run(*args, **kwargs):
        result = kernel(*args, **kwargs)
        return result.fill_(torch.nan) if result.is_floating_point() else result

    return run


def convolution_relu(x, weight, bias, *geometry):
    return torch.conv2d(x, weight, bias, *geometry).relu_()


def convolution_add_relu(x, weight, residual, factor, bias, *geometry):
    return torch.conv2d(x, weight, bias, *geometry).add_(residual, alpha=factor).relu_()


def batch_norm(x, *rest):
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def softmax(x, dim, widen):
    return aten._softmax(x.float() if widen else x, dim, False)


KERNELS = {
    "cudnn_convolution_relu": widened(convolution_relu),
    "cudnn_convolution_add_relu": widened(convolution_add_relu),
    "cudnn_batch_norm": batch_norm,
    "_softmax": softmax,
    **{name: widened(getattr(aten, name)) for name in ("convolution", "convolution_backward", "mm", "addmm")},
    **{name: poisoned(getattr(aten, name)) for name in ("empty", "empty_like", "new_empty")},
}
