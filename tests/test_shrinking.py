"""Descriptors of a chosen size: `netvlad shrink`, and `descriptor_dim` in training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from conftest import DEVICES, TINY, fingerprint, folders, ok, refused

import netvlad
from netvlad import shrinking
from netvlad.model import Calibration
from netvlad.training import job
from netvlad.whitening import Whitening

UNTRAINED = [*TINY, "trainer.max_epochs=0", "output_dir=out"]


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    monkeypatch.setattr(shrinking, "SAMPLES", 300)


def similarities(model, images):
    vectors = model.embed(images)
    return (vectors @ vectors.T)[np.triu_indices(len(images), 1)]


class Extremes(netvlad.Aggregator):
    def __init__(self, dim):
        super().__init__()
        self.output_dim = 2 * dim

    def forward(self, features):
        return torch.cat([features.descriptors.amax(1), features.descriptors.amin(1)], 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pca_values", "width"), [(2**23, 2048), (1000 * 500, 1000), (1000, 500)])
def test_few_images_give_more_dimensions_than_they_span(
    model_files, photos, revisits, monkeypatch, pca_values, width, device
):
    """By a PCA, by cutting the words before a PCA, and by cutting them alone."""
    monkeypatch.setattr(shrinking, "PCA_VALUES", pca_values)
    model = netvlad.load(model_files["netvlad"], device)
    before = model.fingerprint
    netvlad.shrink(model, photos[:6], 500).save("small")
    small = netvlad.load("small", device)
    assert small.embed(photos[0]).shape == (1, 500) and small.aggregation.output_dim == width
    assert np.corrcoef(similarities(model, revisits), similarities(small, revisits))[0, 1] > 0.8
    assert model.fingerprint == before != small.fingerprint
    again = netvlad.shrink(small, photos[:2], 77)
    assert np.linalg.norm(again.embed(revisits[:2]), axis=1) == pytest.approx(1) and again.dim == 77


@pytest.mark.parametrize("kind", ["sift-vlad", "resnet18-vlad", "gem", "own", "0.2.0"])
def test_every_dense_model_shrinks(model_files, photos, kind, monkeypatch):
    monkeypatch.setattr(shrinking, "WIDEST_PCA", 1024)
    stored = Path(__file__).parent / "stored/2/cnn.safetensors"
    model = netvlad.load(stored if kind == "0.2.0" else model_files.get(kind, model_files["netvlad"]), "cpu")
    if kind in ("gem", "own"):
        aggregator = (netvlad.GeM if kind == "gem" else Extremes)(model.features.dim)
        model = netvlad.Model(model.sizing, model.features, aggregator)
    dim = min(model.dim - 1, 37)
    netvlad.shrink(model, photos[:3], dim).save("small")
    vectors = netvlad.load("small", "cpu").embed(photos[:5])
    assert vectors.shape == (5, dim) and np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert (vectors @ vectors.T).argmax(1).tolist() == list(range(5))


def test_the_pca_is_plain_pca_of_whitened_descriptors():
    x = F.normalize(torch.randn(400, 40) * torch.tensor([9.0] * 12 + [1.0] * 28))
    whitening = Whitening.fit(x, rank=2)
    plain = F.normalize(whitening(x) @ torch.linalg.svd(whitening(x), full_matrices=False).Vh[:12].T)
    ours = shrinking.fit_pca(whitening, x, x[:0], 12)(x)
    torch.testing.assert_close(ours @ ours.T, plain @ plain.T, atol=0.02, rtol=0)


def test_a_whitening_carried_into_a_smaller_space_undoes_the_projected_covariance():
    directions, basis = torch.linalg.qr(torch.randn(30, 4)).Q.T, torch.linalg.qr(torch.randn(30, 10)).Q
    scales = torch.tensor([0.1, 0.2, 0.5, 0.9])
    covariance = basis.T @ (torch.eye(30) + directions.T * (scales**-2 - 1) @ directions) @ basis
    layer = shrinking._projected_whitening(torch.zeros(10), directions @ basis, scales)
    matrix = torch.eye(10) + layer.directions.T * (layer.scales - 1) @ layer.directions
    torch.testing.assert_close(matrix @ covariance @ matrix, torch.eye(10), atol=1e-4, rtol=0)


def test_the_command_drops_the_calibration_and_refuses_what_it_cannot_do(model_files, photos):
    model = netvlad.load(model_files["netvlad"], "cpu")
    model.notes.calibration = Calibration(1, -1, 0.8)
    model.save("model")
    assert "netvlad calibrate" in ok("shrink", "model", *photos[:2], "--dim", 50, "-o", "small").out
    small = netvlad.load("small", "cpu")
    assert (small.dim, small.notes.calibration) == (50, None) and len(small.notes.trained_on) > 0
    assert "--overwrite" in refused("shrink", "model", photos[0], "-o", "small")
    assert "is an input" in refused("shrink", "model", photos[0], "-o", "model", "--overwrite")
    assert "1 to 49" in refused("shrink", "small", photos[0], "--dim", 50, "-o", "other")
    assert "fewer words" in refused("shrink", model_files["sift-bow"], photos[0], "-o", "other")


@pytest.mark.parametrize(
    ("options", "width", "dim"),
    [
        (["descriptor_dim=75", "recipe.max_dim=200"], 200, 75),
        (["descriptor_dim=150", "recipe.max_dim=100"], 150, 150),
        (["descriptor_dim=50", "aggregator=gem"], 50, 50),
        (["descriptor_dim=20", "recipe=paper"], 1024, 20),
    ],
)
def test_training_gives_exactly_the_size(street, options, width, dim):
    tiny = [option for option in UNTRAINED if "aggregator=gem" not in options or "clusters" not in option]
    ok("train", *folders(street), *tiny, *options)
    model = netvlad.load("out/model.safetensors", "cpu")
    assert (model.aggregation.output_dim, model.dim) == (width, dim)


def test_sizes_out_of_reach_are_refused(street):
    assert "2,048 dimensions" in refused("train", *folders(street), *UNTRAINED, "descriptor_dim=2049")
    assert "disagree" in refused("train", *folders(street), *UNTRAINED, "descriptor_dim=20", "whitening.dim=10")


@pytest.mark.parametrize(("widest", "projects"), [(8192, False), (999, True)])
def test_a_large_set_projects_only_a_wide_descriptor(street, monkeypatch, widest, projects):
    monkeypatch.setattr(job, "MAX_SAMPLES", 80)
    monkeypatch.setattr(netvlad.whitening, "MAX_SAMPLES", 80)
    monkeypatch.setattr(job, "WIDEST_KEPT", widest)
    ok("train", *folders(street), *UNTRAINED, "recipe.max_dim=1000")
    assert netvlad.load("out/model.safetensors", "cpu").whitening.project == projects


def test_a_run_from_before_these_options_resumes_in_its_own_shape(street):
    ok("train", *folders(street), *UNTRAINED, "recipe.clusters=40", "recipe.max_dim=null", "whitening.rank=null")
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    del config["descriptor_dim"], config["recipe"]["max_dim"], config["whitening"]["rank"]
    shutil.copytree("out", "old")
    Path("old/config.yaml").write_text(yaml.safe_dump(config))
    ok("train", "resume=old")
    assert fingerprint("old") == fingerprint("out") and netvlad.load("old/model.safetensors", "cpu").dim == 10_240
