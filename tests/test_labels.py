"""Ground truth by place labels, and `Places` from a user's own reader."""

import csv
import inspect
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import DEVICES, TINY, metrics, ok, refused
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

import netvlad
from netvlad import InputError, Places
from netvlad.config import CONFIGS
from netvlad.evaluation import average_precision
from netvlad.places.readers import READERS
from netvlad.places.splitting import with_roles, with_splits
from netvlad.places.table import write_table


def reference_precisions(scores, split):
    same, scores = split.queries.labels[:, None] == split.database.labels, scores.astype(float)
    return [average_precision_score(right, row) if right.any() else 0 for right, row in zip(same, scores, strict=True)]


@pytest.fixture(scope="module")
def albums(street, tmp_path_factory):
    """The street's 40 training places, each as a folder of four photos."""
    root, places = tmp_path_factory.mktemp("albums"), netvlad.read("folders", root=street)
    training = places[places.splits == "train"]
    for path, east in zip(training.paths, training.positions[:, 0], strict=True):
        folder = root / f"=house {round(east / 60)}"
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder / path[-6:])
    return root


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sparse", [False, True])
def test_average_precision_equals_scikit_learns_with_ties_and_across_shards(device, sparse, monkeypatch):
    random, names = np.random.default_rng(0), [f"{row}.jpg" for row in range(190)]
    labels = [*random.integers(0, 12, 140), *[None] * 10, *random.integers(0, 14, 40)]
    places = Places(names, labels=labels, is_query=np.arange(190) >= 150)
    # Four of nine entries are 1, so every cosine is an exact quarter, and most are tied.
    vectors = random.permuted(np.tile(np.float32(np.arange(9) < 4), (190, 1)), axis=1)
    if sparse:  # each word is in as many database images as any other, and so has the same idf
        vectors = np.array([np.roll(np.pad(vectors[row // 10], (0, 1)), row) for row in range(190)])
        rows = csr_array(vectors)
        np.savez("v.npz", names=names, data=rows.data, indices=rows.indices, indptr=rows.indptr, shape=rows.shape)
    else:
        np.savez("v.npz", names=names, embeddings=vectors)
    monkeypatch.setattr(average_precision, "SHARD_BYTES", 1000)
    monkeypatch.setattr(average_precision, "SCORES_AT_ONCE", 300)
    outcome = netvlad.evaluate("v.npz", places, baselines=[], device=device)["v"]
    expected = reference_precisions(vectors[150:] @ vectors[:150].T, outcome.split)
    assert outcome.per_query(None) == pytest.approx(expected, abs=1e-9) and 0 in expected
    assert outcome.interval(None)[0] < outcome.map == pytest.approx(100 * np.mean(expected))


def test_the_map_of_real_landmarks_equals_scikit_learns(real_data, trained):
    table, model = real_data / "landmarks/places.csv", trained / "model.safetensors"
    ok("eval", f"model={model}", "data=table", f"data.path={table}", "baselines=[]", "output_dir=out")
    split = netvlad.read("table", path=table).split("all")
    vectors = normalize(netvlad.load(model).embed(split.paths))
    expected = reference_precisions(vectors[158:] @ vectors[:158].T, split)
    assert metrics()["methods"]["netvlad"]["map"] == pytest.approx(100 * np.mean(expected), abs=0.01)


def test_reranking_changes_the_map_as_the_whole_new_ranking_would():
    random, names = np.random.default_rng(0), [f"{row}.jpg" for row in range(80)]
    vectors = normalize(random.normal(size=(80, 8)))
    np.savez("v.npz", names=names, embeddings=vectors)
    places = Places(names, labels=np.arange(80) % 5, is_query=np.arange(80) >= 70)
    plain = netvlad.evaluate("v.npz", places, baselines=[])["v"]
    reordered = replace(plain, ranking=plain.ranking.take(np.tile(np.arange(20)[::-1], (10, 1))))
    scores = vectors[70:] @ vectors[:70].T
    np.put_along_axis(scores, reordered.ranking.ids, 99.0 - np.arange(20), axis=1)
    assert reordered.per_query(None) == pytest.approx(reference_precisions(scores, plain.split))
    assert reordered.map != plain.map


def test_a_folder_a_place_is_checked_trained_calibrated_and_scored(albums):
    data = ["data=places", f"data.root={albums}"]
    said = [ok("check", *data, "output_dir=check"), ok("train", *data, *TINY, "trainer.max_epochs=1", "output_dir=run")]
    again = netvlad.read("table", path="run/split.csv")
    assert again.labels.tolist() == [Path(path).parent.name for path in again.paths] and again.is_query.sum() == 40
    assert [len(set(again.labels[again.splits == name])) for name in again.split_names] == [28, 6, 6]
    calibrating = ["calibrate", "model=run/model.safetensors", *data, "unknown_precision=0.01"]
    assert "Only 6 queries of split val" in refused(*calibrating)
    said.append(ok(*calibrating, "split=all"))
    said.append(ok("eval", "model=run/model.safetensors", *data, "baselines=[sift-bow]", "output_dir=out"))
    found = metrics()
    assert found["protocol"]["split"] == "test" and found["protocol"]["radius"] is None
    assert found["methods"]["netvlad"]["map"] == pytest.approx(metrics("run")["methods"]["netvlad"]["map"])
    rows = list(csv.DictReader(Path("out/queries.csv").read_text("utf-8-sig").splitlines()))
    assert np.mean([float(row["average_precision"]) for row in rows[-6:]]) == pytest.approx(
        found["methods"]["sift-bow"]["map"], abs=0.01
    )
    words = "".join(ran.out + ran.err for ran in said) + Path("out/report.html").read_text()
    assert "mAP" in words and not any(word in words for word in ("metres", "radius", "within 1", "of road"))


@pytest.mark.parametrize(
    ("files", "labels", "splits", "is_query"),
    [
        (["a/1", "a/x/2", "test/1"], ["a", "a", "test"], None, None),
        (["db/0", "db/a/1", "query/a/1"], ["", "a", "a"], None, [False, False, True]),
        (["test/a/q/1", "train/b/ref/1"], ["a", "b"], ["test", "train"], [True, False]),
    ],
)
def test_folder_layouts(files, labels, splits, is_query):
    for name in files:
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", f"{name}.jpg").touch()
    places = netvlad.read("places", root="root")
    columns = [
        None if column is None else column.tolist() for column in (places.labels, places.splits, places.is_query)
    ]
    assert columns == [labels, splits, is_query]
    Path("root/stray.jpg").touch()
    with pytest.raises(InputError, match="expects ROOT/PLACE"):
        netvlad.read("places", root="root")


def test_a_table_with_positions_and_places_goes_by_position_unless_told():
    Path("t.csv").write_text("path,place,x,y\na.jpg,Soho,0,0\nb.jpg,Soho,500,0\nc.jpg,NA,1,0\n")
    assert netvlad.read("table", path="t.csv").labels is None
    places = with_roles(netvlad.read("table", path="t.csv", ground_truth="place"))
    assert places.labels.tolist() == ["Soho", "Soho", ""] and places.is_query.tolist() == [False, True, False]
    write_table(places, "split.csv")
    assert np.array_equal(netvlad.read("table", path="split.csv").positions, places.positions)
    with pytest.raises(InputError, match="Only 1 places"):
        with_splits(places)
    with pytest.raises(InputError, match="radius has no effect"):
        netvlad.read("table", path="split.csv", radius=5)


def test_places_are_built_from_lists():
    paths, roles = [Path("a.jpg"), "b.jpg", "c.jpg"], [0, 0, 1]
    for truth in (
        {"positions": [(0, 0), (90, 0), (0, 20)]},
        {"geographic": [(51.5, 0), (51.501, 0), (51.5001, 0)]},
        {"labels": [7, "x", "7"]},
    ):
        places = Places(paths, is_query=roles, **truth)
        assert places.paths[0] == str(Path("a.jpg").absolute())
        assert places.split("all").pairs(places.radius)[1].tolist() == [0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "needs ground truth"),
        ({"positions": [[0, 0]]}, r"\(2, 2\) or \(2, 3\), not \(1, 2\)"),
        ({"positions": [[0, 0], [np.nan, 0]]}, r"(?s)not finite.*b\.jpg"),
        ({"geographic": [[139, 35], [139, 35]]}, "latitude first"),
        ({"labels": ["a"]}, "2 paths and 1 labels"),
        ({"labels": ["a", "a"], "positions": [[0, 0], [1, 1]]}, "Labels alone"),
        ({"labels": ["a", "a"], "is_query": ["database", "query"]}, "True or False"),
        ({"labels": ["a", "a"], "splits": ["train", "dev"]}, "'dev'"),
    ],
)
def test_faulty_columns_are_named(columns, message):
    with pytest.raises(InputError, match=message):
        Places(["a.jpg", "b.jpg"], **columns)


def own_reader(folder, train="its own"):
    assert isinstance(train, str)  # never the demo's
    photos = sorted(Path(folder).glob("*/*.jpg"))
    return Places(photos, labels=[photo.parent.name for photo in photos])


def test_a_users_reader_is_named_by_target_or_registered(albums, monkeypatch):
    monkeypatch.setattr(READERS, "added", {})
    netvlad.register_reader("albums")(own_reader)
    for choice in ("data._target_=test_labels.own_reader", "data.name=albums", "data=custom data.name=albums"):
        assert "Ready" in ok("check", *choice.split(), f"+data.folder={albums}").out
    assert len(netvlad.read("albums", folder=albums, train="no count")) == 160


@pytest.mark.parametrize("name", READERS.built_in)
def test_read_has_the_options_and_defaults_of_the_command_line(name):
    config = yaml.safe_load((CONFIGS / f"data/{name}.yaml").read_text())
    if "defaults" in config:
        config = yaml.safe_load((CONFIGS / f"data/{config['defaults'][0]}.yaml").read_text())
    parameters = inspect.signature(READERS.built_in[name]).parameters
    defaults = {key: "???" if own.default is own.empty else own.default for key, own in parameters.items()}
    apart = {"name", "_target_", "seed", "root"} if name == "demo" else {"name"}  # its root lies in the run's folder
    assert {key: config[key] for key in config.keys() - apart} == {
        key: defaults[key] for key in defaults.keys() - apart
    }
