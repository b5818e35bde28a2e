"""One contract for every kind of model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import netvlad
from netvlad.devices import prefetched
from netvlad.features.sift import Sift
from netvlad.images import batches
from netvlad.images.sizing import Sizing
from netvlad.model import Calibration

KINDS = ["netvlad", "sift-bow", "sift-vlad", "dense-sift-bow", "resnet18-vlad", "resnet18-bow"]


def dense(model, images):
    embedded = model.embed(images)
    return embedded.toarray() if model.is_sparse else embedded


@pytest.fixture(params=KINDS)
def model(request, model_files):
    return netvlad.load(model_files[request.param], "cpu", "float32")


def test_rows_are_unit_and_the_same_alone_or_among_other_shapes(model, photos):
    image = Image.open(photos[2])
    images = [photos[0], image.rotate(90, expand=True), Path(photos[1]), image.resize((500, 120)), photos[3]]
    together = dense(model, images)
    assert together.shape == (5, model.dim) and together.dtype == np.float32
    assert np.linalg.norm(together, axis=1) == pytest.approx(1, abs=1e-5)
    assert together == pytest.approx(np.concatenate([dense(model, one) for one in images]), abs=1e-4)


def test_the_threads_that_feed_a_gpu_keep_the_order(model_files, photos, monkeypatch):
    model = netvlad.load(model_files["netvlad"], "cpu", "float32")
    rows, wanted = np.random.default_rng(0).integers(len(photos), size=200), model.embed(photos)
    monkeypatch.setattr(batches, "MAX_GPU_BATCH", 4)  # many windows
    for module in (batches, netvlad.model):
        monkeypatch.setattr(module, "prefetched", lambda device, *work: prefetched(torch.device("cuda"), *work))
    assert model.embed([photos[row] for row in rows]) == pytest.approx(wanted[rows], abs=1e-4)


def test_saving_keeps_embeddings_and_fingerprint(model, photos):
    model.notes.calibration = Calibration(0.9, -0.2, 0.5)
    model.save("again.safetensors")
    again = netvlad.load("again.safetensors", "cpu", "float32")
    assert (again.fingerprint, again.notes.calibration) == (model.fingerprint, (0.9, -0.2, 0.5))
    assert np.array_equal(dense(again, photos[:2]), dense(model, photos[:2]))


def test_blank_tiny_and_no_images(model):
    assert np.isfinite(dense(model, [Image.new("RGB", (200, 200)), Image.new("L", (1, 1))])).all()
    assert model.embed([]).shape == (0, model.dim)


def test_half_precision_is_close_to_float32(model_files, photos):
    half, full = (netvlad.load(model_files["netvlad"], "cpu", precision) for precision in ("bfloat16", "float32"))
    assert (half.embed(photos[:4]) * full.embed(photos[:4])).sum(1).min() > 0.99


def test_the_fingerprint_follows_the_weights(model_files):
    model = netvlad.load(model_files["netvlad"], "cpu")
    stored = model.fingerprint
    model.features.train_from("all")
    assert model.pack()[0]["fingerprint"] == model.fingerprint == stored
    model.aggregation.centroids.data[0, 0] += 1
    assert model.pack()[0]["fingerprint"] == model.fingerprint != stored


def test_an_unfitted_model_says_so(photos):
    with pytest.raises(netvlad.InputError, match="Fit it first"):
        netvlad.Model(Sizing(10**4), Sift(), netvlad.VLAD(4, 128)).embed(photos[0])


def test_bad_model_files_get_a_message(model_files):
    source = model_files["netvlad"]
    Path("cut").write_bytes(source.read_bytes()[:-100])
    arrays, metadata = load_file(source), safe_open(source, "numpy").metadata()
    save_file(arrays, "foreign")
    save_file(arrays, "newer", metadata | {"version": "99"})
    header = json.loads(metadata["header"]) | {"features": {"kind": "os.system", "args": {}}}
    save_file(arrays, "odd", metadata | {"header": json.dumps(header)})
    messages = {"cut": "cut off", "foreign": "not a netvlad", "newer": "Upgrade", "odd": "damaged", "gone": "no model"}
    for name, message in messages.items():
        with pytest.raises(netvlad.InputError, match=message):
            netvlad.load(name)


@pytest.mark.parametrize(("kind", "unused"), [("netvlad", "faiss scipy"), ("sift-bow", "")])
def test_embedding_imports_nothing_heavy(model_files, photos, kind, unused):
    script = "import sys, netvlad; netvlad.load(sys.argv[1]).embed(sys.argv[2]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, model_files[kind], photos[0]], text=True).split()
    heavy = {"pytorch_lightning", "hydra", "wandb", "timm", "torchvision", "sklearn", "matplotlib", *unused.split()}
    assert not heavy & set(loaded)
