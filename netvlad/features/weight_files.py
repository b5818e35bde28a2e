"""Loading a backbone's weights from the user's file, `backbone.weights=FILE`, or from a state dict."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from netvlad.errors import InputError, listing

Weights = str | Mapping[str, Tensor] | None  # None: the pretrained ones; "random"; a file; or a state dict


@torch.no_grad()
def load_weights(needed: Mapping[str, Tensor], weights: Weights) -> None:
    """Copy `weights` into the `needed` tensors, which are named as timm names them.

    A file may also hold the layers beyond the cut. A state dict may not.
    """
    if weights is None or weights == "random":
        return
    state = _read_state(weights) if isinstance(weights, str) else weights
    needed = {key: tensor for key, tensor in needed.items() if not key.endswith("num_batches_tracked")}
    wrong = [key for key in needed if key not in state or state[key].shape != needed[key].shape]
    if wrong:
        raise InputError(f"The weights do not fit this backbone. Missing or of another shape:{listing(wrong)}")
    extra = [key for key in state if key not in needed and not key.endswith("num_batches_tracked")]
    if extra and not isinstance(weights, str):
        raise InputError(f"The backbone has extra tensors, so it is some other network:{listing(extra)}")
    for key, tensor in needed.items():
        tensor.copy_(state[key])


def _read_state(path: str) -> Mapping[str, Tensor]:
    try:
        return load_file(path) if Path(path).suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # an unpickler fails in any number of ways
        raise InputError(
            f"Cannot read backbone.weights={path} ({type(error).__name__}). "
            "Give a .safetensors or .pth file that holds a timm or torchvision state dict."
        ) from error
