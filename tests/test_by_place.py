"""Training by place, augmentation, and what the default recipe takes from them."""

import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from conftest import DEVICES, TINY, command, configure, fingerprint, folders, metrics, ok, refused
from safetensors.torch import load_file
from test_extending import as_options
from test_mining import in_chunks, line, recipe
from test_stopping import last_weights, signal_at

import netvlad
from netvlad.features.backbone import Backbone
from netvlad.places.place_set import PlaceSet
from netvlad.training import place_batches, validation
from netvlad.training.augmentation import draw_view, render
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.feeding import Feeder
from netvlad.training.mining import Miner
from netvlad.training.module import Training
from netvlad.training.place_batches import MIN_EPOCH_STEPS, PlaceBatches
from netvlad.training.settings import AugmentSettings

BY_PLACE = [option for option in TINY if "batch_queries" not in option]
BY_PLACE += ["recipe=places", "recipe.batch_places=8", "recipe.place_images=2", "recipe.patience=null"]
SHORT = ["backbone.pixels=2048", "trainer.max_epochs=2", "+trainer.limit_train_batches=4"]


@pytest.fixture(autouse=True)
def _short_epochs(monkeypatch):
    monkeypatch.setattr(place_batches, "MIN_EPOCH_STEPS", 10)


def road(count, each, spacing):
    places = np.arange(count).repeat(each)
    return PlaceSet(places.astype(str), places, np.c_[places * spacing, 0 * places, 0 * places])


def one_epoch(source, epoch=0):
    random = np.random.default_rng(epoch)
    for anchors in source.rounds(1, epoch, random):
        yield from source.plans(anchors, source.choose(anchors, None, random), range(len(anchors)))


def test_a_batch_is_p_places_by_k_images_and_neighbours_are_never_negatives():
    images = road(200, 5, spacing=0.4)
    plans = list(one_epoch(PlaceBatches(images, recipe("recipe=places", "recipe.batch_places=10"))))
    assert sorted(np.concatenate([plan.labels[::4] for plan in plans])) == list(range(200))
    for plan in plans:
        assert len(set(plan.images)) == 40 and (plan.positives.sum(1) == 3).all()
        assert np.array_equal(plan.negatives, np.abs(plan.labels[:, None] - plan.labels) > 2)
    assert np.mean([plan.negatives.sum() == 40 * 36 for plan in plans]) > 0.8  # they seldom even share a batch


@pytest.mark.parametrize(("look_alikes", "least", "most"), [(8, 0.9, 1), (1, 0, 0.1)])
def test_places_that_the_steps_found_alike_come_together(look_alikes, least, most):
    source = PlaceBatches(road(256, 4, spacing=9), recipe("recipe=places", f"recipe.look_alikes={look_alikes}"))
    kinds = np.random.default_rng(0).permutation(256) % 32
    descriptors = F.normalize(torch.randn(32, 5000)[kinds] + torch.randn(256, 5000))
    for plan in one_epoch(source):
        source.observe(plan.images, descriptors[plan.labels])
    groups = np.concatenate([kinds[plan.labels[::4]].reshape(2, 8) for plan in one_epoch(source, 1)])
    assert least <= (groups[:, 1:] == groups[:, :1]).mean() <= most


def test_mining_embeds_only_what_the_steps_have_not_and_chooses_the_same():
    random = np.random.default_rng(0)
    split, vectors = line(random.uniform(0, 400, 200), random.uniform(0, 400, 30)), F.normalize(torch.randn(230, 6))
    plain, reusing, embedded = Miner(split, recipe()), Miner(split, recipe(), reuse_descriptors=True), []
    vectors, seen = vectors.half().float(), np.arange(50, 220)

    def embed(rows):
        embedded.extend(rows)
        return vectors[rows].split(7)

    reusing.observe(seen, vectors[seen])
    assert np.array_equal(*(m.choose(m.queries, e, random) for m, e in ((plain, in_chunks(vectors)), (reusing, embed))))
    assert sorted(embedded) == sorted({*range(200), *(200 + plain.queries)} - set(seen))
    reusing.choose(plain.queries, embed, random)
    assert set(embedded) > set(seen[:150])  # by the next mining they are stale


