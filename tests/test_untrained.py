"""Models that need no training: centred VLAD, and the choice of one where the user gives none."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICES, refused

import netvlad
from netvlad import fitting, shrinking
from netvlad.features.local import ImageFeatures, LocalFeatures, cell_centres
from netvlad.images.find import images_in
from netvlad.retrieval.pairs import select_pairs

GRID = cell_centres(10, 10, torch.device("cpu"))
SMALL = {"weights": "random", "output_layer": "blocks.0", "device": "cpu"}


def fitted(images, words=8):
    return fitting.fit_centred_vlad([ImageFeatures(x, GRID[0]) for x in images], words)


def embed(layer, images):
    return layer.aggregate(LocalFeatures(images, GRID.expand(len(images), -1, -1).to(images.device)))


def equation(layer, image):
    """One image's descriptor, feature by feature."""
    x = F.normalize(image)
    y = F.normalize((x - x.mean(0)) @ layer.channel_whitening)
    sums = torch.zeros(2, len(layer.centroids), layer.projection.shape[2])
    for feature, (across, _) in zip(y, GRID[0], strict=True):
        word = (layer.centroids - feature).norm(dim=1).argmin()
        burst = sum((feature @ other) ** 2 for other in y)
        right = torch.sigmoid(8 * (across - 0.5))
        for side, share in enumerate([1 - right, right]):
            sums[side, word] += share / burst * (feature - layer.centroids[word]) @ layer.projection[word]
    rooted = sums / sums.norm(dim=2, keepdim=True).sqrt().clamp_min(1e-12)
    return F.normalize(rooted.flatten(), dim=0)


@pytest.mark.parametrize("device", DEVICES)
def test_centred_vlad_matches_a_loop_over_its_equation(device):
    images = torch.randn(6, 100, 80) * torch.linspace(0.2, 3, 80) + torch.randn(6, 1, 80)
    layer = fitted(images[:4])
    wanted = torch.stack([equation(layer, image) for image in images[4:]])
    torch.testing.assert_close(embed(layer.to(device), images[4:].to(device)).cpu(), wanted, atol=1e-4, rtol=0)


def test_padding_counts_for_nothing_and_an_image_with_no_features_is_zero():
    images = torch.randn(3, 100, 80) + 1
    layer = fitted(images)
    padded = layer.aggregate(LocalFeatures(F.pad(images[:1], (0, 0, 0, 7)), F.pad(GRID, (0, 0, 0, 7))))
    torch.testing.assert_close(padded, embed(layer, images[:1]))
    assert not embed(layer, torch.zeros(1, 100, 80)).any()


def test_words_from_three_photos_of_one_camera_find_places_through_another():
    """A camera shifts all features alike, and most of each image is three bursts that say nothing of the place."""
    places = torch.randn(60, 100, 80)

    def photograph():
        images = places + 0.3 * torch.randn_like(places)
        bursts = torch.randn(60, 3, 80).repeat_interleave(20, 1)
        images[:, :60] = bursts + 0.3 * torch.randn_like(bursts)
        return images + 2 * torch.randn(80)

    def recall(layer):
        best = (embed(layer, queries) @ embed(layer, database).T).argmax(1)
        return (best == torch.arange(60)).float().mean()

    database, queries = photograph(), photograph()
    assert recall(fitted(database[:3], 16)) > 0.9
    assert recall(netvlad.VLAD.fit(database[:3].flatten(0, 1), 16)) < 0.5


@pytest.fixture(scope="module")
def model(photos):
    return netvlad.fit("dinov2-vlad", photos[:3], **SMALL)


def test_a_model_from_three_photos_has_the_full_size_and_survives_its_file(model, photos):
    model.save("model")
    loaded = netvlad.load("model", "cpu")
    assert (loaded.method, loaded.dim, loaded.sizing.pixels) == ("vlad", 8192, 320 * 240)
    assert loaded.fingerprint == model.fingerprint
    np.testing.assert_allclose(loaded.embed(photos[3:5]), model.embed(photos[3:5]), atol=1e-6)


def test_shrinking_predicts_the_descriptors_of_the_cut_layer(model):
    images = torch.randn(40, 100, 80)
    small = netvlad.Model(model.sizing, model.features, fitted(images))
    whole = embed(small.aggregation, images)
    predicted, _ = shrinking._cut_words(small, whole, whole[:0], 128)
    torch.testing.assert_close(predicted, embed(small.aggregation, images), atol=1e-5, rtol=0)


def test_a_large_set_is_sampled_from_end_to_end(photos, monkeypatch):
    monkeypatch.setattr(fitting, "CENTRED_IMAGES", 4)
    monkeypatch.setattr(fitting, "SIZED_IMAGES", 10)
    many = [photos[0]] * 5000 + [photos[1]] * 5000
    with (
        mock.patch.object(fitting, "extract", wraps=fitting.extract) as extract,
        mock.patch.object(fitting, "header_size", wraps=fitting.header_size) as header_size,
    ):
        netvlad.fit("dinov2-vlad", many, pixels=112 * 84, **SMALL)
    assert extract.call_args.args[2] == [photos[0]] * 2 + [photos[1]] * 2
    assert header_size.call_count == 10


def test_the_chosen_model_is_named_and_is_what_fit_makes(photos, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("netvlad"), "propagate", True)
    with caplog.at_level(logging.INFO, "netvlad"):
        model = fitting.fit_for("pairs", photos[:3], "cpu")
    assert "netvlad fit sift-bow IMAGES" in caplog.text
    assert model.fingerprint == netvlad.fit("sift-bow", photos[:3], device="cpu").fingerprint


def test_offline_the_message_gives_the_ways_out_and_no_map_is_left(photos, tmp_path):
    with mock.patch("timm.create_model", side_effect=OSError("no network")):
        message = refused("index", *photos[:3], "-o", "map")
    assert "DINOv2's weights" in message and "--weights FILE" in message and "fit sift-bow" in message
    assert not (tmp_path / "map").exists()


def test_no_pair_joins_two_real_buildings(real_data):
    castle, church = (images_in(real_data / name) for name in ("sceaux_castle", "sacre_coeur"))
    images = [*castle, *church]
    found = select_pairs(fitting.fit_for("pairs", images, "cpu"), images, k=4)
    is_castle = found.rows < len(castle)
    assert (is_castle[:, 0] == is_castle[:, 1]).all() and found.components == [11, 10]
