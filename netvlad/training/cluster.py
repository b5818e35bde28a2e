"""Running under a launcher: SLURM's srun, or torchrun."""

import logging
import os
import signal
import subprocess
from collections.abc import Sequence

from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from netvlad.errors import InputError

log = logging.getLogger(__name__)


def choose_environment(devices: int, nodes: int, given: Sequence[object] = ()) -> list[ClusterEnvironment]:
    """Lightning's plugins for `devices` devices on each of `nodes` nodes. It refuses a wrong count of processes.

    Left to itself, Lightning takes SLURM's tasks for the ranks, however many devices it was asked for. A cluster
    environment among the user's `given` plugins takes precedence.
    """
    wanted = devices * nodes
    if any(isinstance(plugin, ClusterEnvironment) for plugin in given):
        return []
    if TorchElasticEnvironment.detect():
        started, advice = int(os.environ["WORLD_SIZE"]), f"torchrun --nnodes={nodes} --nproc-per-node={devices}"
    elif SLURMEnvironment.detect():
        started, advice = int(os.environ["SLURM_NTASKS"]), f"srun --nodes={nodes} --ntasks-per-node={devices}"
        without_srun = "SLURM_STEP_ID" not in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
        if (started == 1 and nodes == 1) or (wanted == 1 and without_srun):
            return [LightningEnvironment()]  # this process starts the other ranks itself
    else:
        return []
    if started != wanted:
        raise InputError(
            f"{started} processes were started, and trainer.devices={devices} with trainer.num_nodes={nodes} "
            f"needs {wanted}. Set those two to match, or start it with: {advice}"
        )
    return []


def requeue_if_asked(received: signal.Signals) -> None:
    """By Lightning's convention, SIGUSR1 warns of a SLURM job's time limit, and the job goes back in the queue."""
    if received.name != "SIGUSR1" or "SLURM_JOB_ID" not in os.environ:
        return
    job = os.environ["SLURM_JOB_ID"]  # each task of an array has its own
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Cannot requeue SLURM job %s: %s", job, error)
