"""Maps that are added to, merged, converted and removed from, by processes that may be killed at any point."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import ok, refused
from filelock import FileLock
from PIL import Image
from test_codes import model_of, places
from test_launcher import on_two_nodes
from test_stored import STORED

import netvlad
from netvlad.retrieval import adder, arrivals, map_index, writer

VECTORS = places(200, 256, offset=1)
TINY_MODELS = {"dense": STORED / "3/frames/model.safetensors", "bags": STORED / "2/map/model.safetensors"}
either_kind = pytest.mark.parametrize("model_file", TINY_MODELS.values(), ids=TINY_MODELS)


def map_of(count, folder="map"):
    stored = netvlad.Map(folder, model_of(256))
    for row in range(count):
        stored.add_vectors(VECTORS[row], positions=[{"x": row, "y": 0}])
    return stored


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def holdings(folder):
    stored = netvlad.Map(folder)
    return [(image, stored.search_vectors(stored.vector(image.row), k=1)[0][0].row) for image in stored]


def test_frames_are_merged_into_few_segments_and_written_few_times(monkeypatch):
    written, write = [], writer.write_segment
    monkeypatch.setattr(writer, "write_segment", lambda *given: written.append(len(given[2])) or write(*given))
    stored = map_of(150)
    assert len(list(Path("map/segments").iterdir())) <= 12 and sum(written) <= 4 * 150
    assert [(image.row, image.name, image.position["x"]) for image in stored] == [(n, str(n), n) for n in range(150)]
    assert all(stored.search_vectors(VECTORS[row], k=1)[0][0].row == row for row in range(0, 150, 7))
    assert stored.vector(99) == pytest.approx(VECTORS[99], abs=2e-4)


@either_kind
def test_a_removed_image_leaves_the_map_and_the_disk(model_file, photos):
    stored = netvlad.Map("map", netvlad.load(model_file))
    for number, photo in enumerate(photos[:9]):
        stored.add(photo, names=[f"photo-{number}"], photos=number != 5)
    stored.add(photos[2], names=["photo-2"], positions=[{"x": 123.25, "y": 456.5}])
    stored.add(photos[4], names=["photo-4"], positions=[{"x": 4, "y": 4}])
    assert stored.search(photos[2])[0][0].name == "photo-2"
    vector = stored.vector(2)
    vector = vector.signatures if stored.model.is_sparse else vector.astype(np.float16)
    traces = [stored.photo(2), vector.tobytes(), b"photo-2", np.array([123.25, 456.5]).tobytes()]
    assert all(trace in all_bytes("map") for trace in traces)
    assert "photo-77" in refused("remove", "map", "photo-2", "photo-77") and len(stored) == 9
    assert "Removed 2 images. map holds 7." in ok("remove", "map", "photo-2", "photo-8").out
    assert not any(trace in all_bytes("map") for trace in traces)
    assert "photo-2" not in stored and "photo-2" not in [match.name for match in stored.search(photos[2], k=9)[0]]
    best = stored.search(photos[4], verify=stored.model.is_sparse)[0][0]
    assert (best.name, best.row, best.position) == ("photo-4", 4, {"x": 4, "y": 4})
    with pytest.raises(netvlad.InputError, match="no image in row 2"):
        stored.photo(2)
    facts = json.loads(ok("info", "map", "--json").out)
    assert (facts["images"], facts["with_photos"], facts["with_positions"]) == (7, 6, 7)
    assert stored.remove(ok("info", "map", "--names").out.split()) == 7 and stored.search(photos[0]) == [[]]
    assert stored.add(photos[2]) == 1 and stored.search(photos[2])[0][0].row == 9


def test_info_on_a_model():
    facts = json.loads(ok("info", TINY_MODELS["dense"], "--json").out)
    assert (facts["kind"], facts["method"], facts["dim"]) == ("model", "netvlad", 64)
    assert facts["fingerprint"] in ok("info", TINY_MODELS["dense"]).out
    assert "no model or map" in refused("info", "absent") and "not a model" in refused("info", STORED / "1/a.png")


@either_kind
def test_vectors_are_found_by_images_and_images_by_vectors(model_file, photos):
    model = netvlad.load(model_file)
    stored = netvlad.Map("map", model)
    stored.add(photos[0])
    for added in (2, 0):
        assert stored.add_vectors(model.encode(photos[1:3]), names=["b", "c"]) == added
    by_image, by_vector = stored.search(photos[:3]), stored.search_vectors(model.encode(photos[:3], query=True))
    assert [matches[0].row for matches in by_image] == [matches[0].row for matches in by_vector] == [0, 1, 2]
    for wrong in (np.ones((2, 5)), np.full(model.dim, np.nan), "a.jpg"):
        with pytest.raises(netvlad.InputError):
            stored.add_vectors(wrong)


def test_vectors_may_be_tensors_of_any_length():
    (best, *_) = map_of(3).search_vectors(5 * torch.from_numpy(VECTORS[1]).bfloat16())[0]
    assert (best.row, best.score) == (1, pytest.approx(1, abs=1e-3))


def test_a_frame_that_was_just_searched_for_is_embedded_once_and_with_no_lock(photos):
    stored, embedded = netvlad.Map("map", netvlad.load(TINY_MODELS["dense"])), []

    def note(features, inputs):
        with FileLock("map/.lock", timeout=0):
            embedded.extend(inputs[0])

    stored.add([])
    stored.model.features.register_forward_pre_hook(note)
    frame = Image.open(photos[0])
    stored.search(frame)
    stored.add(frame)
    frame.paste(Image.open(photos[9]))  # a camera fills the same buffer again
    stored.add(frame)
    assert len(embedded) == 2 and stored.search(photos[9])[0][0].row == 1


class Killed(BaseException):
    pass


def kill_at_each_step(monkeypatch, source, change):
    """Yields the map as each kill leaves it. From the fatal step on, no file is renamed or deleted any more."""
    for fatal in itertools.count():
        steps = itertools.count()

        def mortal(function, fatal=fatal, steps=steps):
            def call(*arguments, **options):
                if next(steps) >= fatal:
                    raise Killed
                return function(*arguments, **options)

            return call

        stored = netvlad.Map(shutil.copytree(source, f"killed-{fatal}"))
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, mortal(getattr(Path, name)))
            try:
                change(stored)
                return
            except Killed:
                pass
        yield stored.store.folder


@pytest.mark.parametrize("job", ["merge", "centre", "remove", "convert", "convert bags"])
def test_a_kill_at_any_step_loses_nothing(monkeypatch, job):
    source, change = {
        "merge": (lambda: map_of(7), lambda stored: stored.add_vectors(VECTORS[7], names=["new"])),
        "centre": (lambda: map_of(2), lambda stored: stored.add_vectors(VECTORS[2:11], names=list("abcdefghi"))),
        "remove": (lambda: map_of(10), lambda stored: stored.remove({"1", "9"} & {image.name for image in stored})),
        "convert": (lambda: shutil.copytree(STORED / "3/frames", "map"), lambda stored: stored.remove([])),
        "convert bags": (lambda: shutil.copytree(STORED / "1/map", "map"), lambda stored: stored.remove([])),
    }[job]
    monkeypatch.setattr(writer, "MIN_CENTRED", 10)
    source()
    change(netvlad.Map(shutil.copytree("map", "whole")))
    before, after, kills = holdings("map"), holdings("whole"), 0
    for folder in kill_at_each_step(monkeypatch, "map", change):
        assert holdings(folder) in (before, after)
        change(netvlad.Map(folder))
        assert holdings(folder) == after
        assert len(os.listdir(folder / "segments")) == netvlad.info(folder)["segments"]  # noqa: PTH208
        kills += 1
    assert kills >= 3


@pytest.mark.parametrize("holds_files", [True, False])
def test_a_search_outlives_a_merge_and_a_removal(monkeypatch, holds_files):
    """The other writer acts between the reader's choice of a shortlist and its reading of the vectors."""
    if not holds_files:  # as for the older segments of a large map
        monkeypatch.setattr("netvlad.retrieval.array_file.ArrayFile.hold", lambda file: None)
    monkeypatch.setattr(map_index, "SHORTLIST", 1)
    other, reader = map_of(15), netvlad.Map("map")
    changes = [lambda: other.add_vectors(VECTORS[15]), lambda: other.remove(["0", "1"])]

    def vectors(ids, read=reader.catalogue.vectors):
        if changes:
            changes.pop(0)()
        return read(ids)

    monkeypatch.setattr(reader.catalogue, "vectors", vectors)
    for _ in range(3):
        ((best,),) = reader.search_vectors(VECTORS[12], k=1)
        assert (best.name, best.position["x"], best.score) == ("12", 12, pytest.approx(1, abs=1e-3))
    assert not changes and len(reader) == 14


