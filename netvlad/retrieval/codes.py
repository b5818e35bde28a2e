"""Short codes of dense descriptors, and the search among them that picks a shortlist to score exactly.

A code is RaBitQ's (Gao and Long, 2024): the signs of a descriptor's residual r = x - c from a centre c, after a random
rotation R. With s = sign(R r),

    q . x  =  q . c  +  c . r  +  (q - c) . r    and    (q - c) . r  ~  |r|^2 / |R r|_1  *  R (q - c) . s

Only the centre is learned, and any centre gives an unbiased estimate. FAISS scans the bits. Its own RaBitQ indexes
always read a whole code, which is four times too slow for a million images.
"""

import hashlib
import math
from functools import cache
from typing import NamedTuple

import faiss
import numpy as np
import torch

from netvlad.work import slices

MAX_BITS = 8192  # estimates a cosine to about 0.01
PREFIX_BITS = 2048  # the part of every code that a search reads
PREFIX_BYTES = PREFIX_BITS // 8
SURVIVING_SHARE = 0.02  # of the images, whose codes are read further. Among a million, 0.008 loses 3 more in 100.
THINNING = 4  # each further part of a code is read for this many times fewer images
MIN_SURVIVORS = 256  # in a small map, where that share would be a handful
MIN_SCANNED = 1024  # among fewer images, reading whole codes is as quick
QUERY_BITS = 3  # of each rotated value of a query
QUERY_STEP = 0.586  # in standard deviations: the best step between 8 even levels for a normal distribution
ROTATED_AT_ONCE = 64  # vectors, which bounds the memory of their spectra


class Codes(NamedTuple):
    """The RaBitQ codes of n descriptors, with the two factors that turn a code into an estimated score."""

    bits: np.ndarray  # (n, code_bytes) uint8
    scales: np.ndarray  # (n,): |r|^2 / |R r|_1
    biases: np.ndarray  # (n,): c . r


def code_bytes(dim: int) -> int:
    """The size of the code of a descriptor with `dim` dimensions: 1 KB, or half that up to 1,024 dimensions."""
    bits = MAX_BITS if dim > 1024 else MAX_BITS // 2
    return bits // 8


def as_float32(vectors: np.ndarray) -> np.ndarray:
    """The same values in float32. Torch converts 16-bit ones far faster than NumPy."""
    return torch.from_numpy(vectors).float().numpy()


@cache
def _random_signs(dim: int) -> np.ndarray:
    """(rotations, dim). Stored codes rely on them, so they come from a hash: NumPy's generators may change."""
    rotations = math.ceil(8 * code_bytes(dim) / dim)
    stream = np.frombuffer(hashlib.shake_128(b"netvlad codes").digest(rotations * dim), np.int8)
    return np.where(stream < 0, np.int8(-1), np.int8(1)).reshape(rotations, dim)


def rotate(vectors: np.ndarray) -> np.ndarray:
    """(n, d) to (n, bits): random signs, then a Fourier transform. A short vector is rotated in several ways."""
    bits = 8 * code_bytes(vectors.shape[1])
    if vectors.shape[1] % 2:
        vectors = np.pad(vectors, [(0, 0), (0, 1)])
    spectra = np.fft.rfft(vectors[:, None] * _random_signs(vectors.shape[1]), norm="ortho")[..., 1:]
    return spectra.view(np.float32).reshape(len(vectors), -1)[:, :bits]


def encode(vectors: np.ndarray, centre: np.ndarray) -> Codes:
    """The codes of vectors (n, d) around a float32 centre (d,)."""
    count = len(vectors)
    codes = Codes(
        bits=np.empty((count, code_bytes(len(centre))), np.uint8),
        scales=np.empty(count, np.float32),
        biases=np.empty(count, np.float32),
    )
    for part in slices(count, ROTATED_AT_ONCE):
        residuals = as_float32(vectors[part]) - centre
        rotated = rotate(residuals)
        codes.bits[part] = np.packbits(rotated > 0, axis=1, bitorder="little")
        codes.scales[part] = np.vecdot(residuals, residuals) / np.maximum(np.abs(rotated).sum(1), 1e-12)
        codes.biases[part] = np.vecdot(residuals, centre)
    return codes


