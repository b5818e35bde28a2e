"""What only a GPU does. `pytest -m cuda` runs it, with the CUDA cases of other files."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, command, folders, ok

import netvlad
from netvlad.features.pretrained import PRESETS, create_backbone
from netvlad.model import place_features
from netvlad.retrieval.dense import DenseIndex
from netvlad.training.module import Training

pytestmark = pytest.mark.cuda
ON_GPU = [*TINY, "trainer.accelerator=cuda", "trainer.max_epochs=4", "recipe.patience=null", "output_dir=out"]


def assert_learned():
    scores = [epoch["score"] for epoch in json.loads(Path("out/metrics.json").read_text())["training"]["epochs"]]
    assert max(scores) > scores[0]


@pytest.mark.parametrize("kind", ["netvlad", "resnet18-vlad", "sift-vlad", "dense-sift-bow"])
def test_embeddings_agree_with_the_cpu(model_files, photos, kind):
    gpu, cpu = netvlad.load(model_files[kind], "cuda"), netvlad.load(model_files[kind], "cpu", "float32")
    assert (gpu.embed(photos) * cpu.embed(photos)).sum(1).mean() > 0.95


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "resnext50_32x4d", "vgg11", PRESETS["dinov2"].name])
def test_fused_kernels_agree_with_the_cpu(name):
    backbone = create_backbone(name, {"res": "layer2", "vgg": "conv4_1", "vit": "blocks.1"}[name[:3]], weights="random")
    for parameter in backbone.parameters():  # timm starts biases and the end of each block at zero
        parameter += 0.02 * torch.randn_like(parameter)
    pixels = torch.randint(256, (3, 70, 98, 3), dtype=torch.uint8)
    expected = backbone(pixels).descriptors
    for precision, tolerance in {"float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}.items():
        place_features(backbone, torch.device("cuda"), precision)
        assert (backbone(pixels.cuda()).descriptors.cpu() - expected).norm() < tolerance * expected.norm()


def test_many_windows_come_back_in_order(model_files, photos):
    model = netvlad.load(model_files["netvlad"], "cuda")
    rows = np.random.default_rng(0).integers(len(photos), size=2500)
    assert ((model.embed([photos[row] for row in rows]) @ model.embed(photos).T).argmax(1) == rows).all()


@pytest.mark.parametrize(("kind", "look"), [("netvlad", "--rerank=5"), ("sift-bow", "--verify")])
def test_a_map_finds_its_own_photos(model_files, photos, kind, look):
    ok("index", model_files[kind], *photos, "-o", "map")
    for line in map(json.loads, ok("search", "map", *photos, look, "--json").out.splitlines()):
        assert line["matches"][0]["name"] == line["query"] and line["matches"][0]["inliers"] > 12


@pytest.mark.parametrize("k", [5, 3000])
def test_search_agrees_with_the_cpu(k):
    vectors = np.random.default_rng(0).normal(size=(4000, 32)).astype(np.float32)
    gpu, cpu = DenseIndex(torch.device("cuda")), DenseIndex(torch.device("cpu"))
    gpu.add(vectors)
    cpu.add(vectors)
    assert gpu.search(vectors[:50], k).scores == pytest.approx(cpu.search(vectors[:50], k).scores, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        "seed=0",
        "trainer.precision=float16",
        "recipe=paper",
        "cache.device_share=0",
        "cache.device_share=0 cache.memory_gb=0",
        "cache.enabled=false",
    ],
)
def test_training_and_evaluating(street, options):
    ok("train", *folders(street), *ON_GPU, *options.split())
    assert_learned()
    ok("eval", "model=out/model.safetensors", *folders(street), "rerank=5", "verify=5")


def test_a_step_does_not_wait_for_the_device(street, monkeypatch):
    step, end = Training.training_step, Training.on_train_batch_end

    def watched(self, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error")
        return step(self, batch, batch_idx)

    def released(self, outputs, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("default")
        end(self, outputs, batch, batch_idx)

    monkeypatch.setattr(Training, "training_step", watched)
    monkeypatch.setattr(Training, "on_train_batch_end", released)
    try:
        ok("train", *folders(street), *ON_GPU)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_learned()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(street):
    subprocess.run(command("train", *folders(street), *ON_GPU, "trainer.devices=2"), check=True, timeout=300)
    assert_learned()