def test_two_writers_a_remover_and_a_reader_at_once():
    map_of(10)

    def add(rows):
        stored = netvlad.Map("map")
        return sum(stored.add_vectors(VECTORS[row], names=[f"v{row}"]) for row in rows)

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(add, range(10, 50)), pool.submit(add, range(30, 70))]
        jobs.append(pool.submit(lambda: [netvlad.Map("map").remove(str(row)) for row in range(5)]))
        reader = netvlad.Map("map")
        while not all(job.done() for job in jobs):
            for match in reader.search_vectors(VECTORS[7], k=3)[0]:
                assert match.score == pytest.approx(VECTORS[int(match.name.lstrip("v"))] @ VECTORS[7], abs=1e-3)
    assert jobs[0].result() + jobs[1].result() == 60 and jobs[2].result() == [1] * 5
    assert sorted(int(image.name.lstrip("v")) for image in reader) == list(range(5, 70))


def test_a_damaged_vector_or_a_lost_segment_is_named():
    netvlad.Map("map", model_of(256)).add_vectors(VECTORS)
    (segment,) = Path("map/segments").iterdir()
    vector = VECTORS[50].astype(np.float16).tobytes()
    segment.write_bytes(segment.read_bytes().replace(vector, bytes(len(vector))))
    with pytest.raises(netvlad.InputError, match="the vector of 50"):
        netvlad.Map("map").search_vectors(VECTORS[50])
    segment.unlink()
    assert f"{segment.name} is gone" in refused("info", "map")


