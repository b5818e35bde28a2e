import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICES

import netvlad
from netvlad.features.local import ImageFeatures, grid_positions
from netvlad.retrieval.matching import match
from netvlad.retrieval.rerank import Reranker


def image(descriptors, positions=None):
    return ImageFeatures(F.normalize(descriptors), torch.rand(len(descriptors), 2) if positions is None else positions)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ratio", [None, 0.8])
def test_matches_are_those_of_a_loop(ratio, device):
    x = torch.randn(40, 8)
    query, candidates = image(x), [image(x[:count] + 0.4 * torch.randn(count, 8)) for count in (40, 7, 25)]
    found = match(query.to(device), [candidate.to(device) for candidate in candidates], ratio)
    for candidate, points in zip(candidates, found.points(found.mutual), strict=True):
        distances, expected = torch.cdist(query.descriptors, candidate.descriptors), []
        for row, ((best, second), (nearest, _)) in enumerate(zip(*distances.topk(2, largest=False), strict=True)):
            if distances[:, nearest].argmin() == row and (not ratio or best < ratio * second):
                expected.append([*query.positions[row], *candidate.positions[nearest]])
        assert len(expected) > 3 and points == pytest.approx(np.array(expected))


def test_repeated_features_match_once():
    x = torch.randn(6, 8)
    assert match(image(x.repeat(3, 1)), [image(x)]).mutual.sum() == 6


def test_reranking_wants_matches_that_move_together_and_are_rare(model_files):
    reranker = Reranker(netvlad.load(model_files["netvlad"], "cpu"))
    x, grid = torch.randn(10, 10, 32), grid_positions(*[torch.arange(10) / 10] * 2, 1)[0]

    def showing(rows):
        return image(torch.randn_like(x).index_copy(0, rows, x[rows]).flatten(0, 1), grid)

    query, shuffled = image(x.flatten(0, 1), grid), image(x.flatten(0, 1)[torch.randperm(100)], grid)
    inliers, evidence = reranker.judge(query, [shuffled, image(x.roll(2, 1).flatten(0, 1), grid)])
    assert evidence[1] > 5 * evidence[0] and len(inliers[0]) < 10 and len(inliers[1]) > 80
    road, facade = torch.arange(6, 10), torch.arange(3)
    assert reranker.judge(query, [showing(road)] * 4 + [showing(facade)]).evidence.argmax() == 4
