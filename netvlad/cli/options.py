"""Checking config values, and turning them into the package's objects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from netvlad.errors import InputError

if TYPE_CHECKING:
    from netvlad.features.backbone import Backbone

Checked = TypeVar("Checked", bound=BaseModel)
Seed = Annotated[NonNegativeInt, Field(lt=2**31)]
Share = Annotated[float, Field(gt=0, le=1)]
LARGER_DISK = "Free some, or set cache.dir to a folder on a larger disk."


def checked(kind: type[Checked], values: dict[str, Any], prefix: str = "") -> Checked:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = [f"{prefix}{'.'.join(map(str, e['loc']))}={e['input']}: {e['msg']}." for e in error.errors()]
        raise InputError(" ".join(faults)) from error


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ScratchOptions(Options):
    dir: Path | None


class BackboneOptions(Options):
    name: str
    weights: str | None
    output_layer: str
    final_relu: bool
    train_from: str | None
    learning_rate: float
    pixels: Annotated[PositiveInt, Field(ge=32 * 32, le=4096 * 4096)] | None

    def create(self) -> "Backbone":
        from netvlad.features.pretrained import create_backbone

        return create_backbone(self.name, self.output_layer, self.final_relu, self.weights)
