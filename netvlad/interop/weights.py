"""Other NetVLAD tools' weights as models, each with its own preprocessing, sign and flattening order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netvlad.aggregation import NetVLAD
from netvlad.errors import InputError, listing
from netvlad.features.backbone import Backbone
from netvlad.features.pretrained import create_backbone
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.whitening import Whitening

VGG_CONVS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)  # the convolutions' places among VGG16's layers
AUTHORS_NETVLAD, AUTHORS_WHITENING = 30, 33  # and those of these layers in the authors' network
RESNET_CHILDREN = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
OPENIBL_MEAN = [123.68, 116.779, 103.939]  # of RGB from 0 to 255, which is not divided by a deviation
SOURCES = (
    "the NetVLAD authors' VGG16 (.mat)",
    "Nanne/pytorch-NetVlad",
    "QVPR/Patch-NetVLAD",
    "yxgeee/OpenIBL",
    "gmberton/deep-visual-geo-localization-benchmark",
)


def import_weights(path: Path) -> tuple[Model, str]:
    """The model, and whose weights they were taken to be."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() == ".mat":
        model, source = _from_authors(path), "the authors' VGG16"
    else:
        state, fields = _read_checkpoint(path)
        try:
            model, source = _from_checkpoint(state, fields)
        except InputError as error:
            raise InputError(f"Cannot import {path}. {error}") from error
    model.notes.float32 = True
    return model, source


def _from_checkpoint(state: dict[str, Tensor], fields: set[str]) -> tuple[Model, str]:
    """The names of the tensors, and of the `fields` saved beside them, tell the tools apart."""
    parts = {key.partition(".")[0] for key in state}
    # Patch-NetVLAD names its tensors as pytorch-NetVlad does. Before it adds whitening, only its fields differ.
    if "encoder" in parts and ("WPCA" in parts or "not_improved" in fields):
        return _from_patchnetvlad(state), "a Patch-NetVLAD checkpoint"
    if "encoder" in parts:
        return _from_nanne(state), "a pytorch-NetVlad checkpoint"
    if "base_model" in parts:
        return _from_openibl(state), "an OpenIBL checkpoint"
    if "backbone" in parts:
        return _from_benchmark(state), "a deep-visual-geo-localization-benchmark checkpoint"
    raise InputError(f"Its tensors are of no known tool. Give the weights of one of these:{listing(SOURCES)}")


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], set[str]]:
    """The tensors, and the names of the file's top-level fields.

    Torch's restricted loader runs no code. It may also build the NumPy numbers that these tools save.
    """
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    allowed: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8"))]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(builder, f"{module}.{name}") for name, builder in builders.items()]
    try:
        with torch.serialization.safe_globals(allowed):
            saved = torch.load(path, "cpu", weights_only=True)
        state = saved.get("state_dict", saved.get("model_state_dict", saved))
        return {key.replace("module.", ""): tensor.float() for key, tensor in state.items()}, set(saved)
    except Exception as error:  # an unpickler fails in any number of ways
        raise InputError(
            f"Cannot read {path} as another tool's weights: it is damaged, laid out otherwise, or holds code, which "
            "is never run. A netvlad run's own model.safetensors needs no import."
        ) from error


def _take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the tensors under `prefix` from `state`, so that any left at the end are known to be extra."""
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def _vgg(features: Mapping[str, Tensor]) -> Backbone:
    """VGG16 up to conv5_3, without its ReLU, for images with ImageNet's normalisation."""
    if "0.weight" in features and features["0.weight"].shape[2:] == (11, 11):
        raise InputError("Its backbone is AlexNet, and only VGG16 is supported. Give the tool's VGG16 checkpoint.")
    state = {f"features.{key}": tensor for key, tensor in features.items()}
    return create_backbone("vgg16", "conv5_3", False, state)


def _caffe_vgg(features: Mapping[str, Tensor], mean: list[float]) -> Backbone:
    """`_vgg` for RGB from 0 to 255 less `mean`, with no division."""
    network = _vgg(features)
    backbone = Backbone(network.config["stages"], mean, [1, 1, 1])
    backbone.load_state_dict(network.state_dict())
    return backbone


def _resnet(tensors: Mapping[str, Tensor]) -> Backbone:
    """From a `Sequential` of torchvision's ResNet 18, 50 or 101, which have 2, 6 and 23 blocks in layer3."""
    state = {}
    for key, tensor in tensors.items():
        child, dot, rest = key.partition(".")
        state[RESNET_CHILDREN.get(child, child) + dot + rest] = tensor
    if "layer3.6.conv1.weight" in state:
        name = "resnet101"
    elif "layer3.2.conv1.weight" in state:
        name = "resnet50"
    else:
        name = "resnet18"
    last_layer = "layer4" if any(key.startswith("layer4") for key in state) else "layer3"
    return create_backbone(name, last_layer, True, state)


