"""Hydra as its users know it."""

import re
from pathlib import Path

import pytest
from conftest import TINY, configure, fingerprint, folders, metrics, ok, refused, run

CHECKOUT = Path(__file__).parents[1]
EXPERIMENT = """# @package _global_
defaults:
  - override /data: folders
  - override /recipe: paper
paths:
  data: ${oc.env:STREETS}
data:
  root: ${paths.data}/london
recipe:
  clusters: 16
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_an_experiment_file_with_paths_from_the_environment(monkeypatch):
    monkeypatch.setenv("STREETS", "my streets, 2024")
    write("conf/experiment/mine.yaml", EXPERIMENT)
    config = configure("train", ["--config-dir", "conf", "+experiment=mine", "output_dir=${oc.env:STREETS}/out"])
    assert config["data"]["root"] == str(Path("my streets, 2024/london").absolute()) and "paths" not in config
    assert config["output_dir"] == str(Path("my streets, 2024/out").absolute())
    assert (config["recipe"]["name"], config["recipe"]["clusters"]) == ("paper", 16)
    assert "--config-dir" in refused("train", "+experiment=mine")
    assert "gsv_cities, mine" in refused("train", "-cd", "conf", "+experiment=yours")
    write("conf/experiment/mine.yaml", EXPERIMENT + "  temperature: 0.5\n")
    assert "recipe.temperature has no effect" in refused("train", "-cd", "conf", "+experiment=mine")


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_a_primary_config_of_ones_own(flag):
    write("conf/mine.yaml", "defaults: [train, _self_]\nseed: 7\nhydra: {run: {dir: 'runs/${seed}'}}\n")
    config = configure("train", [flag, "conf", "--config-name", "mine", "backbone=vgg16"])
    assert config["seed"] == 7 and config["output_dir"] == str(Path("runs/7").absolute())


def test_hydras_folder_is_the_runs():
    config = configure("train", ["hydra.run.dir=2024_01", "cache.dir=${hydra:runtime.output_dir}/cache"])
    assert Path(config["cache"]["dir"]).parent == Path(config["output_dir"]) == Path("2024_01").absolute()
    assert "same setting" in refused("train", "hydra.run.dir=a", "output_dir=b")
    moved = configure("train", [*folders("photos"), "output_dir=out", "hydra.job.chdir=true"])
    assert moved["data"]["root"] == str(Path("photos").absolute())


def test_a_list_of_models_needs_no_extra_quotes():
    config = configure("eval", ["model=[a b/2024_01.npz, é=1.h5,'x,y.npz']"])
    assert config["model"] == [str(Path(name).absolute()) for name in ("a b/2024_01.npz", "é=1.h5", "x,y.npz")]


def test_a_runs_own_config_repeats_it_and_never_replaces_it(trained):
    assert "already holds a run" in refused("train", f"--config-name={trained}/config.yaml")
    ok("train", "--config-dir", trained, "--config-name", "config", "output_dir=out")
    assert fingerprint("out") == fingerprint(trained)


def test_a_sweep_ends_with_one_table_even_if_a_job_fails(street):
    quick = [*folders(street), *TINY, "trainer.max_epochs=0"]
    ran = run("train", "--multirun", *quick, "seed=1,-1", "output_dir=sweep é")
    recall = metrics("sweep é/0")["validation"]["recall"]["1"]
    assert re.search(rf"job +seed +val R@1 .*\n.*\n0 +1 +{recall:.1f} .* done\n1 +-1 +failed", ran.out)
    assert ran.failed and "Job 1 of the sweep failed" in ran.err and not list(Path("sweep é").glob(".*"))


def test_submitits_local_launcher_runs_the_jobs(street):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    write(
        "conf/experiment/mine.yaml",
        f"# @package _global_\ndefaults: [override /data: folders]\ndata: {{root: {street}}}",
    )
    sweep = ["-m", "hydra/launcher=submitit_local", "data.radius=25,40", "hydra.sweep.dir=sweep"]
    ran = ok("check", "--config-dir=conf", "+experiment=mine", *sweep)
    assert re.search(r"0 +25 +done\n1 +40 +done", ran.out)
    assert all(Path("sweep", job, "split.csv").exists() for job in "01") and Path("sweep/.submitit").is_dir()


def test_nothing_imports_hydras_internals():
    assert not [file for file in CHECKOUT.glob("netvlad/**/*.py") if "hydra._internal" in file.read_text("utf-8")]
