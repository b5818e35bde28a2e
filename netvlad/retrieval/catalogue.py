"""A map as it was last committed: its segments, and each image's row, name, content and position.

An image's id is its place among those stored, and falls when an earlier image is removed. Its row is its number
among those added, repeated frames included, and never changes.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, groupby

import numpy as np

from netvlad.errors import InputError
from netvlad.files import Arrays
from netvlad.places.locate import Position
from netvlad.retrieval.array_file import Gone
from netvlad.retrieval.codes import as_float32
from netvlad.retrieval.positions import KEYS, as_position
from netvlad.retrieval.segment import Segment, name_keys
from netvlad.retrieval.store import FORMAT_VERSION, Manifest, Store
from netvlad.work import spread

NEWEST = 32  # segments: those that a stream of frames keeps replacing
MEAN_SAMPLE = 512  # vectors


class Refitted(InputError):
    """`netvlad index` has given the map new words since it was opened, so earlier descriptors no longer compare."""


class Corrections:
    """Positions that were given after their images: `values` (n, keys) for the sorted `rows` (n,)."""

    def __init__(self, rows: np.ndarray, keys: Sequence[str], values: np.ndarray) -> None:
        order = np.argsort(rows)
        self.rows, self.keys, self.values = rows[order], keys, values[order]

    def get(self, row: int) -> Position | None:
        place = self.rows.searchsorted(row)
        is_corrected = place < len(self.rows) and self.rows[place] == row
        return as_position(self.keys, self.values[place]) if is_corrected else None

    def by_row(self) -> dict[int, Position | None]:
        return {
            row: as_position(self.keys, values) for row, values in zip(self.rows.tolist(), self.values, strict=True)
        }


class Catalogue:
    """It changes only in `refresh`, so ids hold from one call of that to the next."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store, self.manifest = store, Manifest(fingerprint)
        self.segments: list[Segment] = []
        self.starts = [0]  # the first id of each segment, then the number of images
        self.corrections = Corrections(np.zeros(0, np.int64), [], np.zeros((0, 0)))

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def next_row(self) -> int:
        return max(self.manifest.rows, len(self))

    def refresh(self) -> None:
        """Take in what any writer has committed."""
        self.consistently(lambda: None)

    def consistently[Result](self, read: Callable[[], Result]) -> Result:
        """Refresh and call `read`. If a writer deletes a segment that it needs, it starts again on the newer map."""
        while True:
            manifest = self.store.read() or self.manifest
            try:
                if manifest != self.manifest:
                    self._follow(manifest)
                return read()
            except Gone:
                if self.store.read() in (manifest, None):
                    raise

    def _follow(self, manifest: Manifest) -> None:
        if manifest.fingerprint != self.manifest.fingerprint:
            if manifest.fitted_on and self.manifest.fitted_on:
                raise Refitted(f"The map {self.store.folder} has grown, and has new words. Open it again.")
            raise InputError(
                f"The map {self.store.folder} was made with another model. "
                f"Use its own, {self.store.model}, or name a new map."
            )
        known = dict(zip(self.manifest.live, self.segments, strict=True))
        segments, count = [], 0
        for number in manifest.live:
            segments.append(known.get(number) or Segment(self.store.segment(number), manifest.fingerprint, count))
            count += segments[-1].count
        # Held open, the newest can be merged away during a long search, which would otherwise never end.
        for segment in segments[-NEWEST:]:
            segment.file.hold()
        for segment in set(self.segments[-NEWEST:]) - set(segments[-NEWEST:]):
            segment.file.release()
        if manifest.corrections != self.manifest.corrections:
            self.corrections = self._read_corrections(segments)
        self.manifest, self.segments = manifest, segments
        self.starts = list(accumulate((segment.count for segment in segments), initial=0))

    def _read_corrections(self, segments: Sequence[Segment]) -> Corrections:
        file = Arrays(self.store.corrections, "map positions", FORMAT_VERSION)
        if "rows" in file.names:
            rows = file["rows"]
        else:  # format 2 has ids, and no removal that would shift them
            rows = np.concatenate([segment.rows for segment in segments])[file["ids"]]
        return Corrections(rows, file.header["keys"], file["positions"])

    def find(self, image: int) -> tuple[Segment, int]:
        """The segment of the image with this id, and its place there."""
        number = bisect_right(self.starts, image) - 1
        return self.segments[number], image - self.starts[number]

    def ids_before(self, row: int) -> int:
        """How many stored images have a lower row. For a stored image's row, that is its id."""
        number = bisect_right(self.segments, row, key=lambda segment: segment.rows[0]) - 1
        return 0 if number < 0 else self.starts[number] + int(self.segments[number].rows.searchsorted(row))

    def id_of(self, row: int) -> int:
        image = self.ids_before(row)
        if image == len(self) or self.row(image) != row:
            raise InputError(f"The map {self.store.folder} has no image in row {row}. It may have been removed.")
        return image

    def row(self, image: int) -> int:
        segment, place = self.find(image)
        return int(segment.rows[place])

    def name(self, image: int) -> str:
        segment, place = self.find(image)
        return segment.name(place)

    def position(self, image: int) -> Position | None:
        segment, place = self.find(image)
        return self.corrections.get(segment.rows[place]) or segment.position(place)

    def position_table(self) -> tuple[list[str], np.ndarray]:
        """Every image's position by id, as `as_table` gives them."""
        values = np.full((len(self), len(KEYS)), np.nan)
        for segment, start in zip(self.segments, self.starts, strict=False):
            columns = [KEYS.index(key) for key in segment.file.header["position_keys"]]
            values[start : start + segment.count, columns] = segment.positions
        if len(self.corrections.rows) and self.segments:
            rows = np.concatenate([segment.rows for segment in self.segments])
            _, ids, places = np.intersect1d(rows, self.corrections.rows, assume_unique=True, return_indices=True)
            values[ids] = np.nan
            corrected = np.array([KEYS.index(key) for key in self.corrections.keys], int)
            values[np.ix_(ids, corrected)] = self.corrections.values[places]
        is_used = np.isfinite(values).any(0)
        return [key for key, used in zip(KEYS, is_used, strict=True) if used], values[:, is_used]

    def vectors(self, ids: Iterable[int]) -> np.ndarray:
        """The float32 vectors (n, d) of some images of a dense map. Sorted ids are read fastest."""
        runs = groupby(map(self.find, ids), key=lambda found: found[0])
        parts = [segment.vectors([place for _, place in run]) for segment, run in runs]
        return as_float32(np.concatenate(parts))

    def sample(self) -> np.ndarray:
        """Vectors (n, d) from all over a dense map, enough to estimate its mean."""
        return self.vectors(spread(len(self), MEAN_SAMPLE))

    def ids_by_digest(self, digests: Collection[bytes]) -> dict[bytes, int]:
        """The ids of those of these contents that the map holds."""
        wanted = np.frombuffer(b"".join(digest[:4] for digest in digests), np.uint32)
        found = {}
        for image in _ids_with([segment.digest_keys for segment in self.segments], wanted):
            segment, place = self.find(image)
            found[segment.digests[place].tobytes()] = image
        return {digest: found[digest] for digest in digests if digest in found}

    def names_by_id(self, names: Collection[str]) -> dict[int, str]:
        """The images that have any of these names."""
        ids, wanted = _ids_with([segment.name_keys for segment in self.segments], name_keys(list(names))), set(names)
        return {image: name for image in ids if (name := self.name(image)) in wanted}


def _ids_with(keys_by_segment: list[np.ndarray], wanted: np.ndarray) -> list[int]:
    """The ids whose 32-bit key is wanted. A table of the low bits rules out most of them with no sorting."""
    if not keys_by_segment:
        return []
    keys, table = np.concatenate(keys_by_segment), np.zeros(2**16, bool)
    table[wanted.astype(np.uint16)] = True
    near = np.flatnonzero(table[keys.astype(np.uint16)])
    return near[np.isin(keys[near], wanted)].tolist()
