import numpy as np
import pytest
import torch

import netvlad
from netvlad.features.local import ImageFeatures, LocalFeatures, grid_positions
from netvlad.retrieval import matching
from netvlad.retrieval.local_codes import pack, unpack
from netvlad.retrieval.matching import find_nn, mutual_check
from netvlad.retrieval.rerank import Reranker
from netvlad.retrieval.verify import Verifier


@pytest.mark.parametrize("ratio", [None, 0.8])
@pytest.mark.parametrize("count", [40, 7, 60])
def test_matches_are_those_of_a_loop(ratio, count, monkeypatch):
    monkeypatch.setattr(matching, "DISTANCES_AT_ONCE", 200)
    random = np.random.default_rng(0)
    bits = random.random((60, 256)) < 0.5
    first, second = bits[:40], (bits ^ (random.random((60, 256)) < random.uniform(0.2, 0.5, (60, 1))))[:count]
    distances, expected = (first[:, None] != second).sum(2), []
    for row, nearest in enumerate(distances.argmin(1)):
        best, next_best = np.sort(distances[row])[:2]
        if distances[:, nearest].argmin() == row and (not ratio or best < ratio * next_best):
            expected.append((row, nearest))
    codes, others = np.packbits(first, 1), np.packbits(second, 1)
    matches = find_nn(codes, others, ratio)
    assert len(expected) > 1
    assert [(row, matches[row]) for row in np.flatnonzero(mutual_check(matches, codes, others))] == expected


def test_repeated_features_match_once():
    others = np.random.default_rng(0).integers(0, 256, (6, 32), np.uint8)
    codes = np.tile(others, (3, 1))
    assert mutual_check(find_nn(codes, others), codes, others).sum() == 6


def test_verifying_keeps_the_matches_that_fit_one_homography():
    random, verifier = np.random.default_rng(0), Verifier(torch.device("cpu"), None)
    descriptors, positions = random.random((100, 128), np.float32), random.random((100, 2), np.float32)
    moved = 0.7 * (1 - positions) + 0.1  # upside down, and farther away
    moved[60:] += random.choice([-1, 1], (40, 2)) * random.uniform(0.1, 0.3, (40, 2))

    def image(descriptors, positions):
        return verifier.prepare(ImageFeatures(torch.from_numpy(descriptors), torch.from_numpy(positions)))

    same_scene = image(descriptors + random.normal(0, 0.05, (100, 128)).astype(np.float32), moved)
    candidates = [image(descriptors, random.permutation(positions)), same_scene, matching.NO_FEATURES]
    inliers, evidence, support = verifier.match_candidates(image(descriptors, positions), candidates)
    assert np.array_equal(inliers[1], np.hstack([positions, moved])[:60]) and support[1] == 60
    assert verifier.combine(np.array([0.9, 0.8, -np.inf]), evidence).tolist() == [0, 60, -np.inf]


def test_reranking_wants_matches_that_move_together_and_are_rare(model_files):
    reranker = Reranker(netvlad.load(model_files["netvlad"], "cpu"))
    x, grid = torch.randn(10, 10, 32), grid_positions(*[torch.arange(10) / 10] * 2, 1)[0]

    def image(descriptors, positions):
        return unpack(pack(LocalFeatures(descriptors[None], positions[None]))[0].numpy().tobytes())

    def showing(rows):
        return image(torch.randn_like(x).index_copy(0, rows, x[rows]).flatten(0, 1), grid)

    query, shuffled = image(x.flatten(0, 1), grid), image(x.flatten(0, 1)[torch.randperm(100)], grid)
    inliers, evidence, _ = reranker.match_candidates(query, [shuffled, image(x.roll(2, 1).flatten(0, 1), grid)])
    assert evidence[1] > 5 * evidence[0] and len(inliers[0]) < 10 and len(inliers[1]) > 80
    road, facade = torch.arange(6, 10), torch.arange(3)
    assert reranker.match_candidates(query, [showing(road)] * 4 + [showing(facade)]).evidence.argmax() == 4
