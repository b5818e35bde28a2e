"""`python train.py` and `netvlad train`."""

import logging
import shlex
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from pytorch_lightning import Trainer

from netvlad.aggregation import NetVLAD
from netvlad.cli import output, run_folder
from netvlad.cli.config import Config, is_dated
from netvlad.cli.data import SYNTHETIC, held_out, read_places, readable, sampled_sizes
from netvlad.cli.options import LARGER_DISK, BackboneOptions, Options, Share, checked
from netvlad.devices import PRECISIONS
from netvlad.errors import InputError, only_a_warning
from netvlad.evaluation.compare import BASELINES, Comparison
from netvlad.evaluation.results import as_json
from netvlad.features.backbone import Backbone
from netvlad.files import write_json
from netvlad.fitting import sizing_for
from netvlad.images.sizing import Size
from netvlad.images.survey import digests
from netvlad.model import Model, load
from netvlad.places.check import quick_warnings, refuse_shared_images, with_caveats
from netvlad.places.places import Places, Split
from netvlad.places.splitting import with_roles, with_splits
from netvlad.signals import Stopped
from netvlad.training import run as training_run
from netvlad.training.cluster import requeue_if_asked
from netvlad.training.job import MODEL_FILE, Job
from netvlad.training.settings import TrainingSettings
from netvlad.training.trainer import create_trainer

log = logging.getLogger(__name__)

NO_TEST_SPLIT = (
    "There is no separate test split. These queries chose the epoch and set the threshold, so the figures flatter."
)


class TrainerOptions(Options, extra="allow"):
    max_epochs: NonNegativeInt


class TrainOptions(TrainingSettings):
    backbone: BackboneOptions
    trainer: TrainerOptions
    data: dict[str, Any]
    val_data: dict[str, Any] | None = None
    test_data: dict[str, Any] | None = None
    logger: dict[str, Any]
    paper_rates: dict[str, float] = {}  # noqa: RUF012
    output_dir: Path
    overwrite: bool
    resume: Path | None
    model: Path | None
    skip_damaged: bool
    unknown_precision: Share


def run(config: Config) -> None:
    options = checked(TrainOptions, config)
    _quieten_lightning()
    logger = output.create_logger(config)
    trainer, precision = create_trainer(config["trainer"], logger, options.output_dir)
    if trainer.is_global_zero:  # only this rank checks, writes and speaks
        run_folder.check(options.output_dir, bool(options.resume), options.overwrite)
    else:
        logging.getLogger("netvlad").setLevel(logging.ERROR)
    places, splits = _read_splits(options)
    job = _plan_job(options, splits, trainer, precision)
    wandb_run = output.start_wandb(logger) if trainer.is_global_zero else None
    training = training_run.prepare(_with_readable_images(job, options, trainer), resume=bool(options.resume))
    if trainer.is_global_zero:
        refuse_shared_images(splits)
        for warning in [SYNTHETIC] * (options.data["name"] == "demo") + quick_warnings(places):
            log.warning("Note: %s", warning)
        job.model.notes.trained_on = np.union1d(job.model.notes.trained_on, digests(training.job.train.paths))
    try:
        if trainer.is_global_zero:
            run_folder.begin(options.output_dir, job.folder, config, places)
        if validation := training_run.run(training, trainer, precision, options.unknown_precision):
            history = {"best_epoch": training.state.best_epoch, "epochs": training.state.history}
            extra = {"validation": validation.summary(), "training": history}
            # In case the test fails.
            write_json(job.folder / output.METRICS, "metrics", as_json({job.model.method: validation}) | extra)
            _test(options, job, splits[-1], precision, wandb_run, extra)
    except Stopped as stop:
        if not trainer.is_global_zero:
            sys.exit(0)  # after a failed rank, a launcher would kill the first one before it has spoken
        stop.way_on = f"Go on with: netvlad train resume={shlex.quote(str(options.output_dir))}"
        if not is_dated(options.output_dir):  # a requeued job would make itself another folder
            requeue_if_asked(stop.signal)
        raise


