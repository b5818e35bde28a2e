"""A stored map, as the search sees it."""

from functools import cached_property, partial

import numpy as np

from netvlad.errors import InputError
from netvlad.model import Encoded, Model
from netvlad.retrieval.background import Background, sample_ids, sample_size
from netvlad.retrieval.catalogue import Catalogue
from netvlad.retrieval.confidence import place_radius
from netvlad.retrieval.map_index import DenseMapIndex, InMemoryMapIndex
from netvlad.retrieval.old_codec import OldCodec, OldCodecIndex
from netvlad.retrieval.positions import Near, as_metres, as_table, is_near
from netvlad.retrieval.ranking import Ranking


class MapDatabase:
    """The `Database` of one `Map` object. `select` must follow each refresh of the catalogue."""

    def __init__(self, catalogue: Catalogue, model: Model, old_codec: OldCodec | None) -> None:
        self.catalogue, self.model, self.old_codec = catalogue, model, old_codec
        self.size, self.allowed = 0, np.zeros(0, np.int64)
        self.near: Near | None = None
        self.background: Background | None = None
        self.place_radius = 0.0
        self._sampled: tuple[int, ...] = ()  # what the background and the radius were found for
        self._selected: object = None  # and what `allowed` was

    def select(self, skip_recent: int = 0, near: Near | None = None) -> None:
        """Search all but the last `skip_recent` rows, and only `near` a position if one is given."""
        catalogue, manifest = self.catalogue, self.catalogue.manifest
        self.size, self.near = catalogue.ids_before(catalogue.next_row - skip_recent), near
        if near and self._selected != (manifest, near, self.size):
            self.allowed = np.flatnonzero(is_near(*catalogue.position_table(), near)[: self.size])
            self._selected = manifest, near, self.size
        if self.size and self._sampled != (state := (sample_size(self.size), manifest.removed, manifest.corrections)):
            ids = sample_ids(self.size)
            if not (self.model.is_sparse or self.old_codec):
                self.background = Background(catalogue.vectors(ids))
            has_degrees = any("latitude" in (catalogue.position(image) or {}) for image in ids[:: len(ids) // 8 + 1])
            self.place_radius = place_radius(self.positions, self.size, has_degrees)
            self._sampled = state

    @cached_property
    def index(self) -> DenseMapIndex | InMemoryMapIndex:
        if self.old_codec:
            return InMemoryMapIndex(self.catalogue, partial(OldCodecIndex, self.old_codec))
        if self.model.is_sparse:
            from netvlad.retrieval.inverted import InvertedFile

            return InMemoryMapIndex(self.catalogue, partial(InvertedFile, self.model.dim))
        return DenseMapIndex(self.catalogue, self.model.device)

    def rank(self, queries: Encoded, k: int) -> Ranking:
        if not self.size or (self.near and not len(self.allowed)):
            return Ranking.empty(len(queries), k)
        if self.near:
            return self.index.search_among(queries, k, self.allowed)  # type: ignore[arg-type]
        return self.index.search(queries, k, self.size)  # type: ignore[arg-type]

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.catalogue.vectors(ids.tolist())

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return as_metres(*as_table([self.catalogue.position(image) for image in ids.tolist()]))

    def local_record(self, image: int) -> bytes:
        segment, place = self.catalogue.find(image)
        return segment.item("keypoints", place)

    def photo(self, image: int) -> bytes:
        segment, place = self.catalogue.find(image)
        if photo := segment.item("photos", place):
            return photo
        raise InputError(
            f"The map keeps no photo of {segment.name(place)}, which this needs. "
            "It was added as a vector, or with --no-photos or --compress. Build the map anew from images."
        )
