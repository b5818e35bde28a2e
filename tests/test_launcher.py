"""`embed` and `eval` under srun and torchrun, as the variables that they set."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import folders, ok, refused, run
from test_cluster import setenv, slurm
from test_resuming import assert_same_rankings

from netvlad import devices, launcher
from netvlad.evaluation import report

# The command, in windows of two images. The process kills itself when it comes to the image that DIES_AT names.
NODE = """
import os
from netvlad.cli.main import main
from netvlad.images import batches

def decode(source, *rest, decode=batches.decode):
    if source == os.environ.get("DIES_AT"):
        os.kill(os.getpid(), 9)
    return decode(source, *rest)

batches.decode, batches.MAX_GPU_BATCH = decode, 1
main()
"""


def on_two_nodes(*arguments, started_by="srun", dies_at=""):
    """Each node's exit code, output and log. This process is the first; `dies_at` is an image of the second's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [slurm(2, rank, 2) if started_by == "srun" else {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in (0, 1)]
    line, env = [sys.executable, "-c", NODE, *map(str, arguments)], os.environ | address | ranks[1]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    second = subprocess.Popen(line, env=env | {"DIES_AT": str(dies_at)}, **pipes)
    try:
        with mock.patch.dict(os.environ, address | ranks[0]), mock.patch("os.isatty", return_value=False):
            first = run(*arguments)
        printed = second.communicate(timeout=200)
    finally:
        second.kill()
    return (int(first.failed), first.out, first.err), (second.returncode, *printed)


def test_two_nodes_embed_as_one_does(model_files, photos):
    arguments = ["embed", model_files["sift-bow"], *photos[:7], "--device", "cpu", "-o"]
    ok(*arguments, "one.npz")
    first, second = on_two_nodes(*arguments, "two.npz", started_by="torchrun")
    assert first[0] == 0 and "Wrote 7" in first[1] and second == (0, "", "")
    one, two = np.load("one.npz"), np.load("two.npz")
    assert all(np.array_equal(one[name], two[name]) for name in one)
    assert sorted(path.name for path in Path().iterdir()) == ["one.npz", "two.npz"]


def test_two_nodes_evaluate_as_one_does_after_one_was_killed(model_files, street, revisits, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *arguments: None)
    arguments = ["eval", f"model={model_files['netvlad']}", *folders(street), "baselines=[vlad]", "device=cpu"]
    ok(*arguments, "output_dir=one")
    first, second = on_two_nodes(*arguments, "output_dir=two", dies_at=revisits[-2])
    assert second[0] == -9 and "Another process" in first[2]
    first, second = on_two_nodes(*arguments, "output_dir=two")
    assert first[0] == 0 and "R@1" in first[1] and second == (0, "", "")
    assert re.search("vlad: reusing the descriptors of 5[78] of 60", first[2])
    assert_same_rankings("one", "two")


@pytest.mark.parametrize("step", [None, "4294967290"])
def test_a_command_in_an_allocation_without_srun_is_alone(monkeypatch, step):
    setenv(monkeypatch, slurm(4) | {"SLURM_STEP_ID": str(step)})
    if step is None:
        monkeypatch.delenv("SLURM_STEP_ID")
    assert launcher.detect().world == 1


def test_a_shell_that_srun_opened_is_alone(monkeypatch):
    setenv(monkeypatch, slurm(4))
    monkeypatch.setattr(os, "isatty", lambda file: True)
    assert launcher.detect().world == 1


@pytest.mark.parametrize(("nodes", "first"), [("gpu[07-09,12],big1", "gpu07"), ("a1,b[2-3]", "a1"), ("n", "n")])
def test_sruns_tasks_meet_on_the_first_node(monkeypatch, nodes, first):
    setenv(monkeypatch, slurm(4, 3, nodes=2) | {"SLURM_STEP_NODELIST": nodes})
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    rank, world, local_rank, address = launcher.detect()
    assert (rank, world, local_rank) == (3, 4, 1) and address.startswith(f"tcp://{first}:")


def test_processes_that_were_given_different_work_refuse(monkeypatch):
    monkeypatch.setattr(launcher, "from_all", lambda value: [value, "another's"])
    assert "differ in their images" in refused("embed", "model", "images", "-o", "out.npz")


@pytest.mark.cuda
def test_each_process_takes_its_own_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(launcher, "_state", launcher._State(launcher.Launch(7, 8, 3), group="joined"))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(devices, "_check_kernels", lambda device: None)
    for visible, names, own in [(4, "auto", 3), (4, "cuda", 3), (1, "auto", 0), (4, "cuda:1,cuda:2", 2)]:
        monkeypatch.setattr(devices, "gpu_count", lambda count=visible: count)
        assert launcher.own_device(names) == f"cuda:{own}" == str(chosen[-1])
    assert launcher.own_device("cpu") == "cpu"
