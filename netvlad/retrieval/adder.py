"""From a caller's images or descriptors to what a map stores. This is the slow part of adding, and holds no lock."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from netvlad import launcher
from netvlad.errors import InputError
from netvlad.images.decode import Source
from netvlad.images.survey import DIGEST, digest, header_size, read_all
from netvlad.model import Encoded, Model
from netvlad.places.locate import Position, positions_of
from netvlad.retrieval.arrivals import Arrival, Content, Describer, store_arrivals
from netvlad.retrieval.catalogue import Catalogue
from netvlad.retrieval.describe import Described, describe, describe_into
from netvlad.retrieval.local_records import Window, encode_with_records
from netvlad.retrieval.old_codec import OldCodec
from netvlad.retrieval.positions import checked_position
from netvlad.retrieval.shards import shared_digests

FEW_IMAGES = 32  # are not worth the files of a shard store

Names = Sequence[str] | None
Positions = Sequence[Position | None] | None


class Adder:
    """Adds to the map of one `Map` object."""

    def __init__(self, catalogue: Catalogue, model: Model, old_codec: OldCodec | None) -> None:
        self.catalogue, self.model, self.old_codec = catalogue, model, old_codec
        self.first_row = catalogue.next_row  # of a stream of frames
        self.last_frame: dict[bytes, Window] = {}

    def encode_queries(self, images: Sequence[Source]) -> Window:
        """`encode_with_records`. Loop closure searches for a frame and then adds it, so the last one is kept."""
        encoded = encode_with_records(self.model, images, query=True)
        if len(images) == 1 and not self.model.is_sparse:  # a query's bag of words is not the one that is stored
            self.last_frame = {digest(images[0]): encoded}
        return encoded

    def add_images(self, images: Sequence[Source], names: Names, positions: Positions, photos: bool) -> int:
        """Joined processes all call this with the same images, and share the work."""
        paths = [str(image) if isinstance(image, str | os.PathLike) else None for image in images]
        wanted, located = _checked(len(images), names, positions)
        read_all(header_size, images[launcher.own_share(len(images))])
        digests = shared_digests(images)
        arrivals = list(map(Arrival, digests.tolist(), paths if names is None else wanted, paths, located))
        waiting = self.catalogue.store.waiting(hashlib.sha256(digests.tobytes()).hexdigest()[:16])
        is_small_job = len(images) <= FEW_IMAGES and len(launcher.from_all(None)) == 1

        def contents(places: list[int], read: Callable[[slice], Described], part: slice) -> list[Content]:
            if not (places := places[part]):
                return []
            descriptors, copies, local_records = read(part)
            own = iter(positions_of([images[place] for place in places if not located[place]]))
            found = [located[place] or next(own) for place in places]
            return list(map(Content, found, self._as_stored(descriptors), copies, local_records))

        @contextmanager
        def describer(places: list[int]) -> Iterator[Callable[[slice], list[Content]]]:
            new = [images[place] for place in places]

            def describe_now(part: slice) -> Described:
                searched = self.last_frame.get(arrivals[places[0]].digest) if len(new) == 1 else None
                return describe(new[part], searched or encode_with_records(self.model, new[part]), photos)

            if is_small_job or not new:
                yield partial(contents, places, describe_now)
            else:
                with describe_into(waiting, self.model, new, digests[places], photos) as read:
                    yield partial(contents, places, read)
            if not is_small_job:
                launcher.on_first(lambda: shutil.rmtree(waiting, ignore_errors=True))

        return self._store(arrivals, describer, positions is None)

    def add_descriptors(self, descriptors: Encoded, names: Names, positions: Positions) -> int:
        wanted, located = _checked(len(descriptors), names, positions)
        arrivals = list(map(Arrival, map(_digest, descriptors), wanted, [None] * len(wanted), located))
        stored = self._as_stored(descriptors)

        def contents(places: list[int], part: slice) -> list[Content]:
            return [Content(located[place], stored[place]) for place in places[part]]

        return self._store(arrivals, lambda places: nullcontext(partial(contents, places)), positions is None)

    def _store(self, arrivals: list[Arrival], describer: Describer, lacks_positions: bool) -> int:
        # One image alone is a camera's next frame, unless the call is there to correct its position.
        is_frame = len(arrivals) == 1 and lacks_positions
        return store_arrivals(self.catalogue, self.model, arrivals, describer, self.first_row if is_frame else None)

    def _as_stored(self, descriptors: Encoded) -> Encoded:
        return self.old_codec.encode(np.asarray(descriptors)) if self.old_codec else descriptors


def _checked(count: int, names: Names, positions: Positions) -> tuple[list[str | None], list[Position | None]]:
    """A name and a position, or None, for each of `count` images."""
    if isinstance(names, str) or any(given is not None and len(given) != count for given in (names, positions)):
        raise InputError("Give as many names and positions as images, each in a list.")
    wanted: list[str | None] = [None] * count if names is None else [str(name) for name in names]
    return wanted, [None] * count if positions is None else [checked_position(given) for given in positions]


def _digest(descriptor: Any) -> bytes:
    """A descriptor's identity, as `digest` is an image's."""
    columns = [descriptor] if isinstance(descriptor, np.ndarray) else [part for part in descriptor if part is not None]
    return hashlib.sha256(b"".join(column.tobytes() for column in columns)).digest()[: DIGEST.itemsize]
