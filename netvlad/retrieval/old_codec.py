"""Maps that release 0.2.0 compressed. They hold no vectors to convert, so they keep their codec, for new images too."""

from pathlib import Path
from typing import Any

import faiss
import numpy as np

from netvlad.files import Arrays
from netvlad.retrieval.ranking import Ranking

FORMAT_VERSION = 2


class OldCodec:
    """Projects a descriptor, then codes it as a k-means cell and 224 bytes of product quantisation."""

    def __init__(self, path: Path) -> None:
        file = Arrays(path, "map codec", FORMAT_VERSION)
        self.projection, self.quantiser = file["projection"], faiss.deserialize_index(file["quantiser"])

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        """The uint8 codes (n, bytes) of descriptors (n, d)."""
        return self.quantiser.sa_encode(vectors @ self.projection)


class OldCodecIndex:
    """Approximate search among an `OldCodec`'s codes, in the cells nearest the query."""

    def __init__(self, codec: OldCodec) -> None:
        self.codec = codec
        self.store = faiss.clone_index(codec.quantiser)
        self.scanner: Any = None

    def __len__(self) -> int:
        return self.store.ntotal

    def add(self, codes: np.ndarray) -> None:
        """Append codes (n, bytes) from `OldCodec.encode`. Their ids follow those already there."""
        self.store.add_sa_codes(codes, np.arange(len(self), len(self) + len(codes)))
        self.scanner = None

    def search(self, queries: np.ndarray, k: int) -> Ranking:
        """The `k` best matches of queries (Q, d), with estimated cosines as scores."""
        if self.scanner is None:
            self.scanner = faiss.IndexIVFPQFastScan(self.store)
            self.scanner.nprobe = min(max(self.store.nlist // 10, 100), self.store.nlist)  # more gives nonsense
            self.store.nprobe = self.scanner.nprobe
        projected = queries @ self.codec.projection
        has_features = queries.any(axis=1)
        # For k = 1, FAISS's fast scan lets a high score overflow. It has also been seen to return nothing.
        scores, ids = self.scanner.search(projected, max(k, 2))
        missed = has_features & (ids[:, 0] < 0)
        if len(self) and missed.any():
            scores[missed], ids[missed] = self.store.search(projected[missed], max(k, 2))
        # Projecting and coding shorten a vector. Against its own code, a query should score 1.
        own = (projected * self.store.sa_decode(self.store.sa_encode(projected))).sum(1, keepdims=True)
        scores = np.clip(np.where(ids >= 0, scores, 0) / np.maximum(own, 1e-6), -1, 1)
        return Ranking(ids, scores).keep((ids >= 0) & np.reshape(has_features, (-1, 1)), k)
