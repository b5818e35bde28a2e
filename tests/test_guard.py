"""No command replaces or deletes what it did not make."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from conftest import TINY, command, fingerprint, folders, metrics, ok, refused, run
from PIL import Image
from test_interop import layer, nanne
from test_stopping import signal_at

import netvlad
from netvlad.cli.main import EXPERIMENTS
from netvlad.cli.tools import COMMANDS
from netvlad.places.folders import read_folders
from netvlad.places.table import write_table
from netvlad.training import validation
from netvlad.training.module import Training

QUICK = [*TINY, "trainer.max_epochs=0"]
TABLE = ["data=table", "data.path=table.csv"]
# For each use of a command: its arguments, with {} for where it writes, and that path's ending; or a folder's files.
WRITERS = {
    "embed": ("model album -o {} --overwrite", ".npz"),
    "fit": ("sift-vlad album -o {} --overwrite", ".safetensors"),
    "shrink": ("model album --dim 16 -o {} --overwrite", ".safetensors"),
    "index": ("model album -o {}", ""),
    "search": ("map album/0.jpg --picture {}", ".jpg"),
    "search for a drive": ("located album -o {}", ".gpx"),
    "search for GeoJSON": ("located album --sequence -o {}", ".geojson"),
    "pairs": ("model album -o {} --overwrite", ".txt"),
    "export": ("model -o {}", ".onnx"),
    "import": ("other.pth -o {} --overwrite", ".safetensors"),
    "train": (" ".join([*TABLE, *QUICK, "output_dir={} overwrite=true"]), None),
    "eval": (" ".join([*TABLE, "model=model baselines=[] output_dir={}"]), None),
    "check": (" ".join([*TABLE, "output_dir={}"]), None),
    "classify": ("train=classes words=8 mirror=false output_dir={}", None),
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def desk(trained, street, photos):
    """Inputs for every command."""
    for folder, chosen in {"album": photos[:3], "classes/a": photos[:6], "classes/b": photos[6:12]}.items():
        Path(folder).mkdir(parents=True)
        for number, photo in enumerate(chosen):
            shutil.copy(photo, f"{folder}/{number}.jpg")
    shutil.copy(trained / "model.safetensors", "model")
    write_table(read_folders(street), "table.csv")
    ok("index", "model", "album", "-o", "map")


def test_the_property_covers_every_command():
    writers = {name.split()[0] for name in WRITERS}
    assert {*writers, "label", "info", "calibrate", "remove"} == {*COMMANDS, *EXPERIMENTS}  # these print, or edit


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_output_and_nothing_else(desk, name):
    (template, suffix), name = WRITERS[name], name.split()[0]
    if template.startswith("located"):
        Path("gps.csv").write_text("path,lat,lon\n" + "".join(f"album/{row}.jpg,50.00{row},8\n" for row in range(3)))
        ok("index", "model", "album", "--positions", "gps.csv", "-o", "located")
    if name == "import":
        vgg = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        torch.save(nanne(vgg, *layer(512)), "other.pth")
    own = Path(f"own{suffix or ''}")
    for _ in range(2):
        ok(name, *template.format(own).split())
    targets = [Path("target") / file.name for file in own.iterdir() if file.is_file()] if suffix is None else []
    shutil.rmtree(own) if own.is_dir() else own.unlink()
    Path("notes").write_text("Dear diary\n")
    np.savez("arrays.npz", mine=[1])
    for target in targets or [Path(f"target{suffix}")]:
        target.parent.mkdir(exist_ok=True)
        strangers = ["notes", "album/1.jpg", "arrays.npz"] + ["table.csv"] * (target.name != "split.csv")
        for source, place in [*((file, shutil.copy) for file in strangers), ("album/2.jpg", os.link)]:
            place(source, target)
            before = contents()
            assert target.name in refused(name, *template.format(target.parts[0]).split())
            assert contents() == before
            target.unlink()


def test_an_input_is_never_an_output(desk, trained, street):
    shutil.copytree(trained, "run")
    Path("link").symlink_to("run")
    ok("search", "map", "album/0.jpg", "--picture", "album/matches.png")
    before, own_table = contents(), ["data=table", "data.path=link/split.csv", "output_dir=run"]
    for arguments in (
        ["pairs", "model", "album", "-o", "model", "--overwrite"],
        ["search", "map", "album", "--picture", "album/matches.png"],
        ["fit", "resnet18-vlad", "album", "--weights", "model", "-o", "model", "--overwrite"],
        ["train", *folders(street), *QUICK, "model=link/model.safetensors", "output_dir=run", "overwrite=true"],
        ["train", *own_table, *QUICK, "overwrite=true"],
        ["check", *own_table],
    ):
        assert "is an input" in refused(*arguments)
    assert "part of the map" in refused("fit", "sift-vlad", "album", "-o", "map/model.safetensors", "--overwrite")
    assert "data=NAME" in refused("calibrate", "model=model")
    with pytest.raises(netvlad.InputError, match="no model file"):
        netvlad.load("model").save("album/0.jpg")
    assert contents() == before


@pytest.mark.parametrize("output", ["e.npz", "e.h5"])
def test_images_of_the_same_names_do_not_pass_for_the_same_images(desk, output):
    shutil.copytree("classes/b", "night")
    ok("embed", "model", "classes/a", "-o", output)
    assert "other images" in refused("embed", "model", "night", "-o", output)
    ok("pairs", "model", "classes/a", "-o", "pairs.txt")
    assert "other images" in refused("pairs", "model", "album", "-o", "pairs.txt")


def test_a_run_gives_way_only_to_a_whole_one(trained, street, monkeypatch):
    shutil.copytree(trained, "out")
    before, again = contents(), ["train", *folders(street), *TINY, "seed=1", "trainer.max_epochs=1"]
    signal_at(monkeypatch, Training, "training_step", 3)
    refused(*again, "output_dir=out", "overwrite=true")
    assert before.items() <= contents().items()
    ok("train", "resume=out")
    assert len(metrics()["training"]["epochs"]) == 2 and fingerprint("out") != fingerprint(trained)
    assert {file.name for file in Path("out").iterdir()} == {file.name for file in trained.iterdir()}
    finished = fingerprint("out")
    monkeypatch.setattr(validation, "validate", lambda *arguments: [100.0] * 5)  # the next epoch is the best
    signal_at(monkeypatch, Training, "training_step", 12)
    assert "(best)" in refused("train", "resume=out", "trainer.max_epochs=9")
    assert fingerprint("out") == finished


def test_a_run_with_no_checkpoint_does_not_resume_over_its_model(trained):
    shutil.copytree(trained, "out", ignore=shutil.ignore_patterns("checkpoint.pt"))
    before = contents()
    assert "no checkpoint.pt" in refused("train", "resume=out") and contents() == before


def test_the_demo_leaves_a_users_street_alone(photos):
    Path("out/street/images").mkdir(parents=True)
    shutil.copy(photos[0], "out/street/images/mine.jpg")
    assert "mine.jpg" in refused("check", "output_dir=out") and len(contents()) == 1


def test_a_killed_writers_files_go_with_the_next_write(desk):
    killed = "import os\nfrom netvlad.files import replacing\nwith replacing('a', 'model'): os.kill(os.getpid(), 9)"
    subprocess.run([command()[0], "-c", killed])
    assert list(Path().glob(".*"))
    subprocess.run(command("pairs", "model", "album", "-o", "pairs.txt"), check=True)
    assert not list(Path().glob(".*"))


def test_a_full_disk_at_a_checkpoint_gets_a_message(street, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert "checkpoint.pt: No space left" in refused("train", *folders(street), *QUICK, "output_dir=out")


def test_a_name_that_is_not_utf8_reaches_every_output(desk, street):
    name = os.fsdecode(b"caf\xe9.jpg")
    Path("album/0.jpg").rename(Path("album", name))
    for output in ("e.npz", "e.h5"):
        ok("embed", "model", "album", "-o", output)
    assert name in np.load("e.npz")["names"]
    ok("pairs", "model", "album", "-o", "pairs.txt")
    assert b"caf\xe9.jpg" in Path("pairs.txt").read_bytes().split()
    ok("index", "model", "album", "-o", "new")
    printed = subprocess.check_output(command("search", "new", "album", "--picture", "p.png"))
    assert b"caf\xe9.jpg" in printed and Image.open("p.png").width
    shutil.copytree(street, "data")
    for image in Path("data").rglob("@*.jpg"):
        image.rename(image.with_name(f"{image.stem}@@@@@@@@@@@{name}"))
    for arguments in (["check"], ["train", *QUICK]):
        assert not run(*arguments, *folders("data")).failed
