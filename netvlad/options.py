"""Checking config values."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from netvlad.errors import InputError

Seed = Annotated[NonNegativeInt, Field(lt=2**31)]
Share = Annotated[float, Field(gt=0, le=1)]
LARGER_DISK = "Free some, or set cache.dir to a folder on a larger disk."


def checked[Checked: BaseModel](kind: type[Checked], values: dict[str, Any], prefix: str = "") -> Checked:
    """`values` as the pydantic model `kind`, or an `InputError` that names each bad option, with `prefix` before it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            option = prefix + ".".join(map(str, fault["loc"]))
            faults.append(f"{option}={fault['input']}: {fault['msg']}.")
        raise InputError(" ".join(faults)) from error


class Options(BaseModel):
    """A group of options. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


class ScratchOptions(Options):
    """`cache.dir`: the folder where descriptors wait on disk."""

    dir: Path | None
