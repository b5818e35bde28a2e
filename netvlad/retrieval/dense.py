"""Search among dense descriptors through FAISS: exact, or compressed."""

import math
from functools import cache
from typing import Any

import faiss
import numpy as np
import torch

from netvlad.errors import InputError
from netvlad.retrieval.ranking import Index, Ranking

GPU_MAX_K = 2048  # FAISS's limit for selection on a GPU
GPU_TILE_BYTES = 2**29  # each for scratch space, queries and database, so that torch keeps the rest
SMALL_BLOCK = 1024

CODE_BYTES = 224
PROJECTED_DIM = 896
MIN_TRAINING = 2000
MAX_TRAINING = 50_000


@cache
def _gpu_resources() -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(GPU_TILE_BYTES)
    return resources


class DenseIndex:
    """Exact cosine search, on the GPU if `device` is one and FAISS was built for it."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = (device.index or 0) if device.type == "cuda" and faiss.get_num_gpus() else None
        self.blocks: list[np.ndarray] = []

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def add(self, vectors: np.ndarray) -> None:
        """Large arrays are kept, not copied."""
        while self.blocks and len(self.blocks[-1]) <= len(vectors) < SMALL_BLOCK:
            vectors = np.concatenate([self.blocks.pop(), vectors])
        self.blocks.append(vectors)

    def search(self, queries: np.ndarray, k: int) -> Ranking:
        best, start = Ranking.empty(len(queries), k), 0
        for block in self.blocks:
            scores, ids = self._nearest(queries, block, min(k, len(block)))
            both = Ranking(np.hstack([best.ids, ids + start]), np.hstack([best.scores, scores]))
            best = both.take(np.argsort(-both.scores, axis=1, kind="stable")[:, :k])
            start += len(block)
        return best.keep(best.scores != 0, k)  # an image with no features matches nothing

    def _nearest(self, queries: np.ndarray, block: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        if self.gpu is None or k > GPU_MAX_K:
            return faiss.knn(queries, block, k, metric=faiss.METRIC_INNER_PRODUCT)
        torch.cuda.empty_cache()
        return faiss.knn_gpu(
            _gpu_resources(),
            queries,
            block,
            k,
            metric=faiss.METRIC_INNER_PRODUCT,
            device=self.gpu,
            vectorsMemoryLimit=GPU_TILE_BYTES,
            queriesMemoryLimit=GPU_TILE_BYTES,
        )


class Codec:
    """Projects a descriptor, then codes it as a k-means cell and 224 bytes of product quantisation."""

    def __init__(self, projection: np.ndarray, quantiser: np.ndarray) -> None:
        self.arrays = {"projection": projection, "quantiser": quantiser}
        self.quantiser = faiss.deserialize_index(quantiser)

    @staticmethod
    def check_size(images: int) -> None:
        if images < MIN_TRAINING:
            raise InputError(
                f"Compression learns from the first images of a map and needs {MIN_TRAINING:,}, not "
                f"{images:,}. A map this small is quick without it."
            )

    @classmethod
    def fit(cls, sample: np.ndarray, map_size: int) -> "Codec":
        dim = min(PROJECTED_DIM, *sample.shape) // 2 * 2
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            leading = torch.svd_lowrank(torch.from_numpy(sample), q=dim)[2]
            # A random turn shares the variance between the quantiser's parts.
            projection = (leading @ torch.linalg.qr(torch.randn(dim, dim)).Q).numpy()
        cells = min(round(math.sqrt(map_size)), len(sample) // 40)
        parts = max(count for count in range(1, 2 * CODE_BYTES + 1) if dim % count == 0)
        quantiser = faiss.index_factory(dim, f"IVF{cells},PQ{parts}x4np", faiss.METRIC_INNER_PRODUCT)
        quantiser.pq.cp.min_points_per_centroid = 1  # or FAISS warns once for each part
        quantiser.train(sample @ projection)
        return cls(projection, faiss.serialize_index(quantiser))

    def new_index(self) -> Index:
        return CompressedIndex(self)

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.arrays["projection"]

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        return self.quantiser.sa_encode(self.project(vectors))


class CompressedIndex:
    """Approximate search among a `Codec`'s codes, in the cells nearest the query."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.store = faiss.clone_index(codec.quantiser)
        self.scanner: Any = None

    def __len__(self) -> int:
        return self.store.ntotal

    def add(self, codes: np.ndarray) -> None:
        self.store.add_sa_codes(codes, np.arange(len(self), len(self) + len(codes)))
        self.scanner = None

    def search(self, queries: np.ndarray, k: int) -> Ranking:
        if self.scanner is None:
            self.scanner = faiss.IndexIVFPQFastScan(self.store)
            self.scanner.nprobe = min(max(self.store.nlist // 10, 100), self.store.nlist)  # more gives nonsense
        scores, ids = self.scanner.search(self.codec.project(queries), k)
        return Ranking(ids, scores).keep((ids >= 0) & queries.any(1, keepdims=True), k)
