"""Search among dense descriptors: exact, or compressed."""

import math
from collections.abc import Iterable
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from netvlad.errors import InputError
from netvlad.resources import GB, free_memory
from netvlad.retrieval.ranking import Index, Ranking

GPU_TILE_BYTES = 2**28  # each for the vectors and for the scores of one matrix product
GPU_RESERVE = 6 * GB  # the most that a map leaves free for embedding and matching
SMALL_BLOCK = 1024

CODE_BYTES = 224
PROJECTED_DIM = 896
MIN_TRAINING = 2000
MAX_TRAINING = 50_000


class DenseIndex:
    """Exact cosine search. A GPU keeps as many of the vectors as it has room for; the rest visit it at each search."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: list[Tensor] = []
        free = free_memory(device) if device.type == "cuda" else 0
        self.room = free - min(free // 2, GPU_RESERVE)

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def add(self, vectors: np.ndarray) -> None:
        """On a CPU, large arrays (n, d) are kept, not copied."""
        block = torch.from_numpy(vectors)
        if 0 < block.nbytes <= self.room:
            block, self.room = block.to(self.device), self.room - block.nbytes
        while self.blocks and _worth_joining(self.blocks[-1], block):
            block = torch.cat([self.blocks.pop(), block])
        self.blocks.append(block)

    def search(self, queries: np.ndarray, k: int) -> Ranking:
        return search_blocks(queries, self.blocks, k, self.device)


def _worth_joining(earlier: Tensor, block: Tensor) -> bool:
    """Each block costs a search some calls. Joining only those of like size copies a vector few times."""
    small = block.nbytes < GPU_TILE_BYTES // 2 if block.is_cuda else len(block) < SMALL_BLOCK
    return small and len(earlier) <= len(block) and earlier.device == block.device


def search_blocks(queries: np.ndarray, blocks: Iterable[Tensor], k: int, device: torch.device) -> Ranking:
    """The `k` best matches of queries (Q, d), among vectors that come in blocks (n, d)."""
    best = _search_on_cpu(queries, blocks, k) if device.type == "cpu" else _search_on_gpu(queries, blocks, k, device)
    return best.keep(best.scores != 0, k)  # an image with no features matches nothing


def _search_on_cpu(queries: np.ndarray, blocks: Iterable[Tensor], k: int) -> Ranking:
    best, start = Ranking.empty(len(queries), k), 0
    for block in blocks:
        scores, ids = faiss.knn(queries, block.numpy(), min(k, len(block)), metric=faiss.METRIC_INNER_PRODUCT)
        best = best.merge(Ranking(ids, scores), start)
        start += len(block)
    return best


def _search_on_gpu(queries: np.ndarray, blocks: Iterable[Tensor], k: int, device: torch.device) -> Ranking:
    """Torch's own product shares the model's memory pool and CUDA version, which FAISS's GPU build does not."""
    asked = torch.from_numpy(queries).to(device)
    scores = torch.full((len(asked), k), -torch.inf, device=device)
    ids, start = torch.full_like(scores, -1, dtype=torch.int64), 0
    for block in blocks:
        for tile in block.split(max(GPU_TILE_BYTES // (4 * max(asked.shape)), 1)):
            found = (asked @ tile.to(device).T).topk(min(k, len(tile)))
            scores, order = torch.cat([scores, found.values], 1).topk(k)
            ids = torch.cat([ids, found.indices + start], 1).gather(1, order)
            start += len(tile)
    return Ranking(ids.cpu().numpy(), scores.cpu().numpy())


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
            self.store.nprobe = self.scanner.nprobe
        projected, has_features = self.codec.project(queries), np.count_nonzero(queries, axis=1) > 0
        # For k = 1, FAISS's fast scan lets a high score overflow. It has also been seen to return nothing.
        scores, ids = self.scanner.search(projected, max(k, 2))
        if len(self) and (missed := has_features & (ids[:, 0] < 0)).any():
            scores[missed], ids[missed] = self.store.search(projected[missed], max(k, 2))
        # Projecting and coding shorten a vector. Against its own code, a query should score 1.
        own = (projected * self.store.sa_decode(self.store.sa_encode(projected))).sum(1, keepdims=True)
        scores = np.clip(np.where(ids >= 0, scores, 0) / np.maximum(own, 1e-6), -1, 1)
        return Ranking(ids, scores).keep((ids >= 0) & has_features[:, None], k)
