"""One immutable file of a map: what was stored for a run of images."""

import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netvlad.aggregation import Bag
from netvlad.errors import InputError
from netvlad.features.local import ImageFeatures
from netvlad.files import open_arrays, write_arrays
from netvlad.images.survey import DIGEST
from netvlad.model import Encoded

FORMAT_VERSION = 1
POSITION_KEYS = ("latitude", "longitude", "x", "y", "z")
SIFT_SCALE = 512  # RootSIFT values seldom pass a half, so they fit a byte at this scale


def _pack_keypoints(image: ImageFeatures) -> np.ndarray:
    """(N, 136) bytes: a SIFT descriptor, then x and y as float32."""
    descriptors = (image.descriptors * SIFT_SCALE).round().clamp(0, 255).byte().cpu().numpy()
    return np.hstack([descriptors, image.positions.cpu().contiguous().numpy().view(np.uint8)])


def _unpack_keypoints(packed: np.ndarray) -> ImageFeatures:
    positions = torch.from_numpy(packed[:, -8:].copy().view(np.float32))
    return ImageFeatures(torch.from_numpy(packed[:, :-8]) / SIFT_SCALE, positions)


def _ragged(name: str, rows: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.concatenate(rows), f"{name}_offsets": np.cumsum([0, *map(len, rows)])}


def write_segment(
    path: Path,
    fingerprint: str,
    names: Sequence[str],
    digests: np.ndarray,
    positions: Sequence[dict[str, float] | None],
    encoded: Encoded,
    photos: Sequence[bytes] = (),
    keypoints: Sequence[ImageFeatures] = (),
) -> None:
    keys = [key for key in POSITION_KEYS if any(position and key in position for position in positions)]
    arrays = {
        "names": np.frombuffer(zlib.compress("\0".join(names).encode(errors="surrogateescape")), np.uint8),
        "digests": digests.view(np.uint8),
        "positions": np.array([[(position or {}).get(key, np.nan) for key in keys] for position in positions]),
    }
    if isinstance(encoded, np.ndarray):
        arrays["vectors"] = encoded
    else:
        arrays |= _ragged("words", [bag.words for bag in encoded])
        arrays["counts"] = np.concatenate([bag.counts for bag in encoded])
        if signatures := [bag.signatures for bag in encoded if bag.signatures is not None]:
            arrays["signatures"] = np.concatenate(signatures)
    checksums = {name: zlib.crc32(np.ascontiguousarray(array).data) for name, array in arrays.items()}
    if photos:
        arrays |= _ragged("photos", [np.frombuffer(photo, np.uint8) for photo in photos])
    if keypoints:
        arrays |= _ragged("keypoints", [_pack_keypoints(image) for image in keypoints])
    header = {"fingerprint": fingerprint, "images": len(names), "position_keys": keys, "checksums": checksums}
    write_arrays(path, "map segment", FORMAT_VERSION, header, arrays)


class Segment:
    """Names, digests and positions are read at once, the rest when asked for."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.header, file = open_arrays(path, "map segment", FORMAT_VERSION)
        if self.header["fingerprint"] != fingerprint:
            raise InputError(f"{path} was made by another model than its map's. Build the map anew.")
        self.holds = set(file.keys())
        self.names = zlib.decompress(self._checked(file, "names")).decode(errors="surrogateescape").split("\0")
        self.digests = self._checked(file, "digests").view(DIGEST)
        self.positions = self._checked(file, "positions")

    def position(self, row: int) -> dict[str, float] | None:
        values = zip(self.header["position_keys"], self.positions[row].tolist(), strict=True)
        return {key: value for key, value in values if np.isfinite(value)} or None

    def encoded(self) -> Encoded:
        file = self._open()
        if "vectors" in self.holds:
            return self._checked(file, "vectors")
        columns = [self._checked(file, name) for name in Bag._fields if name in self.holds]
        spans = pairwise(self._checked(file, "words_offsets").tolist())
        return [Bag(*(column[start:end] for column in columns)) for start, end in spans]

    def photo(self, row: int) -> bytes:
        if "photos" not in self.holds:
            raise InputError(
                f"The map keeps no photo of {self.names[row]}, which verifying, re-ranking and pictures need. "
                "Build it anew without --no-photos and --compress."
            )
        return self._row("photos", row).tobytes()

    def keypoints(self, row: int) -> ImageFeatures:
        return _unpack_keypoints(self._row("keypoints", row))

    def _open(self) -> Any:
        return open_arrays(self.path, "map segment", FORMAT_VERSION)[1]

    def _row(self, name: str, row: int) -> np.ndarray:
        file = self._open()
        start, end = file.get_slice(f"{name}_offsets")[row : row + 2].tolist()
        rows = file.get_slice(name)
        return rows[start:end] if end > start else np.zeros((0, *rows.get_shape()[1:]), np.uint8)

    def _checked(self, file: Any, name: str) -> Any:
        array = file.get_tensor(name)
        if zlib.crc32(array) != self.header["checksums"][name]:
            raise InputError(f"{self.path} is damaged. Copy the map again or build it anew.")
        return array
