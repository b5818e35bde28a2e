"""Tf-idf cosine search through an inverted file (Sivic and Zisserman, 2003).

Words with signatures vote by the selective match kernel (Tolias et al., 2013). Shapes: Q queries, n images, K words.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from netvlad.aggregation.bags import SIGNATURE_BITS, Bag
from netvlad.retrieval.ranking import Ranking
from netvlad.work import in_threads

MAX_HAMMING = 24  # signatures that differ in more bits do not match
SELECTIVITY = 3  # the power of their cosine that two matching signatures count for
MATCH_WEIGHTS = ((1 - 2 * np.arange(MAX_HAMMING + 1) / SIGNATURE_BITS) ** SELECTIVITY).astype(np.float32)
RECENT_SHARE = 0.02  # so few new images hardly change the idf, and are quick to invert for each search


def inverse_frequencies(frequencies: np.ndarray, images: int) -> np.ndarray:
    """The idf (K,) of words that `frequencies` (K,) of all the `images` have."""
    # The extra image keeps a word that every image has from weighing nothing.
    return np.log((images + 1) / np.maximum(frequencies, 1)).astype(np.float32)


class Postings(NamedTuple):
    """The inverted lists of some images."""

    lists: csr_array  # (K, n): counts, or signatures as uint64
    inverse_norms: np.ndarray  # (n,): of the images' tf-idf vectors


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
        """Append images. Their ids go on from those before."""
        self.recent += bags

    def search(self, queries: Sequence[Bag], k: int) -> Ranking:
        """The `k` best images for each query, among those that share a word with it. Of a tie, the earlier wins."""
        ranking = Ranking.empty(len(queries), k)
        files = self._files()

        def rank(row: int) -> None:
            scores = self._cosines(queries[row], files)
            ids = np.flatnonzero(scores)
            if len(ids) > k:
                kth_score = np.partition(scores[ids], -k)[-k]
                ids = ids[scores[ids] >= kth_score]
            ids = ids[np.argsort(-scores[ids], kind="stable")[:k]]
            ranking.ids[row, : len(ids)], ranking.scores[row, : len(ids)] = ids, scores[ids]

        if files:
            list(in_threads(rank, range(len(queries))))
        return ranking

    def all_scores(self, queries: Sequence[Bag]) -> np.ndarray:
        """Every cosine, (Q, n) float32."""
        files = self._files()
        return np.array(list(in_threads(lambda query: self._cosines(query, files), queries)), np.float32)

    def _cosines(self, query: Bag, files: list[Postings]) -> np.ndarray:
        return np.concatenate([self._products(query, file.lists) * file.inverse_norms for file in files])

    def _files(self) -> list[Postings]:
        """The large file and the small one, where they have images."""
        if len(self.recent) > RECENT_SHARE * len(self.inverse_norms):
            self._merge_recent()
        files = []
        if self.settled is not None:
            files.append(Postings(self.settled, self.inverse_norms))
        if self.recent:
            recent = self._invert(self.recent)
            files.append(Postings(recent, self._inverse_norms(recent)))
        return files

    def _merge_recent(self) -> None:
        recent, self.recent = self._invert(self.recent), []
        self.settled = recent if self.settled is None else hstack([self.settled, recent], format="csr")
        if not self.is_shard:
            self.idf = inverse_frequencies(np.diff(self.settled.indptr), self.settled.shape[1])
        self.inverse_norms = self._inverse_norms(self.settled)

    def _invert(self, bags: Sequence[Bag]) -> csr_array:
        """(K, n)."""
        values = np.concatenate([bag.counts if bag.signatures is None else bag.signatures for bag in bags])
        offsets = np.cumsum([0, *(len(bag.words) for bag in bags)])
        offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)  # SciPy sizes all indices by these
        words = np.concatenate([bag.words for bag in bags])
        return csr_array((values, words, offsets), shape=(len(bags), self.words)).T.tocsr()

    def _inverse_norms(self, file: csr_array) -> np.ndarray:
        """(n,). A word with a signature counts once."""
        squares = np.ones(file.nnz, np.float32) if file.dtype == np.uint64 else file.data**2
        norms = np.sqrt(self.idf**2 @ csr_array((squares, file.indices, file.indptr), shape=file.shape))
        return 1 / np.maximum(norms, 1e-12)

    def _products(self, query: Bag, file: csr_array) -> np.ndarray:
        """(n,): of the query's unit tf-idf vector with each image's own. It reads only the query's words' lists."""
        lists, idf = file[query.words], self.idf[query.words]
        tf_idf = idf * query.counts if query.signatures is None else idf
        weights = tf_idf * idf / max(np.linalg.norm(tf_idf), 1e-12)  # the second idf is the images'
        if query.signatures is None:
            return weights @ lists
        lists.data ^= np.repeat(query.signatures, np.diff(lists.indptr))
        distances = np.bitwise_count(lists.data)
        close = np.flatnonzero(distances <= MAX_HAMMING)
        close_by_word = np.diff(close.searchsorted(lists.indptr))
        votes = MATCH_WEIGHTS[distances[close]] * np.repeat(weights, close_by_word)
        return np.bincount(lists.indices[close], votes, file.shape[1])
