"""A run that is stopped at any stage says how to go on, and then ends as an unbroken one does."""

import os
import signal
import subprocess
import threading
import time
from itertools import count
from pathlib import Path

import pytest
from conftest import LIKE_TRAINED, TINY, command, fingerprint, folders, metrics, ok, refused

from netvlad.features.backbone import Backbone
from netvlad.images import batches
from netvlad.training import validation
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.mining import Miner
from netvlad.training.module import Training
from netvlad.whitening import Whitening

PAPER = ["recipe=paper", "recipe.refresh_queries=24", "recipe.candidates=12", "recipe.negatives=3", "recipe.epochs=2"]


def signal_at(monkeypatch, owner, name, call, number=signal.SIGTERM):
    """The process gets a signal as that call of a function begins."""
    function, calls = getattr(owner, name), count(1)

    def signalled(*arguments, **options):
        if next(calls) == call:
            signal.raise_signal(number)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, signalled)


def last_weights(folder):
    return {name: value.tolist() for name, value in Checkpoint.load(Path(folder, "checkpoint.pt")).weights.items()}


@pytest.mark.parametrize(
    ("owner", "name", "call", "number", "steps"),
    [
        (Backbone, "trunk", 4, signal.SIGINT, None),
        (Training, "training_step", 14, signal.SIGUSR1, 14),
        (validation, "validate", 3, signal.SIGHUP, 20),
        (Whitening, "fit", 1, signal.SIGTERM, 40),
    ],
    ids=["caching", "step", "validation", "whitening"],
)
def test_a_signal_loses_no_step(trained, street, monkeypatch, owner, name, call, number, steps):
    signal_at(monkeypatch, owner, name, call, number)
    message = refused("train", *folders(street), *LIKE_TRAINED, "cache.memory_gb=0", "output_dir=out")
    assert f"Stopped by {number.name}. Go on with: netvlad train resume={Path('out').absolute()}" in message
    assert not list(Path("out").rglob(".*"))
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps == steps if steps else "Epoch 0" not in message
    ok("train", "resume=out")
    assert fingerprint("out") == fingerprint(trained) and metrics("out")["training"] == metrics(trained)["training"]


@pytest.mark.parametrize("more", [[], ["+trainer.accumulate_grad_batches=2", "+trainer.limit_train_batches=8"]])
def test_the_papers_recipe_resumes_within_a_round_and_between_rounds(street, monkeypatch, more):
    arguments = ["train", *folders(street), *TINY, *PAPER, *more]
    ok(*arguments, "output_dir=unbroken")
    signal_at(monkeypatch, Training, "training_step", 1)
    refused(*arguments, "output_dir=out")
    signal_at(monkeypatch, Miner, "mine", 2)
    assert "Resuming in epoch 1" in refused("train", "resume=out")
    ok("train", "resume=out")
    assert last_weights("out") == last_weights("unbroken")


def test_a_kill_loses_only_the_steps_since_the_last_timed_checkpoint(trained, street):
    arguments = [*folders(street), *LIKE_TRAINED, "cache.memory_gb=0", "checkpoint_minutes=0", "output_dir=out"]
    Path("killed.py").write_text(
        "import os\nfrom netvlad.cli.main import main\nfrom netvlad.training.module import Training\n"
        "Training.on_after_backward = lambda self: self.state.steps == 17 and os.kill(os.getpid(), 9)\nmain('train')\n"
    )
    assert subprocess.run([command()[0], "killed.py", *arguments], capture_output=True).returncode == -signal.SIGKILL
    assert not list(Path("out").rglob(".*"))
    assert "cannot change" in refused("train", "resume=out", "seed=5")
    assert "Resuming in epoch 2, after 6 of" in ok("train", "resume=out", *folders(street), "checkpoint_minutes=9").err
    assert fingerprint("out") == fingerprint(trained) and metrics("out")["training"] == metrics(trained)["training"]


def test_ranks_stop_together_when_one_is_signalled_and_fewer_can_go_on(street):
    Path("signalled.py").write_text(
        "import signal\nfrom netvlad.cli.main import main\nfrom netvlad.training.module import Training\n"
        "def stop(self):\n    if self.global_rank == 1 and self.state.steps == 7:\n"
        "        signal.raise_signal(signal.SIGTERM)\nTraining.on_after_backward = stop\nmain('train')\n"
    )
    arguments = [*folders(street), *TINY, "trainer.max_epochs=2", "trainer.devices=2", "output_dir=out"]
    ran = subprocess.run([command()[0], "signalled.py", *arguments], capture_output=True, text=True, timeout=200)
    assert ran.returncode == 128 + signal.SIGTERM and ran.stderr.count("Go on with") == 1, ran.stderr
    assert "Traceback" not in ran.stderr and not list(Path("out").rglob(".*"))
    ok("train", "resume=out", "trainer.devices=1")
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps == 7 + 6  # two steps on two ranks were four of the ten


def test_ctrl_c_stops_embedding_on_every_device(model_files, street, monkeypatch):
    decode, decoded = batches.decode, []

    def slow(*arguments):
        decoded.append(arguments)
        if len(decoded) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.02)
        return decode(*arguments)

    monkeypatch.setattr(batches, "decode", slow)
    message = refused("embed", model_files["netvlad"], street, "-o", "e.npz", "--device", "cpu,cpu")
    assert "Stopped by SIGINT. Run the same command again" in message and len(decoded) < 60  # of 279


def test_a_sweep_passes_a_signal_on_to_its_job(street):
    arguments = ["--multirun", *folders(street), *TINY, "recipe.patience=null", "trainer.max_epochs=99", "seed=1,2"]
    with subprocess.Popen(command("train", *arguments, "output_dir=out"), stderr=subprocess.PIPE, text=True) as sweep:
        next(line for line in sweep.stderr if "Epoch 1:" in line)
        os.kill(sweep.pid, signal.SIGTERM)
        assert f"resume={Path('out/0').absolute()}" in sweep.stderr.read()
    assert sweep.returncode == 128 + signal.SIGTERM and not Path("out/1").exists()
