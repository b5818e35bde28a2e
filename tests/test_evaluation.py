import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, folders, metrics, ok
from test_mining import line

import netvlad
from netvlad.evaluation import compare
from netvlad.evaluation.charts import areas
from netvlad.evaluation.recall import Outcome, by_role, precision_curve, rank
from netvlad.evaluation.writing import save_results
from netvlad.features.backbone import Backbone
from netvlad.places.folders import parse_name, read_folders
from netvlad.places.table import write_table
from netvlad.retrieval.descriptors import Descriptors


def in_database_order(split, k):
    """Every query likes the first database image best, then the second, and so on."""
    with Descriptors(len(split.paths), 1, Path()) as stored:
        stored.fill([np.linspace(1, 0.1, len(split.database))[:, None], np.ones((len(split.queries), 1))])
        return rank(split, *by_role(split, stored), torch.device("cpu"), k)


def test_recall_counts_all_queries_and_includes_the_radius():
    split = line([0, 100, 200], [25, 100, 225.001, 999])
    outcome = Outcome(split, in_database_order(split, 20))
    assert [outcome.recall(n) for n in (1, 2, 20)] == [25, 50, 50]


def test_tokyo_rules():
    panoramas = line(range(120), [0], panoramas=np.arange(121) // 12)
    assert in_database_order(panoramas, 3).ids.tolist() == [[0, 12, 24]]
    dated = line(range(100), [0, 0], visits=[*[1] * 98, 2, 2, 1, 2])
    dated = replace(dated, database=replace(dated.database, other_visits_only=True))
    assert in_database_order(dated, 3).ids.tolist() == [[98, 99, -1], [0, 1, 2]]


def test_the_precision_curve_treats_ties_together():
    curve = precision_curve(np.array([0.5, 0.9, 0.5, -np.inf]), np.array([True, True, False, False]))
    assert np.array(curve) == pytest.approx(np.array([[0.9, 0.5], [1, 2 / 3], [1, 2]]))


def test_the_default_table_runs_the_trunk_once_for_all_methods(trained, street, monkeypatch):
    seen, trunk = [], Backbone.trunk
    monkeypatch.setattr(Backbone, "trunk", lambda self, pixels: seen.append(len(pixels)) or trunk(self, pixels))
    printed = ok("eval", f"model={trained}/model.safetensors", *folders(street), "device=cpu", "output_dir=out").out
    found = metrics()
    assert sum(seen) == 60 + 6  # the report shows the clusters of six
    assert list(found["methods"]) == ["netvlad", "netvlad+search", "vlad", "bow", "sift-vlad", "sift-bow"]
    assert found["methods"]["netvlad"]["recall"] == metrics(trained)["methods"]["netvlad"]["recall"]
    assert found["methods"]["sift-vlad"]["dim"] == found["methods"]["netvlad"]["dim"]
    chance = found["protocol"]["chance_recall"]["1"]  # random weights at this size do little better than that
    assert all(found["methods"][name]["recall"]["1"] > 5 * chance for name in ("sift-vlad", "sift-bow"))
    assert "30 queries against 30" in printed and "within 25 m" in printed
    rows = list(csv.DictReader(Path("out/queries.csv").read_text("utf-8-sig").splitlines()))
    firsts = [row["first_right"] == "1" for row in rows if row["method"] == "bow"]
    assert 100 * np.mean(firsts) == pytest.approx(found["methods"]["bow"]["recall"]["1"])


def test_baselines_use_the_pretrained_weights_and_need_no_model(trained, street, monkeypatch):
    monkeypatch.setattr(compare, "MAX_VLAD_DIM", compare.MIN_VLAD_DIM)  # else VLAD's size follows the model's
    shared = [*folders(street), "baselines=[vlad]", "device=cpu", "precision=float32"]
    ok("eval", f"model={trained}/model.safetensors", *shared, "output_dir=beside")
    ok("eval", *TINY[:4], *shared, "output_dir=alone")
    assert metrics("beside")["methods"]["vlad"]["recall"] == metrics("alone")["methods"]["vlad"]["recall"]


def test_reranking_reorders_only_the_top(trained, street):
    ok(
        "eval",
        f"model={trained}/model.safetensors",
        *folders(street),
        "baselines=[]",
        "rerank=5",
        "verify=20",
        "output_dir=out",
    )
    plain, reranked, verified = (
        metrics()["methods"][f"netvlad{look}"]["recall"] for look in ("", "+rerank", "+verify")
    )
    assert reranked["5"] == plain["5"] and verified["20"] == plain["20"] and verified["1"] > plain["1"]


def test_images_that_were_trained_on_are_avoided_or_declared(street):
    write_table(replace(read_folders(street), splits=None), "all.csv")
    data = ["data=table", "data.path=all.csv"]
    ok("train", *data, *TINY, "trainer.max_epochs=0", "output_dir=run")
    evaluate = ["eval", "model=run/model.safetensors", *data, "baselines=[]"]
    assert "Split test" in ok(*evaluate).out
    assert "was trained on" in ok(*evaluate, "split=all").out


def test_the_report_in_a_browser(trained, street):
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("chromium is not installed")
    hostile = "<img src=x onerror=document.title=1>&\"'"
    shutil.copytree(street / "images/test", "data")
    for file in Path("data/queries").iterdir():
        file.rename(file.with_name(f"{file.stem}@@@@@@@@@@@{hostile}@.jpg"))
    models, places = {f"$\\{hostile}$": trained / "model.safetensors"}, netvlad.read("folders", root="data")
    settings = {"note": hostile, "logger": {"api_key": "s3cret"}}
    results = netvlad.evaluate(models, places, ["sift-bow"], output_dir="out", settings=settings)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("out/report.html").absolute().as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert hostile in page.locator("h3").first.inner_text() and page.title().startswith("Place recognition")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator(".settings").inner_text().splitlines() == [f"note={hostile}", "logger.api_key=(hidden)"]
        assert (
            f"score {next(iter(results.values())).ranking.scores[0, 0]:.3f}"
            in page.locator("article").first.inner_text()
        )
        for miss in page.locator("article.failed").all():
            query, wanted = (parse_name(image.get_attribute("title")) for image in miss.locator(".asked img").all())
            assert abs(query.east - wanted.east) <= 25
        total = page.locator("article:visible").count()
        for name in ("failed", "disagree"):
            page.check(f"#{name}")
            assert 0 < page.locator("article:visible").count() == page.locator(f"article.{name}").count() < total


def test_a_runs_report_has_its_curves_and_settings(trained, street):
    results = netvlad.evaluate(trained / "model.safetensors", netvlad.read("folders", root=street), baselines=[])
    training = metrics(trained)["training"] | {"steps": [{"step": step, "loss": 1 / step} for step in range(1, 200)]}
    save_results(Path("out"), results, None, {"training": training, "settings": {"recipe": {"clusters": 8}}})
    page = Path("out/report.html").read_text()
    assert 'id="training"' in page and "recipe.clusters=</span>8" in page and 'id="clusters"' not in page
    assert list(metrics()) == ["protocol", "methods", "training"]


def test_areas_far_apart_get_a_map_each():
    street = np.c_[np.arange(0, 500, 5), np.zeros(100)]
    assert [area.sum() for area in areas(np.vstack([street[:40], street + 9000]), 25)] == [100, 40]
    assert [area.sum() for area in areas(street, 25)] == [100]
