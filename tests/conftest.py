import contextlib
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import simulation
import torch

import netvlad
from netvlad.cli.hydra_app import run_app
from netvlad.cli.main import main
from netvlad.images.find import images_in
from netvlad.places.demo import make_demo
from netvlad.work import CORES

# Random weights, a shallow cut and small images: no download, and seconds a run.
TINY = [
    "backbone.weights=random",
    "backbone.output_layer=layer2",
    "backbone.train_from=layer2.1",
    "backbone.pixels=6912",
    "recipe.clusters=8",
    "recipe.batch_queries=8",
    "trainer.accelerator=cpu",
]
LIKE_TRAINED = [*TINY, "trainer.max_epochs=4", "recipe.patience=null"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Each worker loads torch and trains its own fixtures, so a few are enough. They share the cores out."""
    workers = min(CORES, 4)
    os.environ.setdefault("OMP_NUM_THREADS", str(CORES // workers))
    return workers


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left with it at the end."""
    items.sort(key=lambda item: "test_simulation" not in item.nodeid)


def pytest_collection_finish(session):
    """With no card, `pytest -m cuda` runs on the simulated one. That takes over the process, so other runs skip."""
    if torch.cuda.is_available():
        return
    reason = "no GPU: test_simulation.py runs this on the simulated card"
    if session.config.option.markexpr == "cuda":
        try:
            simulation.install()
            print("There is no GPU, so these run on the simulated card.")
            return
        except Exception as error:
            reason = f"no GPU, and the simulated card does not work with torch {torch.__version__}: {error!r}"
    for item in session.items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason))


class Ran(NamedTuple):
    out: str
    err: str
    failed: bool


def run(*arguments):
    """A command in this process. An exception other than an exit, which would be a traceback, fails the test."""
    out, err, code = io.StringIO(), io.StringIO(), None
    with (
        mock.patch.object(sys, "argv", ["netvlad", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return Ran(out.getvalue(), err.getvalue() + (code if isinstance(code, str) else ""), bool(code))


def ok(*arguments):
    ran = run(*arguments)
    assert not ran.failed, ran.err
    return ran


def refused(*arguments):
    ran = run(*arguments)
    assert ran.failed, ran.out
    return ran.err


def configure(name, overrides):
    """The config that a command would run with."""
    configs = []
    run_app(name, list(overrides), "", configs.append)
    return configs[0]


def command(*arguments):
    return [sys.executable, "-m", "netvlad", *map(str, arguments)]


def folders(root):
    return ["data=folders", f"data.root={root}"]


def metrics(folder="out"):
    return json.loads(Path(folder, "metrics.json").read_text())


def fingerprint(folder):
    return netvlad.load(Path(folder, "model.safetensors"), "cpu").fingerprint


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup this


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    root = tmp_path_factory.mktemp("street")
    make_demo(root, train=40, val=15, test=15)
    next((root / "images/val/queries").iterdir()).unlink()  # an odd count, for sharing between ranks
    return root


@pytest.fixture(scope="session")
def photos(street):
    return images_in(street / "images/test/database")


@pytest.fixture(scope="session")
def revisits(street):
    """`revisits[i]` shows the place of `photos[i]`."""
    return images_in(street / "images/test/queries")


@pytest.fixture(scope="session")
def trained(street, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    ok("train", *folders(street), *LIKE_TRAINED, f"output_dir={folder}")
    return folder


@pytest.fixture(scope="session")
def model_files(trained, photos, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("models"), {"netvlad": trained / "model.safetensors"}
    for kind in ("sift-bow", "sift-vlad", "dense-sift-bow", "resnet18-vlad", "resnet18-bow"):
        files[kind] = folder / f"{kind}.safetensors"
        netvlad.fit(kind, photos, weights="random", device="cpu").save(files[kind])
    return files


@pytest.fixture(scope="session")
def real_data():
    if "NETVLAD_DATA" not in os.environ:
        pytest.skip("NETVLAD_DATA does not name the folder of real data")
    return Path(os.environ["NETVLAD_DATA"])


@pytest.fixture(scope="session")
def films(tmp_path_factory):
    """Forty seconds at five frames a second, from noon, and with no date."""
    from filming import NOON, film, numbered  # skips the test where PyAV is missing

    folder = tmp_path_factory.mktemp("films")
    return [film(folder / f"{start}.mp4", numbered(200), rate=5, start=start) for start in (NOON, None)]


@pytest.fixture
def drive(films):
    return shutil.copy(films[0], "drive.mp4")


@pytest.fixture
def undated(films):
    return shutil.copy(films[1], "undated.mp4")
