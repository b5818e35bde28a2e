"""The options of an evaluation. Their defaults and meanings are in `configs/eval.yaml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt

from netvlad.config import with_defaults
from netvlad.errors import InputError
from netvlad.features.options import BackboneOptions, with_backbone_config
from netvlad.options import Options, ScratchOptions, Seed, checked


class CacheOptions(ScratchOptions):
    dir: Path | None = None
    keep: bool = True


class EvalOptions(Options):
    baselines: list[Literal["vlad", "bow", "sift-vlad", "sift-bow"]]
    split: Literal["train", "val", "test", "all"] | None
    rerank: NonNegativeInt
    verify: NonNegativeInt
    sequence: Literal["online", "offline"] | None
    backbone: BackboneOptions
    logger: dict[str, Any]
    output_dir: Path | None
    cache: CacheOptions
    device: str
    precision: str
    seed: Seed
    skip_damaged: bool

    def check_methods(self, has_any: bool, has_model: bool) -> None:
        """`has_any` counts files of descriptors as well as models."""
        if not (has_any or self.baselines) or (self.rerank and not has_model):
            raise InputError("Give model=FILE. Without one, eval runs the baselines only and cannot re-rank.")


def eval_options(given: Mapping[str, Any]) -> EvalOptions:
    """The options `given`, and the rest as `eval.py` has them. A group takes a preset's name, or a dict of changes."""
    if unknown := [name for name in given if name not in EvalOptions.model_fields]:
        raise InputError(f"Unknown option '{unknown[0]}'. Choose from: {', '.join(EvalOptions.model_fields)}.")
    values = {**given, "device": str(given.get("device", "auto"))}
    if set(values) != set(EvalOptions.model_fields):  # the command gives them all
        values, _ = with_defaults("eval", with_backbone_config(values))
    return checked(EvalOptions, {name: values[name] for name in EvalOptions.model_fields})
