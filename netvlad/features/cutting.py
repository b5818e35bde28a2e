"""Backbones from any timm network, or from the user's, cut into stages of the network's own modules."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from netvlad.errors import InputError
from netvlad.features import own
from netvlad.features.backbone import MIN_CELLS, Backbone, stages_in
from netvlad.features.layers import Layer, layers_of, prefix_rows, timm_network
from netvlad.features.tracing import Call, leading_chain, shares_weights, split, trace
from netvlad.features.weight_files import Weights, load_weights

Stage = dict[str, Any]  # name, kind and args

WANTED_STRIDE = 16  # as for the presets: deeper maps are too coarse, and know more of classes than of places
PROBE_SIDE = 224  # a multiple of every usual stride
AWKWARD_GRIDS = (MIN_CELLS, MIN_CELLS + 1), (9, 5)  # columns and rows, to test whether a network takes any size
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@torch.no_grad()
def cut_timm(name: str, output_layer: str, weights: Weights) -> Backbone:
    """The timm model `name`, cut after `output_layer`."""
    network = timm_network(name, pretrained=weights is None)
    settings = network.pretrained_cfg
    size = PROBE_SIDE, PROBE_SIDE
    if settings.get("fixed_input_size"):
        _, height, width = settings["input_size"]
        size = width, height
    if _is_plain_transformer(network):
        stages = _cut_after(_token_stages(network), "norm" if output_layer == "auto" else output_layer)
    elif hasattr(network, "forward_intermediates"):
        stages = _map_stages(network, size, output_layer)
    else:
        raise InputError(f"timm gives no feature maps of {name}. Choose another backbone.name.")
    return _assemble(network, stages, weights, source={"timm": name}, size=size, normalisation=settings)


@torch.no_grad()
def cut_own(choice: Mapping[str, Any] | nn.Module, output_layer: str, weights: Weights) -> Backbone:
    """The user's network: an object, which is left as it is, or the `name` or `_target_` of one with its arguments."""
    origins: own.Origins = {}
    if isinstance(choice, nn.Module):
        description = own.describe_object(choice, origins)
        network = _checked_copy(choice, description, origins)
    else:
        maker, arguments = own.BACKBONES.choose(choice)
        description = own.describe_call(maker, arguments, origins)
        network = own.BACKBONES.create(choice)
    label = description["kind"]
    if not isinstance(network, nn.Module):
        raise InputError(f"The backbone {label} must be a torch.nn.Module, and is a {type(network).__name__}.")
    size = PROBE_SIDE, PROBE_SIDE
    try:
        whole, result = trace(network.cpu().eval(), network, _probe(*size))
    except Exception as error:  # the user's code fails in any number of ways
        raise InputError(f"The backbone {label} fails on images (1, 3, {size[1]}, {size[0]}): {error!r}") from error
    if whole.output is None:
        found = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"The backbone {label} must give a feature map (B, D, H, W), and gave {found}.")
    calls = split(whole)
    stages = _stages_of(network, [whole] if shares_weights(network, calls) else calls, nhwc=False)
    if output_layer != "auto":
        stages = _cut_after(stages, output_layer)
    source = {"own": description}
    return _assemble(network, stages, weights, source=source, size=size, normalisation=IMAGENET, origins=origins)


def _checked_copy(module: nn.Module, description: own.Description, origins: own.Origins) -> nn.Module:
    """The module as a model file would rebuild it. If that computes something else, it is refused before training."""
    try:
        rebuilt = own.rebuild(description, origins).eval()
        rebuilt.load_state_dict(module.state_dict())
        original = copy.deepcopy(module).to("cpu", torch.float32).eval()
        torch.testing.assert_close(rebuilt(_probe(PROBE_SIDE, PROBE_SIDE)), original(_probe(PROBE_SIDE, PROBE_SIDE)))
    except Exception as error:  # the user's code fails in any number of ways
        raise InputError(
            f"A model file could not rebuild this {type(module).__name__} ({error!r:.120}). Keep each "
            f"argument of its constructor in an attribute of the same name. Or: {own.REGISTER_IT}"
        ) from error
    return rebuilt


def _probe(width: int, height: int) -> Tensor:
    """Noise (1, 3, H, W), laid out in memory as images will be."""
    return torch.randn(1, height, width, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)


def _cut_after(stages: list[Stage], layer: str) -> list[Stage]:
    covered = stages_in(layer, [stage["name"] for stage in stages], "backbone.output_layer")
    return stages[: covered[-1] + 1]


def _is_plain_transformer(network: Any) -> bool:
    """ViT, CLIP, DeiT, SigLIP, EVA and DINOv3 are patches, then blocks that need at most one rotary embedding."""
    from timm.models import Eva, VisionTransformer

    plain = type(network).forward_features in (VisionTransformer.forward_features, Eva.forward_features)
    return plain and not getattr(network, "rope_mixed", False)


def _token_stages(network: Any) -> list[Stage]:
    """A plain transformer's stages: the patch embedding, each block, and the last normalisation."""
    dim, rotary = network.embed_dim, getattr(network, "rope", None) is not None
    first = {"dim": dim, "stride": network.patch_embed.feat_ratio()}
    stages = [{"name": "patch_embed", "kind": "embedding", "args": first}]
    for path in [*(f"blocks.{index}" for index in range(len(network.blocks))), "norm"]:
        args = {"path": path, "dim": dim, "rotary": rotary and path != "norm"}
        stages.append({"name": path, "kind": "token", "args": args})
    return stages


