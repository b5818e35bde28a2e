"""Visual place recognition: NetVLAD, VLAD and bag of words in one pipeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netvlad.aggregation import VLAD, Aggregator, BagOfWords, GeM, NetVLAD
    from netvlad.aggregation.base import register_aggregator
    from netvlad.classification.classifier import Classifier
    from netvlad.errors import InputError
    from netvlad.evaluation.evaluate import evaluate
    from netvlad.features.own import register_backbone
    from netvlad.fitting import fit, fit_for
    from netvlad.losses import multi_similarity_loss, register_loss, softmax_loss, triplet_loss
    from netvlad.model import Model, load
    from netvlad.places.footage import video_frames
    from netvlad.places.places import Places
    from netvlad.places.readers import read, register_reader
    from netvlad.retrieval.info import info
    from netvlad.retrieval.localiser import Localiser
    from netvlad.retrieval.loops import Loop, LoopCloser
    from netvlad.retrieval.map import Map
    from netvlad.shrinking import shrink
    from netvlad.training.api import train

__version__ = "0.2.0"

# Imported on first use, so that `netvlad --help` does not wait for torch.
_NAMES = {
    "aggregation": ["VLAD", "Aggregator", "BagOfWords", "GeM", "NetVLAD"],
    "aggregation.base": ["register_aggregator"],
    "classification.classifier": ["Classifier"],
    "errors": ["InputError"],
    "evaluation.evaluate": ["evaluate"],
    "features.own": ["register_backbone"],
    "fitting": ["fit", "fit_for"],
    "losses": ["multi_similarity_loss", "register_loss", "softmax_loss", "triplet_loss"],
    "model": ["Model", "load"],
    "places.footage": ["video_frames"],
    "places.places": ["Places"],
    "places.readers": ["read", "register_reader"],
    "retrieval.info": ["info"],
    "retrieval.localiser": ["Localiser"],
    "retrieval.loops": ["Loop", "LoopCloser"],
    "retrieval.map": ["Map"],
    "shrinking": ["shrink"],
    "training.api": ["train"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'netvlad' has no attribute {name!r}")
    return getattr(import_module(f"netvlad.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
