"""The index that suits a model."""

from typing import Any

import numpy as np
import torch

from netvlad.model import Model
from netvlad.retrieval.descriptors import Descriptors
from netvlad.retrieval.ranking import Index, Ranking, Search


def build_index(model: Model, encoded: Any = None) -> Index:
    """An index in memory. `encoded` is what `model.encode` gave for the images to start with."""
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


def search_by_shards(database: Descriptors, device: torch.device) -> Search:
    """A search that ranks as an index in memory would, and holds one shard of the database at a time."""
    from netvlad.retrieval.dense import search_blocks
    from netvlad.retrieval.inverted import InvertedFile, inverse_frequencies

    if not database.is_sparse:
        return lambda queries, k: search_blocks(queries, map(torch.as_tensor, database.shards()), k, device)
    frequencies = np.zeros(database.dim, np.int64)
    for shard in database.shards():
        frequencies += np.bincount(np.concatenate([bag.words for bag in shard]), minlength=database.dim)
    idf = inverse_frequencies(frequencies, len(database))

    def search(queries: Any, k: int) -> Ranking:
        best, start = Ranking.empty(len(queries), k), 0
        for shard in database.shards():
            index = InvertedFile(database.dim, idf)
            index.add(list(shard))
            best = best.merge(index.search(queries, k), start)
            start += len(shard)
        return best

    return search
