import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from netvlad import InputError
from netvlad.features.dense_sift import DenseSift, mirrored
from netvlad.features.options import backbone_options
from netvlad.features.pretrained import create_backbone
from netvlad.images.decode import decode
from netvlad.images.sizing import Sizing


def disturbed(name, **options):
    """Fresh batch norm and layer scale do next to nothing, so they would hide a wrong fold."""
    network = timm.create_model(name, num_classes=0, **options).eval()
    for key, tensor in network.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(*((-0.1, 0.1) if key.endswith(("bias", "mean")) else (0.5, 1)))
    return network


@pytest.mark.parametrize("preset", ["resnet18", "resnet50", "vgg16", "dinov2"])
@torch.no_grad()
def test_a_backbone_computes_what_timm_does(preset):
    options = backbone_options({"name": preset, "weights": "weights.safetensors"})
    network = disturbed(options.name, **({"dynamic_img_size": True} if preset == "dinov2" else {}))
    save_file(network.state_dict(), "weights.safetensors")
    backbone = options.create(for_places=False)
    pixels = torch.randint(256, (2, 3 * backbone.stride, 4 * backbone.stride, 3), dtype=torch.uint8)
    x = ((pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
    if preset == "dinov2":
        wanted = network.forward_features(x)[:, 1:]
    else:
        grid = network.features[:29](x) if preset == "vgg16" else network.forward_intermediates(x, indices=[3])[1][0]
        wanted = grid.flatten(2).mT
    features = backbone(pixels)
    torch.testing.assert_close(features.descriptors, wanted, rtol=1e-3, atol=1e-4 * float(wanted.abs().max()))
    assert features.positions[0, 1].tolist() == pytest.approx([1.5 / 4, 0.5 / 3])


@torch.no_grad()
def test_the_value_layer_is_what_the_last_block_attends_to():
    name, seen = backbone_options("dinov2").name, []
    network = disturbed(name, dynamic_img_size=True)
    network.blocks[-1].attn.qkv.register_forward_hook(lambda module, given, output: seen.append(output))
    save_file(network.state_dict(), "weights.safetensors")
    backbone = create_backbone(name, weights="weights.safetensors")
    pixels = torch.randint(256, (2, 42, 56, 3), dtype=torch.uint8)
    network(((pixels - backbone.mean) / backbone.std).permute(0, 3, 1, 2))
    torch.testing.assert_close(backbone(pixels).descriptors, seen[0][:, 1:, -384:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "layer"), [("resnet18", "layer2"), ("resnext50_32x4d", "layer2"), ("vgg11", "conv4_1")]
)
def test_the_gpu_branch_agrees_when_plain_arithmetic_stands_in_for_its_kernels(name, layer, monkeypatch):
    def add_relu(x, weight, residual, factor, bias, *geometry):
        return (torch.conv2d(x, weight, bias, *geometry) + factor * residual).relu()

    save_file(disturbed(name).state_dict(), "weights.safetensors")
    backbone = create_backbone(name, layer, weights="weights.safetensors")
    pixels = torch.randint(256, (2, 70, 98, 3), dtype=torch.uint8)  # odd grids, which pooling must crop
    wanted = backbone(pixels).descriptors
    monkeypatch.setattr("netvlad.features.stages._fusable", lambda x: True)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: torch.conv2d(*arguments).relu())
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    torch.testing.assert_close(backbone(pixels).descriptors, wanted)


@pytest.mark.parametrize(
    ("layer", "trained"), [("all", 7), ("layer2", 4), ("layer3.1", 1), ("layer3.-2", 2), ("none", 0)]
)
def test_the_split_into_trunk_and_top_changes_no_value(layer, trained):
    backbone = create_backbone("resnet18", "layer3", weights="random")
    pixels = torch.randint(256, (1, 32, 48, 3), dtype=torch.uint8)
    whole = backbone(pixels).descriptors
    backbone.train_from(layer)
    assert sum(next(stage.parameters()).requires_grad for stage in backbone.stages) == trained
    torch.testing.assert_close(backbone(pixels).descriptors, whole)
    torch.testing.assert_close(backbone.as_pretrained().top(backbone.trunk(pixels)), whole)


def test_wrong_backbone_options_name_the_way_out():
    torch.save({"conv1.weight": torch.zeros(1)}, "other.pth")
    for arguments, message in [
        (("resnet18", "layer9", True, "random"), "layer3.1"),
        (("hf-hub:someone/net", "layer3"), "not supported"),
        (("resnet18", "layer3", True, "absent.pth"), "absent.pth"),
        (("resnet18", "layer3", True, "other.pth"), "conv1.weight"),
    ]:
        with pytest.raises(InputError, match=message):
            create_backbone(*arguments)


def plain_dense_sift(grey, left, top, size):
    padded, histogram = np.pad(grey.astype(float), 1, "edge"), np.zeros((4, 4, 8))
    for y, x in np.ndindex(grey.shape):
        dx, dy = padded[y + 1, x + 2] - padded[y + 1, x], padded[y + 2, x + 1] - padded[y, x + 1]
        turn = math.atan2(dy, dx) / math.tau * 8
        u, v = (x + 0.5 - left) / size, (y + 0.5 - top) / size
        weight = math.hypot(dx, dy) * math.exp(-((u - 2) ** 2 + (v - 2) ** 2) / 8)
        for row, column, angle in np.ndindex(4, 4, 8):
            gaps = [v - row - 0.5, u - column - 0.5, (turn - angle + 4) % 8 - 4]
            histogram[row, column, angle] += weight * math.prod(max(1 - abs(gap), 0) for gap in gaps)
    clipped = np.minimum(histogram, 0.2 * np.linalg.norm(histogram)).ravel()
    return np.sqrt(clipped / clipped.sum())


def test_dense_sift_matches_a_loop_over_pixels():
    pixels = torch.randint(256, (1, 18, 26, 1), dtype=torch.uint8)
    features = DenseSift(8, 4)(pixels)
    assert features.positions[0].numpy() == pytest.approx(np.array([[8 / 26, 8 / 18], [16 / 26, 8 / 18]]))
    assert features.descriptors[0, 1].numpy() == pytest.approx(
        plain_dense_sift(pixels[0, ..., 0].numpy(), 8, 0, 4), abs=1e-4
    )


def test_mirrored_features_are_those_of_the_mirror_image():
    pixels = torch.randint(256, (1, 16, 32, 1), dtype=torch.uint8)
    (image,), (flipped,) = DenseSift()(pixels).split(), DenseSift()(pixels.flip(2)).split()
    torch.testing.assert_close([part.flip(0) for part in mirrored(image)], list(flipped))


@pytest.mark.parametrize("sampling", ["random", "superpixel"])
def test_sampling_keeps_some_of_the_grids_patches(photos, sampling):
    pixels = torch.tensor(decode(photos[0], Sizing(256 * 192), grey=True)[None])
    (grid,), (kept,) = DenseSift()(pixels).split(), DenseSift(sampling=sampling, samples=50)(pixels).split()
    assert 25 <= len(kept.positions) <= 70
    assert torch.equal(grid.descriptors[torch.cdist(kept.positions, grid.positions).argmin(1)], kept.descriptors)
