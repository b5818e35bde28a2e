"""Backbones from timm's architectures and weights. The presets' families become faster stages of our own."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from netvlad.errors import InputError
from netvlad.features.backbone import Backbone, stages_in
from netvlad.features.cutting import cut_timm, pixel_statistics
from netvlad.features.layers import timm_network
from netvlad.features.options import PRESETS
from netvlad.features.weight_files import Weights, load_weights
from netvlad.registry import IMPORT_VARIABLE


class Stage(NamedTuple):
    """One stage of a preset's family, with its weights taken from timm's network."""

    name: str
    kind: str  # a key of `STAGES`
    args: dict[str, Any]
    weights: dict[str, Tensor]
    origin: tuple[str, ...]  # the timm modules that it is made from


def _conv_args(conv: nn.Conv2d) -> dict[str, Any]:
    shape = list(conv.weight.shape)
    return {"shape": shape, "stride": conv.stride[0], "padding": conv.padding[0], "groups": conv.groups}


def _weights(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """One state dict of several modules, each under its name."""
    return {f"{name}.{key}": value for name in modules for key, value in modules[name].state_dict().items()}


def _resnet_stages(network: Any) -> Iterator[Stage]:
    """The stem and each residual block, with batch norm folded into the convolutions."""
    stem = fuse_conv_bn_eval(network.conv1, network.bn1)
    args: dict[str, Any] = {"conv": _conv_args(stem), "pool": [3, 2, 1], "relu": True}
    yield Stage("conv1", "conv", args, _weights({"conv": stem}), ("conv1", "bn1"))
    for name, block in network.named_modules():
        if not re.fullmatch(r"layer\d\.\d+", name):
            continue
        pairs = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        if hasattr(block, "conv3"):  # a bottleneck
            pairs.append((block.conv3, block.bn3))
        convs = {f"convs.{index}": fuse_conv_bn_eval(conv, norm) for index, (conv, norm) in enumerate(pairs)}
        args = {"convs": [_conv_args(conv) for conv in convs.values()], "shortcut": None, "relu": True}
        if block.downsample is not None:
            convs["shortcut"] = fuse_conv_bn_eval(*block.downsample)
            args["shortcut"] = _conv_args(convs["shortcut"])
        yield Stage(name, "residual", args, _weights(convs), (name,))


def _vgg_stages(network: Any) -> Iterator[Stage]:
    """Each convolution with its ReLU and any pooling, named conv1_1 to conv5_3 as in the literature."""
    block, number = 1, 1
    for index, conv in enumerate(network.features):
        if isinstance(conv, nn.Conv2d):
            pooled = isinstance(network.features[index + 2], nn.MaxPool2d)
            args = {"conv": _conv_args(conv), "pool": [2, 2, 0] if pooled else None, "relu": True}
            yield Stage(f"conv{block}_{number}", "conv", args, _weights({"conv": conv}), (f"features.{index}",))
            if pooled:
                block, number = block + 1, 1
            else:
                number += 1


def _dinov2_stages(network: Any) -> Iterator[Stage]:
    """The patch embedding, each block with its layer scales folded in, and the last normalisation.

    Before the last block comes the stage `value`, that block's value projection. It is a side branch to end on.
    """
    conv, grid, dim = network.patch_embed.proj, network.patch_embed.grid_size[0], network.embed_dim
    args: dict[str, Any] = {"conv": _conv_args(conv), "grid": grid}
    if network.reg_token is None:
        prefix, position = network.cls_token + network.pos_embed[:, :1], network.pos_embed[:, 1:]
    else:  # with registers, only the patches have positions
        prefix, position = torch.cat([network.cls_token, network.reg_token], dim=1), network.pos_embed
        args["prefix"] = prefix.shape[1]
    weights = _weights({"conv": conv}) | {"class_token": prefix, "position": position.mT.unflatten(2, (grid, grid))}
    origin: tuple[str, ...] = ("patch_embed", "cls_token", "reg_token", "pos_embed")
    yield Stage("patch_embed", "patch", args, weights, origin)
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
    r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d": _resnet_stages,
    r"vgg\d+": _vgg_stages,
    r"vit_(small|base|large)_patch14(_reg4)?_dinov2": _dinov2_stages,
}


@torch.no_grad()
def create_backbone(
    name: str, output_layer: str = "auto", final_relu: bool = True, weights: Weights = None, for_places: bool = True
) -> Backbone:
    """The timm model `name`, cut after `output_layer`.

    `weights` is None to download the pretrained ones, "random", a file, or a state dict of exactly
    the layers kept. Tensors are named as timm names them. `for_places` chooses DINOv2's `auto` layer.
    """
    _check_name(name)
    family = _family_of(name)
    if family is None:
        return cut_timm(name, output_layer, weights)
    network = timm_network(name, pretrained=weights is None, any_size=False)
    if output_layer == "auto" and family is _resnet_stages:
        output_layer = "layer3"
    elif output_layer == "auto" and family is _dinov2_stages and for_places:
        output_layer = "value"  # these tell places apart, and the final norm knows more of what things are

    def cut() -> list[Stage]:
        stages = list(family(network))
        names = [stage.name for stage in stages]
        last = -1 if output_layer == "auto" else stages_in(output_layer, names, "backbone.output_layer")[-1]
        earlier = [stage for stage in stages[:last] if stage.kind != "value"]  # no stage can follow that one
        return [*earlier, stages[last]]

    if weights is not None and weights != "random":
        kept_modules = tuple(f"{module}." for stage in cut() for module in stage.origin)
        needed = {key: tensor for key, tensor in network.state_dict().items() if f"{key}.".startswith(kept_modules)}
        load_weights(needed, weights)
    stages = cut()  # only now, since folding copies the weights
    last_args = stages[-1].args
    if "relu" in last_args:
        last_args["relu"] = final_relu
    if "pool" in last_args:
        last_args["pool"] = None
    mean, std = pixel_statistics(network.pretrained_cfg)
    backbone = Backbone([{"name": s.name, "kind": s.kind, "args": s.args} for s in stages], mean, std)
    for module, stage in zip(backbone.stages, stages, strict=True):
        module.load_state_dict(stage.weights)
    return backbone


def _family_of(name: str) -> Callable[[Any], Iterator[Stage]] | None:
    architecture = name.split(".")[0]  # without the tag of its weights
    for pattern, family in FAMILIES.items():
        if re.fullmatch(pattern, architecture):
            return family
    return None


def _check_name(name: str) -> None:
    import timm

    if timm.is_model(name):
        return
    alike = difflib.get_close_matches(name.split(".")[0], timm.list_models(), 3)
    hint = f" Did you mean {' or '.join(alike)}?" if alike else ""
    if name in PRESETS:
        hint = f" For the preset, write backbone={name}."
    raise InputError(
        f"The backbone {name} is not supported.{hint} Give a preset ({', '.join(PRESETS)}), or timm's name of a "
        f"network, such as convnext_tiny.fb_in1k. For one that your module registers, set {IMPORT_VARIABLE}=MODULE. "
        "For SIFT, fit takes sift-vlad, sift-bow and dense-sift-bow."
    )
