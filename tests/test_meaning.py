"""A result that means nothing says so, and an option that does nothing is refused."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import TINY, folders, metrics, ok, refused

import netvlad
from netvlad.places.folders import read_folders
from netvlad.places.table import write_table
from netvlad.retrieval.matching import Matcher


def mixed_up(places):
    rows = np.flatnonzero(places.is_query & (places.splits == "test"))
    positions = places.positions.copy()
    positions[rows] = positions[np.roll(rows, 9)]
    return replace(places, positions=positions)


def copied(places):
    paths = places.paths.copy()
    for row in np.flatnonzero(places.is_query & (places.splits == "test")):
        paths[row] = shutil.copy(paths[row - 30], f"{row}.jpg")
    return replace(places, paths=paths)


@pytest.mark.parametrize(
    ("spoil", "options", "note"),
    [
        (mixed_up, [], "no better than chance"),
        (lambda places: places, ["data.radius=600"], "A random test database image is a right answer"),
        (
            lambda places: replace(places, positions=places.positions / 1e5 + [2, 48, 0]),
            ["data.radius=0.0002"],
            "degrees",
        ),
        (copied, [], "30 of the 30 test queries are copies"),
        (lambda places: replace(places, visits=np.zeros(len(places), int)), [], "from the same visit only"),
    ],
    ids=["chance", "high chance", "degrees", "copies", "one visit"],
)
def test_eval_train_and_check_say_it_alike(trained, street, spoil, options, note):
    write_table(spoil(read_folders(street)), "t.csv")
    data = ["data=table", "data.path=t.csv", *options]
    for arguments in (
        ["eval", f"model={trained}/model.safetensors", "baselines=[]"],
        ["train", *TINY, "recipe.epochs=0"],
    ):
        assert note in ok(*arguments, *data, f"output_dir={arguments[0]}").out
        assert note in " ".join(metrics(arguments[0])["protocol"]["caveats"])
    assert (note in ok("check", *data).out) == (spoil is not mixed_up)


def test_a_sound_result_has_no_such_note(model_files, street):
    ok("eval", f"model={model_files['sift-bow']}", *folders(street), "baselines=[]", "output_dir=out")
    assert [note for note in metrics()["protocol"]["caveats"] if not re.search("trained on|Only 30", note)] == []


def test_a_threshold_from_few_queries_says_so(model_files, street):
    model = f"model={shutil.copy(model_files['sift-bow'], 'model')}"
    assert "Only 29 queries of split val" in ok("calibrate", model, *folders(street)).err
    route = [f"data.{role}={street}/images/test/{role}" for role in ("database", "queries")]
    assert "Only 30 queries of split all" in ok("calibrate", model, "data=route", *route).err
    assert "Only 30 queries of split test" in ok("eval", model, *folders(street), "baselines=[]").out


def test_a_size_that_was_not_reached_is_an_error(street, photos):
    quick = ["train", *TINY, "trainer.max_epochs=0"]
    assert "at most 159 dimensions" in refused(*quick, *folders(street), "whitening.dim=256")
    places = read_folders(street)
    paths = places.paths.copy()
    paths[places.splits == "train"] = np.resize(paths[places.splits == "train"][:20], 160)
    write_table(replace(places, paths=paths), "t.csv")
    assert "at most 19 dimensions" in refused(
        *quick, "data=table", "data.path=t.csv", "whitening.dim=64", "output_dir=out"
    )
    ok("train", "resume=out", "whitening.dim=19")
    assert netvlad.load("out/model.safetensors").dim == 19
    assert "span only 79" in ok(*quick, *folders(street), "recipe=paper").err
    assert "per_class=999" in refused("classify", f"train={street}/images/train", "per_class=999")


@pytest.mark.parametrize(
    "arguments",
    [
        "train recipe.loss=triplet recipe.temperature=0.1",
        "train recipe=paper backbone.learning_rate=0.1",
        "train trainer.max_epochs=2 recipe.epochs=5",
        "train whitening.enabled=false whitening.dim=8",
        "train +trainer.enable_checkpointing=false",
        "train +trainer.val_check_interval=0.5",
        "train aggregator=gem recipe.clusters=8",
        "train MODEL recipe.clusters=32",
        "train MODEL backbone.output_layer=layer3",
        "train resume=RUN output_dir=elsewhere",
        "eval MODEL backbone.pixels=100000",
        "eval MODEL backbone=vgg16",
        "eval baselines=[sift-bow] backbone=vgg16",
        "classify train=. levels=3",
        "classify train=. MODEL words=10",
        "classify train=. test=. holdout=0.5",
        "fit sift-bow . -o model --weights w.pth",
    ],
)
def test_an_option_with_no_effect_is_refused(trained, arguments):
    words = arguments.replace("MODEL", "model=RUN/model.safetensors").replace("RUN", str(trained)).split()
    assert "has no effect" in refused(*words)


def test_verify_goes_as_deep_as_asked_with_no_model(street, monkeypatch):
    depths, compare = [], Matcher.compare
    monkeypatch.setattr(
        Matcher, "compare", lambda self, ids, *rest: depths.append(ids.shape[1]) or compare(self, ids, *rest)
    )
    ok("eval", *folders(street), "baselines=[sift-vlad]", "verify=25")
    assert depths == [25]


def test_a_perfect_score_on_a_tiny_split_is_not_blamed_on_the_positions(model_files, photos):
    places = netvlad.Places(
        photos[:6:2] * 2, [[east, 0] for east in (0, 30, 60)] * 2, is_query=[False] * 3 + [True] * 3
    )
    said = str(netvlad.evaluate(model_files["sift-bow"], places, baselines=[]))
    assert "too small to tell" in said and "Check that each position" not in said
