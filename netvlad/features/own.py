"""The user's own networks, and the plain description from which a model file rebuilds one.

A description is {"kind": a name, "args": {...}}, or {"kind": "nn.Sequential", "layers": [[name, description], ...]}.
"""

import inspect
import json
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from netvlad.errors import InputError
from netvlad.registry import Maker, Registry, named_modules

BACKBONES = Registry("backbone")
register_backbone = BACKBONES.register

Description = dict[str, Any]
Origins = dict[str, str]  # the module that each kind comes from, to say what to import

# These are imported whether or not the user means to, so a model file may not choose among their classes.
LIBRARIES = ("torch", "torchvision", "torchmetrics", "timm", "pytorch_lightning", "lightning_fabric", "netvlad")
REGISTER_IT = (
    'Write a function that builds it, put @netvlad.register_backbone("NAME") above that, and give NAME as the backbone.'
)


def _is_users_class(maker: Any) -> bool:
    return inspect.isclass(maker) and issubclass(maker, nn.Module) and maker.__module__.split(".")[0] not in LIBRARIES


def _is_torch_layer(maker: Any) -> bool:
    return inspect.isclass(maker) and issubclass(maker, nn.Module) and maker.__module__.startswith("torch.nn.modules.")


def describe_call(maker: Maker, arguments: Mapping[str, Any], origins: Origins) -> Description:
    """The description of `maker(**arguments)`. A user's class is registered, and its module is added to `origins`."""
    if _is_torch_layer(maker):
        kind = f"nn.{maker.__name__}"
    else:
        if maker not in BACKBONES.added.values():
            if not _is_users_class(maker):
                raise InputError(f"A model file could not name the backbone {maker.__name__}. {REGISTER_IT}")
            register_backbone(maker.__name__)(maker)
        kind = BACKBONES.name_of(maker)
        origins[kind] = maker.__module__
    # With the defaults written out, a later change to them leaves saved models as they were.
    parameters = inspect.signature(maker).parameters.values()
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, int | float | str)}
    if not _is_plain(arguments):
        raise InputError(f"The backbone {kind} cannot be saved: its arguments must be numbers, text or lists.")
    return {"kind": kind, "args": json.loads(json.dumps(defaults | dict(arguments)))}


def describe_object(module: nn.Module, origins: Origins) -> Description:
    """A guess at how `module` was made, from the attributes that are named like its constructor's arguments."""
    if type(module) is nn.Sequential:
        layers = []
        for name, layer in module._modules.items():  # named_children would skip a layer that is used twice
            if layer is not None:
                layers.append([name, describe_object(layer, origins)])
        return {"kind": "nn.Sequential", "layers": layers}
    arguments = {}
    for name in inspect.signature(type(module)).parameters:
        if hasattr(module, name):
            value = getattr(module, name)
            if name == "bias" and isinstance(value, Tensor | None):  # torch's layers keep the tensor under that name
                value = value is not None
            if _is_plain(value):
                arguments[name] = value
    return describe_call(type(module), arguments, origins)


def rebuild(description: Description, origins: Mapping[str, str]) -> nn.Module:
    """The network that `description` describes, with fresh weights. It imports nothing."""
    kind = description["kind"]
    if "layers" in description:
        return nn.Sequential(OrderedDict((name, rebuild(layer, origins)) for name, layer in description["layers"]))
    torch_layer: Any = getattr(nn, kind.removeprefix("nn."), None)
    if kind.startswith("nn.") and _is_torch_layer(torch_layer):
        return torch_layer(**description["args"])
    origin = origins[kind]
    # A plain class needs no decorator. One from a script may since have moved to a module that the user names.
    modules = [origin, *named_modules()] if origin == "__main__" else [origin]
    for module in modules:
        defined: Any = vars(sys.modules[module]).get(kind) if module in sys.modules else None
        if _is_users_class(defined) and (kind, origin) not in BACKBONES.added:
            return defined(**description["args"])
    return BACKBONES.find(kind, origin)(**description["args"])


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
