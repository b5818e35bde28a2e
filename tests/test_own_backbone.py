"""A backbone from the user's own module."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import folders, metrics, ok, refused
from test_backbones import QUICK
from torch import nn

import netvlad
from netvlad.features.options import backbone_options
from netvlad.features.own import BACKBONES, rebuild

MODULE = """
import netvlad
from torch import nn

class Chain(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Dropout(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(),
                         nn.Conv2d(8, width, 1))

@netvlad.register_backbone("skip")
class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 1), nn.Linear(8, 8)

    def forward(self, images):
        x = self.first(images)
        return x + self.second(x)

def unnamed():
    return Chain()
"""


def forget():
    sys.modules.pop("my_nets", None)
    BACKBONES.added.clear()


@pytest.fixture(autouse=True)
def _my_nets():
    Path("my_nets.py").write_text(MODULE)
    yield
    forget()


@pytest.mark.parametrize("choice", [["backbone._target_=my_nets.Chain", "+backbone.width=12"], ["backbone.name=skip"]])
def test_it_trains_saves_loads_and_evaluates(choice, street, monkeypatch):
    is_chain = len(choice) == 2
    if not is_chain:
        monkeypatch.setenv("NETVLAD_IMPORT", "my_nets")
    ok("train", *folders(street), *QUICK[1:], *choice, "output_dir=out")
    features = netvlad.load("out/model.safetensors").features
    assert (features.dim, features.trunk_depth) == ((12, 2) if is_chain else (8, 0))
    forget()
    monkeypatch.delenv("NETVLAD_IMPORT", raising=False)
    evaluate = ["eval", *folders(street), "model=out/model.safetensors", "baselines=[vlad]", "rerank=2", "output_dir=e"]
    assert "NETVLAD_IMPORT=my_nets" in refused(*evaluate) and "my_nets" not in sys.modules
    monkeypatch.setenv("NETVLAD_IMPORT", "my_nets")
    ok(*evaluate)
    assert metrics("e")["methods"]["netvlad"]["recall"] == metrics()["methods"]["netvlad"]["recall"]


class Scaled(nn.Module):
    def __init__(self, factor=1, remembers=True):
        super().__init__()
        self.conv, self._factor = nn.Conv2d(3, 4, 4, 4), factor
        if remembers:
            self.factor = factor

    def forward(self, images):
        return self.conv(images).mul_(self._factor)  # in place, so that only the version shows it


@pytest.mark.parametrize(
    "make", [lambda: Scaled(3), lambda: nn.Sequential(Scaled(2), nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.GELU("tanh"))]
)
def test_an_object_keeps_its_weights_and_is_left_alone(make):
    network = make()
    backbone = backbone_options(network).create()
    backbone.train_from("all")
    netvlad.Model(backbone.sizing(1024), backbone, netvlad.GeM(backbone.dim)).save("model")
    pixels = torch.randint(256, (1, 32, 48, 3), dtype=torch.uint8)
    wanted = network(((pixels - backbone.mean) / backbone.std).permute(0, 3, 1, 2)).flatten(2).mT
    torch.testing.assert_close(netvlad.load("model", "cpu", "float32").features(pixels).descriptors, wanted)
    assert network.training and all(weight.requires_grad for weight in network.parameters())


def test_unpadded_convolutions_still_give_a_feature_for_each_cell(photos):
    backbone = backbone_options({"_target_": "my_nets.Chain"}).create()
    features = backbone(torch.zeros(1, 24, 40, 3, dtype=torch.uint8))
    assert features.descriptors.shape[1] == features.positions.shape[1] == 3 * 5
    assert np.isfinite(netvlad.fit("Chain-vlad", photos[:2], words=2, pixels=1024).embed(photos[0])).all()


def test_what_could_not_be_loaded_again_is_refused_before_training():
    for choice, way_out in [
        (Scaled(3, remembers=False), "attribute of the same name"),
        ({"_target_": "my_nets.unnamed"}, "register_backbone"),
        ({"_target_": "my_nets.Chain", "depth": 2}, "depth"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), r"feature map \(B, D, H, W\)"),
    ]:
        with pytest.raises(netvlad.InputError, match=way_out):
            backbone_options(choice).create()


def test_a_class_may_move_from_a_script_to_a_module(monkeypatch):
    saved = {"kind": "Chain", "args": {"width": 5}}, {"Chain": "__main__"}
    with pytest.raises(netvlad.InputError, match="NETVLAD_IMPORT"):
        rebuild(*saved)
    monkeypatch.setenv("NETVLAD_IMPORT", "my_nets")
    netvlad.registry.import_users_modules()
    assert rebuild(*saved)[-1].out_channels == 5


@pytest.mark.parametrize(("kind", "module"), [("dumps", json.__name__), ("GraphModule", "torch.fx")])
def test_a_model_file_cannot_call_whatever_is_imported(kind, module):
    with pytest.raises(netvlad.InputError):
        rebuild({"kind": kind, "args": {"obj": 1}}, {kind: module})
