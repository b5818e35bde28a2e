"""The examples, Lightning's callbacks and loggers, and training from Python."""

import csv
import logging
import os
import runpy
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from conftest import LIKE_TRAINED, TINY, fingerprint, folders, metrics, ok, refused
from omegaconf import OmegaConf
from test_stopping import signal_at

import netvlad
from netvlad.aggregation import AGGREGATORS
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.module import Training

CHECKOUT = Path(__file__).parents[1]
EXAMPLES = CHECKOUT / "examples"
NO_NETVLAD = [option for option in TINY if not option.startswith("recipe.clusters")]


def as_options(overrides):
    return OmegaConf.to_container(OmegaConf.from_dotlist(overrides))


@pytest.fixture(autouse=True)
def _examples_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setattr(AGGREGATORS, "added", {})
    monkeypatch.delitem(sys.modules, "examples.own_aggregator", raising=False)


def test_the_examples_are_short():
    assert all(len(file.read_text().splitlines()) < 40 for file in [*EXAMPLES.glob("*.py"), *EXAMPLES.rglob("*.yaml")])


@pytest.mark.parametrize("by", ["name", "_target_"])
def test_an_own_aggregator_trains_saves_loads_and_evaluates(street, monkeypatch, by):
    chosen = ["+aggregator._target_=examples.own_aggregator.AttentionPooling", "+aggregator.heads=8"]
    if by == "name":
        monkeypatch.setenv("NETVLAD_IMPORT", "examples.own_aggregator")
        chosen = ["aggregator=attention", "aggregator.heads=8"]
    ok("train", *folders(street), *NO_NETVLAD, *chosen, "trainer.max_epochs=1", "output_dir=out")
    layer = netvlad.load("out/model.safetensors").aggregation
    assert layer.output_dim == 8 * 128 and layer.mean.min() >= 0 and layer.mean.max() > 0
    AGGREGATORS.added.clear()
    del sys.modules["examples.own_aggregator"]
    monkeypatch.delenv("NETVLAD_IMPORT", raising=False)
    evaluation = ["eval", "model=out/model.safetensors", *folders(street), "baselines=[]", "output_dir=again"]
    assert "NETVLAD_IMPORT=examples.own_aggregator" in refused(*evaluation)
    assert "examples.own_aggregator" not in sys.modules  # a file never makes code run
    monkeypatch.setenv("NETVLAD_IMPORT", "examples.own_aggregator")
    ok(*evaluation, "device=cpu")
    assert metrics("again")["methods"]["attention"]["recall"] == metrics()["methods"]["attention"]["recall"]


def test_an_own_loss_with_callbacks_from_an_experiment_file(street):
    experiment = ["--config-dir", EXAMPLES / "conf", "+experiment=contrastive", "recipe.patience=null"]
    ok(
        "train",
        *experiment,
        *folders(street),
        *TINY,
        "callbacks.early_stopping.patience=2",
        "+callbacks.early_stopping.min_delta=100",
        "output_dir=out",
    )
    epochs = metrics()["training"]["epochs"]
    assert len(epochs) == 1 + 3 and epochs[-1]["loss"] < epochs[1]["loss"]  # EarlyStopping ended it, not 10 epochs
    rows = csv.DictReader(Path("out/logs/version_0/metrics.csv").read_text().splitlines())
    drift = [float(row["centroid_drift"]) for row in rows if row["centroid_drift"]]
    assert len(drift) == 3 and 0 < drift[0] < drift[-1]


def test_training_twice_from_python_leaves_the_process_as_it_was(street, capsys):
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        levels = logging.getLogger("pytorch_lightning").level, logging.getLogger().handlers[:]
        return torch.get_rng_state().tolist(), handlers, levels, warnings.filters[:], dict(os.environ), Path.cwd()

    compare = runpy.run_path(EXAMPLES / "train_from_python.py")["compare"]
    _ = netvlad.train, netvlad.evaluate  # the libraries that they import add warning filters of their own
    before = process()
    results = compare(street, **as_options(NO_NETVLAD))
    assert process() == before and not capsys.readouterr().out
    for name in ("netvlad", "gem"):
        assert results[name].recall(1) == metrics(f"outputs/{name}")["methods"][name]["recall"]["1"]
    assert Checkpoint.load(Path("outputs/gem/checkpoint.pt")).weights["layer.p"] != 3


