"""What only a GPU does. `pytest -m cuda` runs it, with the CUDA cases of other files."""

import gc
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, command, folders, metrics, ok, refused
from torch.overrides import TorchFunctionMode

import netvlad
from netvlad import resources, whitening
from netvlad.evaluation import recall
from netvlad.features.backbone import Backbone
from netvlad.features.pretrained import create_backbone
from netvlad.images import batches
from netvlad.model import place_features
from netvlad.places.demo import make_demo
from netvlad.retrieval import dense, descriptors
from netvlad.retrieval.dense import search_blocks
from netvlad.training import feeding, module
from netvlad.training.checkpoint import Checkpoint
from netvlad.training.module import Training
from netvlad.training.validation import Validation

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")
ON_GPU = [*TINY, "trainer.accelerator=cuda", "trainer.max_epochs=3", "recipe.patience=null", "output_dir=out"]


def assert_learned():
    scores = [epoch["score"] for epoch in metrics()["training"]["epochs"]]
    assert max(scores) > scores[0]


def peak_of(work):
    """The most GPU memory that `work` adds."""
    gc.collect()  # an earlier run's tensors
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


class Convolutions(TorchFunctionMode):
    """Notes the name of each convolution that is called, and whether cuDNN may use TF32 for it."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if "conv" in function.__name__ and args[0].is_cuda:
            self.seen.add((function.__name__, torch.backends.cudnn.allow_tf32))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["netvlad", "resnet18-vlad", "sift-vlad", "dense-sift-bow"])
def test_embeddings_agree_with_the_cpu(model_files, photos, kind):
    gpu, cpu = netvlad.load(model_files[kind], "cuda"), netvlad.load(model_files[kind], "cpu", "float32")
    assert (gpu.embed(photos) * cpu.embed(photos)).sum(1).mean() > 0.95


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "resnext50_32x4d", "vgg11", "vit_small_patch14_dinov2"])
def test_fused_kernels_agree_with_the_cpu(name):
    backbone = create_backbone(name, {"res": "layer2", "vgg": "conv4_1", "vit": "blocks.1"}[name[:3]], weights="random")
    for parameter in backbone.parameters():  # timm starts biases and the end of each block at zero
        parameter += 0.02 * torch.randn_like(parameter)
    pixels = torch.randint(256, (3, 70, 98, 3), dtype=torch.uint8)
    expected = backbone(pixels).descriptors
    for precision, tolerance in {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}.items():
        place_features(backbone, torch.device("cuda"), precision)
        assert (backbone(pixels.cuda()).descriptors.cpu() - expected).norm() < tolerance * expected.norm()


def test_float32_is_not_tf32_and_rocm_gets_no_cudnn_kernels(model_files, photos, monkeypatch):
    model = netvlad.load(model_files["netvlad"], "cuda", "float32")
    with Convolutions() as on_nvidia:
        model.embed(photos[:2])
    assert {tf32 for _, tf32 in on_nvidia.seen} == {False} and torch.backends.cudnn.allow_tf32
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with Convolutions() as on_rocm:
        model.embed(photos[:2])
    assert on_rocm.seen == {("conv2d", False)} != on_nvidia.seen


def test_many_windows_come_back_in_order(model_files, photos):
    model = netvlad.load(model_files["netvlad"], "cuda")
    rows = np.random.default_rng(0).integers(len(photos), size=1500)
    assert ((model.embed([photos[row] for row in rows]) @ model.embed(photos).T).argmax(1) == rows).all()


@pytest.mark.parametrize(("kind", "look"), [("netvlad", "--rerank=5"), ("sift-bow", "--verify")])
def test_a_map_finds_its_own_photos(model_files, photos, kind, look):
    ok("index", model_files[kind], *photos, "-o", "map")
    for line in map(json.loads, ok("search", "map", *photos, look, "--json").out.splitlines()):
        assert line["matches"][0]["name"] == line["query"] and line["matches"][0]["inliers"] > 12


@pytest.mark.parametrize("k", [5, 3000, 5000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_search_agrees_with_the_cpu(monkeypatch, k, dtype):
    monkeypatch.setattr(dense, "GPU_TILE_BYTES", 2**16)
    vectors = np.random.default_rng(0).normal(size=(4000, 32)).astype(np.float32)
    blocks = [torch.from_numpy(part).to(dtype) for part in np.split(vectors, [1, 2, 3, 2000, 2001])]
    found, wanted = (search_blocks(vectors[:50], blocks, k, device) for device in (CUDA, torch.device("cpu")))
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-3)
    assert (found.ids[:, :5] == wanted.ids[:, :5]).all() and ((found.ids < 0) == (wanted.ids < 0)).all()


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_each_recipe_learns_in_each_precision(street, recipe, precision):
    ok("train", *folders(street), *ON_GPU, f"recipe={recipe}", f"trainer.precision={precision}")
    assert_learned()


def test_evaluating_beside_the_baselines_agrees_with_the_cpu(trained, street):
    arguments = ["eval", f"model={trained}/model.safetensors", *folders(street), "rerank=5", "verify=5"]
    for device in ("cpu", "cuda"):
        ok(*arguments, "precision=float32", f"device={device}", f"output_dir={device}")
    for name, method in metrics("cpu")["methods"].items():
        assert metrics("cuda")["methods"][name]["recall"]["5"] == pytest.approx(method["recall"]["5"], abs=10.1)
    assert metrics("cuda")["methods"]["netvlad"]["recall"] == metrics("cpu")["methods"]["netvlad"]["recall"]


def test_float16_survives_skipped_first_steps_and_resumes_with_its_scale(street, monkeypatch):
    step = Training.training_step
    monkeypatch.setattr(Training, "training_step", lambda *arguments: 100 * step(*arguments))  # gradients overflow
    short = ["recipe=paper", "recipe.learning_rate=1e-5", "trainer.precision=float16", "trainer.max_epochs=1"]
    ok("train", *folders(street), *ON_GPU, *short)
    first = Checkpoint.load(Path("out/checkpoint.pt"))
    assert first.epochs == 1 and 2**6 < first.scaler["scale"] < 2**16
    monkeypatch.setattr(Training, "training_step", step)
    ok("train", "resume=out", "trainer.max_epochs=2")
    assert Checkpoint.load(Path("out/checkpoint.pt")).scaler["scale"] == first.scaler["scale"]


@pytest.mark.parametrize(
    "options",
    [
        "seed=0",
        "recipe=paper trainer.precision=float16 +trainer.gradient_clip_val=5",
        "cache.device_share=0",
        "cache.device_share=0 cache.memory_gb=0",
        "cache.enabled=false",
    ],
)
def test_the_host_never_waits_between_one_mining_and_the_next(street, monkeypatch, options):
    """That takes in the fetching of batches, the optimiser, logging and Lightning's own work."""
    feed, steps = feeding.Feeder.batches, []

    def watched(feeder, plans):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")  # Lightning sets its metrics up in step one
        for batch in feed(feeder, plans):
            steps.append(len(batch.positives))
            yield batch
            torch.cuda.set_sync_debug_mode("error")
        torch.cuda.set_sync_debug_mode("default")

    def released(*arguments, end=Validation.on_train_epoch_end):
        torch.cuda.set_sync_debug_mode("default")
        end(*arguments)

    monkeypatch.setattr(feeding.Feeder, "batches", watched)
    monkeypatch.setattr(Validation, "on_train_epoch_end", released)
    try:
        ok(
            "train",
            *folders(street),
            *ON_GPU,
            "recipe.refresh_queries=40",
            "+trainer.log_every_n_steps=2",
            *options.split(),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(steps) >= 27
    assert_learned()


def test_the_peak_does_not_grow_with_the_splits(monkeypatch):
    """Chunks are shrunk to suit splits of a few hundred images."""
    if (probe := torch.empty(1, device=CUDA)).nbytes > torch.cuda.memory_allocated(probe.device):
        pytest.skip("this device keeps no count of its memory")
    for owner, name, value in [
        *[(feeding, "CHUNK_IMAGES", 32), (batches, "MAX_GPU_BATCH", 16), (module, "INIT_IMAGES", 20)],
        *[(descriptors, "SHARD_BYTES", 2**22), (recall, "GPU_QUERY_BYTES", 2**22)],
        *[(whitening, "BLOCK_BYTES", 2**22), (whitening, "DAMPED_DIRECTIONS", 16)],
    ]:
        monkeypatch.setattr(owner, name, value)
    wide = ["recipe.clusters=128", "backbone.pixels=1024", "recipe.refresh_queries=16", "cache.device_share=0"]
    wide += ["recipe.max_dim=null", "whitening.rank=null"]
    wide.append("recipe.reuse_descriptors=false")  # that memory grows up to a cap, which these splits are far below
    short = ["trainer.max_epochs=1", "+trainer.limit_train_batches=2", "overwrite=true"]
    peaks = []
    for places in (20, 20, 120):  # the first run also makes the libraries' own workspaces
        make_demo(f"street{places}", places, places, places)
        peaks.append(peak_of(lambda root=f"street{places}": ok("train", *folders(root), *ON_GPU, *wide, *short)))
    added_descriptors = 4 * 100 * 128 * 256 * 4  # bytes, in each split
    assert peaks[2] - peaks[1] < 0.2 * added_descriptors


def test_batches_shrink_to_the_free_memory_and_a_step_that_cannot_is_refused(street, monkeypatch):
    sizes, trunk = [], Backbone.trunk
    monkeypatch.setattr(Backbone, "trunk", lambda self, pixels: sizes.append(len(pixels)) or trunk(self, pixels))
    monkeypatch.setattr(batches, "free_memory", lambda device: 2 * 9 * 6912 * batches.BYTES_A_PIXEL)
    ok("train", *folders(street), *ON_GPU, "cache.enabled=false", "trainer.max_epochs=1")
    assert max(sizes) == 8
    monkeypatch.setattr(resources, "free_memory", lambda device: 10**9 if device.type == "cuda" else 10**11)
    whole = ["backbone.train_from=all", "backbone.pixels=2000000", "output_dir=large"]
    message = refused("train", *folders(street), *ON_GPU, *whole)
    assert "of GPU memory, and has 1.0 GB" in message and "recipe.batch_queries" in message


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(street):
    subprocess.run(command("train", *folders(street), *ON_GPU, "trainer.devices=2"), check=True, timeout=300)
    assert_learned()
