import numpy as np
import pytest
import torch

from netvlad.aggregation import Bag
from netvlad.retrieval.dense import search_blocks
from netvlad.retrieval.inverted import InvertedFile

WORDS = 300


def unit_rows(x):
    return (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)).astype(np.float32)


def bags(count, seed, signatures):
    random, made = np.random.default_rng(seed), []
    for _ in range(count):
        words, counts = np.unique(random.zipf(1.3, random.integers(0, 40)) % WORDS, return_counts=True)
        bits = random.integers(0, 2**50, len(words), np.uint64) if signatures else None
        made.append(Bag(words.astype(np.int32), counts.astype(np.float32), bits))
    return made


def plain_scores(queries, stored):
    idf = [np.log((len(stored) + 1) / max(sum(word in bag.words for bag in stored), 1)) for word in range(WORDS)]

    def weights(bag):
        values = np.array([idf[word] for word in bag.words]) * (bag.counts if bag.signatures is None else 1)
        return unit_rows(values[None])[0]

    scores = np.zeros((len(queries), len(stored)))
    for (row, query), (column, bag) in ((q, b) for q in enumerate(queries) for b in enumerate(stored)):
        for _, i, j in zip(*np.intersect1d(query.words, bag.words, return_indices=True), strict=True):
            differing = 0 if bag.signatures is None else int(query.signatures[i] ^ bag.signatures[j]).bit_count()
            scores[row, column] += weights(query)[i] * weights(bag)[j] * (1 - differing / 32) ** 3 * (differing <= 24)
    return scores


def assert_ranks_as(ranking, scores):
    """Ties may come in any order; images that score nothing do not come at all."""
    for ids, got, wanted in zip(ranking.ids, ranking.scores, scores, strict=True):
        best = np.sort(wanted[wanted != 0])[::-1][: len(ids)]
        assert got[ids >= 0] == pytest.approx(best, abs=1e-5) and wanted[ids[ids >= 0]] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("signatures", [False, True])
@pytest.mark.parametrize("k", [5, 100])
def test_the_inverted_file_matches_plain_tf_idf(signatures, k):
    stored, queries, index = bags(60, 0, signatures), bags(15, 1, signatures), InvertedFile(WORDS)
    for part in (stored[:1], stored[1:40], stored[40:]):
        index.add(part)
        ranking = index.search(queries, k)
    assert_ranks_as(ranking, plain_scores(queries, stored))


def test_frames_added_one_by_one_are_found_at_once():
    index = InvertedFile(WORDS)
    for number, bag in enumerate(bag for bag in bags(250, 2, True) if len(bag.words) > 3):
        index.add([bag])
        assert index.search([bag], 1).ids[0, 0] == number


@pytest.mark.parametrize("k", [3, 200])
def test_exact_search_matches_a_matrix_product(k):
    random = np.random.default_rng(0)
    stored, queries = unit_rows(random.normal(size=(100, 16))), unit_rows(random.normal(size=(30, 16)))
    stored[7] = queries[3] = 0
    blocks = map(torch.from_numpy, np.split(stored, [50, 51, 52, 53, 90]))
    assert_ranks_as(search_blocks(queries, blocks, k, torch.device("cpu")), queries @ stored.T)
