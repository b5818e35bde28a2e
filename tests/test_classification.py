import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DEVICES, TINY, ok, refused
from PIL import Image

import netvlad
from netvlad.classification import svm
from netvlad.classification.describer import Describer, pyramid
from netvlad.features.dense_sift import DenseSift
from netvlad.images.sizing import Sizing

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
    found = pyramid(np.array([0, 1]), np.array([[0.1, 0.1], [0.9, 0.3]]), 2, 2)
    assert {int(i): float(found[i]) for i in found.nonzero()[0]} == {
        0: 1 / 8,
        1: 1 / 8,
        2: 1 / 8,
        5: 1 / 8,
        10: 1 / 4,
        25: 1 / 4,
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flat", [True, False])
def test_a_mirrored_histogram_is_the_mean_of_an_images_and_its_flipped_copys(photos, flat, device):
    pixels = np.array(Image.open(photos[0]).convert("L").resize((168, 120)))
    pixels[:40, :40] = 0  # flat patches have no word
    descriptors = DenseSift()(torch.from_numpy(pixels)[None, ..., None]).descriptors[0]
    bag = netvlad.BagOfWords.fit(descriptors[descriptors.any(1)], 30 if flat else 130, flat=flat)
    assert (len(bag.vocabulary.sizes) == 1) == flat
    model = netvlad.Model(Sizing(168 * 120), DenseSift(), bag).place(device)
    images = [Image.fromarray(pixels), Image.fromarray(pixels[:, ::-1])]
    (plain,) = Describer(model, levels=1).from_images(images)
    without, both = Describer(model, levels=1, mirror=None).from_images(images[:1])[:, 0]
    assert without.dtype == np.float32
    assert np.abs(plain[0] - plain[1]).sum() > 0.2
    assert np.abs(without - plain[0]).sum() < 0.01 and np.abs(both - plain.mean(0)).sum() < 0.01  # a tie may flip


def test_the_mirror_image_is_left_out_where_it_changes_the_class():
    for part in ("train", "test"):
        for path in Path("scenes", part, "007").iterdir():
            Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(Path("scenes", part, "é $x^$", path.name))
    ok("classify", *SETS)
    found = json.loads(Path("out/metrics.json").read_text())
    assert found["mirror"] is False and found["accuracy"] == 100


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("most_for_a_kernel", [10, 4000])
def test_the_penalty_is_the_one_that_cross_validates_best(monkeypatch, classes, most_for_a_kernel):
    """A class is told by a faint channel among loud ones, which a small penalty does not bring out."""
    monkeypatch.setattr(svm, "MAX_KERNEL_IMAGES", most_for_a_kernel)
    random, labels = np.random.default_rng(0), np.arange(240) % classes
    x = np.hstack([0.1 * np.eye(classes)[labels], random.normal(size=(240, 5))]).astype(np.float32)
    machine = svm.fit_svm(x[:120], labels[:120], False, penalties=[1e-3, 1e4, 1e-2])
    assert (machine.penalty, machine.validated) == (1e4, 100)
    assert (machine.predict(x[120:]) == labels[120:]).all()


def test_the_intersection_kernel_and_its_explicit_map(monkeypatch):
    random, labels = np.random.default_rng(0), np.arange(300) % 3
    x = np.array([random.multinomial(30, p) for p in random.dirichlet(np.ones(20), 3)[labels]], np.float32) / 30
    plain = np.minimum(x[:, None], x).sum(2)
    monkeypatch.setattr(svm, "COLUMNS_AT_ONCE", 8)
    assert svm.intersection(x, x) == pytest.approx(plain, abs=1e-5)
    assert np.corrcoef((svm.intersection_map(x) @ svm.intersection_map(x).T).ravel(), plain.ravel())[0, 1] > 0.98
    monkeypatch.setattr(svm, "MAX_KERNEL_IMAGES", 10)
    for intersect in (False, True):
        machine = svm.fit_svm(x[:200], labels[:200], intersect)
        assert not len(machine.support) and (machine.predict(x[200:]) == labels[200:]).mean() > 0.95
