import subprocess
from pathlib import Path
from unittest import mock

import pytest
from conftest import TINY, command, folders, metrics, ok, refused
from pytorch_lightning.loggers import WandbLogger

from netvlad.places import preparing


def test_wandb_gets_config_metrics_gallery_and_model(street):
    arguments = [*folders(street), *TINY, "trainer.max_epochs=1", "logger=wandb", "logger.offline=true"]
    arguments += ["logger.tags=[night-run,small]", "logger.group=my-sweep"]
    for again in ([*arguments, "output_dir=out"], ["resume=out", "trainer.max_epochs=2"]):
        subprocess.run(command("train", *again), check=True, capture_output=True, timeout=200)
    first, second = sorted(Path("out/wandb").glob("offline-run-*/run-*.wandb"))
    assert first.name == second.name
    for expected in (
        "batch_queries",
        "train/loss",
        "train/active_triplets",
        "val/recall@1",
        "gallery",
        "night-run",
        "my-sweep",
    ):
        assert expected.encode() in first.read_bytes()
    assert b"model.safetensors" in first.read_bytes()


@pytest.fixture(params=["train", "eval"])
def arguments(request, trained, street):
    own = (
        [*TINY, "trainer.max_epochs=1"]
        if request.param == "train"
        else [f"model={trained}/model.safetensors", "baselines=[]"]
    )
    return [request.param, *own, *folders(street), "logger=wandb", "output_dir=out"]


def test_a_failed_login_shows_before_the_work(arguments, monkeypatch):
    monkeypatch.setattr("wandb.init", mock.Mock(side_effect=RuntimeError("No API key configured")))
    monkeypatch.setattr(preparing, "sound_images", lambda *arguments: pytest.fail("the images were read"))
    message = refused(*arguments)
    assert "No API key" in message and "wandb login" in message


def test_a_failed_upload_loses_nothing(arguments, monkeypatch):
    failing = dict.fromkeys(["log.side_effect", "log_artifact.side_effect"], ConnectionError("no route"))
    monkeypatch.setattr(WandbLogger, "experiment", mock.Mock(**failing))
    assert "Uploading the results to W&B failed (no route)" in ok(*arguments).err
    assert metrics("out")["protocol"]["split"] == "test" and Path("out/report.html").exists()
