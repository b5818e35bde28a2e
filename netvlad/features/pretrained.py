"""Backbones from timm's architectures and weights."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from netvlad.errors import InputError, listing
from netvlad.features.backbone import Backbone, stages_in


class Preset(NamedTuple):
    name: str
    output_layer: str
    final_relu: bool = True


PRESETS = {
    "resnet18": Preset("resnet18.tv_in1k", "layer3"),
    "resnet50": Preset("resnet50.tv_in1k", "layer3"),
    "vgg16": Preset("vgg16.tv_in1k", "conv5_3", final_relu=False),
    "dinov2": Preset("vit_small_patch14_dinov2.lvd142m", "norm"),
}


class Stage(NamedTuple):
    name: str
    kind: str
    args: dict[str, Any]
    weights: dict[str, Tensor]
    origin: tuple[str, ...]  # the timm modules that it is made from


def _shape(conv: nn.Conv2d) -> dict[str, Any]:
    shape = list(conv.weight.shape)
    return {"shape": shape, "stride": conv.stride[0], "padding": conv.padding[0], "groups": conv.groups}


def _weights(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return {f"{name}.{key}": value for name in modules for key, value in modules[name].state_dict().items()}


def _resnet(network: Any) -> Iterator[Stage]:
    stem = fuse_conv_bn_eval(network.conv1, network.bn1)
    args: dict[str, Any] = {"conv": _shape(stem), "pool": [3, 2, 1], "relu": True}
    yield Stage("conv1", "conv", args, _weights({"conv": stem}), ("conv1", "bn1"))
    for name, block in network.named_modules():
        if re.fullmatch(r"layer\d\.\d+", name):
            convs = {
                f"convs.{i - 1}": fuse_conv_bn_eval(getattr(block, f"conv{i}"), getattr(block, f"bn{i}"))
                for i in (1, 2, 3)
                if hasattr(block, f"conv{i}")
            }
            args = {"convs": [_shape(conv) for conv in convs.values()], "shortcut": None, "relu": True}
            if block.downsample is not None:
                convs["shortcut"] = fuse_conv_bn_eval(*block.downsample)
                args["shortcut"] = _shape(convs["shortcut"])
            yield Stage(name, "residual", args, _weights(convs), (name,))


def _vgg(network: Any) -> Iterator[Stage]:
    block, number = 1, 1
    for index, conv in enumerate(network.features):
        if isinstance(conv, nn.Conv2d):
            pooled = isinstance(network.features[index + 2], nn.MaxPool2d)
            args = {"conv": _shape(conv), "pool": [2, 2, 0] if pooled else None, "relu": True}
            yield Stage(f"conv{block}_{number}", "conv", args, _weights({"conv": conv}), (f"features.{index}",))
            block, number = (block + 1, 1) if pooled else (block, number + 1)


def _dinov2(network: Any) -> Iterator[Stage]:
    conv, grid, dim = network.patch_embed.proj, network.patch_embed.grid_size[0], network.embed_dim
    weights = _weights({"conv": conv}) | {
        "class_token": network.cls_token + network.pos_embed[:, :1],
        "position": network.pos_embed[:, 1:].mT.unflatten(2, (grid, grid)),
    }
    origin: tuple[str, ...] = ("patch_embed", "cls_token", "pos_embed")
    yield Stage("patch_embed", "patch", {"conv": _shape(conv), "grid": grid}, weights, origin)
    for index, block in enumerate(network.blocks):
        if block is network.blocks[-1]:
            values = {f"value.{key}": tensor[-dim:] for key, tensor in block.attn.qkv.state_dict().items()}
            weights, origin = _weights({"norm": block.norm1}) | values, (f"blocks.{index}",)
            yield Stage("value", "value", {"dim": dim}, weights, origin)
        parts = {"norm1": block.norm1, "qkv": block.attn.qkv, "proj": block.attn.proj}
        weights = _weights(parts | {"norm2": block.norm2, "fc1": block.mlp.fc1, "fc2": block.mlp.fc2})
        for part, scale in (("proj", block.ls1.gamma), ("fc2", block.ls2.gamma)):
            weights[f"{part}.weight"] = weights[f"{part}.weight"] * scale[:, None]
            weights[f"{part}.bias"] = weights[f"{part}.bias"] * scale
        args = {"dim": dim, "heads": block.attn.num_heads, "hidden": block.mlp.fc1.out_features}
        yield Stage(f"blocks.{index}", "attention", args, weights, (f"blocks.{index}",))
    yield Stage("norm", "norm", {"dim": dim}, _weights({"norm": network.norm}), ("norm",))


FAMILIES = {
    r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d": _resnet,
    r"vgg\d+": _vgg,
    r"vit_(small|base|large)_patch14_dinov2": _dinov2,
}


@torch.no_grad()
def create_backbone(
    name: str, output_layer: str, final_relu: bool = True, weights: str | Mapping[str, Tensor] | None = None
) -> Backbone:
    """The timm model `name`, cut after `output_layer`.

    `weights` is None to download the pretrained ones, "random", a file, or a state dict of exactly
    the layers kept. Tensors are named as timm names them.
    """
    import timm  # slow to import, and a saved model does without it

    family = next((FAMILIES[key] for key in FAMILIES if re.fullmatch(key, name.split(".")[0])), None)
    if family is None or not timm.is_model(name):
        raise InputError(
            f"backbone.name={name} is not supported. Give timm's name of a plain ResNet, ResNeXt, VGG or "
            f"DINOv2, such as {', '.join(preset.name for preset in PRESETS.values())}."
        )
    try:
        network: Any = timm.create_model(name, pretrained=weights is None, num_classes=0).eval()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download the weights of {name}: {error}\nWith no network, give backbone.weights=FILE."
        ) from error

    def cut() -> list[Stage]:
        stages = list(family(network))
        last = stages_in(output_layer, [stage.name for stage in stages], "backbone.output_layer")[-1]
        return [*(stage for stage in stages[:last] if stage.kind != "value"), stages[last]]  # a value ends a branch

    if weights is not None and weights != "random":
        state = _read_state(weights) if isinstance(weights, str) else weights
        needed = [module for stage in cut() for module in stage.origin]
        _load_needed(network, state, needed, exact=not isinstance(weights, str))
    stages = cut()
    ending = {"relu": final_relu, "pool": None}
    stages[-1].args.update({key: ending[key] for key in ending if key in stages[-1].args})
    mean, std = ([255 * value for value in network.pretrained_cfg[key]] for key in ("mean", "std"))
    backbone = Backbone([{"name": s.name, "kind": s.kind, "args": s.args} for s in stages], mean, std)
    for module, stage in zip(backbone.stages, stages, strict=True):
        module.load_state_dict(stage.weights)
    return backbone


def _read_state(path: str) -> Mapping[str, Tensor]:
    try:
        return load_file(path) if Path(path).suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # an unpickler fails in any number of ways
        raise InputError(
            f"Cannot read backbone.weights={path} ({type(error).__name__}). "
            "Give a .safetensors or .pth file that holds a timm or torchvision state dict."
        ) from error


def _load_needed(network: nn.Module, state: Mapping[str, Tensor], modules: list[str], exact: bool) -> None:
    """`state` must hold the layers below the cut. It may hold those above it too, unless `exact`."""
    prefixes = tuple(f"{module}." for module in modules)
    needed = {
        key: value
        for key, value in network.state_dict().items()
        if f"{key}.".startswith(prefixes) and not key.endswith("num_batches_tracked")
    }
    wrong = [key for key in needed if key not in state or state[key].shape != needed[key].shape]
    if wrong:
        raise InputError(f"The weights do not fit this backbone. Missing or of another shape:{listing(wrong)}")
    extra = [key for key in state if key not in needed and not key.endswith("num_batches_tracked")]
    if exact and extra:
        raise InputError(f"The backbone has extra tensors, so it is some other network:{listing(extra)}")
    network.load_state_dict({key: state[key] for key in needed}, strict=False)
