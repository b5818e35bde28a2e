"""`eval` goes on after a kill, reuses what it has stored, and reports the same either way."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from conftest import metrics, ok, refused

import netvlad
from netvlad.evaluation import baselines, report
from netvlad.images import batches


def assert_same_rankings(first, second):
    tables = [Path(folder, "queries.csv").read_text("utf-8-sig").splitlines() for folder in (first, second)]
    for one, other in zip(*map(csv.DictReader, tables), strict=True):
        assert float(one.pop("score")) == pytest.approx(float(other.pop("score")), abs=1e-4)
        assert one == other


@pytest.fixture
def route(photos, revisits):
    for name, images in {"database": photos[:8], "day": revisits[:8], "night": revisits[8:16]}.items():
        Path(name).mkdir()
        for number, image in enumerate(images):
            shutil.copy(image, f"{name}/{number}.jpg")
    return ["data=route", "data.database=database", "data.tolerance=1", "device=cpu"]


@pytest.fixture
def loaded(monkeypatch):
    """The images that are decoded for a network, as folder/name."""
    names, decode = [], batches.decode

    def watched(source, *rest):
        names.append("/".join(Path(source).parts[-2:]))
        return decode(source, *rest)

    monkeypatch.setattr(batches, "decode", watched)
    monkeypatch.setattr(report, "write_report", lambda *arguments: None)  # it decodes images of its own
    return names


def test_the_same_command_resumes_and_leaves_nothing(model_files, route, loaded, monkeypatch):
    arguments = ["eval", f"model={model_files['netvlad']}", *route, "data.queries=day", "baselines=[vlad,bow]"]
    ok(*arguments, "output_dir=whole", "cache.keep=false")
    assert not list(Path("whole").glob("*/"))
    decode = batches.decode

    def interrupted(source, *rest):
        if source.endswith("day/6.jpg"):
            raise KeyboardInterrupt
        return decode(source, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "MAX_GPU_BATCH", 1)
        patch.setattr(batches, "decode", interrupted)
        refused(*arguments)
    loaded.clear()
    monkeypatch.setattr(baselines, "fit_on_features", lambda *_, **__: pytest.fail("it was fitted again"))
    Path("outputs/eval-unfinished-other").mkdir()
    assert "eval-unfinished-other" in ok(*arguments).err
    assert sorted(loaded) == ["day/6.jpg", "day/7.jpg"]
    (results,) = Path("outputs").glob("*/metrics.json")
    assert_same_rankings("whole", results.parent)
    assert not list(Path("outputs").rglob("*.data"))


def test_a_second_query_set_costs_only_its_queries(model_files, route, loaded):
    arguments = ["eval", f"model={model_files['netvlad']}", *route, "baselines=[bow,sift-bow]"]
    assert "stay in" in ok(*arguments, "data.queries=day", "output_dir=out").err
    first = metrics()["methods"]
    loaded.clear()
    ok(*arguments, "data.queries=night", "output_dir=out")
    assert sorted(loaded) == [f"night/{number}.jpg" for number in range(8)]
    ok(*arguments, "data.queries=night", "output_dir=anew")
    assert_same_rankings("out", "anew")
    loaded.clear()
    ok(*arguments, "data.queries=day", "output_dir=elsewhere", "cache.dir=out")
    again = metrics("elsewhere")["methods"]
    assert again.pop("netvlad+search")["recall"] == first.pop("netvlad+search")["recall"]  # whose time is new
    assert not loaded and again == first  # the times too


def test_what_has_changed_is_computed_again(model_files, route, photos, loaded):
    arguments = ["eval", *route, "data.queries=day", "baselines=[vlad]", "cache.dir=cache", "output_dir=out"]
    model = netvlad.load(model_files["netvlad"], "cpu")
    model.save("model")
    ok(*arguments, "model=model")
    with torch.no_grad():
        next(model.features.stages[-1].parameters()).mul_(2)  # as further training would
    model.save("model")
    log = ok(*arguments, "model=model").err
    assert "\nvlad: reusing the descriptors of 16 of 16" in log and "netvlad: reusing" not in log
    shutil.copy(photos[20], "database/3.jpg")  # the vocabulary's sample changes with it
    log = ok(*arguments, "model=model").err
    assert "netvlad: reusing the descriptors of 15 of 16" in log and "\nvlad: reusing" not in log
    for vocabulary in Path("cache").rglob("*.vocabulary"):
        vocabulary.write_bytes(vocabulary.read_bytes()[:100])
    ok(*arguments, "model=model")
    ok(*arguments[:-2], "model=model", "output_dir=anew")
    assert_same_rankings("out", "anew")