class Watcher(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append((trainer.current_epoch, trainer.global_step, float(trainer.callback_metrics["val/score"])))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_python_trains_as_the_command_does_and_resumes_with_its_callbacks(trained, street, monkeypatch):
    places, options = netvlad.read("folders", root=street), as_options(LIKE_TRAINED)
    signal_at(monkeypatch, Training, "training_step", 24, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="resume="):
        netvlad.train(places, "out", callbacks=[Watcher()], **options)
    assert "netvlad.train started" in refused("train", "resume=out")
    model = netvlad.train(places, resume="out", callbacks=[watcher := Watcher()], **options)
    assert model.fingerprint == fingerprint("out") == fingerprint(trained)
    scores = [epoch["score"] for epoch in metrics(trained)["training"]["epochs"][1:]]
    assert np.allclose(watcher.seen, [(epoch, 10 * (epoch + 1), score) for epoch, score in enumerate(scores)])


class NormalisedPooling(netvlad.Aggregator):
    def __init__(self, dim):
        super().__init__()
        self.output_dim, self.norm, self.dropout = dim, torch.nn.BatchNorm1d(dim), torch.nn.Dropout(0.3)

    def forward(self, features):
        return self.dropout(self.norm(features.descriptors.amax(1)))


class LearnedTemperature(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_temperature = torch.nn.Parameter(torch.tensor(-2.0))

    def forward(self, descriptors, positives, negatives):
        temperature = self.log_temperature.exp()
        return netvlad.softmax_loss(descriptors, positives=positives, negatives=negatives, temperature=temperature)


def test_objects_with_batch_norm_dropout_and_a_trained_loss(street, photos):
    netvlad.register_aggregator("normalised")(NormalisedPooling)
    options = as_options([*NO_NETVLAD, "trainer.max_epochs=1"])
    places = netvlad.read("folders", root=street)
    model = netvlad.train(places, "out", aggregator=NormalisedPooling, loss=LearnedTemperature(), **options)
    weights = Checkpoint.load(Path("out/checkpoint.pt")).weights
    assert weights["layer.norm.num_batches_tracked"] == 10 and weights["loss.log_temperature"] != -2
    loaded = netvlad.load("out/model.safetensors", "cpu")
    assert loaded.embed(photos[:3]) == pytest.approx(model.embed(photos)[:3], abs=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "Unknown option 'epoch'"),
        ({"recipe": {"marign": 1}}, "recipe.marign"),
        ({"loss": "hinge"}, "Choose from: softmax"),
        ({"loss": lambda x: x}, "positives=MASK"),
        ({"aggregator": {"name": "gem", "q": 1}}, "unexpected keyword argument 'q'"),
        ({"aggregator": {"_target_": "absent.Pool"}}, "Cannot import absent.Pool"),
        ({"aggregator": {"_target_": "torch.nn.Identity"}}, "must subclass"),
        ({"callbacks": {"a": {"_target_": "pytorch_lightning.callbacks.EarlyStopping"}}}, "monitor"),
    ],
)
def test_a_mistake_in_python_gets_a_message(street, options, message):
    with pytest.raises(netvlad.InputError, match=message):
        netvlad.train(netvlad.read("folders", root=street), "out", backbone={"weights": "random"}, **options)
    assert not Path("out").exists()


def test_tensorboard_a_stock_checkpoint_and_lightnings_limits(street):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    saver = "+callbacks.best={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:val/score,dirpath:best}"
    limits = ["+trainer.max_steps=25", "+trainer.check_val_every_n_epoch=2", "+trainer.log_every_n_steps=5"]
    ok("train", *folders(street), *LIKE_TRAINED, "logger=tensorboard", saver, *limits, "output_dir=out")
    events = EventAccumulator("out/logs/version_0").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [5, 10, 15, 20, 25]
    assert [event.step for event in events.Scalars("val/recall@1")] == [0, 20, 25]
    assert len(list(Path("best").glob("*.ckpt"))) == 1
