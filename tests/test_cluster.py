"""SLURM and torchrun, as the variables that they set."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import LIKE_TRAINED, TINY, command, fingerprint, folders, metrics, ok, refused
from test_stopping import signal_at

from netvlad.training.module import Training


def slurm(tasks, task=0, nodes=1):
    numbers = {"JOB_ID": 77, "STEP_ID": 0, "NTASKS": tasks, "NTASKS_PER_NODE": tasks // nodes, "NNODES": nodes}
    numbers |= {"PROCID": task, "LOCALID": task % (tasks // nodes), "NODEID": task // (tasks // nodes)}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()} | {"SLURM_JOB_NAME": "job"}


def setenv(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("tasks", "devices", "nodes"), [(1, 2, 1), (2, 1, 2)])
def test_every_image_is_cached_however_the_ranks_were_started(trained, street, tasks, devices, nodes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    options = [f"trainer.devices={devices}", f"trainer.num_nodes={nodes}", "trainer.max_epochs=1", "output_dir=out"]
    arguments = command("train", *folders(street), *TINY, *options, f"model={trained}/model.safetensors")
    started = [
        subprocess.Popen(arguments, env=os.environ | address | slurm(tasks, task, nodes)) for task in range(tasks)
    ]
    assert [process.wait(200) for process in started] == [0] * tasks
    alone = metrics(trained)["training"]
    assert metrics("out")["training"]["epochs"][0]["score"] == pytest.approx(
        alone["epochs"][alone["best_epoch"]]["score"]
    )


@pytest.mark.parametrize(
    ("variables", "options", "advice"),
    [
        (slurm(2), "trainer.devices=4", "srun --nodes=1 --ntasks-per-node=4"),
        (slurm(4), "trainer.devices=1", "4 processes were started"),
        (slurm(1), "trainer.num_nodes=2", "srun --nodes=2"),
        (slurm(4, nodes=2), "trainer.devices=4", "ntasks-per-node=2"),
        ({"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2"}, "trainer.devices=1", "torchrun"),
    ],
)
def test_a_wrong_count_of_processes_is_refused(monkeypatch, variables, options, advice):
    setenv(monkeypatch, variables)
    assert advice in refused("train", "trainer.accelerator=cpu", options, "output_dir=out")
    assert not Path("out").exists()


def test_a_requeued_job_goes_on_and_lightnings_checkpoints_take_over_nothing(trained, street, monkeypatch):
    Path("hpc_ckpt_1.ckpt").write_text("of another job")
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    setenv(monkeypatch, slurm(1) | {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"})
    arguments = ["train", *folders(street), *LIKE_TRAINED, "output_dir=out", "overwrite=true"]
    signal_at(monkeypatch, Training, "training_step", 23, signal.SIGUSR1)
    refused(*arguments)
    assert Path("asked").read_text() == "requeue 77\n" and len(list(Path().rglob("hpc_ckpt*"))) == 1
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming in epoch 3, after 3 of" in ok(*arguments).err
    assert fingerprint("out") == fingerprint(trained)