def _assemble(sizing: Sizing, backbone: Backbone, tensors: dict[str, Tensor], rest: Mapping[str, Tensor]) -> Model:
    """`tensors` are the layer's: `centroids` (K, D), `conv.weight` (K, D, 1, 1) and perhaps `conv.bias`."""
    names = {"centroids": "centroids", "conv.weight": "weight", "conv.bias": "bias"}
    if missing := [key for key in ("centroids", "conv.weight") if key not in tensors]:
        raise InputError(f"The NetVLAD layer's tensors are missing:{listing(missing)}")
    if extra := [*rest, *(key for key in tensors if key not in names)]:
        raise InputError(f"The checkpoint has extra tensors, so it is some other network:{listing(extra)}")
    layer = NetVLAD(len(tensors["centroids"]), backbone.dim, bias="conv.bias" in tensors)
    try:
        flat = {key: tensor.flatten(1) if tensor.ndim == 4 else tensor for key, tensor in tensors.items()}
        layer.load_state_dict({names[key]: tensor for key, tensor in flat.items()})
    except RuntimeError as error:
        raise InputError(f"The NetVLAD layer does not fit the backbone's {backbone.dim} channels.") from error
    return Model(sizing, backbone, layer)


def _whitening(dim: int, tensors: Mapping[str, Tensor]) -> Whitening | None:
    """From a 1 x 1 convolution of descriptors of length `dim`: `weight` (r, dim, 1, 1) and `bias` (r,), or neither."""
    if not tensors:
        return None
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    rank = tensors["bias"].numel() if "bias" in tensors else 0
    if shapes != {"weight": (rank, dim, 1, 1), "bias": (rank,)}:
        raise InputError(f"The whitening needs a weight (r, {dim}, 1, 1) and a bias (r,), but it has {shapes}.")
    layer = Whitening(dim, rank, project=True)
    layer.directions, layer.bias = tensors["weight"].flatten(1), tensors["bias"]
    return layer


def _stretched(backbone: Backbone) -> Sizing:
    """These tools resize every image to 640 x 480."""
    return Sizing(640 * 480, backbone.stride, stretch=(640, 480))


def _at_own_size(pixels: int) -> Sizing:
    """These tools take an image at its own size."""
    return Sizing(pixels, enlarge=False, shortest=16)


def _from_nanne(state: dict[str, Tensor]) -> Model:
    backbone = _vgg(_take(state, "encoder."))
    return _assemble(_at_own_size(640 * 480), backbone, _take(state, "pool."), state)


def _from_patchnetvlad(state: dict[str, Tensor]) -> Model:
    """Its global descriptor. The patch descriptors use the same weights, and are not computed."""
    backbone, pca = _vgg(_take(state, "encoder.")), _take(state, "WPCA.0.")
    model = _assemble(_stretched(backbone), backbone, _take(state, "pool."), state)
    model.whitening = _whitening(model.dim, pca)
    return model


def _from_openibl(state: dict[str, Tensor]) -> Model:
    """The released file has whitening. Training checkpoints have none."""
    backbone, pca = _caffe_vgg(_take(state, "base_model.base."), OPENIBL_MEAN), _take(state, "pca_layer.")
    model = _assemble(_stretched(backbone), backbone, _take(state, "net_vlad."), state)
    model.whitening = _whitening(model.dim, pca)
    return model


def _from_benchmark(state: dict[str, Tensor]) -> Model:
    tensors = _take(state, "backbone.")
    has_batch_norm = "1.weight" in tensors
    backbone = _resnet(tensors) if has_batch_norm else _vgg(tensors)
    return _assemble(_stretched(backbone), backbone, _take(state, "aggregation."), state)


def _from_authors(path: Path) -> Model:
    """From a MatConvNet struct, whose kernels are (height, width, in, out)."""
    from scipy.io import loadmat

    try:
        net = loadmat(path, struct_as_record=False, squeeze_me=True)["net"]
        layers = {
            index: [torch.tensor(np.asarray(part, np.float32)) for part in layer.weights]
            for index, layer in enumerate(net.layers)
            if len(getattr(layer, "weights", []))
        }
        mean = np.asarray(net.meta.normalization.averageImage, float).reshape(-1, 3)[0].tolist()
        features = {}
        for index in VGG_CONVS:
            kernel, features[f"{index}.bias"] = layers.pop(index)
            features[f"{index}.weight"] = kernel.permute(3, 2, 0, 1)
        (assignment, minus_centres), (projection, bias) = layers.pop(AUTHORS_NETVLAD), layers.pop(AUTHORS_WHITENING)
        dim, clusters = assignment.shape
        # The authors flatten as d * K + k, and this package as k * D + d.
        directions = projection.reshape(dim, clusters, len(bias)).permute(2, 1, 0).flatten(1)
    except Exception as error:  # scipy reports a damaged file in many ways
        raise InputError(f"{path} is damaged or lacks a layer of the authors' VGG16 struct ({error!r}).") from error
    backbone = _caffe_vgg(features, mean)
    tensors = {"centroids": -minus_centres.T, "conv.weight": assignment.T}
    extra = {f"layer {index}": weights[0] for index, weights in layers.items()}
    model = _assemble(_at_own_size(1024 * 768), backbone, tensors, extra)
    model.whitening = _whitening(model.dim, {"weight": directions[..., None, None], "bias": bias})
    return model
