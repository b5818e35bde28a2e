"""A run from its config to its folder: read the data, train, and test."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import Trainer

from netvlad import outputs, tracking
from netvlad.config import Config, as_list, instantiate
from netvlad.devices import PRECISIONS
from netvlad.errors import only_a_warning
from netvlad.evaluation import writing
from netvlad.evaluation.compare import BASELINES, Comparison
from netvlad.evaluation.results import Outcomes, as_json
from netvlad.files import write_json
from netvlad.fitting import sizing_for
from netvlad.images.survey import digests
from netvlad.model import Model
from netvlad.options import LARGER_DISK, checked
from netvlad.places.check import with_caveats
from netvlad.places.places import Split
from netvlad.places.preparing import readable, sampled_sizes
from netvlad.signals import Stopped, on_a_signal_say
from netvlad.training import run, run_folder
from netvlad.training.building import Objects, create_loss, create_model
from netvlad.training.job import Job
from netvlad.training.settings import TrainingSettings
from netvlad.training.splits import Splits, read_splits
from netvlad.training.trainer import create_trainer

log = logging.getLogger(__name__)

NO_TEST_SPLIT = "There is no separate test split. These queries chose the epoch, so the figures flatter."


class Finished(NamedTuple):
    model: Model
    outcomes: Outcomes  # on the test split


def run_experiment(config: Config, objects: Objects | None = None) -> Finished:
    """Only the first rank returns. The others exit once they are no longer needed."""
    objects, settings = objects or Objects(), checked(TrainingSettings, config)
    with _leaving_no_trace():
        options = config["trainer"] | objects.trainer
        loggers = [] if "logger" in options else [tracking.create_logger(config)]
        callbacks = as_list(instantiate(config.get("callbacks"), "callbacks"))
        trainer, precision = create_trainer(options, settings.output_dir, loggers, callbacks)
        if trainer.is_global_zero:  # only this rank checks, writes and speaks
            run_folder.check(settings.output_dir, bool(settings.resume), settings.overwrite)
        else:
            logging.getLogger("netvlad").setLevel(logging.ERROR)
        try:
            return _train_and_test(config, settings, objects, trainer, precision)
        except Stopped:
            if not trainer.is_global_zero:
                sys.exit(0)  # after a failed rank, a launcher would kill the first one before it has spoken
            raise


def _train_and_test(
    config: Config, settings: TrainingSettings, objects: Objects, trainer: Trainer, precision: str
) -> Finished:
    splits = read_splits(settings, objects)
    job = _plan_job(settings, objects, splits, trainer, precision)
    wandb_run = tracking.start_loggers(trainer.loggers, config) if trainer.is_global_zero else None
    training = run.prepare(_with_readable_images(job, trainer), resume=bool(settings.resume))
    if trainer.is_global_zero:
        splits.refuse_leaks()
        for warning in splits.warnings():
            log.warning("Note: %s", warning)
        job.model.notes.trained_on = np.union1d(job.model.notes.trained_on, digests(training.job.train.paths))
    with on_a_signal_say(run_folder.how_to_resume(settings.output_dir, from_python=objects.data is not None)):
        if trainer.is_global_zero:
            run_folder.begin(settings.output_dir, job.folder, config, splits.recorded, splits.also)
        validation, state = run.run(training, trainer, precision), training.state
        if validation is None:
            sys.exit(0)
        history = {"best_epoch": state.best_epoch, "epochs": state.history, "steps": training.record.loss_curve()}
        extra = {"validation": validation.summary(), "training": history}
        # In case the test fails.
        write_json(job.folder / outputs.METRICS, "metrics", as_json({job.model.method: validation}) | extra)
        outcomes = _test(job, splits.named[-1], precision)
        writing.save_results(job.folder, outcomes, job.model, extra | {"settings": config})
        run_folder.finish(settings.output_dir, job.folder)
        _announce(settings.output_dir, outcomes, wandb_run)
    return Finished(job.model, outcomes)


def _plan_job(settings: TrainingSettings, objects: Objects, splits: Splits, trainer: Trainer, precision: str) -> Job:
    """The job as a sample of the images shows it. What cannot fit is refused before they are all read."""
    train, val, *test = splits.named
    sizes = sampled_sizes([train, val])
    folder = run_folder.working_folder(settings.output_dir, bool(settings.resume))
    job = Job(
        model=create_model(settings, sizes, objects),
        loss=create_loss(settings.recipe, objects.loss),
        train=train,
        val=val,
        sizes=sizes,
        settings=settings,
        epochs=trainer.max_epochs or 0,
        folder=folder,
        scratch=Path(settings.cache.dir or settings.output_dir),
        by_place=splits.by_place,
        world=trainer.world_size,
        from_scratch=not settings.model and objects.model is None,
        has_finished_model=(folder / outputs.METRICS).exists() and bool(settings.resume),
    )
    job.check_whitening()
    if trainer.is_global_zero:
        less_memory = (
            "Lower recipe.batch_queries (or batch_places), recipe.clusters or backbone.pixels, or train fewer layers."
        )
        needs = job.needs(PRECISIONS[precision], *test)
        needs.check(trainer.strategy.root_device, job.scratch, less_memory, LARGER_DISK)
    return job


def _with_readable_images(job: Job, trainer: Trainer) -> Job:
    record = job.folder / outputs.SKIPPED if trainer.is_global_zero else None
    (train, val), sizes = readable([job.train, job.val], job.settings.skip_damaged, record)
    if job.from_scratch:
        job.model.sizing = sizing_for(job.model.features, sizes, job.settings.backbone.pixels)
    return replace(job, train=train, val=val, sizes=sizes)


def _test(job: Job, split: Split, precision: str) -> Outcomes:
    model, settings = job.model, job.settings
    (split,), sizes = readable([split], settings.skip_damaged, job.folder / outputs.SKIPPED)
    if split.name == "val":
        split = replace(split, caveats=(*split.caveats, NO_TEST_SPLIT))
    baselines = BASELINES if settings.is_demo else []
    comparison = Comparison(
        model, baselines, backbone=settings.backbone, device=model.device, scratch=job.scratch, precision=precision
    )
    return comparison.run(with_caveats(split), sizes)


def _announce(folder: Path, outcomes: Outcomes, wandb_run: Any) -> None:
    if wandb_run:
        with only_a_warning("Uploading the model to W&B"):
            wandb_run.log_artifact(str(folder / outputs.MODEL), f"model-{wandb_run.id}", "model")
    writing.announce(folder, outcomes, wandb_run)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Quieten Lightning, and afterwards give the caller back its log levels, warnings and random state."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ["pytorch_lightning", "lightning_fabric"])}
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with warnings.catch_warnings(), torch.random.fork_rng(gpus):
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        for logger in levels:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
