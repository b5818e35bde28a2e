"""One immutable file of a map: what was stored for a run of images."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from netvlad.aggregation import Bag
from netvlad.errors import InputError
from netvlad.files import checksum, write_arrays
from netvlad.images.survey import DIGEST
from netvlad.model import Encoded
from netvlad.places.locate import Position
from netvlad.retrieval.array_file import ArrayFile
from netvlad.retrieval.codes import Codes, encode
from netvlad.retrieval.positions import as_position, as_table

FORMAT_VERSION = 3  # has 16-bit vectors and their codes, and names that can be read singly


class Record(NamedTuple):
    """All that a map stores for one image."""

    row: int
    name: str
    digest: bytes
    position: Position | None
    descriptor: Any  # a vector (d,), a bag of words, or a code of release 0.2.0's codec
    photo: bytes = b""
    local_record: bytes = b""  # in the column `keypoints`


def name_keys(names: Sequence[str]) -> np.ndarray:
    """(n,) uint32 hashes, by which names are looked up without holding them."""
    return np.array([zlib.crc32(name.encode(errors="surrogateescape")) for name in names], np.uint32)


def write_segment(path: Path, fingerprint: str, records: Sequence[Record], centre: np.ndarray | None) -> None:
    """Dense vectors are coded around `centre` (d,). Other descriptors have none."""
    rows, names, digests, positions, descriptors, photos, local_records = zip(*records, strict=True)
    keys, values = as_table(positions)
    arrays = {"rows": np.array(rows), "digests": np.frombuffer(b"".join(digests), np.uint8), "positions": values}
    arrays |= {"name_keys": name_keys(names)} | _descriptor_arrays(descriptors, centre)
    arrays |= _ragged("names", [name.encode(errors="surrogateescape") for name in names])
    if any(photos):
        arrays |= _ragged("photos", photos)
    if any(local_records):
        arrays |= _ragged("keypoints", local_records)
    header = {"fingerprint": fingerprint, "images": len(records), "position_keys": keys}
    write_arrays(path, "map segment", FORMAT_VERSION, header, arrays)


def _descriptor_arrays(descriptors: Sequence[Any], centre: np.ndarray | None) -> dict[str, np.ndarray]:
    if isinstance(descriptors[0], Bag):
        columns = zip(Bag._fields, zip(*descriptors, strict=True), strict=True)
        arrays = {name: np.concatenate(column) for name, column in columns if column[0] is not None}
        return arrays | {"words_offsets": np.cumsum([0, *(len(bag.words) for bag in descriptors)])}
    if centre is None:
        return {"vectors": np.stack(descriptors)}
    vectors = torch.empty(len(descriptors), len(centre), dtype=torch.float16)  # torch converts far faster than NumPy
    for vector, descriptor in zip(vectors, descriptors, strict=True):
        vector.copy_(torch.from_numpy(descriptor))
    checksums = np.array([zlib.crc32(vector) for vector in vectors.numpy()], np.uint32)
    coded = encode(vectors.numpy(), centre)
    return {"vectors": vectors.numpy(), "vectors_checksums": checksums, "centre": centre, **coded._asdict()}


def _ragged(name: str, rows: Sequence[bytes]) -> dict[str, np.ndarray]:
    """Rows of any length. They are read one at a time, so each needs a checksum of its own."""
    return {
        name: np.frombuffer(b"".join(rows), np.uint8),
        f"{name}_offsets": np.cumsum([0, *map(len, rows)]),
        f"{name}_checksums": np.array([zlib.crc32(row) for row in rows], np.uint32),
    }


class Segment:
    """Little is held: names, vectors and photos are read from the disk when asked for, by their place in the segment.

    `earlier` is the number of images in the segments before it, which in format 1 is its first row.
    """

    def __init__(self, path: Path, fingerprint: str, earlier: int) -> None:
        self.file = ArrayFile(path, "map segment", FORMAT_VERSION)
        header = self.file.header
        if header["fingerprint"] != fingerprint:
            raise InputError(f"{path} was made by another model than its map's. Build the map anew.")
        self.count: int = header["images"]
        self.is_old = self.file.version < FORMAT_VERSION
        self.centre_id: int | None = self.file.checksums.get("centre")
        first = header.get("first_row", earlier)
        self.rows = self.file["rows"] if "rows" in self.file else np.arange(first, first + self.count)

    def __len__(self) -> int:
        return self.count

    @cached_property
    def digests(self) -> np.ndarray:
        return self.file["digests"].view(DIGEST)

    @cached_property
    def digest_keys(self) -> np.ndarray:
        return self.digests.view(np.uint32)[:: DIGEST.itemsize // 4]

    @cached_property
    def name_keys(self) -> np.ndarray:
        return name_keys(self._old_names) if self.is_old else self.file["name_keys"]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.file["positions"]

    @cached_property
    def _old_names(self) -> list[str]:
        return zlib.decompress(self.file["names"].data).decode(errors="surrogateescape").split("\0")

    @cached_property
    def _vector_checksums(self) -> np.ndarray:
        return self.file["vectors_checksums"]

    def position(self, place: int) -> Position | None:
        return as_position(self.file.header["position_keys"], self.positions[place])

    def name(self, place: int) -> str:
        return self._old_names[place] if self.is_old else self.item("names", place).decode(errors="surrogateescape")

    def names(self) -> list[str]:
        return (
            self._old_names if self.is_old else [name.decode(errors="surrogateescape") for name in self.items("names")]
        )

    def item(self, column: str, place: int) -> bytes:
        """One image's entry in `names`, `photos` or `keypoints`. It is empty if the image has none."""
        if column not in self.file:
            return b""
        item = self.file.rows(column, *self.file.rows(f"{column}_offsets", place, place + 2).tolist())
        checksums = f"{column}_checksums"
        if checksums in self.file and checksum(item) != self.file.rows(checksums, place, place + 1)[0]:
            raise self.file.damaged("a name" if column == "names" else f"the {column} of {self.name(place)}")
        return item.tobytes()

    def items(self, column: str) -> list[bytes]:
        """`item` for every image."""
        if column not in self.file:
            return [b""] * len(self)
        whole = self.file[column]
        return [whole[start:end].tobytes() for start, end in pairwise(self.file[f"{column}_offsets"].tolist())]

    def vectors(self, places: Sequence[int]) -> np.ndarray:
        """Some dense vectors (n, d), as they are stored: in 16 bits, or 32 in an old segment."""
        vectors = self.file.take("vectors", places)
        for vector, place in zip(vectors, places, strict=True):
            if not self.is_old and zlib.crc32(vector) != self._vector_checksums[place]:
                raise self.file.damaged(f"the vector of {self.name(place)}")
        return vectors

    def descriptors(self) -> Encoded:
        """Those of every image, as they are stored."""
        if "vectors" in self.file:
            return self.file["vectors"]
        columns = [self.file[name] for name in Bag._fields if name in self.file]
        spans = pairwise(self.file["words_offsets"].tolist())
        return [Bag(*(column[start:end] for column in columns)) for start, end in spans]

    def bag(self, place: int) -> Bag:
        start, end = self.file["words_offsets"][place : place + 2].tolist()
        return Bag(*(self.file.rows(name, start, end) for name in Bag._fields if name in self.file))

    def codes(self, centre: np.ndarray) -> Codes:
        """The stored codes, which are around its own centre. An old segment has none, and is coded around `centre`."""
        if self.is_old:
            return encode(self.file["vectors"], centre)
        return Codes(*(self.file[name] for name in Codes._fields))

    def records(self) -> list[Record]:
        positions = map(self.position, range(len(self)))
        columns = self.rows.tolist(), self.names(), self.digests.tolist(), positions, self.descriptors()
        return [Record(*row) for row in zip(*columns, self.items("photos"), self.items("keypoints"), strict=True)]
