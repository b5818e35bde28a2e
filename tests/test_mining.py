from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import configure

from netvlad import InputError
from netvlad.places.geography import on_the_ground
from netvlad.places.places import Places
from netvlad.training import mining
from netvlad.training.mining import NONE, Miner, potential_positives
from netvlad.training.settings import Recipe


def recipe(*overrides):
    return Recipe(**configure("train", list(overrides))["recipe"])


def in_chunks(vectors):
    return lambda rows: vectors[rows].split(64)


def line(database, queries, **columns):
    xs = np.array([*database, *queries], float)
    is_query = np.arange(len(xs)) >= len(database)
    columns = {name: np.array(values) for name, values in columns.items()}
    return Places(xs.astype(str).astype(object), on_the_ground(np.c_[xs, 0 * xs]), is_query=is_query, **columns).split(
        "all"
    )


def test_the_papers_positives_lie_beyond_1_m_and_within_10():
    found = potential_positives(line([0.5, 1, 1.1, 10, 10.1, 30], [0, 500]), recipe("recipe=paper"))
    assert found.toarray().astype(int).tolist() == [[0, 0, 1, 1, 0, 0], [0] * 6]


def test_positives_face_the_same_way_and_come_from_another_visit_if_any_does():
    facing = line([5, 20, 5, 20], [0], headings=[180, 350, np.nan, np.nan, 10])
    assert potential_positives(facing, recipe()).indices.tolist() == [2]
    none_close = line([5, 20, 20], [0], headings=[180, 350, np.nan, 10])
    assert potential_positives(none_close, recipe()).indices.tolist() == [1]
    visited = line([1, 2, 100], [0, 100], visits=[7, 8, 7, 7, 7])
    assert potential_positives(visited, recipe()).indices.tolist() == [1, 2]


def test_data_with_no_positive_or_no_negative_is_refused():
    with pytest.raises(InputError, match=r"within 10 m.*15\.0 m apart"):
        Miner(line([15, 100], [0]), recipe())
    with pytest.raises(InputError, match="negative"):
        Miner(line([1, 2], [0]), recipe())


@pytest.fixture
def scattered():
    random = np.random.default_rng(0)
    split = line(random.uniform(0, 400, 200), random.uniform(0, 400, 30))
    vectors = F.normalize(torch.randn(230, 6))
    metres = np.abs(split.queries.positions[:, :1] - split.database.positions[:, 0])
    return split, vectors, metres, (torch.cdist(vectors[200:], vectors[:200]) ** 2).numpy()


def test_the_papers_mining_matches_a_plain_loop(scattered):
    split, vectors, metres, squared = scattered
    miner = Miner(split, recipe("recipe=paper"))
    mined = miner.mine(miner.queries, in_chunks(vectors), np.random.default_rng(0))
    for query, (positive, *negatives) in zip(miner.queries, mined.tolist(), strict=True):
        order = np.argsort(squared[query]).tolist()
        assert positive == next(i for i in order if 1 < metres[query, i] <= 10)
        hardest = [i for i in order if metres[query, i] > 25][:10]
        assert miner.hard_negatives[query].tolist() == hardest
        assert [i for i in negatives if i != NONE] == [
            i for i in hardest if squared[query, i] < squared[query, positive] + 0.1
        ]
    plan = miner.plan(miner.queries[:4], mined[:4])
    anchors = plan.positives.any(1)
    for anchor, mask in zip(plan.images[anchors] - 200, plan.negatives[anchors], strict=True):
        assert set(plan.images[mask]) == set(mined[miner.queries == anchor][0, 1:]) - {NONE}


def test_remembered_negatives_make_later_rounds_harder(scattered):
    split, vectors, _, squared = scattered
    miner, random, hardness = (
        Miner(split, recipe("recipe=paper", "recipe.candidates=12")),
        np.random.default_rng(0),
        [],
    )
    for _ in range(5):
        miner.mine(miner.queries, in_chunks(vectors), random)
        hardness.append(np.take_along_axis(squared, miner.hard_negatives, 1)[miner.queries].sum(1))
    assert (np.diff(hardness, axis=0) <= 1e-5).all() and hardness[-1].sum() < 0.6 * hardness[0].sum()


