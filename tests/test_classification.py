import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, ok, refused
from PIL import Image

import netvlad
from netvlad.classification import svm
from netvlad.classification.classifier import pyramid

CLASSES = {"=1+1": 0, "007": 1, "é $x^$": 2}  # names that a spreadsheet, a table or a plot might interpret
SETS = ["train=scenes/train", "test=scenes/test", "words=12", "output_dir=out"]


@pytest.fixture(autouse=True)
def scenes(_isolated):
    """Stripes whose direction is the class."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[:64, :80]
    for part, count in (("train", 8), ("test", 4)):
        for name, angle in CLASSES.items():
            Path("scenes", part, name).mkdir(parents=True)
            for number in range(count):
                wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * random.uniform(0.5, 0.9))
                pixels = (128 + 60 * wave + random.normal(0, 15, x.shape)).astype(np.uint8)
                Image.fromarray(pixels).save(Path("scenes", part, name, f"{number}.png"))


def table(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    "options",
    [
        ["method=bow"],
        ["two_stage=true", "per_class=4"],
        ["method=pyramid"],
        ["method=vlad", "backbone=resnet18", *TINY[:4]],
    ],
)
def test_each_method_learns_and_its_file_labels_new_images(options):
    ok("classify", *SETS, *options)
    assert json.loads(Path("out/metrics.json").read_text())["accuracy"] > 90
    images = sorted(Path("scenes/test").glob("*/0.png"))
    assert netvlad.Classifier.load("out/classifier.safetensors").predict(images) == [p.parent.name for p in images]
    assert ok("label", "out/classifier.safetensors", images[0]).out == f"0.png\t{images[0].parent.name}\n"


def test_a_saved_model_and_a_held_out_share(model_files):
    ok("classify", "train=scenes/train", "method=vlad", f"model={model_files['netvlad']}", "output_dir=out")
    found = json.loads(Path("out/metrics.json").read_text())
    assert (found["train_images"], found["test_images"]) == (18, 6) and found["accuracy"] > 80


def test_the_confusion_matrix_has_actual_rows_and_names_as_text():
    Path("scenes/test/007/0.png").rename("scenes/test/=1+1/misfiled.png")
    assert "=1+1 as 007: 1" in ok("classify", *SETS).out
    assert table("out/confusion.csv")[1:3] == [["007", "3", "0", "0"], ["'=1+1", "1", "4", "0"]]
    assert json.loads(Path("out/metrics.json").read_text())["accuracy"] == pytest.approx((100 + 80 + 100) / 3)
    assert Image.open("out/confusion.png").width > 300 < Image.open("out/confusions.png").width


def test_curves():
    ok("classify", *SETS, "curves=true", "curve_words=[1,12]", "curve_per_class=[1,4,99]", "repeats=2")
    _, *rows = table("out/curves.csv")
    assert [row[1] for row in rows[::2]] == ["1", "12", "1", "4", "8"]
    assert float(rows[0][2]) < 50 < float(rows[2][2]) and Path("out/curves.png").exists()


def test_bad_folders_get_a_message():
    Path("scenes/train/notes.txt").touch()
    assert "notes.txt" in ok("classify", *SETS).err
    shutil.copy("scenes/train/007/0.png", "scenes/test/007/copy.png")
    assert "in both" in refused("classify", *SETS)
    Path("scenes/test/007").rename("scenes/test/new")
    assert "lacks" in refused("classify", *SETS)
    Path("scenes/train/empty").mkdir()
    assert "no images" in refused("classify", *SETS)
    shutil.copytree("scenes/train/007", "single/007")
    assert "one class only" in refused("classify", "train=single")


def test_the_pyramid_has_lazebniks_weights():
    found = pyramid(torch.tensor([0, 1]), torch.tensor([[0.1, 0.1], [0.9, 0.3]]), 2, 2)
    assert {int(i): float(found[i]) for i in found.nonzero()} == {
        0: 1 / 8,
        1: 1 / 8,
        2: 1 / 8,
        5: 1 / 8,
        10: 1 / 4,
        25: 1 / 4,
    }


def test_the_intersection_kernel_and_its_explicit_map(monkeypatch):
    random, labels = np.random.default_rng(0), np.arange(300) % 3
    x = np.array([random.multinomial(30, p) for p in random.dirichlet(np.ones(20), 3)[labels]], np.float32) / 30
    plain = np.minimum(x[:, None], x).sum(2)
    assert svm.intersection(x, x) == pytest.approx(plain, abs=1e-5)
    assert np.corrcoef((svm.intersection_map(x) @ svm.intersection_map(x).T).ravel(), plain.ravel())[0, 1] > 0.98
    monkeypatch.setattr(svm, "MAX_KERNEL_IMAGES", 10)
    for intersect in (False, True):
        machine = svm.fit_svm(x[:200], labels[:200], intersect)
        assert not len(machine.support) and (machine.predict(x[200:]) == labels[200:]).mean() > 0.95
