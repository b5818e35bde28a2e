"""Stored things are what they claim to be, or they do not open."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import ok, refused
from test_stored import STORED

import netvlad
from netvlad.training.checkpoint import Checkpoint


def damaged(source, share, target="damaged"):
    """A copy with some bytes inverted, that far into the file."""
    content = bytearray(Path(source).read_bytes())
    start = int(share * len(content))
    content[start : start + 200] = bytes(255 - byte for byte in content[start : start + 200])
    Path(target).write_bytes(content)
    return Path(target)


@pytest.mark.parametrize("share", [0.0005, 0.1, 0.3, 0.5, 0.7, 0.99])
def test_models_and_checkpoints(trained, share):
    with pytest.raises(netvlad.InputError, match="damaged"):
        netvlad.load(damaged(trained / "model.safetensors", share))
    with pytest.raises(netvlad.InputError, match="damaged"):
        Checkpoint.load(damaged(trained / "checkpoint.pt", share))


def test_a_changed_header(trained):
    content = (trained / "model.safetensors").read_bytes()
    Path("model").write_bytes(content.replace(b": 6912", b": 6913", 1))
    with pytest.raises(netvlad.InputError, match="header has changed"):
        netvlad.load("model")


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_model_from_before_checksums_is_held_to_its_fingerprint(version):
    with pytest.raises(netvlad.InputError, match="weights have changed"):
        netvlad.load(damaged(STORED / version / "transformer.safetensors", 0.6))


def test_a_maps_photo(model_files, photos):
    ok("index", model_files["netvlad"], photos[0], "-o", "map")
    segment = Path("map/segments/000000.safetensors")
    damaged(shutil.copy(segment, "whole"), 0.9, segment)
    assert "photos of" in refused("search", "map", photos[0], "--verify")


def step(model):
    with torch.no_grad():
        model.aggregation.centroids[3, 5] += 1


def through_data(model):
    model.aggregation.centroids.data.mul_(2)


@pytest.mark.parametrize("change", [step, through_data])
def test_a_map_notices_that_its_model_has_changed(model_files, photos, change):
    model = netvlad.load(model_files["netvlad"])
    stored, before = netvlad.Map("map", model), model.fingerprint
    stored.add(photos[0])
    change(model)
    assert model.fingerprint != before
    for use in (lambda: stored.add(photos[1]), lambda: stored.search(photos[1]), lambda: netvlad.Map("map", model)):
        with pytest.raises(netvlad.InputError, match=r"has changed|another model"):
            use()
