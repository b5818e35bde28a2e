"""What a map holds besides descriptors: each image's row, name, content and position.

An image's id is its place among those stored. Its row is its number among those added, repeated frames included.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.files import Arrays, write_arrays
from netvlad.places.locate import Position
from netvlad.retrieval.positions import as_position, as_table
from netvlad.retrieval.segment import Segment
from netvlad.retrieval.store import FORMAT_VERSION, Manifest, Store


class Entry(NamedTuple):
    """An image that is about to be stored."""

    given: int  # its place among the images of this call
    row: int
    name: str


class Catalogue:
    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store, self.manifest = store, Manifest(fingerprint)
        self.segments: list[Segment] = []
        self.starts, self.rows = [0], array("q")  # the first id of each segment, and the row of each id
        self.corrections: dict[int, Position | None] = {}  # positions that were given after their images
        self._ids: dict[bytes, int] = {}  # by content. Only adding needs these two, so it fills them.
        self._names: set[str] = set()
        self._catalogued = 0  # segments

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def next_row(self) -> int:
        return max(self.manifest.rows, len(self))

    def follow(self, manifest: Manifest) -> None:
        """Take in what any writer has committed."""
        for number in range(len(self.segments), manifest.segments):
            self.segments.append(Segment(self.store.segment(number), manifest.fingerprint, len(self)))
            self.starts.append(len(self) + len(self.segments[-1].names))
            self.rows.extend(self.segments[-1].rows.tolist())
        if manifest.corrections != self.manifest.corrections:
            file = Arrays(self.store.corrections, "map positions", FORMAT_VERSION)
            positions = (as_position(file.header["keys"], values) for values in file["positions"])
            self.corrections = dict(zip(file["ids"].tolist(), positions, strict=True))
        self.manifest = manifest

    def find(self, image: int) -> tuple[Segment, int]:
        """The segment of the image with this id, and its place there."""
        number = bisect_right(self.starts, image) - 1
        return self.segments[number], image - self.starts[number]

    def ids_before(self, row: int) -> int:
        """How many stored images have a lower row. For a stored image's row, that is its id."""
        return bisect_left(self.rows, row)

    def name(self, image: int) -> str:
        segment, place = self.find(image)
        return segment.names[place]

    def position(self, image: int) -> Position | None:
        segment, place = self.find(image)
        return self.corrections.get(image) or segment.position(place)

    def ids_of(self, digests: np.ndarray) -> list[int | None]:
        """The id of each of these contents, if the map holds it."""
        for number in range(self._catalogued, len(self.segments)):
            segment = self.segments[number]
            self._ids.update(zip(segment.digests.tolist(), range(*self.starts[number : number + 2]), strict=True))
            self._names.update(segment.names)
        self._catalogued = len(self.segments)
        return [self._ids.get(digest) for digest in digests.tolist()]

    def enter(
        self, digests: np.ndarray, names: Sequence[str | None], paths: Sequence[str | None], stream_start: int
    ) -> tuple[list[Entry], int]:
        """The images to store, and the next row after them.

        A repeated frame is not stored but takes a row, so that rows count a camera's frames. An image that the map
        holds under the same name takes none, since that is a job run again; unless its id is `stream_start` or more.
        """
        entries, row, seen = [], self.next_row, set()
        taken: set[str] = set()
        for given, (digest, held) in enumerate(zip(digests.tolist(), self.ids_of(digests), strict=True)):
            name = names[given] or str(row)
            if held is None and digest not in seen:
                name = self._unique_name(name, paths[given], row, taken)
                entries.append(Entry(given, row, name))
                seen.add(digest)
                taken.add(name)
            elif held is not None and names[given]:
                same_name = f"/{self.name(held)}".endswith(f"/{name}")
                if same_name and held < stream_start:
                    continue
            row += 1
        return entries, row

    def _unique_name(self, name: str, path: str | None, row: int, taken: set[str]) -> str:
        """A name that another image has gets the folders above it, one by one, or failing that its row."""
        longer = []
        if path and Path(path).absolute().as_posix().endswith(f"/{name}"):
            parts = Path(path).absolute().parts[1:]
            longer = ["/".join(parts[-count:]) for count in range(name.count("/") + 2, len(parts) + 1)]
        choices = (choice for choice in [name, *longer] if choice not in self._names and choice not in taken)
        return next(choices, f"{name}#{row}")

    def write_corrections(self, positions: dict[int, Position]) -> int:
        """Store new positions for these ids, and return how many differ. They count once the manifest says so."""
        changed = {image: position for image, position in positions.items() if position != self.position(image)}
        if changed:
            corrections = self.corrections | changed
            keys, values = as_table(list(corrections.values()))
            arrays = {"ids": np.array(list(corrections)), "positions": values}
            write_arrays(self.store.corrections, "map positions", FORMAT_VERSION, {"keys": keys}, arrays)
        return len(changed)
