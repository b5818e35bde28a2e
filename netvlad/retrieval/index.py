"""Exact search among descriptors on the disk."""

from typing import Any

import numpy as np
import torch

from netvlad.retrieval.descriptors import Descriptors
from netvlad.retrieval.ranking import Ranking, Search


def database_idf(database: Descriptors) -> np.ndarray:
    """The idf (words,) of bags of words that are read a shard at a time."""
    from netvlad.retrieval.inverted import inverse_frequencies

    frequencies = np.zeros(database.dim, np.int64)
    for shard in database.shards():
        frequencies += np.bincount(np.concatenate([bag.words for bag in shard]), minlength=database.dim)
    return inverse_frequencies(frequencies, len(database))


def search_by_shards(database: Descriptors, device: torch.device) -> Search:
    """A search that ranks as an index in memory would, and holds one shard of the database at a time."""
    from netvlad.retrieval.dense import search_blocks
    from netvlad.retrieval.inverted import InvertedFile

    if not database.is_sparse:
        return lambda queries, k: search_blocks(queries, map(torch.as_tensor, database.shards()), k, device)
    idf = database_idf(database)

    def search(queries: Any, k: int) -> Ranking:
        best, start = Ranking.empty(len(queries), k), 0
        for shard in database.shards():
            index = InvertedFile(database.dim, idf)
            index.add(list(shard))
            best = best.merge(index.search(queries, k), start)
            start += len(shard)
        return best

    return search
