"""Small descriptors: the projection of each word, and a whitening of low rank."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICES
from test_aggregation import clustered, pool

import netvlad
from netvlad import VLAD, InputError, NetVLAD, fitting, whitening
from netvlad.features.local import LocalFeatures
from netvlad.images.sizing import Sizing
from netvlad.whitening import Whitening


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [24, 19, 3])
def test_projecting_the_sums_is_summing_projected_residuals(size, device):
    layer = NetVLAD(4, 6, sides=True, output_dim=size).to(device)
    layer.initialise(clustered(200, 6).to(device))
    x, positions = torch.randn(2, 10, 6).to(device).requires_grad_(), torch.rand(2, 10, 2).to(device)
    u, right = F.normalize(x, dim=2), (8 * (positions[..., 0] - 0.5)).sigmoid()
    shares = (u @ layer.weight.T + layer.bias).softmax(2)
    sums = [
        ((side * shares[..., k])[..., None] * ((u - layer.centroids[k]) @ layer.projection[k])).sum(1)
        for side in (1 - right, right)
        for k in range(4)
    ]
    plain = F.normalize(torch.cat([F.normalize(part) for part in sums], 1)[:, :size])
    ours, probe = layer(LocalFeatures(x, positions)), torch.randn(2, size).to(device)
    assert ours.shape == (2, size)
    torch.testing.assert_close(ours.cpu(), plain.cpu())
    trained = [x, *(parameter for group in layer.parameter_groups() for parameter in group.parameters)]
    assert len(trained) == 1 + len(list(layer.parameters()))
    gradients = []
    for y in (ours, plain):
        (y * probe).sum().backward()
        gradients.append([tensor.grad.cpu() for tensor in trained])
        for tensor in trained:
            tensor.grad = None
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_each_word_keeps_the_directions_in_which_its_own_descriptors_vary():
    """Four words vary in two channels each, so no projection to two channels could serve them all."""
    x = torch.cat([torch.eye(4).repeat(500, 1), 0.1 * torch.randn(2000, 8)], 1)
    x[:, 4:] *= torch.eye(4).repeat_interleave(2, 1).repeat(500, 1)
    whole, small = (pool(VLAD.fit(x, 4, seed=1, output_dim=size), x.view(100, 20, 12)) for size in (None, 8))
    assert (whole @ whole.T - small @ small.T).abs().mean() < 0.03


def test_the_full_size_needs_no_projection_and_more_is_refused():
    assert NetVLAD(4, 6, output_dim=24).config == NetVLAD(4, 6).config
    with pytest.raises(InputError, match="at most 24 dimensions"):
        NetVLAD(4, 6, output_dim=25)


def test_a_whitening_of_low_rank_stays_small_on_a_large_set_and_evens_out_how_views_differ(monkeypatch):
    monkeypatch.setattr(whitening, "MAX_SAMPLES", 400)
    places, weather = torch.randn(200, 300), torch.randn(5, 300)
    first, second, third = (F.normalize(places + torch.randn(200, 5) @ weather) for _ in range(3))
    layer = Whitening.fit(torch.cat([first, second]), None, 0.3, torch.eye(400, dtype=torch.bool).roll(200, 1), rank=8)
    assert layer.directions.shape == (8, 300) and layer.output_dim == 300
    assert whitening.footprint(400, 300, None, 8)[1:] == (layer.directions.nbytes, 300)
    before, after = ((f(third) @ f(first).T).argmax(1) == torch.arange(200) for f in (torch.clone, layer))
    assert before.float().mean() < 0.5 and after.all()


@pytest.mark.parametrize("device", DEVICES)
def test_whitening_the_words_damps_the_channel_in_which_views_differ(device):
    layer, places = NetVLAD(2, 6, sides=True, output_dim=16).to(device), torch.randn(100, 4, 6)
    views = [places + 3 * torch.randn(100, 4, 1) * torch.eye(6)[0] for _ in range(2)]
    features = LocalFeatures(torch.cat(views).to(device), torch.rand(100, 4, 2).repeat(2, 1, 1).to(device))
    before = layer(features).detach().cpu()
    promised = whitening.whiten_words(layer, before, torch.eye(200, dtype=torch.bool).roll(100, 1))[:].cpu()
    after = layer(features).detach().cpu()
    torch.testing.assert_close(promised, after, atol=1e-4, rtol=0)
    assert (after[:100] * after[100:]).sum(1).mean() > (before[:100] * before[100:]).sum(1).mean() + 0.05


def test_a_fitted_vlad_takes_a_size(photos, revisits, monkeypatch):
    monkeypatch.setattr(fitting, "MIN_WHITENED", 10)
    features, sizing, cpu = fitting.create_features("sift"), Sizing(256 * 192), torch.device("cpu")
    sample = fitting.extract(features, sizing, photos, cpu)
    fitting.fit_on_features("vlad", features, sizing, sample, cpu, dim=1000).save("model")
    model = netvlad.load("model", "cpu")
    scores = model.embed(revisits) @ model.embed(photos).T
    assert model.dim == 1000 and (scores.argmax(1) == np.arange(len(photos))).mean() > 0.5
