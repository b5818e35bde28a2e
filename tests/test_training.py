import csv
import shutil
import subprocess
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import LIKE_TRAINED, TINY, command, fingerprint, folders, metrics, ok, refused
from safetensors.numpy import load_file

import netvlad
from netvlad import losses
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.mining import Miner


def logged(folder, column):
    rows = csv.DictReader(Path(folder, "logs/version_0/metrics.csv").read_text().splitlines())
    return [float(row[column]) for row in rows if row[column]]


def test_training_raises_recall_and_keeps_the_best_epoch(trained):
    training = metrics(trained)["training"]
    scores = [epoch["score"] for epoch in training["epochs"]]
    assert max(scores) > scores[0] + 3 and training["best_epoch"] == np.argmax(scores)
    best = Checkpoint.load(trained / "checkpoint.pt").best_weights["layer.centroids"]
    assert torch.equal(netvlad.load(trained / "model.safetensors", "cpu").aggregation.centroids, best)
    assert logged(trained, "val/score") == pytest.approx(scores)
    assert len(logged(trained, "train/loss")) == len(logged(trained, "train/active_triplets")) == 4


def test_the_saved_model_gives_the_reported_recall(trained, street):
    ok("eval", f"model={trained}/model.safetensors", *folders(street), "baselines=[]", "device=cpu", "output_dir=out")
    assert metrics("out")["methods"]["netvlad"]["recall"] == metrics(trained)["methods"]["netvlad"]["recall"]
    assert netvlad.load(trained / "model.safetensors").whitening is not None


def test_only_the_top_moves_and_kmeans_is_never_skipped(trained, street):
    ok("train", *folders(street), *TINY, "trainer.max_epochs=0", "output_dir=start")
    before, after = load_file("start/model.safetensors"), load_file(trained / "model.safetensors")
    moved = {name for name in before if name.startswith("features") and not np.array_equal(before[name], after[name])}
    assert moved and all(name.startswith("features.stages.4.") for name in moved)
    assert before["aggregation.centroids"].min() >= 0  # as means of ReLU outputs are, and random vectors are not


@pytest.mark.parametrize("cache", ["cache.memory_gb=4", "cache.memory_gb=0"])
def test_a_seed_repeats_a_run_wherever_the_cache_is(trained, street, cache):
    ran = ok("train", *folders(street), *LIKE_TRAINED, cache, "output_dir=out")
    assert fingerprint("out") == fingerprint(trained)
    assert ("GB in main memory" in ran.err) == cache.endswith("4") and not list(Path("out").glob(".trunk*"))


def test_training_with_no_cache_takes_the_same_steps(trained, street):
    ran = ok("train", *folders(street), *LIKE_TRAINED, "cache.memory_gb=0", "cache.disk_gb=0", "output_dir=out")
    assert "over its budget" in ran.err
    assert logged("out", "train/loss")[0] == pytest.approx(logged(trained, "train/loss")[0], rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        "backbone.train_from=all",
        "backbone.train_from=none",
        "recipe.loss=triplet recipe.init=distance whitening.dim=32",
    ],
)
def test_variants_learn(street, options):
    ok(
        "train",
        *folders(street),
        *TINY,
        "trainer.max_epochs=3",
        "recipe.patience=null",
        *options.split(),
        "output_dir=out",
    )
    assert metrics("out")["training"]["best_epoch"] > 0


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_each_recipe_trains_in_16_bits_on_a_cpu(street, recipe, precision):
    short = ["backbone.pixels=1024", "trainer.max_epochs=1", "+trainer.limit_train_batches=3", "recipe.negatives=1"]
    ok("train", *folders(street), *TINY, f"recipe={recipe}", f"trainer.precision={precision}", *short, "output_dir=out")
    state = Checkpoint.load(Path("out/checkpoint.pt"))
    assert state.epochs == 1 and bool(state.scaler) == (precision == "float16")


def test_the_papers_schedule_halves_the_rate_and_doubles_the_refresh_interval(street, monkeypatch):
    rounds, mine = [], Miner.mine
    monkeypatch.setattr(
        Miner, "mine", lambda self, queries, *rest: rounds.append(len(queries)) or mine(self, queries, *rest)
    )
    paper = ["recipe=paper", "recipe.halve_every=1", "recipe.refresh_queries=40", "recipe.min_positive_distance=0"]
    ok("train", *folders(street), *TINY, *paper, "trainer.max_epochs=2", "output_dir=out")
    assert logged("out", "train/lr") == pytest.approx([1e-3, 5e-4])
    assert rounds == [40, 40, 80]


