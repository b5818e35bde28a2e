"""Training in this process, on splits that a benchmark has made."""

import tempfile

from common import SCRATCH

from netvlad.cli import train
from netvlad.cli.config import configure
from netvlad.cli.options import checked
from netvlad.training import run
from netvlad.training.job import Job
from netvlad.training.trainer import create_trainer


def create_job(overrides, training, validation, sizes):
    config = configure("train", [*overrides, f"output_dir={tempfile.mkdtemp(dir=SCRATCH)}"], "")
    options = checked(train.TrainOptions, config)
    model = train.create_model(options, sizes)
    folder = options.output_dir
    return Job(model, training, validation, sizes, options, options.trainer.max_epochs, folder, folder), config


def run_job(job, config, *callbacks):
    """The outcome on the validation split."""
    trainer, precision = create_trainer(config["trainer"] | {"callbacks": list(callbacks)}, False, job.folder)
    return run.run(run.prepare(job, resume=False), trainer, precision, 0.8)
