"""Every change to a map. Each writes new segments, commits a manifest that lists them, and then deletes the old ones,
so a kill at any moment leaves the map as it was before the change or after it.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from netvlad.files import checksum, write_arrays
from netvlad.model import Model
from netvlad.places.locate import Position
from netvlad.retrieval.catalogue import Catalogue
from netvlad.retrieval.positions import as_table
from netvlad.retrieval.segment import Record, Segment, write_segment
from netvlad.retrieval.store import FORMAT_VERSION
from netvlad.work import progress

GROWTH = 8  # a merge puts an image in a segment this many times as large, so a frame is written at most five times
MAX_IMAGES = 4096  # in a merged segment; removing one image rewrites all of them
MAX_BYTES = 2**28
MIN_CENTRED = 64  # images. The mean of fewer is noise, and would give away a removed one's vector.
MAX_DRIFT = 0.1  # the squared distance from the centre to the mean, as a share of the variance; codes lose as much


@contextmanager
def writing(catalogue: Catalogue, model: Model) -> Iterator["Writer"]:
    """Take the map's lock. A map that does not exist is made, and one in an old format is converted."""
    store = catalogue.store
    with store.locked():
        if not store.exists() and store.read() is None:
            model.save(store.model)
            store.commit(catalogue.manifest)
        catalogue.refresh()
        try:
            writer = Writer(catalogue, model)
            writer.convert()
            yield writer
        finally:
            store.tidy()


