import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from conftest import ok, refused
from PIL import Image
from scipy.io import savemat
from torch import nn
from torchvision.transforms import functional as transforms

import netvlad
from netvlad.images.decode import decode

K = 4
FLOAT16 = 10  # ONNX's number for it


def plain_vlad(feature_map, weight, bias, centroids):
    """(K, D), each row normalised."""
    x = F.normalize(feature_map[0].flatten(1), dim=0)
    shares = (weight @ x + bias[:, None]).softmax(0)
    return F.normalize(torch.stack([(shares[k] * (x - centroids[k, :, None])).sum(1) for k in range(K)]))


def imagenet(image):
    return transforms.normalize(transforms.to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


def layer(dim):
    return 20 * torch.randn(K, dim), torch.randn(K), 0.05 * torch.randn(K, dim)


def assert_imports_as(path, image, wanted):
    ok("import", path, "-o", "model")
    assert netvlad.load("model").embed(image)[0] @ F.normalize(wanted.detach(), dim=0).numpy() >= 0.9999


@pytest.fixture(scope="module")
def vgg():
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:29].requires_grad_(False)
    for conv in features:
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_normal_(conv.weight)
    return features


@pytest.fixture
def image(photos):
    return Image.open(photos[0]).resize((100, 75))


def nanne(vgg, weight, bias, centroids):
    state = {f"encoder.module.{key}": value for key, value in vgg.state_dict().items()}
    state |= {"pool.module.centroids": centroids, "pool.module.conv.weight": weight[..., None, None]}
    return {
        "state_dict": state | {"pool.module.conv.bias": bias},
        "recalls": {1: np.float64(0.8)},
        "best_score": np.float64(0.9),
    }


def test_a_pytorch_netvlad_checkpoint(vgg, image):
    parts = layer(512)
    torch.save(nanne(vgg, *parts), "checkpoint.pth.tar")
    assert_imports_as("checkpoint.pth.tar", image, plain_vlad(vgg(imagenet(image)), *parts).flatten())


def whitened(vlad, state, name):
    """Adds a 1 x 1 convolution to `state`, and applies it. Like a real one, it takes away most of the vector."""
    vector, conv = F.normalize(vlad.flatten(), dim=0), nn.Conv2d(vlad.numel(), 32, 1).requires_grad_(False)
    conv.bias.copy_(-0.8 * conv.weight.flatten(1) @ vector + 0.1 * conv.bias)
    state |= {f"{name}.{key}": value for key, value in conv.state_dict().items()}
    return conv(vector[None, :, None, None]).flatten()


@pytest.mark.parametrize("whitening", [True, False])
def test_a_patchnetvlad_checkpoint(vgg, image, whitening):
    parts = layer(512)
    saved = nanne(vgg, *parts)
    wanted = plain_vlad(vgg(imagenet(transforms.resize(image, [480, 640]))), *parts).flatten()
    if whitening:
        wanted = whitened(wanted, saved["state_dict"], "WPCA.0")
    torch.save(saved | ({"num_pcs": 32} if whitening else {"not_improved": 0}), "c.pth.tar")
    assert_imports_as("c.pth.tar", image, wanted)


@pytest.mark.parametrize("released", [True, False])
def test_an_openibl_checkpoint(vgg, image, released):
    weight, _, centroids = layer(512)
    state = {f"base_model.base.{key}": value for key, value in vgg.state_dict().items()}
    state |= {"net_vlad.centroids": centroids, "net_vlad.conv.weight": weight[..., None, None]}
    pixels = transforms.to_tensor(transforms.resize(image, [480, 640]))
    pixels = transforms.normalize(pixels, [0.4850196, 0.4579569, 0.4076039], [1 / 255] * 3)
    wanted = plain_vlad(vgg(pixels[None]), weight, torch.zeros(K), centroids).flatten()
    if released:
        wanted = whitened(wanted, state, "pca_layer")
    else:
        state = {"state_dict": {f"module.{key}": state[key] for key in state}, "best_recall5": np.float64(0.9)}
    torch.save(state, "c.pth")
    assert_imports_as("c.pth", image, wanted)


