"""Files that each format version wrote must open whole, and give what they gave. Never write them anew."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import netvlad
from netvlad.training.checkpoint import Checkpoint

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_models(folder, name):
    model, stored = netvlad.load(folder / f"{name}.safetensors", "cpu", "float32"), np.load(folder / f"{name}.npz")
    assert model.embed([folder / image for image in stored["names"]]) == pytest.approx(stored["embeddings"], abs=1e-3)
    assert model.pack()[0]["fingerprint"] == model.fingerprint == stored["fingerprint"]


def test_a_map(folder, photos):
    stored = netvlad.Map(shutil.copytree(folder / "map", "map"))
    best = stored.search(folder / "b.png", verify=True)[0][0]
    assert (best.name, best.position) == ("b.png", {"x": 3, "y": 4}) and best.inliers > 12
    assert stored.add([folder / "a.png", photos[0]]) == 1


def test_a_classifier(folder):
    classifier = netvlad.Classifier.load(folder / "classifier.safetensors")
    assert classifier.predict([folder / "a.png", folder / "b.png"]) == ["a", "b"]


def test_a_checkpoint(folder):
    state = Checkpoint.load(folder / "checkpoint.pt")
    assert state.epochs == 1 and len(state.history) == 2 and "layer.centroids" in state.best_weights