def _map_stages(network: Any, size: tuple[int, int], output_layer: str) -> list[Stage]:
    """The chain of modules that leads to one of timm's feature maps, or else the whole network as one stage."""
    with _without_zero_weights(network):
        whole, maps = trace(network, lambda x: network.forward_intermediates(x, intermediates_only=True), _probe(*size))
    strides = [size[0] / feature_map.shape[-1] for feature_map in maps]
    octaves_off = [round(abs(math.log2(stride / WANTED_STRIDE))) for stride in strides]
    level = min(reversed(range(len(maps))), key=lambda index: octaves_off[index])  # the deepest of the nearest
    nhwc = getattr(network, "output_fmt", "NCHW") == "NHWC"
    wanted = maps[level].permute(0, 2, 3, 1) if nhwc else maps[level]
    calls = leading_chain(whole)
    ends = [index for index, call in enumerate(calls) if call.output and torch.equal(call.output[0], wanted)]
    if ends and not shares_weights(network, calls):
        if output_layer != "auto":
            return _cut_after(_stages_of(network, calls, nhwc), output_layer)
        return _stages_of(network, calls[: ends[-1] + 1], nhwc)

    levels = []
    for index, feature_map in enumerate(maps):
        args = {"level": index, "dim": feature_map.shape[1], "stride": strides[index]}
        levels.append({"name": f"level{index}", "kind": "level", "args": args})
    return [levels[level]] if output_layer == "auto" else _cut_after(levels, output_layer)[-1:]


@contextmanager
def _without_zero_weights(network: nn.Module) -> Iterator[None]:
    """Before weights are loaded, many residual blocks give just what they are given, and could not be told apart."""
    zeros = [weight for weight in network.parameters() if not weight.any()]
    for weight in zeros:
        weight.fill_(0.01)
    yield
    for weight in zeros:
        weight.zero_()


def _stages_of(network: nn.Module, calls: Sequence[Call], nhwc: bool) -> list[Stage]:
    """A stage for each call that does something. `nhwc` says that the network's maps are (B, H, W, D)."""
    stages: list[Stage] = []
    for call in calls:
        if isinstance(network.get_submodule(call.path), nn.Identity | nn.Dropout) and len(calls) > 1:
            continue
        assert call.input and call.output
        before, after = call.input[0], call.output[0]
        takes_nhwc = nhwc and bool(stages)  # the first stage takes the image
        height_before = before.shape[1] if takes_nhwc else before.shape[2]
        height, dim = (after.shape[1], after.shape[3]) if nhwc else (after.shape[2], after.shape[1])
        args = {"path": call.path, "dim": dim, "stride": height_before / height}
        args |= {"takes_nhwc": takes_nhwc, "gives_nhwc": nhwc}
        stages.append({"name": call.path or "network", "kind": "map", "args": args})
    return stages


def _assemble(
    network: nn.Module,
    stages: list[Stage],
    weights: Weights,
    *,
    source: dict[str, Any],
    size: tuple[int, int],
    normalisation: Mapping[str, Any],
    origins: own.Origins | None = None,
) -> Backbone:
    """The backbone of these stages, with `weights` loaded into them. The network is known to take images of `size`."""
    tensors = network.state_dict(keep_vars=True)
    layers = layers_of(network, stages)
    kept = {id(tensor) for layer in layers for tensor in layer.state_dict(keep_vars=True).values()}
    load_weights({key: tensor for key, tensor in tensors.items() if id(tensor) in kept}, weights)
    mean, std = pixel_statistics(normalisation)
    return Backbone(stages, mean, std, network=source | _geometry(layers, size), origins=origins, built=layers)


def pixel_statistics(timm_config: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation of each colour channel, from timm's scale of 0 to 1 to that of uint8."""
    return [255 * value for value in timm_config["mean"]], [255 * value for value in timm_config["std"]]


def _geometry(layers: Sequence[Layer], size: tuple[int, int]) -> dict[str, Any]:
    """The stride, the margin that makes up for unpadded convolutions, and the one image size if no other will do."""
    prefix, is_transformer = getattr(layers[0], "prefix", 0), hasattr(layers[0], "prefix")

    @cache
    def grid(width: int, height: int) -> tuple[int, int]:
        rows, columns = nn.Sequential(*layers)(_probe(width, height)).shape[2:]
        return columns, rows - prefix_rows(prefix, columns)

    with suppress(Exception):  # a network refuses a size in any number of ways
        stride, margin = int(layers[0].stride), 0
        if not is_transformer:  # doubling the width adds PROBE_SIDE / stride columns, whatever is lost at the edges
            columns, rows = grid(2 * PROBE_SIDE, PROBE_SIDE)
            stride = round(PROBE_SIDE / (columns - rows))
            side = PROBE_SIDE // stride * stride
            margin = side - stride * grid(2 * side, side)[1]
        if all(grid(x * stride + margin, y * stride + margin) == (x, y) for x, y in AWKWARD_GRIDS):
            return {"stride": stride, "margin": margin, "size": None}
    columns, rows = grid(*size)
    stride = size[0] // columns
    if not stride or (size[0] // stride, size[1] // stride) != (columns, rows):
        raise InputError(
            f"The backbone makes {columns} x {rows} features of {size[0]} x {size[1]} pixels, which is no whole "
            "stride. It must give a map (B, D, H / stride, W / stride). Try another backbone.output_layer."
        )
    return {"stride": stride, "margin": 0, "size": list(size)}