def test_other_networks_are_named(vgg):
    with torch.device("meta"):
        shapes = torchvision.models.alexnet().features.state_dict()
    torch.save({"state_dict": {f"encoder.{key}": torch.zeros(shapes[key].shape) for key in shapes}}, "alex.pth")
    assert "alex.pth. Its backbone is AlexNet, and only VGG16" in refused("import", "alex.pth", "-o", "model")
    torch.save({"head.weight": torch.zeros(1)}, "other.pth")
    assert "OpenIBL" in refused("import", "other.pth", "-o", "model")
    saved = nanne(vgg, *layer(512))
    saved["state_dict"] |= {"WPCA.0.weight": torch.zeros(8, 512, 1, 1), "WPCA.0.bias": torch.zeros(8)}
    torch.save(saved, "misfit.pth")
    assert "(r, 2048, 1, 1)" in refused("import", "misfit.pth", "-o", "model")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_benchmark_checkpoint(image, wrapped):
    backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-3])
    backbone(torch.randn(4, 3, 64, 64))  # gives batch norm some statistics
    weight, _, centroids = layer(256)
    state = {f"backbone.{key}": value for key, value in backbone.state_dict().items()}
    state |= {"aggregation.centroids": centroids, "aggregation.conv.weight": weight[..., None, None]}
    saved = {"model_state_dict": {f"module.{key}": state[key] for key in state}, "recalls": np.ones(4)}
    torch.save(saved if wrapped else state, "best.pth")
    features = backbone.eval()(transforms.resize(imagenet(image), [480, 640]))
    assert_imports_as("best.pth", image, plain_vlad(features, weight, torch.zeros(K), centroids).flatten())


def test_the_authors_struct(vgg, image):
    def weights(*tensors):
        cell = np.empty(len(tensors), object)
        for place, tensor in enumerate(tensors):
            cell[place] = tensor.numpy()
        return {"weights": cell}

    (weight, _, centroids), mean = layer(512), torch.tensor([123.0, 117, 104])
    projection, offset = torch.randn(512 * K, 32), torch.randn(32)
    layers = [
        weights(m.weight.permute(2, 3, 1, 0), m.bias) if isinstance(m, nn.Conv2d) else {"type": "relu"} for m in vgg
    ]
    layers += [{"type": "norm"}, weights(weight.T, -centroids.T), {"type": "norm"}, {"type": "norm"}]
    layers.append(weights(projection[None, None], offset))
    meta = {"normalization": {"averageImage": mean.expand(8, 8, 3).numpy()}}
    savemat("struct.mat", {"net": {"layers": np.array(layers, object), "meta": meta}})
    features = vgg((255 * transforms.to_tensor(image) - mean[:, None, None])[None])
    vector = F.normalize(plain_vlad(features, weight, torch.zeros(K), centroids).T.flatten(), dim=0)
    assert_imports_as("struct.mat", image, vector @ projection + offset)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("drop", "encoder.module.28.bias"),
        ("drop", "pool.module.centroids"),
        ("add", "encoder.30.weight"),
        ("add", "WPCA.0.bias"),
    ],
)
def test_missing_or_extra_tensors_are_an_error(vgg, change, key):
    saved = nanne(vgg, *layer(512))
    saved["state_dict"][key] = torch.zeros(1)
    if change == "drop":
        del saved["state_dict"][key]
    torch.save(saved, "c.pth")
    assert key.rpartition(".")[2] in refused("import", "c.pth", "-o", "model") and not Path("model").exists()


def test_code_in_a_checkpoint_is_never_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"state_dict": Trap()}, "c.pth")
    assert "never run" in refused("import", "c.pth", "-o", "model") and not Path("sprung").exists()


def onnx_cosines(model_file, images):
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    model = netvlad.load(model_file, "cpu", "float32")
    for image in images:
        pixels = decode(image, model.sizing).transpose(2, 0, 1)[None].astype(np.float32) / 255
        yield session.run(["embeddings"], {"images": pixels})[0][0] @ model.embed(image)[0]


