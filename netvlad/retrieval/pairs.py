"""Which images to match for 3D reconstruction.

Shapes: n images with k partners each, P pairs.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from netvlad.images.decode import Source
from netvlad.model import Model
from netvlad.retrieval.descriptors import Descriptors
from netvlad.retrieval.neighbours import nearest_neighbours
from netvlad.retrieval.verify import MIN_INLIERS, Verifier


@dataclass
class Pairs:
    """The chosen pairs, and the graph that they make of the images."""

    rows: np.ndarray  # (P, 2): each pair once, in neither order twice
    tried: int  # how many there were before verification
    components: list[int]  # the sizes of the connected components, largest first


def select_pairs(
    model: Model, images: Sequence[Source], k: int, verify: bool = False, scratch: Path | None = None
) -> Pairs:
    """Pair each image with its `k` most similar others. With `verify`, keep only pairs whose SIFT features agree.

    The descriptors wait in a nameless file in `scratch`.
    """
    with Descriptors(len(images), model.dim, scratch or Path(tempfile.gettempdir())) as descriptors:
        descriptors.fill(model.stream(images))
        partners = nearest_neighbours(descriptors, min(k, len(images) - 1), model.device)
    _drop_repeats(partners)
    tried = int((partners >= 0).sum())
    if verify:
        verifier = Verifier(model.device, model)
        for row, matched in enumerate(verifier.compare(partners, verifier.loader(images))):
            partners[row, matched.evidence < MIN_INLIERS] = -1
    pairs = _as_pairs(partners)
    return Pairs(pairs, tried, _component_sizes(pairs, len(images)))


def _as_pairs(partners: np.ndarray) -> np.ndarray:
    """Each image's partners (n, k), with -1 for none, as pairs (P, 2) in the same order."""
    rows, ranks = np.nonzero(partners >= 0)
    return np.column_stack([rows, partners[rows, ranks]])


def _drop_repeats(partners: np.ndarray) -> None:
    """Where two images chose each other, put -1 in place of the later one's choice."""
    unordered = np.sort(_as_pairs(partners), axis=1)
    _, first_mentions = np.unique(unordered, axis=0, return_index=True)
    is_first = np.zeros(len(unordered), bool)
    is_first[first_mentions] = True
    is_chosen = partners >= 0
    partners[is_chosen] = np.where(is_first, partners[is_chosen], -1)


def _component_sizes(pairs: np.ndarray, images: int) -> list[int]:
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(images, images))
    _, components = connected_components(graph, directed=False)
    return sorted(np.bincount(components).tolist(), reverse=True)
