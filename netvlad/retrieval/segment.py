"""One immutable file of a map: what was stored for a run of images."""

import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from netvlad.aggregation import Bag
from netvlad.errors import InputError
from netvlad.features.local import ImageFeatures
from netvlad.files import Arrays, checksum, write_arrays
from netvlad.images.survey import DIGEST
from netvlad.model import Encoded
from netvlad.places.locate import Position
from netvlad.retrieval.positions import as_position, as_table

FORMAT_VERSION = 2  # has the images' rows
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


def _read_singly(name: str, rows: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Ragged rows that are read one at a time, so each needs a checksum of its own."""
    return _ragged(name, rows) | {f"{name}_checksums": np.array([checksum(row) for row in rows], np.uint32)}


def write_segment(
    path: Path,
    fingerprint: str,
    rows: Sequence[int],
    names: Sequence[str],
    digests: np.ndarray,
    positions: Sequence[Position | None],
    encoded: Encoded,
    photos: Sequence[bytes] = (),
    keypoints: Sequence[ImageFeatures] = (),
) -> None:
    keys, values = as_table(positions)
    arrays = {
        "names": np.frombuffer(zlib.compress("\0".join(names).encode(errors="surrogateescape")), np.uint8),
        "digests": digests.view(np.uint8),
        "positions": values,
    }
    if rows[-1] - rows[0] >= len(rows):  # only repeated frames leave gaps
        arrays["rows"] = np.array(rows)
    if isinstance(encoded, np.ndarray):
        arrays["vectors"] = encoded
    else:
        arrays |= _ragged("words", [bag.words for bag in encoded])
        arrays["counts"] = np.concatenate([bag.counts for bag in encoded])
        if signatures := [bag.signatures for bag in encoded if bag.signatures is not None]:
            arrays["signatures"] = np.concatenate(signatures)
    if photos:
        arrays |= _read_singly("photos", [np.frombuffer(photo, np.uint8) for photo in photos])
    if keypoints:
        arrays |= _read_singly("keypoints", [_pack_keypoints(image) for image in keypoints])
    header = {"fingerprint": fingerprint, "images": len(names), "first_row": rows[0], "position_keys": keys}
    write_arrays(path, "map segment", FORMAT_VERSION, header, arrays)


class Segment:
    """Rows, names, digests and positions are read at once, the rest when asked for.

    `earlier` is the number of images in the segments before it, which in format 1 is its first row.
    """

    def __init__(self, path: Path, fingerprint: str, earlier: int) -> None:
        self.path = path
        file = self._open()
        if file.header["fingerprint"] != fingerprint:
            raise InputError(f"{path} was made by another model than its map's. Build the map anew.")
        self.holds, self.position_keys = file.names, file.header["position_keys"]
        self.names = zlib.decompress(file["names"].data).decode(errors="surrogateescape").split("\0")
        self.digests, self.positions = file["digests"].view(DIGEST), file["positions"]
        first = file.header.get("first_row", earlier)
        self.rows = file["rows"] if "rows" in self.holds else np.arange(first, first + len(self.names))

    def position(self, place: int) -> Position | None:
        return as_position(self.position_keys, self.positions[place])

    def encoded(self) -> Encoded:
        file = self._open()
        if "vectors" in self.holds:
            return file["vectors"]
        columns = [file[name] for name in Bag._fields if name in self.holds]
        return [
            Bag(*(column[start:end] for column in columns)) for start, end in pairwise(file["words_offsets"].tolist())
        ]

    def photo(self, place: int) -> bytes:
        if "photos" not in self.holds:
            raise InputError(
                f"The map keeps no photo of {self.names[place]}, which verifying, re-ranking and pictures need. "
                "Build it anew without --no-photos and --compress."
            )
        return self._read_one("photos", place).tobytes()

    def keypoints(self, place: int) -> ImageFeatures:
        return _unpack_keypoints(self._read_one("keypoints", place))

    def _open(self) -> Arrays:
        return Arrays(self.path, "map segment", FORMAT_VERSION)

    def _read_one(self, name: str, place: int) -> np.ndarray:
        file = self._open()
        start, end = file[f"{name}_offsets"][place : place + 2].tolist()
        whole = file.file.get_slice(name)
        part = whole[start:end] if end > start else np.zeros((0, *whole.get_shape()[1:]), np.uint8)
        if f"{name}_checksums" in self.holds and checksum(part) != file[f"{name}_checksums"][place]:
            raise file.damaged(f"the {name} of {self.names[place]}")
        return part
