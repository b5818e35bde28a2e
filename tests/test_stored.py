"""Files that each format version wrote must open whole, and give what they gave. Never write them anew."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, folders, ok, refused

import netvlad
from netvlad.training.checkpoint import Checkpoint

# A folder holds the kinds of file whose format was new with it. The checkpoint in 3 was stopped within an epoch.
STORED = Path(__file__).parent / "stored"
RUN_3 = [
    "recipe=paper",
    "recipe.clusters=2",
    "backbone.train_from=none",
    "trainer.precision=float16",
    "backbone.pixels=1024",
]


def holding(name):
    return pytest.mark.parametrize(
        "folder", sorted(file.parent for file in STORED.glob(f"*/{name}")), ids=lambda f: f.name
    )


@holding("cnn.npz")
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_models(folder, name):
    model, stored = netvlad.load(folder / f"{name}.safetensors", "cpu", "float32"), np.load(folder / f"{name}.npz")
    assert model.embed([folder / image for image in stored["names"]]) == pytest.approx(stored["embeddings"], abs=1e-3)
    assert model.pack()[0]["fingerprint"] == model.fingerprint == stored["fingerprint"]


@holding("map")
def test_a_map(folder, photos):
    stored = netvlad.Map(shutil.copytree(folder / "map", "map"))
    best = stored.search(folder / "b.png", verify=True)[0][0]
    assert (best.name, best.position) == ("b.png", {"x": 3, "y": 4}) and best.inliers > 12
    assert stored.add([folder / "a.png", photos[0]]) == 1


@holding("classifier.safetensors")
def test_a_classifier(folder):
    classifier = netvlad.Classifier.load(folder / "classifier.safetensors")
    assert classifier.predict([folder / "a.png", folder / "b.png"]) == ["a", "b"]


@pytest.mark.parametrize("folder", ["1", "2"])
def test_a_checkpoint(folder):
    state = Checkpoint.load(STORED / folder / "checkpoint.pt")
    assert state.epochs == 1 and len(state.history) == 2 and "layer.centroids" in state.best_weights


def test_a_checkpoint_from_within_an_epoch(street):
    ok("train", *folders(street), *TINY, *RUN_3, "trainer.max_epochs=0", "output_dir=out")
    stored = Checkpoint.load(shutil.copy(STORED / "3/checkpoint.pt", "out"))
    assert stored.progress.steps == 4 and stored.progress.mined.shape[1] == 11 and stored.scaler["scale"] > 0
    assert "after 4 of its steps" in ok("train", "resume=out", "trainer.max_epochs=1").err
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps == 10


def test_a_map_with_a_repeated_frame_and_a_corrected_position():
    stored = netvlad.Map(STORED / "3/frames")
    found = [matches[0] for matches in stored.search([STORED / "2/a.png", STORED / "2/b.png"], rerank=2)]
    assert [(match.row, match.position) for match in found] == [(0, {"x": 5, "y": 6}), (2, None)]


def test_embeddings_with_a_record_of_their_files():
    stored = np.load(shutil.copy(STORED / "3/embeddings.npz", "e.npz"))
    model, images = STORED / "3/frames/model.safetensors", [STORED / "2" / name for name in stored["names"]]
    assert netvlad.load(model, "cpu", "float32").embed(images) == pytest.approx(stored["embeddings"], abs=1e-3)
    assert "other images" in refused("embed", model, images[0], "-o", "e.npz")


@holding("cnn.npz")
def test_embeddings_without_that_record_are_replaced_only_when_asked(folder):
    arguments = ["embed", folder / "cnn.safetensors", folder / "a.png", "-o", shutil.copy(folder / "cnn.npz", "e.npz")]
    assert "--overwrite" in refused(*arguments)
    ok(*arguments, "--overwrite")
