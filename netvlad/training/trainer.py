"""A Lightning trainer from the `trainer.*` options."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator, CUDAAccelerator
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision

from netvlad.devices import PRECISIONS, gpu_count, pick_device, pick_dtype
from netvlad.errors import InputError, check_choice
from netvlad.training.cluster import choose_environment

SPELLINGS = {
    **dict.fromkeys(["32", "32-true"], "float32"),
    **dict.fromkeys(["bf16", "bf16-mixed"], "bfloat16"),
    **dict.fromkeys(["16", "16-mixed"], "float16"),
}


def create_trainer(options: dict[str, Any], logger: Logger, folder: Path) -> tuple[pl.Trainer, str]:
    """A trainer for the run in `folder`, and the precision that it computes in."""
    check_choice("trainer.accelerator", options["accelerator"], ["auto", "cpu", "cuda", "gpu"])
    asked = str(options["precision"])
    try:
        devices = _devices(options["accelerator"], options["devices"])
        dtypes = {pick_dtype(device, SPELLINGS.get(asked, asked)) for device in devices}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float16  # what old and new GPUs have in common
        plugins: list[Any] = choose_environment(len(devices), options["num_nodes"])
        if dtype != torch.float32:  # given by name, float16 would get no loss scaling on a CPU
            plugins.append(MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", devices[0].type))
        ours: dict[str, Any] = {"accelerator": devices[0].type, "precision": None, "plugins": plugins, "logger": logger}
        ours |= dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        # Under SLURM, Lightning resumes from any hpc_ckpt file in its root, which by default is the working folder.
        ours["default_root_dir"] = folder / "logs"
        trainer = pl.Trainer(**options | ours, use_distributed_sampler=False)
        if environment := getattr(trainer.strategy, "cluster_environment", None):
            environment.validate_settings(len(devices), options["num_nodes"])
    except InputError:
        raise
    except Exception as error:  # Lightning checks its arguments with several types
        raise InputError(f"Lightning refuses the trainer options: {error}") from error
    return trainer, next(name for name in PRECISIONS if PRECISIONS[name] == dtype)


def _devices(accelerator: str, chosen: Any) -> list[torch.device]:
    """The devices of this node that `trainer.devices` names, each checked."""
    if accelerator == "cpu" or (accelerator == "auto" and not gpu_count()):
        return [torch.device("cpu")] * (1 if chosen == "auto" else CPUAccelerator.parse_devices(chosen))
    if not gpu_count():
        raise InputError("This machine has no GPU. Set trainer.accelerator to auto or cpu.")
    indices = CUDAAccelerator.parse_devices(-1 if chosen == "auto" else chosen) or []
    return [pick_device(f"cuda:{index}") for index in indices]
