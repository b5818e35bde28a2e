import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
from conftest import ok, refused

import netvlad
from netvlad.images import batches


@pytest.fixture
def album(photos):
    for number, photo in enumerate(photos[:9]):
        folder = Path("album", ["day", "night é"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / f"{number // 2}.jpg")
    return Path("album")


def assert_rows_match_names(model_file, album, names, vectors):
    wanted = netvlad.load(model_file).embed([album / name for name in names])
    assert (wanted * vectors).sum(1).min() > 0.999


@pytest.mark.parametrize("device", ["cpu", "cpu,cpu"])
def test_npz(model_files, album, device):
    ok("embed", model_files["netvlad"], album, "-o", "out.npz", "--device", device)
    file = np.load("out.npz")
    assert file["names"][[0, 5]].tolist() == ["day/0.jpg", "night é/0.jpg"] and len(file["names"]) == 9
    assert_rows_match_names(model_files["netvlad"], album, file["names"], file["embeddings"])
    assert sorted(path.name for path in Path().iterdir()) == ["album", "out.npz"]


def test_h5_reads_as_hloc_reads_it(model_files, album):
    ok("embed", model_files["netvlad"], album, "-o", "out.h5")
    with h5py.File("out.h5") as file:
        names = set()
        file.visititems(
            lambda _, item: names.add(item.parent.name.strip("/")) if isinstance(item, h5py.Dataset) else None
        )
        assert len(names) == 9 and file["day/0.jpg/image_size"][:].tolist() == [256, 192]
        vectors = np.stack([file[name]["global_descriptor"] for name in sorted(names)])
    assert_rows_match_names(model_files["netvlad"], album, sorted(names), vectors)


def test_bags_of_words_are_written_sparse(model_files, album):
    ok("embed", model_files["sift-bow"], album, "-o", "out.npz")
    wanted = netvlad.load(model_files["sift-bow"]).embed([album / name for name in np.load("out.npz")["names"]])
    assert (scipy.sparse.load_npz("out.npz") != wanted).nnz == 0
    assert "dense" in refused("embed", model_files["sift-bow"], album, "-o", "out.h5")


@pytest.mark.parametrize("output", ["out.npz", "out.h5"])
def test_a_file_is_not_replaced_by_less_or_by_another_models(model_files, album, output):
    for images in (album / "day", album, album):
        ok("embed", model_files["netvlad"], images, "--root", album, "-o", output)
    assert "other images" in refused("embed", model_files["netvlad"], album / "day", "-o", output)
    assert "--overwrite" in refused("embed", model_files["sift-vlad"], album, "-o", output)
    ok("embed", model_files["sift-vlad"], album, "-o", output, "--overwrite")


def test_damaged_images_are_named_or_skipped(model_files, album):
    for name in ("day/1.jpg", "day/3.jpg"):
        (album / name).write_bytes((album / name).read_bytes()[:2000])
    message = refused("embed", model_files["netvlad"], album, "-o", "out.h5")
    assert "day/1.jpg" in message and "day/3.jpg" in message and not Path("out.h5").exists()
    for output in ("out.npz", "out.h5"):
        ok("embed", model_files["netvlad"], album, "-o", output, "--skip-damaged")
    file = np.load("out.npz")
    assert file["skipped"].tolist() == json.loads(h5py.File("out.h5").attrs["skipped"]) == ["day/1.jpg", "day/3.jpg"]
    assert_rows_match_names(model_files["netvlad"], album, file["names"], file["embeddings"])


@pytest.mark.parametrize(("changed", "resumed"), [(None, 4), ("day/3.jpg", 3)])
def test_an_interrupted_run_resumes(model_files, album, photos, monkeypatch, changed, resumed):
    decode = batches.decode

    def interrupted(source, *rest):
        if source.endswith("4.jpg"):
            raise KeyboardInterrupt
        return decode(source, *rest)

    monkeypatch.setattr(batches, "MAX_GPU_BATCH", 1)
    monkeypatch.setattr(batches, "decode", interrupted)
    arguments = ["embed", model_files["netvlad"], album, "-o", "out.npz", "--device", "cpu"]
    refused(*arguments)
    monkeypatch.setattr(batches, "decode", decode)
    if changed:
        shutil.copy(photos[20], album / changed)
    assert f"Resuming after {resumed} of 9" in ok(*arguments).err
    file = np.load("out.npz")
    assert_rows_match_names(model_files["netvlad"], album, file["names"], file["embeddings"])
