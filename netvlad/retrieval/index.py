"""The index that suits a model."""

from typing import Any

from netvlad.model import Model
from netvlad.retrieval.ranking import Index


def build_index(model: Model, encoded: Any = None) -> Index:
    """`encoded` is what `model.encode` gave for the images to start with."""
    index: Index
    if model.is_sparse:
        from netvlad.retrieval.inverted import InvertedFile

        index = InvertedFile(model.dim)
    else:
        from netvlad.retrieval.dense import DenseIndex

        index = DenseIndex(model.device)
    if encoded is not None:
        index.add(encoded)
    return index
