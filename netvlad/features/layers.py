"""Stages that run the modules of a timm network or of the user's, as they are. All take and give (B, D, H, W)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.errors import DownloadError, InputError

ANY_SIZE = {  # by timm's module: what frees its networks from one image size
    "vision_transformer": {"dynamic_img_size": True},
    "vision_transformer_hybrid": {"dynamic_img_size": True},
    "deit": {"dynamic_img_size": True},
    "eva": {"dynamic_img_size": True},
    "swin_transformer": {"strict_img_size": False},
    "swin_transformer_v2": {"strict_img_size": False},
}


def timm_network(name: str, pretrained: bool = False, any_size: bool = True) -> Any:
    """timm's model with no classifier. Only `pretrained` needs the internet."""
    import timm  # slow to import, and a preset's saved model does without it

    if not timm.is_model(name):
        raise InputError(f"timm {timm.__version__} has no network {name}. Try: pip install --upgrade timm")
    family = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
    options: dict[str, Any] = ANY_SIZE.get(family, {}) if any_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options).eval()
    except (OSError, RuntimeError) as error:
        if not pretrained or "pretrained tag" in str(error):
            tags = timm.list_pretrained(f"{name.split('.')[0]}.*")
            raise InputError(f"timm cannot make {name}: {error} It has weights for: {', '.join(tags)}.") from error
        raise DownloadError(
            f"Cannot download the weights of {name}: {error}\nWith no network, give backbone.weights=FILE."
        ) from error


class Layer(nn.Module):
    """A stage made of another library's `module`, which always stays in eval mode.

    `dim` counts its output channels, and `stride` is how many times smaller it makes the grid's sides.
    """

    def __init__(self, module: nn.Module, dim: int, stride: float) -> None:
        super().__init__()
        self.module: Any = module
        self.dim, self.stride = dim, stride
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode. If batch norm's statistics moved or dropout acted, cached features would go stale."""
        return super().train(False)


class MapLayer(Layer):
    """A module on feature maps. Some networks, such as Swin, keep theirs as (B, H, W, D)."""

    def __init__(
        self, network: nn.Module, path: str, dim: int, stride: float, takes_nhwc: bool, gives_nhwc: bool
    ) -> None:
        super().__init__(network.get_submodule(path), dim, stride)
        self.takes_nhwc, self.gives_nhwc = takes_nhwc, gives_nhwc

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B, dim, H / stride, W / stride)."""
        x = self.module(x.permute(0, 2, 3, 1) if self.takes_nhwc else x)
        return x.permute(0, 3, 1, 2) if self.gives_nhwc else x


class LevelLayer(Layer):
    """A timm network that cannot be cut, up to its feature map number `level`."""

    def __init__(self, network: Any, level: int, dim: int, stride: float) -> None:
        network.prune_intermediate_layers([level], prune_norm=False, prune_head=True)
        super().__init__(network, dim, stride)
        self.level = level

    def forward(self, x: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to the feature map (B, dim, H / stride, W / stride)."""
        return self.module.forward_intermediates(x, indices=[self.level], stop_early=True, intermediates_only=True)[0]


def tokens_to_grid(tokens: Tensor, prefix: int, columns: int) -> Tensor:
    """Tokens (B, prefix + N, D) as a map (B, D, H, W) whose first rows hold the class and register tokens.

    Rotary position embeddings need the grid's shape, which a cached tensor can carry only in its own.
    """
    padded = F.pad(tokens, (0, 0, -prefix % columns, 0))  # in front, so that the patches start a row
    return padded.unflatten(1, (-1, columns)).permute(0, 3, 1, 2)


def prefix_rows(prefix: int, columns: int) -> int:
    """How many of the first rows of `tokens_to_grid`'s map hold the `prefix` class and register tokens."""
    return (prefix + columns - 1) // columns


class EmbeddingLayer(Layer):
    """All that a vision transformer does before its blocks. It takes the rest out of `network`."""

    def __init__(self, network: Any, dim: int, stride: int) -> None:
        network.blocks = nn.Sequential()
        network.norm = network.fc_norm = network.attn_pool = nn.Identity()
        super().__init__(network, dim, stride)
        self.prefix = network.num_prefix_tokens

    def forward(self, x: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to tokens, laid out by `tokens_to_grid`."""
        return tokens_to_grid(self.module.forward_features(x), self.prefix, x.shape[3] // int(self.stride))


class TokenLayer(Layer):
    """A transformer's block, or its last normalisation."""

    def __init__(self, network: Any, path: str, dim: int, rotary: bool) -> None:
        super().__init__(network.get_submodule(path), dim, 1)
        self.prefix = network.num_prefix_tokens
        self.rope = network.rope if rotary else None

    def forward(self, x: Tensor) -> Tensor:
        """Tokens in the layout of `tokens_to_grid`, to the same."""
        columns = x.shape[3]
        rows = x.shape[2] - prefix_rows(self.prefix, columns)
        padding = -self.prefix % columns
        tokens = x.permute(0, 2, 3, 1).flatten(1, 2)[:, padding:]
        tokens = tokens.float()  # the residual stream loses too much in 16 bits
        rotation = {} if self.rope is None else {"rope": self.rope.get_embed(shape=(rows, columns))}
        return tokens_to_grid(self.module(tokens, **rotation), self.prefix, columns)


LAYERS: dict[str, Any] = {"map": MapLayer, "level": LevelLayer, "embedding": EmbeddingLayer, "token": TokenLayer}


def layers_of(network: nn.Module, stages: Sequence[Mapping[str, Any]]) -> list[Layer]:
    """The modules for the stages that a model file lists, taken from `network`."""
    # The first is made last, since it may take the others out of the network.
    last_to_first = [LAYERS[stage["kind"]](network, **stage["args"]) for stage in reversed(stages)]
    return last_to_first[::-1]
