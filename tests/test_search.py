"""What the one search adds to plain cosines: damping, a confidence, a position, and a limit to an area."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import folders, metrics, ok, refused
from PIL import Image
from test_codes import model_of, places, seen_again
from test_indexes import unit_rows
from threadpoolctl import threadpool_info, threadpool_limits

import netvlad
from netvlad.evaluation.measure import SplitStorage, encode_split
from netvlad.evaluation.searching import search_split
from netvlad.evaluation.unknown import Trials, fit_calibration
from netvlad.retrieval.background import Background
from netvlad.retrieval.confidence import calibrated
from netvlad.retrieval.estimate import estimate_position
from netvlad.retrieval.local_records import encode_with_records
from netvlad.retrieval.map_database import MapDatabase
from netvlad.retrieval.search import Queries, Search
from netvlad.work import in_threads

DIM = 1024
STEP = 5  # metres between the frames of a generated route


def route_map(vectors, folder="map"):
    stored = netvlad.Map(folder, model_of(DIM))
    stored.add_vectors(vectors, positions=[{"x": STEP * frame, "y": 0} for frame in range(len(vectors))])
    return stored


def blank_frames():
    random, shape = np.random.default_rng(0), (192, 256, 3)
    lamp = random.integers(0, 4, shape)
    lamp[20:28, 30:38] = 255
    frames = [np.zeros(shape), np.full(shape, 255), random.integers(0, 12, shape), random.integers(0, 256, shape), lamp]
    return [frame.astype(np.uint8) for frame in frames]


@pytest.mark.parametrize("offset", [0, 1.5])
def test_known_matches_are_right_and_missing_places_are_unknown(offset):
    """The offset raises every raw score, as a scene far from the training data does."""
    vectors = places(800, DIM, offset)
    stored = route_map(vectors[:400])
    queries = np.concatenate([seen_again(vectors, noise)[::4] for noise in (3, 8, 14)])
    frames = np.tile(np.arange(0, 800, 4), 3)
    best = [matches[0] for matches in stored.search_vectors(queries, k=1)]
    known, right = np.array([m.known for m in best]), np.abs([m.row for m in best] - frames) <= 5
    confidence = np.array([match.confidence for match in best])
    assert right[known].mean() > 0.9 and known[:100].mean() > 0.7 and known[frames > 410].mean() < 0.02
    assert confidence[right].mean() > confidence[~right].mean() + 0.3


@pytest.mark.parametrize("kind", ["netvlad", "resnet18-bow", "sift-bow", "sift-vlad", "dense-sift-bow"])
def test_blank_dark_and_noisy_frames_are_never_known(model_files, photos, kind):
    stored = netvlad.Map("map", netvlad.load(model_files[kind]))
    stored.add([*photos[:12], *blank_frames()])
    for options in ({}, {"verify": True}):
        assert not any(match.known for matches in stored.search(blank_frames(), **options) for match in matches)


@pytest.mark.parametrize("kind", ["netvlad", "sift-bow"])
def test_a_map_of_three_images_knows_them_and_no_other(model_files, photos, kind):
    stored = netvlad.Map("map", netvlad.load(model_files[kind]))
    stored.add(photos[:6:2])
    nearly_the_same = Image.open(photos[2]).crop((4, 3, 252, 189))
    (best, *others), *unknown = stored.search([nearly_the_same, *photos[10:20]])
    assert best.row == 1 and best.known and not any(match.known for match in others)
    assert not any(match.known for matches in unknown for match in matches)


@pytest.mark.parametrize("kind", ["netvlad", "resnet18-bow", "sift-vlad"])
def test_a_map_of_one_image_knows_it(model_files, photos, kind):
    stored = netvlad.Map("map", netvlad.load(model_files[kind]))
    stored.add(photos[0])
    assert [matches[0].known for matches in stored.search([photos[0], photos[8]])] == [True, False]


def test_failed_geometry_vetoes_a_high_score(model_files, photos):
    """The map's vector is the query's own, and its photo is of another place."""
    stored = netvlad.Map("map", netvlad.load(model_files["netvlad"]))
    stored.add(photos[::2])
    assert stored.search(photos[6], verify=True)[0][0].known
    with mock.patch.object(MapDatabase, "photo", lambda database, image: photos[-1]):
        vetoed = netvlad.Map("map").search(photos[6], verify=True)[0]
    assert vetoed[0].score == pytest.approx(1, abs=1e-3) and not any(match.known for match in vetoed)


def test_reranking_finds_what_the_descriptors_alone_miss(model_files, photos):
    """Each query's descriptor is nearer to another image's. Only its local features tell which image it is."""
    model, rows = netvlad.load(model_files["netvlad"], "cpu"), np.arange(0, 30, 2)
    stored = netvlad.Map("map", model)
    stored.add([photos[row] for row in rows])
    vectors, records = encode_with_records(model, [photos[row] for row in rows])
    queries = Queries(unit_rows(vectors + 1.5 * np.roll(vectors, 1, 0)).astype(np.float32), records)
    database = MapDatabase(stored.catalogue, model, None)
    stored.catalogue.refresh()
    database.select()
    plain, reranked = (Search(model, rerank=depth)(database, queries, 1).ids[:, 0] == rows // 2 for depth in (0, 15))
    assert plain.mean() < 0.6 and reranked.mean() > 0.9


@pytest.mark.parametrize("options", [{}, {"rerank": 10}])
def test_evaluation_measures_what_a_map_answers(model_files, street, options):
    model, split = netvlad.load(model_files["netvlad"], "cpu", "float32"), netvlad.read("folders", root=street)
    split, stored = split.split("test"), netvlad.Map("map", model)
    stored.add(list(split.database.paths))
    with encode_split(model, SplitStorage(split, Path(), resumable=False)) as encoded:
        measured = search_split(Search(model, **options), encoded, 1)
    best = [matches[0] for matches in stored.search(list(split.queries.paths), **options)]
    assert [match.row for match in best] == measured.ids[:, 0].tolist()
    assert [match.confidence for match in best] == pytest.approx(measured.confidence[:, 0], abs=0.02)


def test_damping_is_a_plain_matrix_applied_to_both_sides():
    vectors = places(64, 128, offset=1).astype(np.float32)
    background, queries = Background(vectors), seen_again(vectors[:5]).astype(np.float32)
    eigenvalues, directions = np.linalg.eigh(vectors.T @ vectors)
    gains = np.minimum(eigenvalues[-9] / np.maximum(eigenvalues, 1e-9), 1) ** 0.25
    matrix = directions * gains @ directions.T
    scores = background.adapt(queries) @ vectors.T / background.lengths(vectors)
    assert scores == pytest.approx(unit_rows(queries @ matrix) @ unit_rows(vectors @ matrix).T, abs=1e-3)
    assert not Background(vectors[:3]).is_damped and not Background(places(640, 128)[::10]).is_damped


def test_a_map_damps_what_its_images_share_and_still_gives_true_cosines():
    random = np.random.default_rng(0)
    lighting, own = random.standard_normal((3, DIM)), random.standard_normal((300, DIM))
    vectors, queries = (unit_rows(own + (1 + random.standard_normal((300, 3))) @ lighting) for _ in range(2))
    best = [matches[0] for matches in route_map(vectors).search_vectors(queries, k=1)]
    cosines, rows = queries @ vectors.T, [match.row for match in best]
    assert np.mean(rows == np.arange(300)) > np.mean(cosines.argmax(1) == np.arange(300)) + 0.2
    assert [match.score for match in best] == pytest.approx(cosines[np.arange(300), rows], abs=1e-3)


def test_searches_from_several_threads_leave_numpys_threads_as_they_were():
    vectors = places(100, DIM)
    route_map(vectors)
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        found = in_threads(lambda row: netvlad.Map("map").search_vectors(vectors[row])[0][0].row, range(16), workers=4)
        assert list(found) == list(range(16)) and threadpool_info()[: len(before)] == before


def test_a_map_that_grew_answers_as_one_made_at_once():
    vectors, grown = np.concatenate([places(40, DIM, offset=3, seed=1), places(360, DIM)]), None
    queries = seen_again(vectors[::9])
    for end in (3, 40, 400):
        grown = grown or netvlad.Map("grown", model_of(DIM))
        grown.add_vectors(vectors[len(grown) : end])
        answers = grown.search_vectors(queries, k=1)
    whole = netvlad.Map("whole", grown.model)
    whole.add_vectors(vectors)
    for (first,), (second,) in zip(answers, whole.search_vectors(queries, k=1), strict=True):
        assert first.row == second.row and first.confidence == pytest.approx(second.confidence, abs=1e-3)


def test_the_estimate_is_nearer_than_the_best_match():
    vectors = places(600, DIM)
    stored, frames = netvlad.Map("map", model_of(DIM)), np.arange(21, 580, 7)
    stored.add_vectors(vectors[::4], positions=[{"x": STEP * frame, "y": 0} for frame in range(0, 600, 4)])
    found = stored.search_vectors(seen_again(vectors[frames], noise=1))
    errors = np.abs([[m[0].position["x"], m.position["x"]] for m in found] - STEP * frames[:, None])
    assert errors[:, 1].mean() < 0.7 * errors[:, 0].mean()
    assert all(error <= matches.position["radius"] for error, matches in zip(errors[:, 1], found, strict=True))


def test_longitudes_and_headings_are_averaged_the_short_way_round():
    views = [(179.9999, 350), (-179.9997, 20), (179.9999, 170)]
    positions = [{"latitude": 1, "longitude": longitude, "heading": heading} for longitude, heading in views]
    estimate = estimate_position(positions, np.array([0.4, 0.4, 0.2]), 25)
    assert (estimate["longitude"], estimate["heading"]) == pytest.approx((-179.99994, 5), abs=1e-7)


@pytest.mark.parametrize("kind", ["netvlad", "sift-bow"])
def test_near_leaves_out_what_is_beyond_it(model_files, photos, kind):
    positions = [{"latitude": 51 + row / 1000, "longitude": 0} for row in range(10)]  # 111 m apart
    netvlad.Map("map", netvlad.load(model_files[kind])).add(photos[:10], positions=positions)

    def latitudes(near):
        line = json.loads(ok("search", "map", photos[0], "-k", 10, "--near", near, "--json").out)
        return sorted(round(match["position"]["latitude"], 3) for match in line["matches"])

    assert latitudes("51.005,0,150") == [51.004, 51.005, 51.006] and latitudes("40,0,150") == []
    assert "no image of the map lies within" in ok("search", "map", photos[0], "--near", "-51,0,150").err
    assert "no latitude" in refused("search", "map", photos[0], "--near", "510,0,150")
    assert "51.5,-0.12,300" in refused("search", "map", photos[0], "--near", "51,0")


def test_a_calibration_mends_overconfidence_on_trials_that_it_did_not_see():
    random = np.random.default_rng(0)

    def trials():
        confidence = random.uniform(0.01, 0.99, (4, 1500))
        return Trials(confidence, random.random(confidence.shape) < confidence**3, np.ones(confidence.shape, bool))

    calibration, unseen = fit_calibration(trials(), 0.8), trials()
    mended = calibrated(unseen.confidence, calibration)
    assert unseen.figures(unseen.confidence >= 0.75)["precision"] < 70
    assert 78 < unseen.figures(mended >= calibration.threshold)["precision"] < 90
    assert abs(mended.mean() - unseen.right.mean()) < 0.02


def test_a_calibrated_model_keeps_its_fingerprint_and_its_precision_on_another_split(model_files, street):
    shutil.copy(model_files["sift-bow"], "model")
    assert "held out" in ok("calibrate", "model=model", *folders(street), "split=train", "unknown_precision=0.8").out
    calibrated_model = netvlad.load("model")
    assert calibrated_model.fingerprint == netvlad.load(model_files["sift-bow"]).fingerprint
    ok("eval", "model=model", *folders(street), "split=val", "baselines=[]", "output_dir=out")
    found = metrics()["methods"]["sift-bow"]["unknown_places"]
    assert found["threshold"] == calibrated_model.notes.calibration.threshold and found["asked_precision"] == 80
    assert found["precision"] >= 70 and found["recall"] > 20
