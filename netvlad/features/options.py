"""The `backbone.*` options, and the presets in configs/backbone/."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakValueDictionary

from pydantic import Field, PositiveInt

from netvlad.config import CONFIGS
from netvlad.errors import InputError
from netvlad.options import Options, checked

if TYPE_CHECKING:
    from netvlad.features.backbone import Backbone

PRESET_FOLDER = CONFIGS / "backbone"
PRESETS = sorted(file.stem for file in PRESET_FOLDER.glob("*.yaml"))
BASE_PRESET = "resnet18"  # the others say only what they change

FROM_PYTHON = " (a Python object)"
_objects: WeakValueDictionary[str, Any] = WeakValueDictionary()  # a config holds only their names


class BackboneOptions(Options, extra="allow"):
    """`backbone.*`, as configs/backbone/ explains them. Any others are arguments of the user's own backbone."""

    name: str | None = None
    target: str | None = Field(None, alias="_target_")
    weights: str | None = None
    output_layer: str = "auto"
    final_relu: bool = True
    train_from: str | None = "auto"
    learning_rate: float
    pixels: Annotated[PositiveInt, Field(ge=32 * 32, le=4096 * 4096)] | None = None

    def create(self, for_places: bool = True) -> "Backbone":
        """The frozen backbone. Unless it is `for_places`, DINOv2 ends by default in its norm, which knows classes."""
        from netvlad.features.cutting import cut_own
        from netvlad.features.own import BACKBONES
        from netvlad.features.pretrained import create_backbone

        name = str(self.name)
        arguments = self.model_extra or {}
        if self.target or name in BACKBONES.names:
            return cut_own({"name": name, "_target_": self.target, **arguments}, self.output_layer, self.weights)
        if arguments:
            raise InputError(
                f"Unknown option 'backbone.{next(iter(arguments))}'. Only a backbone of your own takes arguments, "
                f"and {name} is not registered as one."
            )
        if name.endswith(FROM_PYTHON):
            if name not in _objects:
                raise InputError(f"The backbone is {name}. Give it again, to netvlad.train(backbone=...).")
            return cut_own(_objects[name], self.output_layer, self.weights)
        return create_backbone(name, self.output_layer, self.final_relu, self.weights, for_places)


def backbone_config(choice: Any) -> tuple[str, dict[str, Any]]:
    """What Python users give as a backbone, as a preset's name and plain overrides of its options.

    `choice` is the name of a preset, a timm network or a registered backbone; a `torch.nn.Module`, which the caller
    keeps alive, or its class; or a dict of options, whose "name" may be any of those.
    """
    from torch import nn

    from netvlad.features import own

    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    if "name" not in options:
        return BASE_PRESET, options
    network = options.pop("name")
    if isinstance(network, nn.Module):
        name = type(network).__name__ + FROM_PYTHON
        _objects[name] = network
    elif callable(network):
        name = own.describe_call(network, {}, {})["kind"]  # which registers it
    elif isinstance(network, str):
        name = network
    else:
        raise InputError(f"A backbone is a name, a dict of options or a torch.nn.Module, and not {network!r}.")
    if name in PRESETS:
        return name, options
    return BASE_PRESET, options | {"name": name}


def with_backbone_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a Python call, with plain ones in place of whatever it gave as `backbone`."""
    if "backbone" not in options:
        return dict(options)
    preset, changes = backbone_config(options["backbone"])
    return {**options, "backbone": preset} | {f"backbone.{name}": value for name, value in changes.items()}


def backbone_options(choice: Any) -> BackboneOptions:
    """`backbone_config` with the preset's values filled in, for use without Hydra."""
    from omegaconf import OmegaConf

    preset, overrides = backbone_config(choice)
    files = [OmegaConf.load(PRESET_FOLDER / f"{name}.yaml") for name in (BASE_PRESET, preset)]
    values: Any = OmegaConf.to_container(OmegaConf.merge(*files), resolve=True)
    values.pop("defaults", None)
    return checked(BackboneOptions, values | overrides, "backbone.")
