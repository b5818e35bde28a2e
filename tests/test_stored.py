"""Files that each format version wrote must open whole, and give what they gave. Never write them anew."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, folders, ok, refused

import netvlad
from netvlad.retrieval import codes
from netvlad.retrieval.local_records import encode_with_records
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


def test_a_model_with_a_projection():
    model, stored = (
        netvlad.load(STORED / "4/projected.safetensors", "cpu", "float32"),
        np.load(STORED / "4/projected.npz"),
    )
    assert model.embed([STORED / "2" / name for name in stored["names"]]) == pytest.approx(
        stored["embeddings"], abs=1e-3
    )
    assert model.fingerprint == stored["fingerprint"] and model.aggregation.projection is not None


@holding("map")
def test_a_map(folder, photos):
    stored = netvlad.Map(shutil.copytree(folder / "map", "map"))
    best = stored.search(folder / "b.png", verify=True)[0][0]
    assert (best.name, best.position) == ("b.png", {"x": 3, "y": 4}) and best.inliers > 12
    assert stored.add([folder / "a.png", photos[0]]) == 1


@holding("classifier.safetensors")
def test_a_classifier(folder):
    classifier = netvlad.Classifier.load(folder / "classifier.safetensors")
    assert classifier.predict([STORED / "2/a.png", STORED / "2/b.png"]) == ["a", "b"]


@pytest.mark.parametrize("folder", ["1", "2"])
def test_a_checkpoint(folder):
    state = Checkpoint.load(STORED / folder / "checkpoint.pt")
    assert state.epochs == 1 and len(state.history) == 2 and "layer.centroids" in state.best_weights


@holding("run")
def test_a_run_resumes(folder, street):
    """That in 2 had finished one epoch. That in 4 was stopped within one, with descriptors in its memory."""
    config = shutil.copytree(folder / "run", Path("out")) / "config.yaml"
    config.write_text(config.read_text().replace("STREET", str(street)))
    earlier = Checkpoint.load(Path("out/checkpoint.pt"))
    ok("train", "resume=out", "trainer.max_epochs=2")
    later = Checkpoint.load(Path("out/checkpoint.pt"))
    assert later.history[: len(earlier.history)] == earlier.history and later.steps == 20 > earlier.steps > 0
    assert netvlad.load("out/model.safetensors").dim == {"2": 256, "4": 64}[folder.name]


def test_a_checkpoint_from_within_an_epoch(street):
    ok("train", *folders(street), *TINY, *RUN_3, "trainer.max_epochs=0", "output_dir=out")
    stored = Checkpoint.load(shutil.copy(STORED / "3/checkpoint.pt", "out"))
    assert stored.progress.steps == 4 and stored.progress.mined.shape[1] == 11 and stored.scaler["scale"] > 0
    assert "after 4 of its steps" in ok("train", "resume=out", "trainer.max_epochs=1").err
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps == 10


@holding("frames")
def test_a_map_with_a_repeated_frame_and_a_corrected_position(folder, photos):
    shutil.copytree(folder / "frames", "map")
    before, stored = sorted(Path("map").rglob("*")), netvlad.Map("map")
    for step in range(3):
        found = [matches[0] for matches in stored.search([STORED / "2/a.png", STORED / "2/b.png"], rerank=2)]
        assert [(match.row, match.position) for match in found] == [(0, {"x": 5, "y": 6}), (2, None)]
        if step == 0:
            assert sorted(Path("map").rglob("*")) == before  # so a map on a read-only disk can be searched
            assert stored.add(photos[0], names=["new"]) == 1
        elif step == 1:
            assert netvlad.Map("map").remove("new") == 1


def test_the_codes_that_a_map_stored_are_made_again():
    for segment in netvlad.Map(STORED / "4/frames").catalogue.segments:
        made = codes.encode(segment.file["vectors"], segment.file["centre"])
        assert np.unpackbits(made.bits ^ segment.file["bits"]).mean() < 0.001


def test_a_map_with_local_codes_and_a_calibration():
    stored, image = netvlad.Map(STORED / "4/coded"), STORED / "2/b.png"
    model = stored.model.place("cpu", "float32")
    kept, made = stored.catalogue.segments[0].item("keypoints", 1), encode_with_records(model, [str(image)])[1][0]
    assert np.unpackbits(np.frombuffer(kept, np.uint8) ^ np.frombuffer(made, np.uint8)).mean() < 0.01
    best, other = stored.search(image, rerank=2)[0]  # it has no photos to find the features in
    assert best.name == "b" and best.inliers > other.inliers
    assert model.notes.calibration == (0.9, -0.5, 0.8) and stored.threshold == 0.8


def test_a_map_that_was_compressed(photos):
    stored = netvlad.Map(shutil.copytree(STORED / "1/compressed", "map"))
    assert stored.search(STORED / "1/b.png", k=1)[0][0].name == "b.png"
    assert stored.add(photos[0], names=["new"]) == stored.remove("a.png") == 1 and len(stored) == 48
    old, new = (matches[0] for matches in netvlad.Map("map").search([STORED / "1/b.png", photos[0]], k=1))
    assert (old.name, old.position, old.known, new.name) == ("b.png", {"x": 3, "y": 4}, old.confidence >= 0.75, "new")
    assert 0 <= old.confidence < 1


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