@pytest.mark.parametrize(("int8", "cosine"), [(False, 0.9999), (True, 0.95)])
def test_onnx_agrees_with_pytorch_at_several_sizes(model_files, photos, int8, cosine):
    printed = ok("export", model_files["netvlad"], "-o", "model.onnx", *["--int8", Path(photos[0]).parent] * int8).out
    assert ("keep their nearest neighbour" in printed) == int8
    graph = pytest.importorskip("onnx").load("model.onnx").graph
    assert any(stored.data_type == FLOAT16 for stored in graph.initializer) == int8
    assert any(node.op_type == "SpaceToDepth" for node in graph.node) == int8
    images = [Image.open(photos[0]).resize(size) for size in [(256, 192), (100, 300), (400, 90)]]
    assert min(onnx_cosines(model_files["netvlad"], images)) >= cosine


@pytest.mark.parametrize("side", [3, 5, 7])
def test_the_stem_of_an_int8_file_computes_what_the_plain_one_does(side):
    runtime = pytest.importorskip("onnxruntime")
    import onnx

    from netvlad.interop import int8

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        stem (float[B, 3, H, W] images) => (float[B, 8, h, w] features) {{
            sums = Conv <strides = [2, 2], pads = {[side // 2] * 4}, dilations = [1, 1], group = 1> (images, weight)
            pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (sums)
            features = Relu (pooled)
        }}""")
    weight = torch.randn(8, 3, side, side)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), "weight"))
    int8.rectify_before_pooling(model.graph)
    int8.stem_by_space_to_depth(model.graph)
    assert [node.op_type for node in model.graph.node][-4:] == ["SpaceToDepth", "Conv", "Relu", "MaxPool"]
    session = runtime.InferenceSession(model.SerializeToString())
    for size in [(16, 20), (17, 22), (18, 15)]:
        images = torch.randn(2, 3, *size)
        expected = nn.functional.max_pool2d(nn.functional.conv2d(images, weight, None, 2, side // 2), 3, 2, 1).relu()
        np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, atol=1e-4)


def test_onnx_of_a_transformer(photos):
    netvlad.fit("dinov2-vlad", photos[:4], words=4, pixels=56 * 42, weights="random", device="cpu").save("model")
    ok("export", "model", "-o", "model.onnx")
    assert min(onnx_cosines("model", photos[:2])) >= 0.9999


class Attention(netvlad.Aggregator):
    def __init__(self, dim, branch=False):
        super().__init__()
        self.output_dim, self.score, self.branch = dim, nn.Linear(dim, 1), branch

    def forward(self, features):
        x = features.descriptors
        if self.branch and x.sum() < 0:
            x = -x
        return (self.score(x).softmax(1) * x * features.positions[..., :1]).sum(1)


@pytest.mark.parametrize("kind", ["projected", "gem", "own"])
def test_onnx_of_other_aggregators_after_shrinking(model_files, photos, kind):
    model = netvlad.load(model_files["netvlad"], "cpu")
    dim = model.features.dim
    layers = {"projected": netvlad.NetVLAD(4, dim, sides=True, output_dim=99), "gem": netvlad.GeM(dim)}
    model = netvlad.Model(model.sizing, model.features, layers.get(kind, Attention(dim)))
    netvlad.shrink(model, photos[:2], 50).save("model")
    ok("export", "model", "-o", "model.onnx")
    assert min(onnx_cosines("model", [photos[0], Image.open(photos[1]).resize((100, 300))])) >= 0.9999


def test_an_aggregator_that_cannot_be_traced_gets_a_message(model_files):
    model = netvlad.load(model_files["netvlad"], "cpu")
    netvlad.Model(model.sizing, model.features, Attention(model.features.dim, branch=True)).save("model")
    assert "not branch" in refused("export", "model", "-o", "model.onnx") and not Path("model.onnx").exists()


def test_sift_models_are_not_exported(model_files):
    assert "cannot be exported" in refused("export", model_files["sift-vlad"], "-o", "model.onnx")
