"""The images that arrive at a map: which are new, and the row and name that each one gets.

Images are described with no lock held, and then committed a segment at a time.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from netvlad import launcher
from netvlad.errors import listing
from netvlad.model import Model
from netvlad.places.locate import Position
from netvlad.retrieval.catalogue import Catalogue
from netvlad.retrieval.segment import Record
from netvlad.retrieval.writer import writing
from netvlad.work import progress

log = logging.getLogger(__name__)

SEGMENT_IMAGES = 1024


class Arrival(NamedTuple):
    """An image as the caller gave it."""

    digest: bytes
    name: str | None
    path: str | None
    position: Position | None


class Content(NamedTuple):
    """What had to be computed for a new image. The fields are a `Record`'s last."""

    position: Position | None
    descriptor: object
    photo: bytes = b""
    local_record: bytes = b""


class Batch(NamedTuple):
    """The arrivals of one commit, by their places in the call."""

    counted: list[int]  # those that take a row
    new: list[int]  # those among them that are stored


# From the places of some new arrivals, to a function that reads the contents of a slice of them.
Describer = Callable[[list[int]], AbstractContextManager[Callable[[slice], list[Content]]]]


def store_arrivals(
    catalogue: Catalogue, model: Model, arrivals: Sequence[Arrival], describer: Describer, stream_start: int | None
) -> int:
    """Store the arrivals that the map lacks, and return their number. All joined processes call it together.

    A repeated frame is not stored but takes a row, so that rows count a camera's frames. An image that the map holds
    under the same name shows that a job is being run again, and takes none, unless its row is `stream_start` or more.
    """

    def begin() -> list[Batch]:
        if not catalogue.store.exists():
            with writing(catalogue, model):
                pass
        return catalogue.consistently(partial(_plan, catalogue, arrivals, stream_start))

    def commit(batches: list[Batch], read: Callable[[slice], list[Content]]) -> dict[int, str]:
        stored: dict[int, str] = {}
        start = 0
        for batch in batches:
            contents = dict(zip(batch.new, read(slice(start, start + len(batch.new))), strict=True))
            with writing(catalogue, model) as writer:
                records = _records(catalogue, arrivals, batch.counted, contents)
                writer.append(list(records.values()), catalogue.next_row + len(batch.counted))
            stored |= {place: record.name for place, record in records.items()}
            start += len(batch.new)
        return stored

    batches, processes = launcher.on_first(begin), len(launcher.from_all(None))
    launcher.on_first(partial(_correct_positions, catalogue, model, arrivals))
    added, renamed = 0, []
    with progress("Indexing", sum(len(batch.new) for batch in batches)) as bar:
        for start in range(0, len(batches), processes):  # a segment's worth for each process at a time
            group = batches[start : start + processes]
            places = [place for batch in group for place in batch.new]
            with describer(places) as read:
                stored = launcher.on_first(partial(commit, group, read))
            added += len(stored)
            renamed += [name for place, name in stored.items() if arrivals[place].name not in (None, name)]
            bar.update(len(places))
    if renamed:
        log.warning("Note: other images had the names of %d of these, which are now:%s", len(renamed), listing(renamed))
    return added


def _plan(catalogue: Catalogue, arrivals: Sequence[Arrival], stream_start: int | None) -> list[Batch]:
    held = catalogue.ids_by_digest([arrival.digest for arrival in arrivals])

    def was_added(arrival: Arrival) -> bool:
        image = held.get(arrival.digest)
        if image is None or not arrival.name:
            return False
        if stream_start is not None and catalogue.row(image) >= stream_start:
            return False
        return f"/{catalogue.name(image)}".endswith(f"/{arrival.name}")

    # The earlier run came this far, so it has counted the repeats up to here as well.
    done = next((place for place in reversed(range(len(arrivals))) if was_added(arrivals[place])), -1)
    batches, seen = [Batch([], [])], set()
    for place, arrival in enumerate(arrivals):
        if place <= done and arrival.digest in held:
            continue
        if len(batches[-1].new) == SEGMENT_IMAGES:
            batches.append(Batch([], []))
        batches[-1].counted.append(place)
        if arrival.digest not in held and arrival.digest not in seen:
            batches[-1].new.append(place)
            seen.add(arrival.digest)
    return batches


def _correct_positions(catalogue: Catalogue, model: Model, arrivals: Sequence[Arrival]) -> None:
    """Positions that are given for images that the map holds replace theirs."""
    given = {arrival.digest: arrival.position for arrival in arrivals if arrival.position}
    if not given:
        return
    if catalogue.consistently(lambda: catalogue.ids_by_digest(given)):
        with writing(catalogue, model) as writer:
            changed = writer.correct({image: given[digest] for digest, image in catalogue.ids_by_digest(given).items()})
        if changed:
            log.info("Updated the positions of %d images that the map held", changed)


def _records(
    catalogue: Catalogue, arrivals: Sequence[Arrival], counted: list[int], contents: dict[int, Content]
) -> dict[int, Record]:
    """By place, the images to store. Another writer may have stored some since they were found to be new."""
    held = catalogue.ids_by_digest([arrivals[place].digest for place in contents])
    numbered = enumerate(counted, catalogue.next_row)
    rows = {place: row for row, place in numbered if place in contents and arrivals[place].digest not in held}
    names = _unique_names(catalogue, [arrivals[place] for place in rows], list(rows.values()))
    return {
        place: Record(row, name, arrivals[place].digest, *contents[place])
        for (place, row), name in zip(rows.items(), names, strict=True)
    }


def _unique_names(catalogue: Catalogue, arrivals: Sequence[Arrival], rows: Sequence[int]) -> list[str]:
    """A name that another image has gets the folders above it, one by one, or failing that its row."""
    wanted = [arrival.name or str(row) for arrival, row in zip(arrivals, rows, strict=True)]
    if len(set(wanted)) == len(wanted) and not catalogue.names_by_id(wanted):
        return wanted
    choices = [[name, *_longer_names(name, arrival.path)] for name, arrival in zip(wanted, arrivals, strict=True)]
    taken = set(catalogue.names_by_id([name for names in choices for name in names]).values())
    unique = []
    for names, row in zip(choices, rows, strict=True):
        unique.append(next((name for name in names if name not in taken), f"{names[0]}#{row}"))
        taken.add(unique[-1])
    return unique


def _longer_names(name: str, path: str | None) -> list[str]:
    if not (path and Path(path).absolute().as_posix().endswith(f"/{name}")):
        return []
    parts = Path(path).absolute().parts[1:]
    return ["/".join(parts[-count:]) for count in range(name.count("/") + 2, len(parts) + 1)]