def test_a_shared_batch_holds_each_image_once_and_only_far_ones_are_negatives(scattered):
    split, vectors, *_ = scattered
    miner = Miner(split, recipe())
    plan = miner.plan(miner.queries, miner.mine(miner.queries, in_chunks(vectors), np.random.default_rng(0)))
    xs = miner.positions[plan.images, 0]
    assert len(set(plan.images)) == len(plan.images)
    assert np.array_equal(plan.negatives, np.abs(xs[:, None] - xs) > 25)
    assert np.abs(xs[:, None] - xs)[plan.positives].max() <= 10 and np.array_equal(plan.positives, plan.positives.T)


def test_a_round_too_large_for_the_device_is_mined_in_parts(scattered, monkeypatch):
    split, vectors, *_ = scattered
    miner = Miner(split, recipe("recipe=paper"))
    whole = miner.mine(miner.queries, in_chunks(vectors), np.random.default_rng(0))
    monkeypatch.setattr(mining, "MAX_SCORES", 1000)
    monkeypatch.setattr(mining, "SCORES_AT_ONCE", 400)
    assert np.array_equal(miner.mine(miner.queries, in_chunks(vectors), np.random.default_rng(0)), whole)


@pytest.mark.parametrize(("headings", "most"), [(0, 0.9), (np.nan, 1.15)])
def test_mining_a_large_database_embeds_about_as_few_images_as_the_steps(headings, most):
    """A road with MSLS's proportions: 1.8 database images a query, and 7 within 10 m of each."""
    split = line(np.arange(36_000) * 2.75, np.arange(20_000) * 4.95, headings=np.full(56_000, headings))
    miner, random, vectors = Miner(split, recipe()), np.random.default_rng(0), F.normalize(torch.randn(56_000, 8))
    embedded, trained, seen = [], 0, []
    for queries in miner.rounds(1, 0, random):
        distinct, places = np.unique(queries[:, 0], return_inverse=True)
        mined = miner.mine(distinct, lambda rows: embedded.append(len(rows)) or vectors[rows].split(512), random)
        metres = np.abs(split.database.positions[mined, 0] - split.queries.positions[distinct, :1])
        assert metres[:, 0].max() <= 10 and metres[:, 1].min() > 25
        plans = list(map(miner.plan, queries[:, 0], mined[places]))
        assert np.mean([plan.negatives.mean() for plan in plans]) > 0.9  # a batch is not one neighbourhood
        trained += sum(len(plan.images) for plan in plans)
        seen += distinct.tolist()
    assert sorted(seen) == list(range(20_000)) and sum(embedded) < most * trained


def test_in_subsets_the_paper_draws_its_candidates_evenly_and_keeps_what_it_remembers(monkeypatch):
    monkeypatch.setattr(mining, "WHOLE_DATABASE", 0)
    monkeypatch.setattr(mining, "SAMPLED_NEGATIVES", 100)
    split, vectors = line(np.arange(2000) * 2.0, np.arange(200) * 2.0), F.normalize(torch.randn(2200, 6))
    miner, random = Miner(split, recipe("recipe=paper", "recipe.candidates=10")), np.random.default_rng(0)
    hardness = []
    for _ in range(3):
        miner.mine(miner.queries, in_chunks(vectors), random)
        hardness.append((vectors[miner.hard_negatives] @ vectors[2000:, :, None]).sum((1, 2)))
        if len(hardness) == 1:  # the first tenth of the road holds the positives, which are always embedded
            assert (miner.hard_negatives < 200).mean() < 0.15
    assert (torch.stack(hardness).diff(dim=0) >= -1e-5).all()


@pytest.mark.parametrize(("data", "rate"), [("pitts30k", 1e-3), ("pitts250k", 1e-4), ("tokyotm", 1e-4)])
def test_the_papers_settings(data, rate):
    config = configure("train", ["recipe=paper", f"data={data}", f"data.root={Path.cwd()}"])
    paper = Recipe(**config["recipe"])
    assert paper.learning_rate == paper.layer_learning_rate == rate
    assert (paper.optimizer, paper.weight_decay, paper.halve_every, paper.monitor) == ("sgd", 1e-3, 5, [5])
    assert (paper.batch_queries, paper.refresh_queries, paper.init_ratio, paper.clusters) == (4, 1000, 100, 64)
    assert (config["trainer"]["max_epochs"], config["backbone"]["final_relu"]) == (30, False)
