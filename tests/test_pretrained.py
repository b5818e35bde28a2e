"""The default recipe on real ImageNet weights. Every other quick test has random ones, which recognise nothing."""

import os

import pytest
from conftest import folders, metrics, run


def test_the_default_model_recognises_the_demo_street(street):
    """It downloads ResNet18, and skips where it cannot, unless NETVLAD_REQUIRE_WEIGHTS is set, as in CI."""
    quick = ["backbone.pixels=12288", "trainer.max_epochs=1", "trainer.accelerator=cpu"]
    ran = run("train", *folders(street), *quick, "output_dir=out")
    if "Cannot download the weights" in ran.err and not os.environ.get("NETVLAD_REQUIRE_WEIGHTS"):
        pytest.skip("the weights of timm/resnet18.tv_in1k are not cached, and cannot be downloaded")
    assert not ran.failed, ran.err
    recall = metrics()["methods"]["netvlad"]["recall"]
    assert recall["1"] >= 80 and recall["5"] >= 90  # random weights reach an R@1 of under 30