def _plan_job(options: TrainOptions, splits: list[Split], trainer: Trainer, precision: str) -> Job:
    """The job as a sample of the images shows it. What cannot fit is refused before they are all read."""
    train, val, *test = splits
    sizes = sampled_sizes([train, val])
    model = create_model(options, sizes)
    folder = run_folder.working_folder(options.output_dir, bool(options.resume))
    job = Job(
        model=model,
        train=train,
        val=val,
        sizes=sizes,
        settings=options,
        epochs=options.trainer.max_epochs,
        folder=folder,
        scratch=Path(options.cache.dir or options.output_dir),
        from_scratch=not options.model,
        has_finished_model=(folder / output.METRICS).exists() and bool(options.resume),
    )
    job.check_whitening()
    if trainer.is_global_zero:
        less_memory = "Lower recipe.batch_queries, recipe.clusters or backbone.pixels, or train fewer layers."
        needs = job.needs(PRECISIONS[precision], *test)
        needs.check(trainer.strategy.root_device, job.scratch, less_memory, LARGER_DISK)
    return job


def _with_readable_images(job: Job, options: TrainOptions, trainer: Trainer) -> Job:
    record = job.folder / output.SKIPPED if trainer.is_global_zero else None
    (train, val), sizes = readable([job.train, job.val], options.skip_damaged, record)
    if job.from_scratch:
        job.model.sizing = sizing_for(job.model.features, sizes, options.backbone.pixels)
    return replace(job, train=train, val=val, sizes=sizes)


def _test(options: TrainOptions, job: Job, split: Split, precision: str, wandb_run: Any, extra: Config) -> None:
    folder, model, demo = job.folder, job.model, options.data["name"] == "demo"
    (split,), sizes = readable([split], options.skip_damaged, folder / output.SKIPPED)
    caveats = [SYNTHETIC] * demo + [NO_TEST_SPLIT] * (split.name == "val")
    split = with_caveats(replace(split, caveats=(*split.caveats, *caveats)))
    baselines = BASELINES if demo else []
    comparison = Comparison(model, baselines, options.backbone.create, model.device, job.scratch, precision)
    outcomes = comparison.run(split, sizes)
    output.write_results(folder, outcomes, model, extra)
    run_folder.finish(options.output_dir, folder)
    if wandb_run:
        with only_a_warning("Uploading the model to W&B"):
            wandb_run.log_artifact(str(options.output_dir / MODEL_FILE), f"model-{wandb_run.id}", "model")
    output.announce(options.output_dir, outcomes, wandb_run)
    if demo:
        print(_next_steps(options.output_dir, Path(options.data["root"])))


def _quieten_lightning() -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")


def _read_splits(options: TrainOptions) -> tuple[Places, list[Split]]:
    """The data as it was split; then train, validation and, where there is one, test."""
    places = (with_roles if options.val_data else with_splits)(read_places(options.data))
    train = places.split("all" if places.splits is None else "train")
    val = held_out(read_places(options.val_data), "val", "test") if options.val_data else places.split("val")
    splits = [replace(train, name="train"), replace(val, name="val")]
    if options.test_data:
        splits.append(replace(held_out(read_places(options.test_data), "test", "val"), name="test"))
    elif "test" in places.split_names:
        splits.append(places.split("test"))
    splits[-1].check_matchable()
    return places, splits


def create_model(options: TrainOptions, sizes: list[Size]) -> Model:
    torch.manual_seed(options.seed)
    layer, pixels = options.backbone.train_from or "none", options.backbone.pixels
    if options.model:
        model = load(options.model, "cpu")
        if not (isinstance(model.features, Backbone) and isinstance(model.aggregation, NetVLAD)):
            raise InputError(f"{options.model} is a {model.method} model. Only NetVLAD models can be fine-tuned.")
        model.whitening = model.notes.threshold = model.notes.precision = None
        model.sizing = sizing_for(model.features, sizes, pixels) if pixels else model.sizing
        model.features.train_from(layer)
        return model
    backbone = options.backbone.create()
    backbone.train_from(layer)
    netvlad = NetVLAD(options.recipe.clusters, backbone.dim, options.recipe.init == "distance", options.recipe.sides)
    return Model(sizing_for(backbone, sizes, pixels), backbone, netvlad)


def _next_steps(folder: Path, street: Path) -> str:
    def shown(path: Path) -> str:
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    model, stored, test = shown(folder / MODEL_FILE), shown(folder / "map"), street / "images" / "test"
    query = min((test / "queries").iterdir())
    return f"""
Next, try:
  netvlad embed {model} {shown(test)} -o {shown(folder / "embeddings.npz")}
  netvlad index {model} {shown(test / "database")} -o {stored}
  netvlad search {stored} {shown(query)}
  netvlad train data=photos data.root=YOUR_PHOTOS"""
