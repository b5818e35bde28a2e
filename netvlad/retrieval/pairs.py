"""Which images to match for 3D reconstruction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from netvlad.images.decode import Source
from netvlad.model import Model
from netvlad.retrieval.index import build_index
from netvlad.retrieval.verify import MIN_INLIERS, Verifier
from netvlad.work import progress

QUERY_CHUNK = 1024


@dataclass
class Pairs:
    rows: np.ndarray  # (P, 2): each pair once, in neither order twice
    tried: int
    components: list[int]  # their sizes, largest first


def select_pairs(model: Model, images: Sequence[Source], k: int, verify: bool = False) -> Pairs:
    """Pair each image with its `k` most similar others. Memory is the descriptors and the pairs."""
    encoded = model.encode(images)
    index, k = build_index(model, encoded), min(k, len(images) - 1)
    partners = np.empty((len(images), k), np.int64)
    with progress("Searching", len(images)) as bar:
        for start in range(0, len(images), QUERY_CHUNK):
            ranking = index.search(encoded[start : start + QUERY_CHUNK], k + 1)
            own = np.arange(start, start + len(ranking.ids))
            partners[own] = ranking.keep(ranking.ids != own[:, None], k).ids
            bar.update(len(own))
    firsts, ranks = np.nonzero(partners >= 0)
    both = np.sort(np.column_stack([firsts, partners[firsts, ranks]]), axis=1)
    repeated = np.ones(len(both), bool)
    repeated[np.unique(both, axis=0, return_index=True)[1]] = False
    partners[firsts[repeated], ranks[repeated]] = -1
    tried = int((partners >= 0).sum())
    if verify:
        verifier = Verifier(model.device, model)
        for row, verdict in enumerate(verifier.compare(partners, verifier.loader(images))):
            partners[row, verdict.evidence < MIN_INLIERS] = -1
    firsts, ranks = np.nonzero(partners >= 0)
    seconds = partners[firsts, ranks]
    graph = coo_array((np.ones(len(firsts), bool), (firsts, seconds)), shape=(len(images),) * 2)
    sizes = np.bincount(connected_components(graph, directed=False)[1])
    return Pairs(np.column_stack([firsts, seconds]), tried, sorted(sizes.tolist(), reverse=True))
