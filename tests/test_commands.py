"""Mistakes that users make on the command line."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import TINY, configure, folders, ok, refused

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train data=folders data.root=absent", "no folder"),
        ("train data=folders", "data.root="),
        ("train data.root=here", "data=NAME"),
        ("train data=folder", "Choose from"),
        ("train max_epochs=1", "Did you mean trainer.max_epochs"),
        ("train recipe.marign=1", "recipe.margin"),
        ("train +unheard=1", "unheard"),
        ("check +unheard=1", "unheard"),
        ("check test_data=table", "test_data= is an option of netvlad train"),
        ("eval recipe=places", "recipe= is an option of netvlad train"),
        ("train val_data=custom val_data.root=here", "write +val_data.root="),
        (f"train resume={__file__}", "is a file, and resume= and output_dir= name a folder"),
        ("train recipe.margin=-1", "recipe.margin=-1"),
        ("train seed=abc", "seed=abc"),
        ("train trainer.precision=half", "bfloat16"),
        ("train trainer.devices=x", "trainer options"),
        ("train resume=absent", "no run to resume"),
        ("train stray", "KEY=VALUE"),
        ("train --fast", "unrecognized arguments"),
        ("train seed=[", "--help"),
        ("eval model=absent", "no model file"),
        ("eval baselines=[surf]", "sift-bow"),
        ("eval rerank=5", "model=FILE"),
        ("embed absent absent -o out.npz", "no file or folder"),
        ("embed absent . -o out.npz", "no images"),
        ("embed . model.safetensors -o out.npz", "goes before them"),
        ("serach", "search"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(arguments, message):
    assert message in refused(*arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["2024_01", "1.10", "a=b,c [1] (x)", "фото", "it's", 'say "hi"', "back\\slash", "null x"]
)
def test_paths_need_no_extra_quotes(name):
    config = configure("train", [*folders(name), f"output_dir={name}"])
    assert config["data"]["root"] == config["output_dir"] == str(Path.cwd() / name)


def test_faults_in_the_data_stop_training_before_it_starts(street):
    def message(spoil):
        shutil.rmtree("data", ignore_errors=True)
        shutil.copytree(street / "images", "data")
        spoil(sorted(Path("data/train/queries").iterdir()))
        return refused("train", *folders("data"), *TINY, "output_dir=out")

    assert "no images in" in message(lambda files: [file.unlink() for file in files])
    assert "IMG_1.jpg" in message(lambda files: files[0].rename(files[0].with_name("IMG_1.jpg")))
    assert "not an image" in message(lambda files: files[0].write_text("x"))
    assert "No train query" in message(
        lambda files: [f.rename(f.with_name(f"@{i}@999@.jpg")) for i, f in enumerate(files)]
    )
    assert "share 1 images" in message(lambda files: shutil.copy(next(Path("data/test/queries").iterdir()), files[0]))
    assert not Path("out").exists()


def test_a_run_is_never_overwritten_in_silence(trained, street):
    shutil.copytree(trained, "out")
    before = Path("out/metrics.json").read_text()
    arguments = ["train", *folders(street), *TINY, "trainer.max_epochs=0", "output_dir=out"]
    assert "already holds a run" in refused(*arguments)
    assert (
        "earlier-1" in ok("eval", "model=out/model.safetensors", *folders(street), "baselines=[]", "output_dir=out").err
    )
    assert Path("out/earlier-1/metrics.json").read_text() == before
    ok(*arguments, "overwrite=true")


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train sed=1", "embed --nope"])
def test_help_and_typos_do_not_wait_for_torch(arguments):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "netvlad", *arguments.split()], capture_output=True, text=True
    )
    assert "netvlad.cli" in ran.stderr and " torch" not in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.parametrize("script", ["train", "eval"])
def test_the_scripts_call_into_the_package(script):
    printed = subprocess.check_output(
        [sys.executable, CHECKOUT / f"{script}.py", "backbone=vgg16", "--cfg", "job"], text=True
    )
    assert "vgg16.tv_in1k" in printed


@pytest.mark.download
def test_a_wheel_trains_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", CHECKOUT], check=True)
    script = "import netvlad.cli.main as cli; assert 'site' in cli.__file__; cli.main('train')"
    small = ["data.train=30", "data.val=10", "data.test=10", "trainer.max_epochs=1"]
    printed = subprocess.check_output([sys.executable, "-c", script, *small], cwd="site", text=True)
    assert all(word in printed for word in ("synthetic", "sift-bow", "Next, try"))