def rendered(pixels, views, device="cpu"):
    fields = [torch.tensor(np.array(field, np.float32)).to(device) for field in zip(*views, strict=True)]
    return render(torch.from_numpy(pixels).to(device), *fields).cpu().numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_views_match_a_plain_warp_and_do_not_depend_on_their_batch(photos, device):
    pixels, random = np.stack([cv2.imread(str(photo)) for photo in photos[:6]]), np.random.default_rng(0)
    assert np.array_equal(rendered(pixels, [draw_view(AugmentSettings(), random)] * 6, device), pixels)
    views = [draw_view(AugmentSettings(crop=0.3, perspective=0.3), random) for _ in pixels]
    height, width = pixels.shape[1:3]
    to_unit = np.array([[2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1], [0, 0, 1]])
    for image, view, found in zip(pixels, views, rendered(pixels, views, device), strict=True):
        matrix, flags = np.linalg.inv(to_unit) @ view.homography @ to_unit, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        plain = cv2.warpPerspective(image, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        assert np.abs(found.astype(int) - plain).mean() < 0.5 < np.abs(found.astype(int) - image).mean()
    nights = [draw_view(AugmentSettings(colour=1, night=1), random) for _ in pixels]
    together = rendered(pixels, nights, device).astype(int)
    assert np.abs(together[2] - rendered(pixels[2:3], nights[2:3], device)[0]).max() <= 1
    assert together.mean() < 0.7 * pixels.mean()


def test_training_by_place_raises_recall_at_a_smaller_size_than_the_models(street, monkeypatch):
    shapes, trunk = [], Backbone.trunk
    monkeypatch.setattr(Backbone, "trunk", lambda self, x: shapes.extend([x.shape[1:3]] * len(x)) or trunk(self, x))
    ran = ok("train", *folders(street), *BY_PLACE, "augment.pixels=3072", "augment.colour=0.3", "output_dir=out")
    scores = [epoch["score"] for epoch in metrics()["training"]["epochs"]]
    assert max(scores) > scores[0] + 3 and netvlad.load("out/model.safetensors").sizing.pixels == 6912
    assert "Cache of views" in ran.err
    assert 3 * 100 < shapes.count((48, 64)) <= 3 * 160 + 1  # each view once, though the steps take 640


@pytest.mark.parametrize(
    "options",
    [
        [*BY_PLACE, "augment.views=0"],
        [*BY_PLACE, "augment.views=1", "cache.memory_gb=0"],
        [*TINY, "augment.enabled=true", "augment.views=0"],
    ],
    ids=["fresh", "cached", "mined"],
)
def test_an_augmented_run_resumes_exactly(street, monkeypatch, options):
    ok("train", *folders(street), *options, *SHORT, "output_dir=unbroken")
    signal_at(monkeypatch, Training, "training_step", 3)
    refused("train", *folders(street), *options, *SHORT, "output_dir=out")
    assert "after 3 of its steps" in ok("train", "resume=out").err
    assert last_weights("out") == last_weights("unbroken") and fingerprint("out") == fingerprint("unbroken")


def test_two_ranks_take_the_steps_of_one(street, monkeypatch):
    """The loss sees the whole batch, which here does not divide evenly. Unlike Adam, SGD shows a gradient's scale."""
    odd = ["recipe.batch_places=5", "recipe.place_images=3", "recipe.optimizer=sgd", "recipe.learning_rate=0.1"]
    arguments = ["train", *folders(street), *BY_PLACE, *SHORT, *odd, "trainer.precision=float32", "augment.views=0"]
    ok(*arguments, "trainer.max_epochs=0", "output_dir=start")
    for name in ("one", "two"):
        shutil.copytree("start", name)
    monkeypatch.setattr(place_batches, "MIN_EPOCH_STEPS", MIN_EPOCH_STEPS)  # as the other processes have it
    ok("train", "resume=one", "trainer.max_epochs=1")
    subprocess.run(command("train", "resume=two", "trainer.max_epochs=1", "trainer.devices=2"), check=True)
    start, one, two = (Checkpoint.load(Path(name, "checkpoint.pt")).weights for name in ("start", "one", "two"))
    for name in (name for name in one if name.startswith("backbone")):
        assert (two[name] - one[name]).norm() < 0.05 * (one[name] - start[name]).norm()


def test_a_loss_on_labels_works_by_place_only(street):
    from pytorch_metric_learning.losses import NTXentLoss

    places = netvlad.read("folders", root=street)
    short = [option.lstrip("+") for option in SHORT]
    options = as_options([option.replace("recipe=", "recipe.name=") for option in [*BY_PLACE, *short]])
    netvlad.train(places, "out", loss=NTXentLoss(), **options)
    assert metrics()["training"]["epochs"][2]["loss"] < metrics()["training"]["epochs"][1]["loss"]
    with pytest.raises(netvlad.InputError, match="recipe=places"):
        netvlad.train(places, "mined", loss=NTXentLoss(), **as_options(TINY))


def test_a_damaged_image_that_only_a_step_opens_costs_no_work(street, monkeypatch):
    shutil.copytree(street, "data")
    damaged, step = sorted(Path("data/images/train/queries").iterdir())[:12:4], Training.training_step

    def damaging(training, *arguments):
        for file in damaged:
            file.write_text("broken")
        return step(training, *arguments)

    monkeypatch.setattr(Training, "training_step", damaging)
    arguments = [*folders("data"), *BY_PLACE, "backbone.pixels=1024", "augment.views=0", "trainer.max_epochs=1"]
    assert "skip_damaged=true" in refused("train", *arguments, "recipe.place_images=4", "output_dir=out")
    assert Checkpoint.load(Path("out/checkpoint.pt")).steps > 0
    ok("train", "resume=out", "skip_damaged=true")
    assert len(Path("out/skipped.txt").read_text().splitlines()) == 3


@pytest.mark.parametrize(("weights", "share"), [("random", 0), ("resnet18.pth", 0.5)])
def test_the_saved_backbone_is_averaged_with_a_pretrained_one(street, monkeypatch, weights, share):
    torch.save(torchvision.models.resnet18().state_dict(), "resnet18.pth")
    scores = iter([0.0, 1.0])
    monkeypatch.setattr(validation, "validate", lambda *arguments: [next(scores)] * 5)  # the trained epoch is the best
    ok(
        "train",
        *folders(street),
        *TINY,
        *SHORT,
        "trainer.max_epochs=1",
        f"backbone.weights={weights}",
        "output_dir=out",
    )
    saved, best = load_file("out/model.safetensors"), Checkpoint.load(Path("out/checkpoint.pt")).best_weights
    first, learned = saved["features.pretrained.0.convs.0.weight"], best["backbone.stages.4.convs.0.weight"]
    wanted = share * first + (1 - share) * learned
    assert (saved["features.stages.4.convs.0.weight"] - wanted).norm() < 0.01 * (learned - first).norm()


def test_the_published_runs_settings():
    config = configure("train", ["+experiment=gsv_cities", "data.root=GSV"])
    assert (config["recipe"]["batch_places"], config["recipe"]["place_images"]) == (60, 4)
    assert "vit_base" in config["backbone"]["name"] and config["recipe"]["learning_rate"] == 6e-5


@pytest.mark.cuda
@pytest.mark.parametrize("views", [0, 1])
def test_steps_by_place_never_wait_for_the_gpu(street, monkeypatch, views):
    feed, steps = Feeder.batches, []

    def watched(feeder, plans):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")  # Lightning sets its metrics up in step one
        for batch in feed(feeder, plans):
            steps.append(batch)
            yield batch
            torch.cuda.set_sync_debug_mode("error")
        torch.cuda.set_sync_debug_mode("default")

    def released(*arguments, end=validation.Validation.on_train_epoch_end):
        torch.cuda.set_sync_debug_mode("default")
        end(*arguments)

    monkeypatch.setattr(validation.Validation, "on_train_epoch_end", released)
    monkeypatch.setattr(Feeder, "batches", watched)
    options = [*BY_PLACE, "trainer.accelerator=cuda", "trainer.max_epochs=1", "backbone.pixels=2048"]
    try:
        ok("train", *folders(street), *options, "recipe.place_images=4", f"augment.views={views}", "output_dir=out")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(steps) >= 10 and np.isfinite(metrics()["training"]["epochs"][1]["loss"])
