"""The k nearest neighbours of each image within one set, whose descriptors stay on the disk."""

from collections.abc import Callable

import faiss
import numpy as np
import torch

from netvlad.model import Model
from netvlad.retrieval import codes
from netvlad.retrieval.descriptors import Descriptors, descriptor_bytes
from netvlad.retrieval.index import search_by_shards
from netvlad.retrieval.inverted import InvertedFile
from netvlad.retrieval.ranking import Ranking
from netvlad.work import in_threads, progress, slices, spread

# Up to so many images, comparing all pairs takes less time than embedding them.
MAX_EXACT = {"cpu": 20_000, "cuda": 200_000}
QUERY_CHUNK = 1024  # descriptors read at once
GRAPH_LINKS = 32  # HNSW's M: twice as many links, of 4 bytes each, leave an image on the lowest level
GRAPH_BUILD_DEPTH = 100  # HNSW's efConstruction
SPARE_CANDIDATES = 60  # besides two for each neighbour

SearchRows = Callable[[slice, int], Ranking]  # from some rows of the set and a depth


def bytes_an_image(model: Model) -> int:
    """The memory that `nearest_neighbours` needs: an inverted file, or a code held twice and its links."""
    return descriptor_bytes(model) if model.is_sparse else 2 * codes.code_bytes(model.dim) + 8 * GRAPH_LINKS


def nearest_neighbours(descriptors: Descriptors, k: int, device: torch.device) -> np.ndarray:
    """The rows (n, k) of each image's most similar others, best first, with -1 where there are too few.

    They are approximate in a large set of dense descriptors.
    """
    is_large = len(descriptors) > MAX_EXACT["cuda" if device.type == "cuda" else "cpu"]
    if is_large and not descriptors.is_sparse:
        search = _graph_search(descriptors)
    else:
        search = _exact_search(descriptors, device)
    neighbours = np.empty((len(descriptors), k), np.int64)
    with progress("Searching", len(descriptors)) as bar:
        for rows in slices(len(descriptors), QUERY_CHUNK):
            ranking = search(rows, k + 1)  # an image finds itself too
            own = np.arange(rows.start, rows.stop)
            neighbours[own] = ranking.keep(ranking.ids != own[:, None], k).ids
            bar.update(len(own))
    return neighbours


def _exact_search(descriptors: Descriptors, device: torch.device) -> SearchRows:
    if not descriptors.is_sparse:
        search = search_by_shards(descriptors, device)
        return lambda rows, k: search(descriptors[rows], k)
    index = InvertedFile(descriptors.dim)
    for shard in descriptors.shards():
        index.add(list(shard))
    return lambda rows, k: index.search(list(descriptors[rows]), k)


def _graph_search(descriptors: Descriptors) -> SearchRows:
    """FAISS's HNSW graph of the descriptors' sign codes gives candidates, and their cosines rank them."""
    sample = np.array(spread(len(descriptors), QUERY_CHUNK))
    centre = np.asarray(descriptors[sample]).mean(0)
    bits = np.empty((len(descriptors), codes.code_bytes(descriptors.dim)), np.uint8)
    graph = faiss.IndexBinaryHNSW(8 * bits.shape[1], GRAPH_LINKS)
    graph.hnsw.efConstruction = GRAPH_BUILD_DEPTH
    with progress("Linking", len(descriptors)) as bar:
        for rows in slices(len(descriptors), QUERY_CHUNK):
            bits[rows] = codes.encode(np.asarray(descriptors[rows]), centre).bits
            graph.add(bits[rows])
            bar.update(len(bits[rows]))

    def cosines(query_and_ids: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        query, ids = query_and_ids
        return np.asarray(descriptors[np.maximum(ids, 0)]) @ query

    def search(rows: slice, k: int) -> Ranking:
        graph.hnsw.efSearch = depth = 2 * k + SPARE_CANDIDATES
        _, ids = graph.search(bits[rows], depth)
        scores = np.stack(list(in_threads(cosines, zip(np.asarray(descriptors[rows]), ids, strict=True))))
        ranking = Ranking(ids, scores).take(np.argsort(-scores, axis=1, kind="stable"))
        return ranking.keep((ranking.ids >= 0) & (ranking.scores != 0), k)

    return search
