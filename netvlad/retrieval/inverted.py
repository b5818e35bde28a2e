"""Tf-idf cosine search through an inverted file (Sivic and Zisserman, 2003)."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, hstack

from netvlad.aggregation import SIGNATURE_BITS, Bag
from netvlad.retrieval.ranking import Ranking
from netvlad.work import in_threads

MAX_HAMMING = 24  # signatures that differ in more bits do not match
SELECTIVITY = 3  # the power of their cosine that two matching signatures count for
MATCH_WEIGHTS = ((1 - 2 * np.arange(MAX_HAMMING + 1) / SIGNATURE_BITS) ** SELECTIVITY).astype(np.float32)
RECENT_SHARE = 0.02


def inverse_frequencies(frequencies: np.ndarray, images: int) -> np.ndarray:
    """The idf of words that so many of `images` images have."""
    # The extra image keeps a word that every image has from weighing nothing.
    return np.log((images + 1) / np.maximum(frequencies, 1)).astype(np.float32)


class InvertedFile:
    """For each word, the images that have it, each with its count or its signature.

    Idf is renewed whenever the images have grown by 2%. Until then new ones wait in a small second
    file, so that adding frames one by one does not rebuild the large one each time.
    One shard of a larger database is given that database's `idf`, and keeps it.
    """

    def __init__(self, words: int, idf: np.ndarray | None = None) -> None:
        self.words, self.is_shard = words, idf is not None
        self.settled: csr_array | None = None  # (words, images)
        self.recent: list[Bag] = []
        self.idf = np.zeros(words, np.float32) if idf is None else idf
        self.inverse_norms = np.zeros(0, np.float32)

    def __len__(self) -> int:
        return len(self.inverse_norms) + len(self.recent)

    def add(self, bags: Sequence[Bag]) -> None:
        self.recent += bags

    def search(self, queries: Sequence[Bag], k: int) -> Ranking:
        ranking = Ranking.empty(len(queries), k)
        files = self._files()

        def rank(row: int) -> None:
            scores = np.concatenate([self._scores(queries[row], file) * norms for file, norms in files])
            ids = np.flatnonzero(scores)
            if len(ids) > k:
                ids = ids[scores[ids] >= np.partition(scores[ids], -k)[-k]]
            ids = ids[np.argsort(-scores[ids], kind="stable")[:k]]
            ranking.ids[row, : len(ids)], ranking.scores[row, : len(ids)] = ids, scores[ids]

        if files:
            list(in_threads(rank, range(len(queries))))
        return ranking

    def _files(self) -> list[tuple[csr_array, np.ndarray]]:
        """Each file with the inverse norms of its images."""
        files = []
        if len(self.recent) > RECENT_SHARE * len(self.inverse_norms):
            recent, self.recent = self._invert(self.recent), []
            self.settled = recent if self.settled is None else hstack([self.settled, recent], format="csr")
            if not self.is_shard:
                self.idf = inverse_frequencies(np.diff(self.settled.indptr), self.settled.shape[1])
            self.inverse_norms = self._inverse_norms(self.settled)
        if self.settled is not None:
            files.append((self.settled, self.inverse_norms))
        if self.recent:
            recent = self._invert(self.recent)
            files.append((recent, self._inverse_norms(recent)))
        return files

    def _invert(self, bags: Sequence[Bag]) -> csr_array:
        values = np.concatenate([bag.counts if bag.signatures is None else bag.signatures for bag in bags])
        offsets = np.cumsum([0, *(len(bag.words) for bag in bags)])
        offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)
        words = np.concatenate([bag.words for bag in bags])
        return csr_array((values, words, offsets), shape=(len(bags), self.words)).T.tocsr()

    def _inverse_norms(self, file: csr_array) -> np.ndarray:
        squares = np.ones(file.nnz, np.float32) if file.dtype == np.uint64 else file.data**2
        norms = np.sqrt(self.idf**2 @ csr_array((squares, file.indices, file.indptr), shape=file.shape))
        return 1 / np.maximum(norms, 1e-12)

    def _scores(self, query: Bag, file: csr_array) -> np.ndarray:
        """Reads only the lists of the query's words."""
        lists, idf = file[query.words], self.idf[query.words]
        weights = idf * query.counts if query.signatures is None else idf
        weights = weights * idf / max(np.linalg.norm(weights), 1e-12)
        if query.signatures is None:
            return weights @ lists
        lists.data ^= np.repeat(query.signatures, np.diff(lists.indptr))
        distances = np.bitwise_count(lists.data)
        close = np.flatnonzero(distances <= MAX_HAMMING)
        votes = MATCH_WEIGHTS[distances[close]] * np.repeat(weights, np.diff(close.searchsorted(lists.indptr)))
        return np.bincount(lists.indices[close], votes, file.shape[1])
