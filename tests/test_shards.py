"""The shard store gives back what was put in, and nothing stale or damaged."""

from pathlib import Path

import numpy as np
import pytest
import torch

import netvlad
from netvlad.images.survey import DIGEST, digests
from netvlad.retrieval.shards import Chunk, ShardStore, compute_missing, embed_into

CONTENTS = np.frombuffer(np.random.default_rng(0).bytes(12 * 9) + bytes(12), DIGEST)
VECTORS = np.arange(40, dtype=np.float32).reshape(10, 4)


def fill(images, devices=1):
    """Which of these images had to be computed, two at a time and in half a second each."""
    images, computed = np.array(images), []

    def encoder(rows):
        for part in np.split(images[rows], range(2, len(rows), 2)):
            computed.extend(part)
            yield [Chunk(VECTORS[part], len(part) / 2)]

    with ShardStore(Path("store"), "model", CONTENTS[images], 4) as store:
        compute_missing([store], [encoder] * devices)
        assert (store[:] == VECTORS[images]).all() and (store.seconds == 0.5).all()
    return sorted(computed)


def test_rows_are_found_by_content_in_any_order():
    assert fill([0, 1, 2, 9], devices=3) == [0, 1, 2, 9]
    assert fill([5, 9, 2, 4, 2]) == [4, 5]
    assert fill([4, 0, 9]) == [] and len(list(Path("store").glob("*/*"))) == 4


@pytest.mark.parametrize("suffix", ["data", "index"])
@pytest.mark.parametrize(("damage", "lost"), [("cut", [9]), ("changed", [0])])
def test_damaged_rows_are_computed_again_once(suffix, damage, lost):
    fill(range(10))
    file = next(Path("store").glob(f"*/*.{suffix}"))
    content = file.read_bytes()
    file.write_bytes(content[:-3] if damage == "cut" else content[:13] + b"\x01" + content[14:])
    assert fill(range(10)) == lost and fill(range(10)) == []


def test_bytes_of_any_length_are_kept():
    records = [b"keypoints", b"", b"\0"]
    with ShardStore(Path("store"), "extra", CONTENTS[:3]) as store:
        store.put(range(3), records)
    with ShardStore(Path("store"), "extra", CONTENTS[:3]) as store:
        assert not store.is_missing.any() and [bytes(record) for record in store.records(slice(3))] == records


def test_another_model_precision_or_role_reuses_nothing(photos):
    model, contents = netvlad.fit("resnet18-bow", photos[:4], 8, 64 * 48, "random", device="cpu"), digests(photos[:4])

    def missing(queries=0):
        with ShardStore.for_model(Path("store"), [model], contents, queries) as store:
            return store.is_missing.tolist()

    with embed_into(Path("store"), [model.place("cpu", "float32")], photos[:4]):
        assert missing() == [False] * 4 and missing(queries=1) == [False, False, False, True]
    model.place("cpu", "bfloat16")
    assert all(missing())
    with torch.no_grad():
        model.place("cpu", "float32").aggregation.vocabulary.centres[0] += 1
    assert all(missing())
