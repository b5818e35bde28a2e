"""Exact search among dense descriptors, on a CPU or a GPU."""

from collections.abc import Iterable

import faiss
import numpy as np
import torch
from torch import Tensor

from netvlad.retrieval.ranking import Ranking

GPU_TILE_BYTES = 2**28  # each for the vectors and for the scores of one matrix product


def search_blocks(queries: np.ndarray, blocks: Iterable[Tensor], k: int, device: torch.device) -> Ranking:
    """The `k` best matches of queries (Q, d), among vectors that come in blocks (n, d) of 16 or 32 bits."""
    best = _search_on_cpu(queries, blocks, k) if device.type == "cpu" else _search_on_gpu(queries, blocks, k, device)
    return best.keep(best.scores != 0, k)  # an image with no features matches nothing


def _search_on_cpu(queries: np.ndarray, blocks: Iterable[Tensor], k: int) -> Ranking:
    best, start = Ranking.empty(len(queries), k), 0
    for block in blocks:
        scores, ids = faiss.knn(queries, block.float().numpy(), min(k, len(block)), metric=faiss.METRIC_INNER_PRODUCT)
        best = best.merge(Ranking(ids, scores), start)
        start += len(block)
    return best


def _search_on_gpu(queries: np.ndarray, blocks: Iterable[Tensor], k: int, device: torch.device) -> Ranking:
    """Torch's own product shares the model's memory pool and CUDA version, which FAISS's GPU build does not."""
    query_vectors = torch.from_numpy(queries).to(device)
    scores = torch.full((len(query_vectors), k), -torch.inf, device=device)
    ids = torch.full_like(scores, -1, dtype=torch.int64)
    tile_rows = max(GPU_TILE_BYTES // (4 * max(queries.shape)), 1)
    start = 0
    for block in blocks:
        for tile in block.split(tile_rows):
            found = (query_vectors @ tile.to(device).float().T).topk(min(k, len(tile)))
            scores, order = torch.cat([scores, found.values], 1).topk(k)
            ids = torch.cat([ids, found.indices + start], 1).gather(1, order)
            start += len(tile)
    return Ranking(ids.cpu().numpy(), scores.cpu().numpy())
