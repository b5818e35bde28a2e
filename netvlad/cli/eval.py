"""`python eval.py` and `netvlad eval`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt

from netvlad.cli import output
from netvlad.cli.config import Config
from netvlad.cli.data import SYNTHETIC, held_out, read_places, readable, sampled_sizes
from netvlad.cli.options import LARGER_DISK, BackboneOptions, Options, ScratchOptions, Seed, checked
from netvlad.devices import pick_device
from netvlad.errors import InputError
from netvlad.evaluation.compare import Comparison
from netvlad.evaluation.measure import second_look
from netvlad.images.survey import DIGEST, digest, survey
from netvlad.model import Model, load
from netvlad.places.check import with_caveats
from netvlad.places.places import Places, Split
from netvlad.places.splitting import with_roles, with_splits
from netvlad.retrieval.rerank import Reranker
from netvlad.retrieval.verify import Verifier


class EvalOptions(Options):
    data: dict[str, Any]
    backbone: BackboneOptions
    logger: dict[str, Any]
    model: Path | None
    baselines: list[Literal["vlad", "bow", "sift-vlad", "sift-bow"]]
    split: Literal["train", "val", "test", "all"] | None
    rerank: NonNegativeInt
    verify: NonNegativeInt
    output_dir: Path
    cache: ScratchOptions
    device: str
    precision: str
    seed: Seed
    skip_damaged: bool


def run(config: Config) -> None:
    options = checked(EvalOptions, config)
    folder, device = options.output_dir, pick_device(options.device)
    output.check_folder(folder, output.RESULTS | {output.SKIPPED: "skipped images"})
    model = load(options.model, device, options.precision) if options.model else None
    if not model and (options.rerank or not options.baselines):
        raise InputError("Give model=FILE. Without one, eval runs the baselines only and cannot re-rank.")
    reranker = Reranker(model) if model and options.rerank else None
    split = _choose_split(read_places(options.data), options.split, model)
    split = replace(split, caveats=split.caveats + (SYNTHETIC,) * (options.data["name"] == "demo"))
    torch.manual_seed(options.seed)
    backbone, scratch = options.backbone, options.cache.dir or folder
    comparison = Comparison(
        model, options.baselines, backbone.create, device, scratch, options.precision, options.seed, backbone.pixels
    )
    comparison.needs(split, sampled_sizes([split])).check(device, scratch, "Ask for fewer baselines.", LARGER_DISK)
    wandb_run = output.start_wandb(output.create_logger(config)) if options.logger["name"] == "wandb" else None
    (split,), sizes = readable([split], options.skip_damaged, folder / output.SKIPPED)
    split = with_caveats(split)
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = comparison.run(split, sizes, max(options.rerank, options.verify))
    name, first = next(iter(outcomes.items()))
    looks = {name: first}
    if reranker:
        looks[f"{name}+rerank"] = second_look(first, reranker, options.rerank)
    if options.verify:
        looks[f"{name}+verify"] = second_look(first, Verifier(device, model), options.verify)
    output.set_aside(folder, output.RESULTS)
    output.write_results(folder, looks | outcomes, model)
    output.announce(folder, looks | outcomes, wandb_run)


def _choose_split(places: Places, name: str | None, model: Model | None) -> Split:
    """Data with no splits is used whole, unless the model trained on it: then only its test district is fair."""
    if name:
        split = (with_roles if name == "all" or name in places.split_names else with_splits)(places).split(name)
    else:
        split = held_out(places, "test", "val")
    seen = _trained_on(split, model)
    if seen and not name and places.splits is None:
        with suppress(InputError):
            district = with_splits(places).split("test")
            if not _trained_on(district, model):
                return district
    caveat = f"The model was trained on {seen:,} of these images, so its recall is too high."
    return replace(split, caveats=(caveat,)) if seen else split


def _trained_on(split: Split, model: Model | None) -> int:
    if not model or not len(model.notes.trained_on):
        return 0
    contents = np.array(list(survey(digest, split.paths)[0].values()), DIGEST)
    return int(np.isin(contents, model.notes.trained_on).sum())
