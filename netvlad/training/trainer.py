"""A Lightning trainer from the `trainer.*`, `callbacks` and `logger` options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator, CUDAAccelerator
from pytorch_lightning.callbacks import ModelSummary, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision

from netvlad.config import as_list, instantiate
from netvlad.devices import PRECISIONS, gpu_count, pick_device, pick_dtype
from netvlad.errors import InputError, check_choice
from netvlad.training.cluster import choose_environment
from netvlad.training.stopping import SaveAndStop
from netvlad.training.validation import Validation

LIGHTNING_PRECISIONS = {
    "32": "float32",
    "32-true": "float32",
    "bf16": "bfloat16",
    "bf16-mixed": "bfloat16",
    "16": "float16",
    "16-mixed": "float16",
}
WHOLE_SPLIT = "validation takes the whole split, before training and between epochs"
# Options of Lightning that cannot act here, each with the one value that says what happens anyway, and the reason.
FIXED_OPTIONS = {
    "enable_checkpointing": (True, "every run saves checkpoints"),
    "val_check_interval": (1.0, WHOLE_SPLIT),
    "limit_val_batches": (1.0, WHOLE_SPLIT),
    "num_sanity_val_steps": (0, WHOLE_SPLIT),
    "limit_test_batches": (1.0, "the test takes the whole split"),
    "limit_predict_batches": (1.0, "nothing is predicted"),
    "overfit_batches": (0, "batches are mined anew in each epoch"),
    "use_distributed_sampler": (False, "the ranks share out the mined batches themselves"),
    "reload_dataloaders_every_n_epochs": (0, "batches are mined anew in each epoch"),
}


def create_trainer(
    options: dict[str, Any], folder: Path, loggers: Sequence[Logger] = (), callbacks: Sequence[pl.Callback] = ()
) -> tuple[pl.Trainer, str]:
    """A trainer for the run in `folder`, and the precision that it computes in."""
    check_choice("trainer.accelerator", options["accelerator"], ["auto", "cpu", "cuda", "gpu"])
    for name, (value, reason) in FIXED_OPTIONS.items():
        if options.get(name, value) != value:
            raise InputError(f"trainer.{name}={options[name]} has no effect: {reason}. Leave it out.")
    options = {
        name: instantiate(value, f"trainer.{name}") for name, value in options.items() if name not in FIXED_OPTIONS
    }
    callbacks = [*callbacks, *as_list(options.pop("callbacks", None))]
    for callback in callbacks:
        if not isinstance(callback, pl.Callback):
            kind = type(callback).__name__
            raise InputError(f"A callback needs a _target_ that is a pytorch_lightning.Callback, not a {kind}.")
    defaults: dict[str, Any] = {
        "logger": list(loggers),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": any(isinstance(callback, ModelSummary) for callback in callbacks),
        "log_every_n_steps": 25,
        # Under SLURM, Lightning resumes from any hpc_ckpt file in its root, which by default is the working folder.
        "default_root_dir": folder / "logs",
        "use_distributed_sampler": False,
    }
    asked = str(options.pop("precision"))
    try:
        devices = _devices(options.pop("accelerator"), options["devices"])
        dtypes = {pick_dtype(device, LIGHTNING_PRECISIONS.get(asked, asked)) for device in devices}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float16  # what old and new GPUs have in common
        plugins = as_list(options.pop("plugins", None))
        plugins += choose_environment(len(devices), options["num_nodes"], plugins)
        if dtype != torch.float32:  # given by name, float16 would get no loss scaling on a CPU
            plugins.append(MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", devices[0].type))
        callbacks = [Validation(), *callbacks, SaveAndStop()]
        trainer = pl.Trainer(**defaults | options, accelerator=devices[0].type, plugins=plugins, callbacks=callbacks)
        if environment := getattr(trainer.strategy, "cluster_environment", None):
            environment.validate_settings(len(devices), options["num_nodes"])
    except InputError:
        raise
    except Exception as error:  # Lightning checks its arguments with several types
        raise InputError(f"Lightning refuses the trainer options: {error}") from error
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise InputError("Several devices need trainer.strategy=ddp, and a script or a command, not a notebook.")
    return trainer, next(name for name in PRECISIONS if PRECISIONS[name] == dtype)


def _devices(accelerator: str, chosen: Any) -> list[torch.device]:
    """The devices of this node that `trainer.devices` names, each checked."""
    if accelerator == "cpu" or (accelerator == "auto" and not gpu_count()):
        processes = 1 if chosen == "auto" else CPUAccelerator.parse_devices(chosen)
        return [torch.device("cpu")] * processes
    if not gpu_count():
        raise InputError("This machine has no GPU. Set trainer.accelerator to auto or cpu.")
    indices = CUDAAccelerator.parse_devices(-1 if chosen == "auto" else chosen) or []
    return [pick_device(f"cuda:{index}") for index in indices]
