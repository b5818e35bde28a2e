"""A map that was begun with no model fits its own, and fits it again as it grows."""

from unittest import mock

import numpy as np
import pytest
from conftest import ok
from test_map_upkeep import holdings, kill_at_each_step
from test_untrained import SMALL

import netvlad
from netvlad import InputError, fitting
from netvlad.retrieval import adder, own_model


@pytest.fixture(autouse=True)
def _small_dinov2(monkeypatch):
    def fit_for(job, images, device):
        return netvlad.fit("dinov2-vlad", images, pixels=112 * 84, **SMALL)

    monkeypatch.setattr(own_model, "fit_for", fit_for)


def index(images, *options):
    """The fingerprint of the map's model afterwards."""
    ok("index", *options, *images, "-o", "map", "--device", "cpu")
    return netvlad.Map("map").fingerprint


def test_words_are_refitted_from_old_and_new_images_once_the_map_doubles(photos):
    first = index(photos[:3])
    assert index(photos[:3]) == index(photos[3:5]) == first
    netvlad.Map("map").remove(next(iter(netvlad.Map("map"))).name)
    before, opened = list(netvlad.Map("map")), netvlad.Map("map")
    with mock.patch.object(fitting, "extract", wraps=fitting.extract) as extract:
        second = index(photos[5:])
    assert second != first and extract.call_args.args[2] == [*map(stored_photo, before), *photos[5:]]
    assert index(photos[1:]) == second == netvlad.load("map/model.safetensors").fingerprint

    stored = netvlad.Map("map", device="cpu")
    assert list(stored)[:4] == before and len(stored) == len(photos) - 1
    assert [matches[0].row for matches in stored.search(photos[1:])] == list(range(1, len(photos)))
    np.testing.assert_allclose(stored.vector(1), stored.model.embed(stored.photo(1))[0], atol=2e-3)
    with pytest.raises(InputError, match="Open it again"):
        opened.search(photos[0])


def stored_photo(image):
    return netvlad.Map("map").photo(image.row)


@pytest.mark.parametrize("reason", ["the user's model", "no photos", "too large"])
def test_other_maps_keep_their_words(photos, monkeypatch, reason):
    own_model.fit_for("map", photos[:3], "cpu").save("model.safetensors")
    monkeypatch.setattr(own_model, "MAX_REFITTED", 2 if reason == "too large" else 3)
    options = {"the user's model": ["model.safetensors"], "no photos": ["--no-photos"]}.get(reason, [])
    assert index(photos[:3], *options) == index(photos[3:])
    assert len(netvlad.Map("map")) == len(photos)


def test_a_kill_at_any_step_of_refitting_loses_nothing(photos, monkeypatch):
    def refit(stored):
        own_model.fit_own_model(stored.store.folder, photos[3:9], "cpu")

    first, before, fingerprints = index(photos[:3]), holdings("map"), set()
    for folder in kill_at_each_step(monkeypatch, "map", refit):
        assert holdings(folder) == before
        fingerprints.add(netvlad.Map(folder).fingerprint)
        refit(netvlad.Map(folder))
        assert netvlad.Map(folder).add(photos[3]) == 1 and not list(folder.glob(".model*"))
        assert netvlad.load(folder / "model.safetensors").fingerprint == netvlad.Map(folder).fingerprint != first
    assert len(fingerprints) == 2


def test_a_writer_that_is_overtaken_by_a_refit_goes_on_with_the_new_words(photos):
    def overtaken(*arguments):
        own_model.fit_own_model("map", photos[4:], "cpu")
        return describe(*arguments)

    first, describe = index(photos[:3]), adder.describe
    with mock.patch.object(adder, "describe", overtaken):
        assert index(photos[3:4]) != first
    best = netvlad.Map("map", device="cpu").search(photos[3])[0][0]
    assert best.row == 3 and best.score > 0.99


def test_an_image_that_arrives_during_a_refit_is_kept(photos):
    def overtaken(*arguments):
        netvlad.Map("map").add(photos[3])
        return fitting.centred_vlad_model(*arguments)

    index(photos[:3])
    with mock.patch.object(own_model, "centred_vlad_model", overtaken):
        own_model.fit_own_model("map", photos[4:], "cpu")
    assert [row for _, row in holdings("map")] == [0, 1, 2, 3]
