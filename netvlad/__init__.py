"""Visual place recognition: NetVLAD, VLAD and bag of words in one pipeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netvlad.aggregation import VLAD, BagOfWords, NetVLAD
    from netvlad.classification.classifier import Classifier
    from netvlad.errors import InputError
    from netvlad.fitting import fit
    from netvlad.model import Model, load
    from netvlad.retrieval.map import Map

__all__ = ["VLAD", "BagOfWords", "Classifier", "InputError", "Map", "Model", "NetVLAD", "fit", "load"]

# Imported on first use, so that `netvlad --help` does not wait for torch.
_MODULES = {
    "BagOfWords": "aggregation",
    "Classifier": "classification.classifier",
    "InputError": "errors",
    "Map": "retrieval.map",
    "Model": "model",
    "NetVLAD": "aggregation",
    "VLAD": "aggregation",
    "fit": "fitting",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'netvlad' has no attribute {name!r}")
    return getattr(import_module(f"netvlad.{_MODULES[name]}"), name)
