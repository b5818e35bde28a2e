import math
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from netvlad import VLAD, BagOfWords, InputError, NetVLAD
from netvlad.features.local import LocalFeatures
from netvlad.vocabulary import Vocabulary
from netvlad.whitening import Whitening


def clustered(count, dim, centres=8, spread=0.3):
    return F.normalize(torch.randn(centres, dim)[torch.arange(count) % centres] + spread * torch.randn(count, dim))


def pool(layer, x):
    return layer.aggregate(LocalFeatures(x, torch.zeros(*x.shape[:2], 2)))


def equation(feature_map, weight, bias, centroids, sides):
    vectors, width = [], feature_map.shape[3]
    for image in feature_map:
        rows = []
        for side, (k, centroid) in product([-1, 1] if sides else [0], enumerate(centroids)):
            total = 0
            for cell, x in enumerate(image.flatten(1).T):
                x, share = x / x.norm(), 1 / (1 + math.exp(-8 * side * ((cell % width + 0.5) / width - 0.5)))
                total = total + share * (weight @ x + bias).softmax(0)[k] * (x - centroid)
            rows.append(total / total.norm())
        vectors.append(torch.cat(rows) / torch.cat(rows).norm())
    return torch.stack(vectors)


@pytest.mark.parametrize("sides", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_values_and_gradients_match_a_loop_over_the_equation(dtype, tolerance, sides):
    layer = NetVLAD(4, 6, sides=sides, init="distance", init_ratio=5).to(dtype)
    layer.initialise(clustered(200, 6))
    x, probe = torch.randn(2, 6, 3, 4, dtype=dtype, requires_grad=True), torch.randn(2, layer.output_dim).double()
    ours = [x, layer.weight, layer.bias, layer.centroids]
    plain = [tensor.detach().double().requires_grad_() for tensor in ours]
    got, wanted = layer(x).double(), equation(*plain, sides)
    assert (got - wanted).abs().max() < tolerance
    gradients = zip(
        torch.autograd.grad((got * probe).sum(), ours), torch.autograd.grad((wanted * probe).sum(), plain), strict=True
    )
    for a, b in gradients:
        assert (a - b).abs().max() < tolerance


def test_netvlad_becomes_hard_vlad_as_alpha_grows():
    sample = clustered(800, 16, spread=1)
    hard, soft = VLAD.fit(sample, 8), NetVLAD(8, 16, init="distance", init_ratio=2)
    x = sample.view(2, 20, 20, 16).permute(0, 3, 1, 2)
    gaps = []
    soft.initialise(sample)
    for _ in range(4):
        soft.weight.data *= 20
        soft.bias.data *= 20
        gaps.append(float((soft(x) - hard(x)).detach().norm(dim=1).max()))
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[-1] < 1e-4 and gaps[0] > 0.1


def test_hard_vlad_sums_residuals_to_the_nearest_word():
    x = clustered(100, 5)
    layer = VLAD.fit(x, 3)
    nearest = torch.cdist(x, layer.centroids).argmin(1)
    rows = torch.stack([(x[:40][nearest[:40] == k] - layer.centroids[k]).sum(0) for k in range(3)])
    torch.testing.assert_close(pool(layer, x[None, :40]), F.normalize(F.normalize(rows).view(1, -1)))


@pytest.mark.parametrize("form", ["cosine", "distance"])
def test_alpha_comes_from_each_descriptors_two_best_centres(form):
    x, layer = clustered(500, 12), NetVLAD(8, 12, init=form)
    layer.initialise(x)
    centres = layer.centroids.detach()
    closeness = x @ F.normalize(centres).T if form == "cosine" else -(torch.cdist(x, centres) ** 2)
    best = closeness.sort(1).values
    alpha = math.log(100) / (best[:, -1] - best[:, -2]).mean()
    weight = alpha * F.normalize(centres) if form == "cosine" else 2 * alpha * centres
    bias = torch.zeros(8) if form == "cosine" else -alpha * centres.square().sum(1)
    torch.testing.assert_close((layer.weight, layer.bias), (weight, bias), rtol=1e-3, atol=1e-4)


def test_no_tensor_is_larger_than_the_input():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(2, 64, 10, 10, requires_grad=True)
    with Watch():
        NetVLAD(32, 64)(x).sum().backward()
    assert max(sizes) == x.numel()


def test_autocast_and_padding_change_nothing():
    layer, x = NetVLAD(4, 8), torch.randn(1, 10, 8)
    with torch.autocast("cpu", torch.bfloat16):
        padded = pool(layer, F.pad(x, (0, 0, 0, 5)))
    torch.testing.assert_close(padded, pool(layer, x))


def test_a_bag_counts_nearest_words_and_signs_their_residuals():
    x = clustered(300, 64, spread=1)
    layer = BagOfWords.fit(x, 20, signatures=True)
    bag, words = layer.bag(x[:50]), layer.vocabulary.words
    nearest = torch.cdist(x[:50], words).argmin(1)
    assert [bag.words.tolist(), bag.counts.tolist()] == [part.tolist() for part in nearest.unique(return_counts=True)]
    residuals = torch.stack([(x[:50][nearest == word] - words[word]).sum(0) for word in bag.words.tolist()])
    bits = np.unpackbits(bag.signatures.view(np.uint8)).reshape(-1, 64)
    assert (bits == (residuals @ layer.projection > 1e-6).numpy()).mean() > 0.999


def test_a_tree_has_the_size_asked_for_and_finds_the_nearest_word():
    x = clustered(20_000, 16, centres=300, spread=0.4)
    tree = Vocabulary.fit(x, 3000)
    assert len(tree.sizes) == 2 and abs(tree.sizes[-1] - 3000) < 30
    assert (tree.assign(x[:1000])[:, 0] == torch.cdist(x[:1000], tree.words).argmin(1)).float().mean() > 0.95


@pytest.mark.parametrize(("words", "message"), [(50, "too few"), (5000, "too few"), (2_000_000, "1 to 1,000,000")])
def test_impossible_vocabularies_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        Vocabulary.fit(clustered(20, 4), words)


@pytest.mark.parametrize("count", [30, 300])
def test_full_whitening_matches_plain_pca(count):
    x = F.normalize(torch.randn(count, 50) * torch.linspace(0.2, 3, 50))
    centred = (x - x.mean(0)).double().numpy()
    _, singular, directions = np.linalg.svd(centred, full_matrices=False)
    plain = F.normalize(torch.tensor(centred @ directions[:10].T / singular[:10])).float()
    ours = Whitening.fit(x, dim=10, shrinkage=0)(x)
    torch.testing.assert_close(ours @ ours.T, plain @ plain.T, atol=2e-3, rtol=0)


@pytest.mark.parametrize("labelled", [True, False])
def test_whitening_damps_how_views_differ_and_spares_the_places_it_was_fitted_on(labelled):
    places, weather = torch.randn(80, 2000), torch.randn(5, 2000)

    def visit():
        return F.normalize(places + 0.3 * torch.randn(80, 5) @ weather + 0.7 * torch.randn(80, 2000))

    database, earlier, queries = visit(), visit(), visit()
    same_place = torch.eye(80, dtype=torch.bool).roll(40, 1) if labelled else None
    whitening = Whitening.fit(torch.cat([database[:40], earlier[:40]]), shrinkage=0.3, same_place=same_place)
    before, after = (queries @ database.T, whitening(queries) @ whitening(database).T)
    assert after.diagonal()[:40].mean() > 0.8 * after.diagonal()[40:].mean()
    assert after.triu(1).std() < 0.5 * before.triu(1).std()


def test_whitening_of_a_small_set_keeps_what_the_set_does_not_span():
    seen = F.pad(F.normalize(torch.randn(20, 30)), (0, 30))
    unseen = F.pad(torch.eye(30), (30, 0))
    whitened = Whitening.fit(seen)(unseen)
    assert whitened.shape == (30, 60)
    assert (whitened @ whitened.T - torch.eye(30)).abs().max() < 0.2


@pytest.mark.parametrize("dim", [None, 8])
def test_whitening_of_identical_images_changes_nothing(dim):
    x = F.normalize(torch.ones(3, 16))
    torch.testing.assert_close(Whitening.fit(x, dim)(x), x)
