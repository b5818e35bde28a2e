"""`netvlad.evaluate`: several models, other tools' descriptors, several data sets."""

import csv
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from conftest import folders, metrics, ok
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize

import netvlad
from netvlad import InputError
from netvlad.evaluation import external
from netvlad.evaluation.methods import row_names


@pytest.fixture(scope="module")
def places(street):
    return netvlad.read("folders", root=street)


@pytest.fixture(scope="module")
def model(trained):
    return netvlad.load(trained / "model.safetensors", "cpu")


@pytest.fixture(scope="module")
def described(model, places, street):
    """Names and descriptors of the test images, in another order and of any length."""
    random = np.random.default_rng(0)
    paths = random.permutation(places.split("test").paths).tolist()
    names = [Path(path).relative_to(street / "images/test").as_posix() for path in paths]
    return names, model.embed(paths) * random.uniform(0.1, 9, (len(paths), 1)).astype(np.float32)


def test_evaluate_leaves_no_trace_and_repeats_itself(model, places, trained, capsys):
    state = torch.get_rng_state()
    first, second = (netvlad.evaluate(own, places, baselines=[]) for own in (model, trained / "model.safetensors"))
    assert (
        first["netvlad"].recall(1)
        == second["netvlad"].recall(1)
        == metrics(trained)["methods"]["netvlad"]["recall"]["1"]
    )
    assert not capsys.readouterr().out and not list(Path().iterdir()) and torch.equal(state, torch.get_rng_state())
    assert "R@1" in repr(first) and "30 queries" in str(first)
    with pytest.raises(InputError, match="Unknown option 'rerenk'"):
        netvlad.evaluate(model, places, rerenk=5)
    with pytest.raises(InputError, match="ranked 20 deep"):
        first["netvlad"].recall(25)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["A.safetensors", "B.safetensors", "vectors.npz"], ["A", "B", "vectors"]),
        (["x/OUT1/model.safetensors", "x/OUT2/model.safetensors"], ["OUT1", "OUT2"]),
        (["a/0/model.safetensors", "b/0/model.safetensors", "c.h5"], ["a/0", "b/0", "c"]),
        (["a/v.npz", "b/v.npz", "w.npz", "w.h5"], ["a/v", "b/v", "w.npz", "w.h5"]),
        (["vlad.npz", "a.npz", "a.npz"], ["vlad.npz", "a", "a (2)"]),
    ],
)
def test_rows_get_short_distinct_names(paths, names):
    assert row_names(paths, ["vlad"]) == names


def test_every_form_of_descriptor_file_scores_as_the_model_does(model, places, described, monkeypatch):
    names, vectors = described
    monkeypatch.setattr(external, "CHUNK_BYTES", 7 * vectors[0].nbytes)
    np.savez("plain.npz", names, vectors)
    np.savez_compressed("packed.npz", paths=[f"/their/disk/{name}" for name in names], x=vectors.astype(float))
    np.savez("columns.npz", names=np.array(names, bytes), features=np.ascontiguousarray(vectors.T))
    np.savez("turned.npz", names=[name.replace("/", "\\") for name in names], features=vectors.T)
    np.savez("each.npz", **dict(zip(names, vectors, strict=True)))
    with h5py.File("hloc.h5", "w") as file:
        for name, vector in zip([*names, "other.jpg"], [*vectors, vectors[0]], strict=True):
            file[f"test/{name}/global_descriptor"], file[f"test/{name}/image_size"] = vector, [4, 3]
    results = netvlad.evaluate([model, *sorted(Path().iterdir())], places, baselines=[])
    assert list(results) == ["netvlad", "netvlad+search", "columns", "each", "hloc", "packed", "plain", "turned"]
    for name in list(results)[2:]:
        assert results[name].ranking.scores == pytest.approx(results["netvlad"].ranking.scores, abs=1e-5)
        gap = results.difference(name, "netvlad")
        assert gap.low < gap.points == 0 < gap.high


def test_faulty_descriptor_files_are_explained(places, described):
    names, vectors = described
    twins = netvlad.Places(np.array(["/d/1.jpg", "/q/1.jpg"], object), np.zeros((2, 3)), is_query=np.arange(2) > 0)
    faults = {
        f"no descriptor for 1 of the 60(?s:.*){names[0]}": (places, {"names": names[1:], "x": vectors[1:]}),
        "no descriptor for 60": (places, {"names": [f"val/{name}" for name in names], "x": vectors}),
        "stands 2 times": (places, {"names": names + names[:1], "x": np.vstack([vectors, vectors[:1]])}),
        "'1.jpg' fits /d/1.jpg and /q/1.jpg": (twins, {"names": ["1.jpg"], "x": vectors[:1]}),
        "Python objects": (places, {"names": np.array(names, object), "x": vectors}),
        "not finite": (places, {"names": names, "x": vectors * np.nan}),
        "which array .* holds the image names": (places, {"x": vectors}),
    }
    for message, (data, arrays) in faults.items():
        np.savez("v.npz", **arrays)
        with pytest.raises(InputError, match=message):
            netvlad.evaluate("v.npz", data, baselines=[])
    Path("v.npz").write_bytes(Path("v.npz").read_bytes()[:999])
    with pytest.raises(InputError, match="damaged"):
        netvlad.evaluate("v.npz", places, baselines=[])


def test_histograms_are_scored_by_tf_idf(places, described):
    counts = np.random.default_rng(0).poisson(0.3, (60, 50)).astype(np.float32)
    rows = csr_array(counts)
    np.savez("bags.npz", names=described[0], data=rows.data, indices=rows.indices, indptr=rows.indptr, shape=rows.shape)
    outcome = netvlad.evaluate("bags.npz", places, baselines=[])["bags"]
    counts = counts[[described[0].index("/".join(Path(path).parts[-2:])) for path in outcome.split.paths]]
    weighted = normalize(counts * np.log(31 / np.maximum((counts[:30] > 0).sum(0), 1)))
    assert outcome.ranking.scores[:, 0] == pytest.approx((weighted[30:] @ weighted[:30].T).max(1), abs=1e-5)


def test_one_command_compares_models_on_two_data_sets(trained, street):
    shutil.copy(trained / "model.safetensors", "A.safetensors")
    ok("embed", "A.safetensors", street / "images", "-o", "vectors.npz")
    walk = street / "images/test"
    also = ["+data@also.walk=route", f"also.walk.database={walk}/database", f"also.walk.queries={walk}/queries"]
    also.append("also.walk.pair_by=order")
    models = "model=[A.safetensors,vectors.npz]"
    printed = ok("eval", models, *folders(street), *also, "baselines=[]", "output_dir=out").out
    assert "minus A" in printed and "walk R@1" in printed
    methods = metrics(f"out/{street.name}")["methods"]
    assert methods["A"]["recall"] == methods["vectors"]["recall"] == metrics(trained)["methods"]["netvlad"]["recall"]
    assert methods["vectors"]["difference"]["recall"]["1"] == 0 and metrics("out/walk")["protocol"]["unit"] == "frames"
    rows = list(csv.DictReader(Path("out/summary.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 24 and float(rows[0]["value"]) == methods["A"]["recall"]["1"]