class CodedQuery:
    """A query (d,), prepared for the codes around one centre."""

    def __init__(self, query: np.ndarray, centre: np.ndarray) -> None:
        self.offset = float(query @ centre)
        rotated = rotate((query - centre)[None])[0]
        self.prefix = _without_overflow(rotated[:PREFIX_BITS])
        # Rounded to a few bits, the query is a weighted sum of sign vectors, each of which takes one Hamming distance.
        squared_norm = float(rotated @ rotated)
        step = QUERY_STEP * math.sqrt(squared_norm / len(rotated)) + 1e-12
        level_count = 2**QUERY_BITS
        levels = np.clip(rotated / step + level_count // 2, 0, level_count - 1).astype(np.uint8)
        place_values = (2 ** np.arange(QUERY_BITS)).astype(np.uint8)
        self.planes = np.packbits(levels & place_values[:, None], axis=1, bitorder="little")
        # The rounded query is scaled so that its product with the exact one is the exact one's squared norm.
        rounded = 2 * levels.astype(np.float32) - (level_count - 1)
        self.weights = place_values * np.float32(squared_norm / (float(rotated @ rounded) + 1e-12))

    def products(self, bits: np.ndarray, start: int = 0) -> np.ndarray:
        """(n,): the rotated query times the signs in `bits` (n, b), the bytes of their codes from `start` on."""
        planes = np.ascontiguousarray(self.planes[:, start : start + bits.shape[1]])
        distances = np.empty((len(bits), QUERY_BITS), np.int32)
        pointer = faiss.swig_ptr
        faiss.hammings(pointer(bits), pointer(planes), len(bits), QUERY_BITS, bits.shape[1], pointer(distances))
        return (8 * bits.shape[1] - 2 * distances).astype(np.float32) @ self.weights


def _without_overflow(prefix: np.ndarray) -> np.ndarray:
    """FAISS scales its tables so that the widest spans 255, and sums them in 16 bits, where a high score overflows and
    is lost. Widening the widest table to 1/250 of their sum rules that out. It seldom needs more than a tenth.
    """
    groups = prefix.reshape(-1, 4) + np.float32(1e-12)
    spans = np.abs(groups).sum(1)
    groups[spans.argmax()] *= max(spans.sum() / 250 / spans.max(), 1)
    return groups.reshape(1, -1)


class CodeBlock:
    """The codes of consecutive images around one centre, held in memory once.

    A large block is searched in stages: FAISS scans the first `PREFIX_BITS` of every code, and each further part of
    that length is read only for the images that look best so far, the survivors.
    """

    def __init__(self, codes: Codes) -> None:
        self.bits, self.scales, self.biases = codes
        self.scanner = None
        if len(self) >= MIN_SCANNED:
            self.scanner, self.bits = _scanner(codes.bits[:, :PREFIX_BYTES]), codes.bits[:, PREFIX_BYTES:].copy()

    def __len__(self) -> int:
        return len(self.scales)

    def estimate(self, query: CodedQuery, least: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows (m,) before `stop` that look best, `least` of them or more, and their estimated scores (m,)."""
        if self.scanner is None:
            rows = np.arange(len(self))
            products = query.products(self.bits)
        else:
            unwanted = max(len(self) - stop, 0)  # these may all be among the best, and are dropped below
            rows, products = self._scan(query, max(MIN_SURVIVORS, least) + unwanted)
        scores = query.offset + self.biases[rows] + self.scales[rows] * products
        wanted = (rows >= 0) & (rows < stop)
        return rows[wanted], scores[wanted]

    def _scan(self, query: CodedQuery, least: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows (m,) of `least` survivors or more, and the query's products (m,) with their whole codes."""
        assert self.scanner is not None
        count = max(round(SURVIVING_SHARE * len(self)), least)
        (products,), (rows,) = self.scanner.search(query.prefix, min(count, len(self)))
        parts, parts_a_code = self.bits.reshape(-1, PREFIX_BYTES), self.bits.shape[1] // PREFIX_BYTES
        for part in range(parts_a_code):
            if part and (count := max(count // THINNING, least)) < len(rows):
                best = np.argpartition(-products, count)[:count]
                rows, products = rows[best], products[best]
            bits = parts.take(rows * parts_a_code + part, axis=0)
            products = products + query.products(bits, start=(part + 1) * PREFIX_BYTES)
        return rows, products


def _scanner(prefixes: np.ndarray) -> faiss.IndexPQFastScan:
    """Four signs are one code of a product quantiser whose 16 centroids are the corners of a cube."""
    index = faiss.IndexPQ(PREFIX_BITS, PREFIX_BITS // 4, 4, faiss.METRIC_INNER_PRODUCT)
    bits = (np.arange(16)[:, None] >> np.arange(4)) & 1
    corners = 2 * bits - 1
    faiss.copy_array_to_vector(np.tile(corners.ravel(), PREFIX_BITS // 4).astype(np.float32), index.pq.centroids)
    index.is_trained = True
    index.add_sa_codes(np.ascontiguousarray(prefixes))
    return faiss.IndexPQFastScan(index)
