"""The pieces that ResNets, VGGs and DINOv2 are made of, with batch norm and layer scale folded into the weights.

A model file lists its stages as plain JSON, so it loads without timm and outlives timm's releases.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.features import winograd


class Affine(nn.Module):
    """A weight and a bias that wait to be loaded."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[0]))


class Conv(Affine):
    """A 2D convolution whose weight has `shape` (K, C / groups, height, width)."""

    def __init__(self, shape: Sequence[int], stride: int, padding: int, groups: int) -> None:
        super().__init__(*shape)
        self.stride, self.padding, self.groups = stride, padding, groups

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B, K, H', W'), by Winograd's algorithm where that is faster."""
        if self.stride == self.padding == 1 and winograd.is_faster(x, self.weight):
            return winograd.convolve(x, self.weight, self.bias)
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, groups=self.groups)

    def activated(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """ReLU of the convolution plus `residual`: one kernel on a GPU, where no gradient is needed."""
        if not _fusable(x):
            y = self(x)
            if residual is not None:
                y.add_(residual)
            return y.relu_()
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        geometry = [self.stride] * 2, [self.padding] * 2, [1, 1], self.groups
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)


def _fusable(x: Tensor) -> bool:
    """Whether cuDNN's fused kernels can run. They have no backward pass."""
    has_cudnn = x.is_cuda and torch.backends.cudnn.enabled and not torch.version.hip  # ROCm's devices say cuda too
    return has_cudnn and not torch.is_grad_enabled()


def _max_pool(x: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    if not (_fusable(x) and kernel == stride and padding == 0):
        return F.max_pool2d(x, kernel, stride, padding)
    # CUDA's pooling also writes where each maximum was, which takes VGG a quarter of its time.
    rows, columns = x.shape[2] // kernel, x.shape[3] // kernel
    cells = x.permute(0, 2, 3, 1)[:, : rows * kernel, : columns * kernel]
    return cells.unflatten(2, (columns, kernel)).unflatten(1, (rows, kernel)).amax((2, 4)).permute(0, 3, 1, 2)


class Linear(Affine):
    """A linear layer with a weight (out, in)."""

    def forward(self, x: Tensor) -> Tensor:
        """(..., in) to (..., out)."""
        return F.linear(x, self.weight, self.bias)


class Norm(Affine):
    """Layer normalisation, with DINOv2's epsilon."""

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) to the same shape."""
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, eps=1e-6)


class ConvStage(nn.Module):
    """Convolution, max pooling (kernel, stride, padding) and ReLU, which is cheaper after the pooling."""

    def __init__(self, conv: dict[str, Any], pool: Sequence[int] | None, relu: bool) -> None:
        super().__init__()
        self.conv, self.pool, self.relu = Conv(**conv), pool, relu
        self.dim = len(self.conv.weight)
        self.stride = self.conv.stride * (pool[1] if pool else 1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B, dim, H / stride, W / stride)."""
        fused = self.relu and _fusable(x)
        x = self.conv.activated(x) if fused else self.conv(x)
        if self.pool:
            x = _max_pool(x, *self.pool)
        return x.relu_() if self.relu and not fused else x


class ResidualStage(nn.Module):
    """A ResNet block, basic or bottleneck."""

    def __init__(self, convs: Sequence[dict[str, Any]], shortcut: dict[str, Any] | None, relu: bool) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(**conv) for conv in convs)
        self.shortcut = Conv(**shortcut) if shortcut else nn.Identity()
        self.relu = relu
        self.dim = convs[-1]["shape"][0]
        self.stride = shortcut["stride"] if shortcut else 1

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B, dim, H / stride, W / stride)."""
        *inner, last = cast(Iterable[Conv], self.convs)
        y = x
        for conv in inner:
            y = conv.activated(y)
        if self.relu:
            return last.activated(y, self.shortcut(x))
        return last(y).add_(self.shortcut(x))


class PatchStage(nn.Module):
    """A transformer's patch embedding. Its `grid` x `grid` position embedding is resized to fit each image."""

    def __init__(self, conv: dict[str, Any], grid: int, prefix: int = 1) -> None:
        super().__init__()
        self.conv, self.prefix = Conv(**conv), prefix
        self.dim, self.stride = len(self.conv.weight), self.conv.stride
        self.class_token = nn.Parameter(torch.empty(1, prefix, self.dim))
        self.position = nn.Parameter(torch.empty(1, self.dim, grid, grid))

    def forward(self, x: Tensor) -> Tensor:
        """(B, 3, H, W) to tokens (B, prefix + N, D): the class token, any registers, then the patches row by row."""
        x = self.conv(x)
        x = x + F.interpolate(self.position, x.shape[2:], mode="bicubic", antialias=True)
        return torch.cat([self.class_token.expand(x.shape[0], -1, -1), x.flatten(2).mT], dim=1)


class AttentionStage(nn.Module):
    """A pre-norm transformer block: self-attention, then an MLP with `hidden` channels."""

    stride = 1

    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.dim, self.heads = dim, heads
        self.norm1, self.qkv, self.proj = Norm(dim), Linear(3 * dim, dim), Linear(dim, dim)
        self.norm2, self.fc1, self.fc2 = Norm(dim), Linear(hidden, dim), Linear(dim, hidden)

    def forward(self, x: Tensor) -> Tensor:
        """Tokens (B, prefix + N, D) to the same shape, in float32."""
        x = x.float()  # the residual stream loses too much in 16 bits
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, tokens, D / heads)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class NormStage(nn.Module):
    """A transformer's last normalisation."""

    stride = 1

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.norm = dim, Norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        """Tokens (B, prefix + N, D) to the same shape."""
        return self.norm(x.float())


class ValueStage(NormStage):
    """The value facet of a transformer block, as AnyLoc uses: its attention's V, in place of the whole block."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.value = Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        """Tokens (B, prefix + N, D) to their values, of the same shape."""
        return self.value(super().forward(x))


STAGES: dict[str, Any] = {
    "conv": ConvStage,
    "residual": ResidualStage,
    "patch": PatchStage,
    "attention": AttentionStage,
    "norm": NormStage,
    "value": ValueStage,
}