def test_lightnings_own_options_pass_through(street):
    extras = ["+trainer.limit_train_batches=2", "+trainer.gradient_clip_val=1", "trainer.max_epochs=1"]
    ok("train", *folders(street), *TINY, *extras, "output_dir=out")
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps == 2


def test_training_stops_early(street):
    frozen = ["recipe.learning_rate=0", "recipe.layer_learning_rate=0", "recipe.patience=2"]
    ok("train", *folders(street), *TINY, *frozen, "trainer.max_epochs=9", "output_dir=out")
    assert len(metrics("out")["training"]["epochs"]) == 3
    again = ok("train", "resume=out").err
    assert "Stopped early" in again and "no epoch did better" in again
    ok("train", "resume=out", "trainer.max_epochs=10")
    assert len(metrics("out")["training"]["epochs"]) == 11


def test_a_loss_that_is_not_finite_stops_the_run_with_the_best_model_kept(street, photos, monkeypatch):
    calls, cosines = count(), losses.cosines
    monkeypatch.setattr(losses, "cosines", lambda x: cosines(x) * (1 if next(calls) < 30 else np.nan))
    assert "stopped being finite in epoch 2" in refused("train", *folders(street), *TINY, "output_dir=out")
    assert np.isfinite(netvlad.load("out/model.safetensors").embed(photos[:2])).all()


def test_fine_tuning_starts_from_the_saved_model(trained, street):
    ok("train", *folders(street), *TINY, f"model={trained}/model.safetensors", "trainer.max_epochs=1", "output_dir=out")
    earlier = metrics(trained)["training"]
    assert metrics("out")["training"]["epochs"][0]["score"] == earlier["epochs"][earlier["best_epoch"]]["score"]


def test_two_processes_share_one_run(street):
    Path("watched.py").write_text(
        "import torch\nfrom netvlad.cli.main import main\nfrom netvlad.training.module import Training\n"
        "def record(self):\n    torch.save(self.trained_weights(), f'rank{self.global_rank}.pt')\n"
        "Training.on_train_end = record\nmain('train')\n"
    )
    arguments = [*folders(street), *TINY, "trainer.max_epochs=2", "trainer.devices=2", "trainer.precision=float32"]
    arguments.append("recipe.max_dim=1000")  # the first rank changes the projection after training, for all
    ran = subprocess.run([command()[0], "watched.py", *arguments], capture_output=True, text=True, timeout=200)
    assert ran.returncode == 0, ran.stderr
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    (folder,) = Path("outputs").iterdir()
    assert ran.stdout.count("R@20 ") == 2 and len(list((folder / "logs").iterdir())) == 1
    alone = ["baselines=[]", "split=val", "device=cpu", "precision=float32", "output_dir=alone"]
    ok("eval", f"model={folder}/model.safetensors", *folders(street), *alone)
    assert metrics("alone")["protocol"]["queries"] == 29
    assert metrics("alone")["methods"]["netvlad"]["recall"] == metrics(folder)["validation"]["recall"]


def test_the_model_is_saved_before_the_test_split_is_touched(street):
    shutil.copytree(street, "data")
    next(Path("data/images/test/queries").iterdir()).write_text("broken")
    arguments = ["train", *folders("data"), *TINY, "trainer.max_epochs=0", "output_dir=out"]
    assert "not an image" in refused(*arguments)
    assert netvlad.load("out/model.safetensors").whitening
    assert "1 damaged images were left out" in ok("train", "resume=out", "skip_damaged=true").out
    assert "test/queries" in Path("out/skipped.txt").read_text()


def test_validating_and_testing_on_other_data(street):
    def route(role, split):
        return [f"{role}=route", *(f"{role}.{part}={street}/images/{split}/{part}" for part in ("database", "queries"))]

    data = [*route("data", "train"), *route("val_data", "test")]
    ok("train", *data, *TINY, "trainer.max_epochs=1", "output_dir=out")
    assert (metrics("out")["protocol"]["queries"], metrics("out")["protocol"]["unit"]) == (30, "frames")
    assert "share 60 images" in refused("train", *data, *route("test_data", "test"), *TINY)
