"""A stored map: images of known places, and everything needed to find a photo among them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from netvlad.errors import InputError, check_choice, listing
from netvlad.files import PathLike
from netvlad.model import Model, load, read_header
from netvlad.places.inputs import Images, as_list, with_positions
from netvlad.places.locate import Position
from netvlad.retrieval.adder import Adder
from netvlad.retrieval.answers import Match, Matches, StoredImage
from netvlad.retrieval.blas import blas_threads_for
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.catalogue import Catalogue
from netvlad.retrieval.confidence import RIVAL_DEPTH, known_threshold
from netvlad.retrieval.describe import checked_descriptors
from netvlad.retrieval.estimate import estimate_position, match_weights
from netvlad.retrieval.local_records import record_bytes
from netvlad.retrieval.map_database import MapDatabase
from netvlad.retrieval.old_codec import OldCodec
from netvlad.retrieval.positions import Near, as_metres, checked_near
from netvlad.retrieval.search import Queries, Search
from netvlad.retrieval.store import FORMAT_VERSION, Store
from netvlad.retrieval.writer import writing

QUERY_CHUNK = 2048
HELD_RECORD_BYTES = 2**26  # of one chunk's local features
VERIFY_DEPTH = 20


class Map:
    """Open the map in `folder`. With a `model`, one is made there when the first images are added.

    Each call sees what any process has committed by then. Iterating gives a `StoredImage` for each image, by row.
    """

    def __init__(self, folder: PathLike, model: Model | None = None, device: str = "auto") -> None:
        self.store = Store(folder)
        if model is None and not self.store.exists():
            raise InputError(
                f"There is no map in {folder}. Make one with: netvlad index IMAGES -o MAP. In Python, give Map a "
                "model, such as netvlad.fit_for('map', images)."
            )
        own_model = self.store.current_model()
        self.model = model or load(own_model, device)
        self.fingerprint = model.fingerprint if model else read_header(own_model)["fingerprint"]
        self.catalogue = Catalogue(self.store, self.fingerprint)
        self.catalogue.refresh()
        self.old_codec = OldCodec(self.store.codec) if self.catalogue.manifest.compressed else None
        self._adder = Adder(self.catalogue, self.model, self.old_codec)
        self._database = MapDatabase(self.catalogue, self.model, self.old_codec)
        self._glance = self.model.glance()

    def __len__(self) -> int:
        return self.catalogue.consistently(lambda: len(self.catalogue))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.catalogue.consistently(lambda: self.catalogue.names_by_id([name])))

    def __iter__(self) -> Iterator[StoredImage]:
        row = 0
        while images := self.catalogue.consistently(partial(self._images_from, row)):
            yield from images
            row = images[-1].row + 1

    @property
    def threshold(self) -> float:
        """The confidence from which a match is `known`."""
        return known_threshold(self.model.notes)

    def add(
        self,
        images: Images,
        names: Sequence[str] | None = None,
        positions: Sequence[Position | None] | PathLike | None = None,
        photos: bool = True,
        compress: bool = False,
    ) -> int:
        """Store the images that the map lacks, judged by content, and return their number.

        `positions` is a list, or the file of a table or a track. They default to those in `@` names, EXIF or XMP, or in
        the track beside a video. Those given for images that the map holds replace theirs.
        A name that another image has is lengthened. `photos` keeps a reduced copy of each image, for verifying
        and pictures. Every dense map is compact, so `compress` only means `photos=False`.
        """
        self._check_model()
        sources, located = with_positions(images, positions)
        with blas_threads_for(len(sources)):
            return self._adder.add_images(sources, names, located, photos and not (compress or self.old_codec))

    def add_vectors(
        self, vectors: Any, names: Sequence[str] | None = None, positions: Sequence[Position | None] | None = None
    ) -> int:
        """`add` for descriptors of the map's model: an array or tensor (n, d) or (d,), or `model.encode`'s bags.

        They are known by their values, so an image that is added in both ways is stored twice.
        """
        self._check_model()
        return self._adder.add_descriptors(checked_descriptors(self.model, vectors), names, positions)

    def remove(self, names: str | Iterable[str]) -> int:
        """Erase the images with these names from the map and its files, and return their number.

        If any name is unknown, none is removed. The other images keep their rows.
        """
        names = list(map(str, [names] if isinstance(names, str | os.PathLike) else names))

        def ids() -> list[int]:
            found = self.catalogue.names_by_id(names)
            if unknown := sorted(set(names) - set(found.values())):
                raise InputError(
                    f"The map {self.store.folder} has no image with these names, so nothing was removed. "
                    f"List its names with: netvlad info {self.store.folder} --names{listing(unknown)}"
                )
            return list(found)

        if not self.store.exists() or self.catalogue.manifest.version < FORMAT_VERSION:
            self.catalogue.consistently(ids)  # a mistyped name must neither make a map nor convert one
        with writing(self.catalogue, self.model) as writer:
            if removed := ids():
                writer.remove(removed)
        return len(removed)

    def search(
        self,
        images: Images,
        k: int = 5,
        verify: bool = False,
        rerank: int = 0,
        skip_recent: int = 0,
        near: Sequence[float] | None = None,
        sequence: str | None = None,
    ) -> list[Matches]:
        """Up to `k` matches for each image, best first, and its estimated position.

        `verify` reorders the best 20 (or `k`) by SIFT and RANSAC, and `rerank` that many by the backbone's
        local features. `skip_recent` leaves out the images added last. `near` is (latitude, longitude, metres), or
        (x, y, radius) in a map with no degrees, and leaves out the images beyond it.

        With `sequence`, the images are one drive in order, and are localised together: "online" from each frame's
        past alone, "offline" from the whole drive. A frame that is then not known has no position.
        """
        if sequence is not None:
            candidates = partial(self.candidates, skip_recent=skip_recent, verify=verify, rerank=rerank, near=near)
            self._searcher(k, verify, rerank, skip_recent)
            return self._follow(candidates, as_list(images), k, sequence)
        search = self._searcher(k, verify, rerank, skip_recent)
        return self._answer(search, self._encoded(as_list(images)), k, skip_recent, checked_near(near))

    def search_vectors(
        self, vectors: Any, k: int = 5, skip_recent: int = 0, near: Sequence[float] | None = None
    ) -> list[Matches]:
        """`search` for descriptors, given as to `add_vectors`. Make bags with `model.encode(images, query=True)`.

        They have no local features, so their confidence rests on scores alone.
        """
        search, encoded = self._searcher(k, False, 0, skip_recent), checked_descriptors(self.model, vectors)
        chunks = (Queries(encoded[start : start + QUERY_CHUNK]) for start in range(0, len(encoded), QUERY_CHUNK))
        return self._answer(search, chunks, k, skip_recent, checked_near(near))

    def candidates(
        self,
        images: Images,
        depth: int,
        skip_recent: int = 0,
        verify: bool = False,
        rerank: int = 0,
        near: Sequence[float] | None = None,
    ) -> Candidates:
        """`search` as arrays, at least `depth` deep, for sequence matching. A blank frame has no candidates.

        Its ids hold until an image is removed from the map. `match` and `matches` turn them into answers.
        """
        search, sources, area = self._searcher(1, verify, rerank, skip_recent), as_list(images), checked_near(near)
        if not sources:
            raise InputError("Give at least one image to search for.")
        parts = []
        for queries in self._encoded(sources):
            found = self.catalogue.consistently(partial(self._find, search, queries, depth, skip_recent, area))
            parts.append(found.without(queries.are_blank))
        return Candidates.join(parts)

    def match(self, found: Candidates, query: int, rank: int) -> Match:
        """One entry of `candidates`, which must not be a filler."""
        catalogue, image = self.catalogue, int(found.ids[query, rank])
        confidence, score = float(found.confidence[query, rank]), float(found.scores[query, rank])
        return Match(
            name=catalogue.name(image),
            score=min(score, 1.0) if np.isfinite(score) else None,  # rounding to 16 bits can lengthen a vector
            position=catalogue.position(image),
            row=catalogue.row(image),
            known=confidence >= self.threshold,
            confidence=confidence,
            points=found.inliers[query].get(image) if found.inliers else None,
        )

    def matches(self, found: Candidates, query: int, k: int, averaged: int = RIVAL_DEPTH) -> Matches:
        """The first `k` of one query's `candidates`, with the position that the first `averaged` suggest."""
        ranks = np.flatnonzero(found.ids[query] >= 0)
        matches = Matches(self.match(found, query, rank) for rank in ranks[:k].tolist())
        if matches:
            ranks, radius = ranks[:averaged], self._database.place_radius
            weights = match_weights(found.standard_scores[query, ranks], found.positions[query, ranks], radius)
            positions = [self.catalogue.position(image) for image in found.ids[query, ranks[weights > 0]].tolist()]
            matches.position = estimate_position(positions, weights[weights > 0], radius)
        return matches

    def frame_matches(self, drive: Candidates, frame: int, k: int) -> Matches:
        """`matches` for a frame that sequence matching has placed. If it is not known, it has no position."""
        matches = self.matches(drive, frame, k, averaged=1)
        if not (matches and matches[0].known):
            matches.position = None
        return matches

    def metres(self) -> np.ndarray:
        """Every image's position (n, 3) by id, as `Candidates.positions` has them."""
        return self.catalogue.consistently(lambda: as_metres(*self.catalogue.position_table()))

    def photo(self, row: int) -> bytes:
        """The map's reduced JPEG of the image in `row`."""
        return self.catalogue.consistently(lambda: self._database.photo(self.catalogue.id_of(row)))

    def vector(self, row: int) -> Any:
        """The descriptor of the image in `row`: float32 (d,) with 16 bits' precision, or a bag of words."""
        if self.old_codec:
            raise InputError(f"The map {self.store.folder} was compressed by netvlad 0.2.0, and has no vectors.")

        def read() -> Any:
            segment, place = self.catalogue.find(image := self.catalogue.id_of(row))
            return segment.bag(place) if self.model.is_sparse else self.catalogue.vectors([image])[0]

        return self.catalogue.consistently(read)

    def _searcher(self, k: int, verify: bool, rerank: int, skip_recent: int) -> Search:
        if k < 1 or rerank < 0 or skip_recent < 0:
            raise InputError("k must be at least 1, and rerank and skip_recent at least 0.")
        return Search(self.model, rerank, max(k, VERIFY_DEPTH) if verify else 0)

    def _encoded(self, images: Sequence[Any]) -> Iterator[Queries]:
        self._check_model()
        step = min(max(HELD_RECORD_BYTES // record_bytes(self.model), 1), QUERY_CHUNK)
        for start in range(0, len(images), step):
            chunk = images[start : start + step]
            yield Queries(*self._adder.encode_queries(chunk), chunk)

    def _find(self, search: Search, queries: Queries, k: int, skip_recent: int, near: Near | None) -> Candidates:
        """The candidates in one state of the map."""
        with blas_threads_for(len(queries.descriptors)):
            self._database.select(skip_recent, near)
            return search(self._database, queries, k)

    def _answer(
        self, search: Search, chunks: Iterable[Queries], k: int, skip_recent: int, near: Near | None
    ) -> list[Matches]:
        def answer(queries: Queries) -> list[Matches]:
            found = self._find(search, queries, k, skip_recent, near)
            return [self.matches(found, query, k) for query in range(len(found.ids))]

        return [matches for queries in chunks for matches in self.catalogue.consistently(partial(answer, queries))]

    def _follow(self, candidates: Callable[..., Candidates], frames: list[Any], k: int, mode: str) -> list[Matches]:
        from netvlad.retrieval import sequence
        from netvlad.retrieval.layout import Layout

        check_choice("sequence", mode, sequence.MODES)
        while frames:
            self.catalogue.refresh()
            removed = self.catalogue.manifest.removed
            found = candidates(frames, max(k, sequence.DEPTH))
            allowed = self._database.allowed if self._database.near else None
            drive = sequence.follow(found, Layout(self.metres()[: found.searched], allowed), mode)
            if self.catalogue.manifest.removed == removed:  # or another process has shifted the ids meanwhile
                return [self.frame_matches(drive, frame, k) for frame in range(len(frames))]
        return []

    def _images_from(self, row: int) -> list[StoredImage]:
        """Those from `row` to the end of their segment."""
        first = self.catalogue.ids_before(row)
        if first == len(self.catalogue):
            return []
        segment, place = self.catalogue.find(first)
        named = enumerate(zip(segment.names()[place:], segment.rows[place:].tolist(), strict=True), first)
        return [StoredImage(name, self.catalogue.position(image), row) for image, (name, row) in named]

    def _check_model(self) -> None:
        """The caller may have gone on training the model that it gave."""
        if (glance := self.model.glance()) != self._glance and self.model.fingerprint != self.fingerprint:
            raise InputError(f"The model has changed since the map {self.store.folder} was opened. Make a new map.")
        self._glance = glance
