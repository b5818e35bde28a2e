"""Training in this process, on splits that a benchmark has made."""

import tempfile

from common import SCRATCH

from netvlad.cli.hydra_app import run_app
from netvlad.options import checked
from netvlad.training import run
from netvlad.training.building import Objects, create_loss, create_model
from netvlad.training.job import Job
from netvlad.training.settings import TrainingSettings
from netvlad.training.trainer import create_trainer


def configure(name, overrides):
    """The config that a command would run with."""
    configs = []
    run_app(name, list(overrides), "", configs.append)
    return configs[0]


def create_job(overrides, training, validation, sizes):
    config = configure("train", [*overrides, f"output_dir={tempfile.mkdtemp(dir=SCRATCH)}"])
    settings = checked(TrainingSettings, config)
    model, loss, folder = create_model(settings, sizes, Objects()), create_loss(settings.recipe), settings.output_dir
    return Job(model, loss, training, validation, sizes, settings, settings.trainer.max_epochs, folder, folder), config


def run_job(job, config, *callbacks):
    """The outcome on the validation split."""
    trainer, precision = create_trainer(config["trainer"], job.folder, callbacks=callbacks)
    return run.run(run.prepare(job, resume=False), trainer, precision)
