"""Work that cannot fit is refused before it starts, and what is searched from disk ranks as it would in memory."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, folders, ok, refused
from test_indexes import WORDS, assert_ranks_as, bags, plain_scores, unit_rows

from netvlad import resources, whitening
from netvlad.places import preparing
from netvlad.retrieval import descriptors
from netvlad.retrieval.descriptors import Descriptors
from netvlad.retrieval.index import search_by_shards
from netvlad.scratch import ScratchFile
from netvlad.training import cache
from netvlad.whitening import Whitening


@pytest.mark.parametrize(("short", "named"), [("free_disk", "of disk in"), ("free_memory", "of main memory")])
def test_what_cannot_fit_is_refused_before_the_images_are_read(trained, street, monkeypatch, short, named):
    model = trained / "model.safetensors"
    monkeypatch.setattr(resources, short, lambda where: 1000)
    monkeypatch.setattr(preparing, "sound_images", lambda *arguments: pytest.fail("the images were read"))
    for arguments in (["train", *TINY], ["eval", f"model={model}", "device=cpu"], ["calibrate", f"model={model}"]):
        assert named in refused(*arguments, *folders(street))
    writers = [("embed", "e.npz"), ("index", "map")] if short == "free_disk" else [("pairs", "pairs.txt")]
    for name, output in writers:
        assert named in refused(name, model, street, "-o", output)
    assert not list(Path().iterdir())


def test_the_stated_disk_covers_what_a_run_writes(street, monkeypatch):
    stated, ends, used = [], {}, []
    check, write = resources.Needs.check, ScratchFile.write

    def takes_room(scratch):
        """A shard store's files have names, and stay on disk once they are closed."""
        name = scratch.file.name
        return name.exists() if isinstance(name, Path) else not scratch.file.closed

    def watched(file, offset, values):
        ends[file] = max(ends.get(file, 0), offset + values.nbytes)
        used.append(sum(end for other, end in ends.items() if takes_room(other)))
        write(file, offset, values)

    def stated_and_written(*arguments):
        used.clear()
        assert "Needs about" in ok(*arguments, *folders(street)).err
        return stated[-1].disk, max(used)

    monkeypatch.setattr(resources.Needs, "check", lambda needs, *rest: stated.append(needs) or check(needs, *rest))
    monkeypatch.setattr(ScratchFile, "write", watched)
    need, written = stated_and_written("train", *TINY, "trainer.max_epochs=1", "output_dir=out")
    written += sum(Path("out", name).stat().st_size for name in ("model.safetensors", "checkpoint.pt"))
    assert written <= need < 3 * written
    evaluate = ["eval", "model=out/model.safetensors"]
    need, written = stated_and_written(*evaluate, "baselines=[vlad,bow]", "output_dir=cnn")
    assert 0.99 * written <= need < 1.2 * written  # the stores' small indexes are not counted
    # The need allows for all the keypoints that SIFT keeps of a photo. These plain drawings have far fewer.
    need, written = stated_and_written(*evaluate, "baselines=[sift-vlad,sift-bow]", "output_dir=sift")
    assert written <= need


def test_the_cache_leaves_room_for_the_rest(street, monkeypatch):
    """The cache takes 6 MB, so it would fit if the rest of the run needed nothing."""
    monkeypatch.setattr(cache, "free_memory", lambda device: 10 * 10**6)
    assert "GB on disk" in ok("train", *folders(street), *TINY, "trainer.max_epochs=1", "output_dir=out").err


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_counts(monkeypatch, line, file):
    Path("own").write_text(f"3:cpu:/job\n{line}\n")
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("3000\n")
    Path("memory.max").write_text("max\n")
    monkeypatch.setattr(resources, "OWN_GROUPS", Path("own"))
    monkeypatch.setattr(resources, "CONTROL_GROUPS", Path())
    monkeypatch.setattr(resources, "_memory_in_use", lambda: 1000)
    assert resources.free_memory(resources.CPU) == 2000


@pytest.mark.parametrize("kind", ["vectors", "counts", "signatures"])
@pytest.mark.parametrize("k", [5, 100])
def test_a_search_by_shards_ranks_as_a_plain_one(monkeypatch, kind, k):
    random = np.random.default_rng(0)
    if kind == "vectors":
        stored, queries = (unit_rows(random.normal(size=(count, WORDS))) for count in (60, 15))
        stored[7] = 0
    else:
        stored, queries = bags(60, 0, kind == "signatures"), bags(15, 1, kind == "signatures")
    with Descriptors(60, WORDS, Path()) as database:
        for rows in np.array_split(random.permutation(60), 4):
            database.put(rows, stored[rows] if kind == "vectors" else [stored[row] for row in rows])
        monkeypatch.setattr(descriptors, "SHARD_BYTES", int(database.sizes.sum()) // 7)
        later = database.subset(slice(10, None))
        assert len(list(later.shards())) > 5 and not list(Path().iterdir())
        wanted = queries @ stored[10:].T if kind == "vectors" else plain_scores(queries, stored[10:])
        assert_ranks_as(search_by_shards(later, torch.device("cpu"))(queries, k), wanted)


def test_scratch_files_work_where_the_system_has_no_positioned_read(monkeypatch):
    monkeypatch.delattr("os.preadv")
    with Descriptors(3, 2, Path()) as stored:
        stored.fill([np.arange(6).reshape(3, 2)])
        assert stored[np.array([2, 0])].tolist() == [[4, 5], [0, 1]]


@pytest.mark.parametrize("dim", [None, 20])
def test_whitening_in_blocks_from_disk_equals_whitening_at_once(monkeypatch, dim):
    sample, new = F.normalize(torch.randn(80, 200) * torch.linspace(3, 1, 200) + 1).split(70)
    whole = Whitening.fit(sample, dim)(new)
    monkeypatch.setattr(whitening, "BLOCK_BYTES", 16 * 200 * 4)
    with Descriptors(70, 200, Path()) as stored:
        stored.fill([sample.numpy()])
        blocked = Whitening.fit(stored, dim)(new)
    torch.testing.assert_close(blocked @ blocked.T, whole @ whole.T, atol=1e-4, rtol=0)  # a direction's sign is free
