"""Any timm network as a backbone."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import DEVICES, folders, metrics, ok, refused
from safetensors.torch import save_file
from test_features import disturbed
from test_stored import STORED

import netvlad
from netvlad.features.options import PRESETS, backbone_options
from netvlad.features.pretrained import create_backbone
from netvlad.fitting import sizing_for
from netvlad.model import place_features

ANY_SIZE = {"dynamic_img_size": True}
FAMILIES = {  # timm's name: its options for any size, which of its feature maps is ours, and where we cut
    "test_convnext": ({}, 2, "auto"),
    "test_efficientnet": ({}, 3, "auto"),
    "tf_mobilenetv3_small_075": ({}, 3, "auto"),
    "regnety_002": ({}, 3, "auto"),
    "swin_tiny_patch4_window7_224": ({"strict_img_size": False}, 0, "layers.0"),
    "vit_xsmall_patch16_clip_224": (ANY_SIZE, -1, "auto"),
    "vit_small_patch14_reg4_dinov2": (ANY_SIZE, -1, "norm"),
    "vit_small_patch16_dinov3": (ANY_SIZE, -1, "auto"),
    "xcit_nano_12_p16_224": ({}, 11, "auto"),  # cannot be cut
}
QUICK = ["backbone.weights=random", "backbone.pixels=3072", "recipe.clusters=4", "trainer.accelerator=cpu"]
QUICK += ["trainer.max_epochs=1", "+trainer.limit_train_batches=2"]


def noise(height, width):
    return torch.randint(256, (2, height, width, 3), dtype=torch.uint8)


@pytest.mark.parametrize("name", FAMILIES)
def test_local_features_are_timms_own_wherever_the_cut_is(name):
    options, level, layer = FAMILIES[name]
    network = disturbed(name, **options)
    save_file(network.state_dict(), "weights.safetensors")
    backbone = create_backbone(name, layer, weights="weights.safetensors")
    backbone.train_from("auto")
    backbone.train()
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    for rows, columns in ((3, 7), (6, 2)):
        pixels = noise(rows * backbone.stride, columns * backbone.stride)
        with torch.no_grad():
            x = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
            wanted = network.forward_intermediates(x, [level], norm=name.startswith("vit"), intermediates_only=True)[0]
            pretrained = backbone.as_pretrained().top(backbone.trunk(pixels))
        features = backbone(pixels)
        assert wanted.shape[1:] == (backbone.dim, rows, columns) and features.positions.shape[1] == rows * columns
        for found in (features.descriptors, pretrained):
            assert F.cosine_similarity(found, wanted.flatten(2).mT, dim=2).min() >= 0.9999
            assert (found - wanted.flatten(2).mT).norm() < 1e-4 * wanted.norm()
    features.descriptors.square().sum().backward()
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    assert trained and all(weight.grad is not None for weight in trained)
    assert len(trained) < len(list(backbone.stages.parameters()))
    assert (backbone.trunk_depth == 0) == name.startswith("xcit")


@pytest.mark.parametrize(
    ("preset", "last", "first_trained"),
    [
        ("resnet18", "layer3.1", "layer3.1"),
        ("dinov2", "value", "blocks.9"),
        ("test_convnext", "stages.2.blocks.3", "stages.2.blocks.2"),
    ],
)
def test_the_automatic_layers(preset, last, first_trained):
    backbone = backbone_options({"name": preset, "weights": "random"}).create()
    backbone.train_from("auto")
    assert (backbone.names[-1], backbone.names[backbone.trunk_depth]) == (last, first_trained)


def test_each_preset_names_a_timm_network_with_weights():
    assert "dinov2_base" in PRESETS
    assert all(timm.list_pretrained(backbone_options(preset).name) for preset in PRESETS)
    assert not backbone_options("vgg16").final_relu


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_it_trains_saves_and_reranks(name, street, photos):
    ran = ok("train", *folders(street), *QUICK, f"backbone.name={name}", "output_dir=out")
    assert "Trunk cache" in ran.err and metrics()["training"]["epochs"]
    model = netvlad.load("out/model.safetensors", "cpu")
    statistics = [tensor for key, tensor in model.state_dict().items() if key.endswith("running_mean")]
    assert not any(tensor.any() for tensor in statistics)
    assert model.pack()[0]["fingerprint"] == netvlad.model.read_header("out/model.safetensors")["fingerprint"]
    stored = netvlad.Map("map", model)
    stored.add(photos[:3])
    assert stored.search(photos[1], rerank=3)[0][0].row == 1


def test_eval_and_fit_take_a_timm_name(street, photos):
    ok("eval", *folders(street), *QUICK[:2], "backbone.name=test_convnext", "baselines=[vlad]", "output_dir=out")
    ok("fit", "test_convnext-vlad", *photos[:4], "--weights", "random", "--pixels", 3072, "--words", 4, "-o", "m")
    fitted = netvlad.fit("test_convnext-vlad", photos[:4], words=4, pixels=3072, weights="random")
    assert np.allclose(netvlad.load("m").embed(photos[:2]), fitted.embed(photos[:2]), atol=1e-5)


def test_a_network_of_one_size_stretches_images_to_it():
    backbone = create_backbone("maxvit_pico_rw_256", "stages.0", weights="random")
    assert sizing_for(backbone, [(640, 480)])((300, 100)) == (256, 256)
    with pytest.raises(netvlad.InputError, match="256 x 256"):
        sizing_for(backbone, [(640, 480)], 10_000)


def test_wrong_names_say_the_way_out(street):
    for option, way_out in [
        ("backbone.name=convnext_tny", "convnext_tiny"),
        ("backbone.name=dinov2", "backbone=dinov2"),
        ("backbone.name=convnext_atto.typo", "convnext_atto.d2_in1k"),
        ("+backbone.width=3", "backbone.width"),
    ]:
        assert way_out in refused("eval", *folders(street), *QUICK[:2], option)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", ["test_efficientnet", "vit_small_patch16_dinov3"])
@torch.no_grad()
def test_on_a_gpu(name, device):
    backbone = create_backbone(name, "blocks.2", weights="random")
    backbone.train_from("auto")
    pixels = noise(48, 64)
    expected = backbone(pixels).descriptors
    for precision, tolerance in (("float32", 1e-3), ("auto", 0.05)):
        place_features(backbone, torch.device(device), precision)
        assert (backbone(pixels.to(device)).descriptors.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("kind", ["timm", "own"])
def test_stored_models_give_what_they_gave(kind):
    model = netvlad.load(STORED / f"4/{kind}-backbone.safetensors", "cpu", "float32")
    stored = np.load(STORED / "4/backbones.npz")
    assert model.embed([STORED / "2/a.png", STORED / "2/b.png"]) == pytest.approx(stored[kind], abs=1e-3)
    assert model.fingerprint == stored[f"{kind}_fingerprint"]


def test_a_network_with_rotary_positions_exports():
    pytest.importorskip("onnxscript")
    backbone = create_backbone("vit_small_patch16_dinov3", "blocks.0", weights="random")
    netvlad.Model(backbone.sizing(3072), backbone, netvlad.GeM(backbone.dim)).save("model")
    assert "64 x 48" in ok("export", "model", "-o", "model.onnx").out  # which checks it against PyTorch