class Writer:
    """Changes a map while its lock is held. Get one from `writing`."""

    def __init__(self, catalogue: Catalogue, model: Model) -> None:
        self.catalogue, self.store = catalogue, catalogue.store
        self.written = catalogue.manifest.segments
        self.centre: np.ndarray | None = None  # what dense vectors are coded around
        if not (model.is_sparse or catalogue.manifest.compressed):
            self.centre = np.zeros(model.dim, np.float32)
            live = catalogue.manifest.live
            latest = catalogue.segments[live.index(max(live))] if live else None
            if latest and latest.is_old:
                self._centre_anew()
            elif latest:
                self.centre = latest.file["centre"]

    def append(self, records: list[Record], next_row: int) -> None:
        """Store these images, in one segment with the last few if those are small beside it."""
        catalogue, before = self.catalogue, len(self.catalogue)
        if records:
            first = _first_to_merge(catalogue.segments, len(records))
            number = self._write(records_of(catalogue.segments[first:]) + records)
            self._commit(live=(*catalogue.manifest.live[:first], number), rows=next_row)
        elif next_row > catalogue.next_row:
            self._commit(rows=next_row)
        # The mean moves only as the map grows by some share, so it is checked four times in each doubling.
        has_grown = int(4 * math.log2(len(catalogue) + 1)) > int(4 * math.log2(before + 1))
        if has_grown and self._centre_anew():
            self.convert()

    def remove(self, ids: Collection[int]) -> None:
        """Rewrite the segments of these images without them. One commit takes them all out."""
        catalogue = self.catalogue
        rows = set(map(catalogue.row, ids))
        touched = {catalogue.find(image)[0] for image in ids}  # segments
        live = []
        with progress("Rewriting", len(touched), "segment") as bar:
            for number, segment in zip(catalogue.manifest.live, catalogue.segments, strict=True):
                if segment not in touched:
                    live.append(number)
                    continue
                kept = [record for record in segment.records() if record.row not in rows]
                if kept:
                    live.append(self._write(kept))
                bar.update()
        self._commit(live=tuple(live), removed=catalogue.manifest.removed + len(rows))
        corrections = catalogue.corrections.by_row()
        if rows & corrections.keys():
            self._write_corrections({row: position for row, position in corrections.items() if row not in rows})
        self.store.discard_waiting()  # a job that was killed may have left their photos there

    def correct(self, positions: dict[int, Position]) -> int:
        """Give the images with these ids new positions, and return how many differ."""
        catalogue = self.catalogue
        changed = {catalogue.row(image): new for image, new in positions.items() if new != catalogue.position(image)}
        if changed:
            self._write_corrections(catalogue.corrections.by_row() | changed)
        return len(changed)

    def replace_model(self, model: Model, records: Sequence[Record], fitted_on: int) -> None:
        """Commit another dense model together with all `records`, which it has described. Then open the map again."""
        manifest, fingerprint = self.catalogue.manifest, model.fingerprint
        model.save(self.store.next_model(fingerprint))
        centre = np.zeros(model.dim, np.float32)
        if len(records) >= MIN_CENTRED:
            centre = np.mean([record.descriptor for record in records], axis=0)
        if records:
            write_segment(self.store.segment(self.written), fingerprint, records, centre)
        live = (self.written,) if records else ()
        self.store.commit(
            manifest._replace(fingerprint=fingerprint, segments=self.written + 1, live=live, fitted_on=fitted_on)
        )

    def convert(self) -> None:
        """Rewrite the segments that have an old format or another centre. Readers take any mix of them."""
        catalogue = self.catalogue
        if catalogue.manifest.version < FORMAT_VERSION and catalogue.manifest.corrections:
            self._write_corrections(catalogue.corrections.by_row())
        centre_id = None if self.centre is None else checksum(self.centre)
        stale = {segment for segment in catalogue.segments if segment.is_old or segment.centre_id != centre_id}
        if not stale:
            return
        with progress("Converting the map", sum(map(len, stale))) as bar:
            for run in _runs(catalogue.segments, stale):
                number = self._write(records_of(run))
                first, live = catalogue.segments.index(run[0]), catalogue.manifest.live
                self._commit(live=(*live[:first], number, *live[first + len(run) :]))
                self.store.tidy()
                bar.update(sum(map(len, run)))

    def _centre_anew(self) -> bool:
        """Move the centre to the map's mean if it has come to lie far from it."""
        if self.centre is None or len(self.catalogue) < MIN_CENTRED:
            return False
        sample = self.catalogue.sample()
        mean = sample.mean(0)
        has_drifted = bool(np.square(mean - self.centre).sum() > MAX_DRIFT * sample.var(0).sum() + 1e-6)
        if has_drifted:
            self.centre = mean
        return has_drifted

    def _write(self, records: Sequence[Record]) -> int:
        """Write a segment that counts once it is committed, and return its number."""
        write_segment(self.store.segment(self.written), self.catalogue.manifest.fingerprint, records, self.centre)
        self.written += 1
        return self.written - 1

    def _write_corrections(self, positions: dict[int, Position | None]) -> None:
        keys, values = as_table(list(positions.values()))
        arrays = {"rows": np.array(list(positions), np.int64), "positions": values}
        write_arrays(self.store.corrections, "map positions", FORMAT_VERSION, {"keys": keys}, arrays)
        self._commit(corrections=self.catalogue.manifest.corrections + 1)

    def _commit(self, **changes: Any) -> None:
        changes = {"segments": self.written, "rows": self.catalogue.next_row} | changes
        self.store.commit(self.catalogue.manifest._replace(**changes))
        self.catalogue.refresh()


def records_of(segments: Sequence[Segment]) -> list[Record]:
    """All that these segments store, in order."""
    records: list[Record] = []
    for segment in segments:
        records += segment.records()
    return records


def _first_to_merge(segments: Sequence[Segment], new_images: int) -> int:
    """The start of the longest run of last segments that, with the new images, is `GROWTH` times its largest."""
    first = len(segments)
    images, size, largest = new_images, 0, 0
    for number in reversed(range(len(segments))):
        segment = segments[number]
        images += len(segment)
        size += segment.file.bytes
        largest = max(largest, len(segment))
        if images > MAX_IMAGES or size > MAX_BYTES:
            break
        if images >= GROWTH * largest:
            first = number
    return first


def _runs(segments: Sequence[Segment], chosen: set[Segment]) -> list[list[Segment]]:
    """The chosen segments, in runs of neighbours that make one merged segment each."""
    runs: list[list[Segment]] = []
    images, size, is_open = 0, 0, False
    for segment in segments:
        if segment in chosen:
            images, size = images + len(segment), size + segment.file.bytes
            if not is_open or images > MAX_IMAGES or size > MAX_BYTES:
                runs.append([])
                images, size = len(segment), segment.file.bytes
            runs[-1].append(segment)
        is_open = segment in chosen
    return runs
