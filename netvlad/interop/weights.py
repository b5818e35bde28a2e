"""Other NetVLAD tools' weights as models, each with its own preprocessing, sign and flattening order."""

import re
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

VGG_CONVS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
RESNET_CHILDREN = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}


def import_weights(path: Path) -> tuple[Model, str]:
    """The model, and whose weights they were taken to be."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() == ".mat":
        model, source = _from_authors(path), "the authors' VGG16"
    else:
        state = _read_checkpoint(path)
        if any(key.startswith("encoder.") for key in state):
            model, source = _from_nanne(state), "a pytorch-NetVlad checkpoint"
        elif any(key.startswith("backbone.") for key in state):
            model, source = _from_benchmark(state), "a deep-visual-geo-localization-benchmark checkpoint"
        else:
            raise InputError(f"{path} has neither encoder.* nor backbone.* tensors, so it is of no known tool.")
    model.notes.float32 = True
    return model, source


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Torch's restricted loader runs no code. It may also build the NumPy numbers that these tools save."""
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    allowed: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8"))]
    allowed += [(f, f"numpy.{core}.multiarray.{name}") for name, f in builders.items() for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowed):
            saved = torch.load(path, "cpu", weights_only=True)
        state = saved.get("state_dict", saved.get("model_state_dict", saved))
        return {key.replace("module.", ""): tensor.float() for key, tensor in state.items()}
    except Exception as error:  # an unpickler fails in any number of ways
        raise InputError(
            f"Cannot read {path} as another tool's weights: it is damaged, laid out otherwise, or holds code, which "
            "is never run. A netvlad run's own model.safetensors needs no import."
        ) from error


def _take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def _vgg(features: Mapping[str, Tensor]) -> Backbone:
    state = {f"features.{key}": tensor for key, tensor in features.items()}
    return create_backbone("vgg16", "conv5_3", False, state)


def _assemble(sizing: Sizing, backbone: Backbone, tensors: dict[str, Tensor], rest: Mapping[str, Tensor]) -> Model:
    """`tensors` are the layer's: `centroids` (K, D), `conv.weight` (K, D, 1, 1) and perhaps `conv.bias`."""
    names = {"centroids": "centroids", "conv.weight": "weight", "conv.bias": "bias"}
    if missing := [key for key in ("centroids", "conv.weight") if key not in tensors]:
        raise InputError(f"The NetVLAD layer's tensors are missing:{listing(missing)}")
    if extra := [*rest, *(key for key in tensors if key not in names)]:
        raise InputError(f"The checkpoint has extra tensors, so it is some other network:{listing(extra)}")
    layer = NetVLAD(len(tensors["centroids"]), backbone.dim, bias="conv.bias" in tensors)
    try:
        layer.load_state_dict({names[key]: t.flatten(1) if t.ndim == 4 else t for key, t in tensors.items()})
    except RuntimeError as error:
        raise InputError(f"The NetVLAD layer does not fit the backbone's {backbone.dim} channels.") from error
    return Model(sizing, backbone, layer)


def _unsnapped(pixels: int) -> Sizing:
    """These tools take an image at its own size."""
    return Sizing(pixels, enlarge=False, shortest=16)


def _from_nanne(state: dict[str, Tensor]) -> Model:
    return _assemble(_unsnapped(640 * 480), _vgg(_take(state, "encoder.")), _take(state, "pool."), state)


def _from_benchmark(state: dict[str, Tensor]) -> Model:
    tensors = _take(state, "backbone.")
    if "1.weight" not in tensors:  # no batch norm after the first convolution
        backbone = _vgg(tensors)
    else:
        named = {re.sub(r"^\d+", lambda m: RESNET_CHILDREN.get(m[0], m[0]), key): t for key, t in tensors.items()}
        deep = "layer3.2.conv1.weight" in named
        name = "resnet101" if "layer3.6.conv1.weight" in named else "resnet50" if deep else "resnet18"
        last = "layer4" if any(key.startswith("layer4") for key in named) else "layer3"
        backbone = create_backbone(name, last, True, named)
    sizing = Sizing(640 * 480, backbone.stride, stretch=(640, 480))
    return _assemble(sizing, backbone, _take(state, "aggregation."), state)


def _from_authors(path: Path) -> Model:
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
        (assignment, minus_centres), (projection, bias) = layers.pop(30), layers.pop(33)
        dim, clusters = assignment.shape
        # The authors flatten as d * K + k, and this package as k * D + d.
        directions = projection.reshape(dim, clusters, len(bias)).permute(2, 1, 0).flatten(1)
    except Exception as error:  # scipy reports a damaged file in many ways
        raise InputError(f"{path} is damaged or lacks a layer of the authors' VGG16 struct ({error!r}).") from error
    network = _vgg(features)
    backbone = Backbone(network.config["stages"], mean, [1, 1, 1])
    backbone.load_state_dict(network.state_dict())
    tensors = {"centroids": -minus_centres.T, "conv.weight": assignment.T}
    model = _assemble(_unsnapped(1024 * 768), backbone, tensors, {f"layer {i}": t[0] for i, t in layers.items()})
    model.whitening = Whitening(dim * clusters, len(bias), project=True)
    model.whitening.directions, model.whitening.bias = directions, bias
    return model