def test_two_nodes_index_as_one_does_also_after_a_kill(photos):
    arguments = ["index", TINY_MODELS["dense"], *photos[:8], "--device", "cpu", "-o"]
    ok(*arguments, "one")
    assert all(code for code, _, _ in on_two_nodes(*arguments, "two", dies_at=photos[7]))
    # The first node's share was stored before the kill, so nobody decodes photos[0] again.
    first, second = on_two_nodes(*arguments, "two", started_by="torchrun", dies_at=photos[0])
    assert first[0] == 0 and "Added 8 of 8" in first[1] and second == (0, "", "")
    one, two = netvlad.Map("one"), netvlad.Map("two")
    assert list(one) == list(two) and not list(Path("two").glob(".embedding*"))
    for row in range(8):
        assert one.photo(row) == two.photo(row) and one.vector(row) == pytest.approx(two.vector(row), abs=1e-3)


@either_kind
def test_a_large_job_that_is_stopped_and_run_again_gives_the_same_map(monkeypatch, model_file, photos):
    model, images = netvlad.load(model_file), [*photos[:4], shutil.copy(photos[0], "copy.jpg"), *photos[4:9]]
    netvlad.Map("at once", model).add(images)
    monkeypatch.setattr(adder, "FEW_IMAGES", 1)
    monkeypatch.setattr(arrivals, "SEGMENT_IMAGES", 3)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(
            arrivals, "_records", mock.Mock(wraps=arrivals._records, side_effect=[mock.DEFAULT] * 2 + [Killed])
        )
        netvlad.Map("map", model).add(images)
    monkeypatch.setattr(model.features, "map", lambda *given: pytest.fail("an image was embedded again"))
    assert len(netvlad.Map("map")) == 6 and netvlad.Map("map", model).add(images) == 3
    assert holdings("map") == holdings("at once") and netvlad.Map("map").photo(9) == netvlad.Map("at once").photo(9)
