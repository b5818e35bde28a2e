"""Average precision over the whole ranking, where places have labels. It equals scikit-learn's, ties included.

A query's AP is the mean, over its positives, of the share of positives among the images that score at least as high.
So one pass over the database finds the positives' scores, and a second counts the other images above each.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from netvlad.model import Encoded
from netvlad.places.places import Split
from netvlad.retrieval.descriptors import SHARD_BYTES, Descriptors
from netvlad.retrieval.index import database_idf
from netvlad.work import progress, slices

SCORES_AT_ONCE = 2**22  # in a tile of the matrix of all scores, which is never held whole
Tiles = Iterator[tuple[slice, slice, Tensor]]  # some queries, some database images, and their scores


def average_precisions(split: Split, database: Descriptors, queries: Descriptors, device: torch.device) -> np.ndarray:
    """Each query's average precision (Q,), from 0 to 1. A query with no positive gets 0."""
    if database.is_sparse:
        tiles, device = _sparse_tiles(database), torch.device("cpu")
    else:
        tiles = _dense_tiles(database, device)
    # With the database sorted by place, a query's positives are the `counts` images from `first` on.
    keys = split.database.place_keys
    by_place = np.argsort(keys)
    first = np.searchsorted(keys[by_place], split.queries.place_keys)
    counts = split.positives
    most_positives = max(int(counts.max()), 1)
    step = min(queries.rows_in(SHARD_BYTES), max(SCORES_AT_ONCE // most_positives, 1))
    precisions = np.zeros(len(queries))
    with progress("Average precision", len(queries), "query") as bar:
        for rows in slices(len(queries), step):
            slots = np.arange(max(counts[rows].max(), 1))
            positives = by_place.take(first[rows, None] + slots, mode="clip")
            positives[slots >= counts[rows, None]] = -1
            precisions[rows] = _of_batch(tiles, queries[rows], torch.from_numpy(positives).to(device)).cpu().numpy()
            bar.update(len(positives))
    return precisions


def _of_batch(tiles: Callable[[Encoded], Tiles], queries: Encoded, positives: Tensor) -> Tensor:
    """The average precisions (Q,) of some queries. `positives` (Q, P) holds their database rows, padded with -1."""
    # The first pass finds each positive's score, which is a threshold of the precision-recall curve.
    thresholds = torch.full(positives.shape, torch.inf, device=positives.device)
    for rows, images, scores in tiles(queries):
        inside, columns = _in_tile(positives[rows], images)
        thresholds[rows] = torch.where(inside, scores.gather(1, columns), thresholds[rows])
    thresholds = thresholds.sort(1).values
    # reached[q, j] counts the negatives that reach exactly the lowest j thresholds.
    reached = torch.zeros(len(positives), positives.shape[1] + 1, dtype=torch.int64, device=positives.device)
    for rows, images, scores in tiles(queries):
        inside, columns = _in_tile(positives[rows], images)
        is_negative = torch.ones_like(scores, dtype=torch.int64).scatter_add_(1, columns, -inside.long())
        reached[rows].scatter_add_(1, torch.searchsorted(thresholds[rows], scores, right=True), is_negative)
    negatives_above = reached.sum(1, keepdim=True) - reached.cumsum(1)[:, :-1]
    counts = (positives >= 0).sum(1, keepdim=True)
    positives_above = (counts - torch.searchsorted(thresholds, thresholds)).double()  # 0 for the padding
    precisions = positives_above / (positives_above + negatives_above).clamp(min=1)
    return precisions.sum(1) / counts[:, 0].clamp(min=1)


def _in_tile(positives: Tensor, images: slice) -> tuple[Tensor, Tensor]:
    """Which positives lie among `images`, and their columns there; column 0 for the others."""
    inside = (positives >= images.start) & (positives < images.stop)
    return inside, torch.where(inside, positives - images.start, 0)


def _dense_tiles(database: Descriptors, device: torch.device) -> Callable[[Encoded], Tiles]:
    def tiles(queries: Encoded) -> Tiles:
        query_vectors = torch.as_tensor(queries).to(device)
        for images in slices(len(database), database.rows_in(SHARD_BYTES)):
            shard = torch.as_tensor(database[images]).to(device)
            for rows in slices(len(query_vectors), max(SCORES_AT_ONCE // len(shard), 1)):
                yield rows, images, query_vectors[rows] @ shard.T

    return tiles


def _sparse_tiles(database: Descriptors) -> Callable[[Encoded], Tiles]:
    from netvlad.retrieval.inverted import InvertedFile

    idf = database_idf(database)

    def tiles(queries: Encoded) -> Tiles:
        for images in slices(len(database), database.rows_in(SHARD_BYTES)):
            index = InvertedFile(database.dim, idf)
            index.add(list(database[images]))
            for rows in slices(len(queries), max(SCORES_AT_ONCE // len(index), 1)):
                yield rows, images, torch.from_numpy(index.all_scores(list(queries[rows])))

    return tiles


def listed_precisions(right: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The part (Q,) of each query's AP that its first results contribute.

    `right` (Q, k) says which of those are true matches, and `positives` (Q,) how many the whole database has.
    """
    precision = right.cumsum(1) / np.arange(1, right.shape[1] + 1)
    return (precision * right).sum(1) / np.maximum(positives, 1)
