"""Search by short codes, against a plain matrix product."""

from pathlib import Path

import faiss
import numpy as np
import pytest
import torch
from conftest import DEVICES
from test_indexes import unit_rows

import netvlad
from netvlad.features.dense_sift import DenseSift
from netvlad.files import write_arrays
from netvlad.images.sizing import Sizing
from netvlad.retrieval import background, codes, neighbours, old_codec
from netvlad.retrieval.array_file import ArrayFile
from netvlad.retrieval.descriptors import Descriptors


def model_of(dim):
    return netvlad.Model(Sizing(1024), DenseSift(), netvlad.NetVLAD(dim // 128, 128))


def places(count, dim, offset=0.0, seed=0):
    """Like descriptors of a route: each resembles those beside it. `offset` is what all have in common."""
    noise = np.random.default_rng(seed).standard_normal((count + 9, dim), np.float32)
    return unit_rows(sum(noise[shift : shift + count] for shift in range(10)) + 3 * offset)


def seen_again(vectors, noise=2):
    spread = vectors.std(0).mean()
    return unit_rows(vectors + noise * spread * np.random.default_rng(9).standard_normal(vectors.shape))


@pytest.mark.parametrize(("dim", "count"), [(255, 1100), (4096, 50), (131_072, 12)])
def test_estimates_are_near_the_cosines(dim, count):
    vectors = places(count, dim, offset=0.3)
    centre, query = vectors.mean(0), seen_again(vectors[:1], 1)[0]
    block = codes.CodeBlock(codes.encode(vectors, centre))
    found, estimates = block.estimate(codes.CodedQuery(query, centre), 1, count)
    assert 0 in found and estimates == pytest.approx(vectors[found] @ query, abs=0.05)


@pytest.fixture(scope="module")
def hard_search():
    """3,000 vectors, and queries so noisy that the best match hardly leads: a poor estimate loses it."""
    vectors = places(3000, 2048, offset=0.3)
    return vectors, seen_again(vectors[::100], noise=10)


@pytest.mark.parametrize("share", [codes.SURVIVING_SHARE, 0.9], ids=["as few as may be", "fewer for each part"])
def test_the_scan_keeps_the_best_among_few_and_estimates_them_from_whole_codes(hard_search, monkeypatch, share):
    monkeypatch.setattr(codes, "SURVIVING_SHARE", share)
    vectors, queries = hard_search
    centre = vectors.mean(0)
    block, errors = codes.CodeBlock(codes.encode(vectors, centre)), []
    for query in queries:
        rows, estimates = block.estimate(codes.CodedQuery(query, centre), 1, len(vectors))
        cosines = vectors @ query
        assert len(rows) < len(vectors) / 10 and cosines.argmax() in rows
        errors.append(estimates - cosines[rows])
    assert np.sqrt(np.mean(np.square(errors))) < 0.013


def test_a_map_reads_only_its_shortlist_and_gives_the_exact_ranking_and_scores(hard_search, monkeypatch):
    vectors, queries = hard_search
    stored = netvlad.Map("map", model_of(2048))
    stored.add_vectors(vectors)
    stored.search_vectors(queries[0])  # which reads the map's sample, once
    read, take = [], ArrayFile.take
    monkeypatch.setattr(ArrayFile, "take", lambda file, name, rows: read.extend(rows) or take(file, name, rows))
    agreed = []
    for query in queries:
        read.clear()
        (matches,), cosines = stored.search_vectors(query, k=5), vectors @ query
        rows = [match.row for match in matches]
        assert 5 <= len(read) < len(vectors) / 20 and rows[0] == cosines.argmax()
        assert [match.score for match in matches] == pytest.approx(cosines[rows], abs=2e-4)
        agreed += np.isin(rows, np.argsort(-cosines)[:5]).tolist()
    assert np.mean(agreed) > 0.97


def test_the_codec_of_old_maps_finds_and_scores_with_few_of_its_cells_probed():
    vectors, projection = places(4000, 64), np.eye(64, dtype=np.float32)
    quantiser = faiss.index_factory(64, "IVF400,PQ64x4np", faiss.METRIC_INNER_PRODUCT)  # the kind that 0.2.0 made
    quantiser.cp.min_points_per_centroid = 1
    quantiser.train(vectors)
    arrays = {"projection": projection, "quantiser": faiss.serialize_index(quantiser)}
    write_arrays("codec", "map codec", old_codec.FORMAT_VERSION, {}, arrays)
    index = old_codec.OldCodecIndex(old_codec.OldCodec(Path("codec")))
    index.add(index.codec.encode(vectors))
    queries = seen_again(vectors[::40], noise=0.5)
    ranking, cosines = index.search(queries, 1), queries @ vectors.T
    assert index.scanner.nprobe <= quantiser.nlist / 4
    assert (ranking.ids[:, 0] == cosines.argmax(1)).mean() > 0.9
    assert np.abs(ranking.scores - np.take_along_axis(cosines, ranking.ids, 1)).mean() < 0.05


def test_a_perfect_match_does_not_overflow_the_scan():
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (1024, codes.PREFIX_BITS))
    scanner = codes._scanner(np.packbits(signs > 0, axis=1, bitorder="little"))
    assert scanner.search(codes._without_overflow(signs[5]), 2)[1][0, 0] == 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offset", [0, 5])
def test_a_growing_map_answers_as_exact_search_does(offset, device, monkeypatch):
    """The first images are unlike the others, so the centre that they give must be renewed."""
    monkeypatch.setattr(background, "MIN_MEAN_COSINE", 2)  # no damping, which ranks by another cosine
    vectors = np.vstack([places(100, 256, -offset, seed=1), places(2200, 256, offset)])
    stored, size = netvlad.Map("map", model_of(256).place(device)), 0
    for end in (1, 3, 100, 2290, 2300):
        size += stored.add_vectors(vectors[size:end])
        queries = seen_again(vectors[:end][:: end // 20 + 1])
        scores = queries @ vectors[:end].T
        alone = [stored.search_vectors(query, k=1)[0][0] for query in queries]
        together = [matches[0] for matches in stored.search_vectors(np.tile(queries, (3, 1)), k=1)]
        for found in (alone, together[: len(queries)]):
            assert [match.score for match in found] == pytest.approx(scores.max(1), abs=2e-4)
            assert [match.score for match in found] == pytest.approx(
                scores[range(len(found)), [match.row for match in found]], abs=2e-4
            )
    centre = stored.catalogue.segments[0].file["centre"]
    assert np.linalg.norm(centre - vectors.mean(0)) < 0.35
    (earlier,) = stored.search_vectors(vectors[1500], k=3, skip_recent=800)
    assert [match.row for match in earlier] == np.argsort(-vectors[:1500] @ vectors[1500])[:3].tolist()


def test_a_blank_matches_nothing_in_a_large_map():
    stored = netvlad.Map("map", model_of(256))
    stored.add_vectors(np.vstack([np.zeros(256), places(1100, 256)]))
    assert stored.search_vectors(np.zeros(256)) == [[]]
    assert len(stored.search_vectors(np.ones(256), k=2000)[0]) == 1100


def test_neighbours_are_exact_in_a_small_set_and_nearly_so_in_a_large(monkeypatch, tmp_path):
    vectors = places(700, 256, offset=1)
    vectors[7] = 0
    scores = vectors @ vectors.T - 2 * np.eye(700)
    wanted = np.argsort(-scores, axis=1)[:, :5]
    wanted[7] = -1
    with Descriptors(700, 256, tmp_path) as descriptors:
        descriptors.fill([vectors])
        assert (neighbours.nearest_neighbours(descriptors, 5, torch.device("cpu")) == wanted).all()
        monkeypatch.setitem(neighbours.MAX_EXACT, "cpu", 100)
        assert (neighbours.nearest_neighbours(descriptors, 5, torch.device("cpu")) == wanted).mean() > 0.99
