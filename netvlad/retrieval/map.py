"""A stored map: images of known places, and everything needed to find a photo among them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.files import Arrays, PathLike, write_arrays
from netvlad.images.decode import Source, reduced_jpeg
from netvlad.images.survey import digests, header_size, read_all
from netvlad.model import Encoded, Images, Model, as_list, load, read_header
from netvlad.places.locate import Position, positions_of
from netvlad.retrieval.catalogue import Catalogue, Entry
from netvlad.retrieval.index import build_index
from netvlad.retrieval.matching import Matcher
from netvlad.retrieval.positions import checked_position
from netvlad.retrieval.ranking import Index
from netvlad.retrieval.rerank import Reranker
from netvlad.retrieval.segment import write_segment
from netvlad.retrieval.store import FORMAT_VERSION, Store
from netvlad.retrieval.verify import MIN_INLIERS, Verifier
from netvlad.whitening import spread
from netvlad.work import in_threads, progress

if TYPE_CHECKING:
    from netvlad.retrieval.dense import Codec

log = logging.getLogger(__name__)

SEGMENT_IMAGES = 1024
QUERY_CHUNK = 256
VERIFY_DEPTH = 20


@dataclass(frozen=True)
class Match:
    name: str
    score: float  # cosine similarity
    position: Position | None
    row: int  # in the order of adding; a repeated frame is not stored, but counts
    known: bool | None  # whether the score reaches the map's threshold, if it has one
    points: np.ndarray | None = field(default=None, repr=False, compare=False)  # (inliers, 4): x, y, x', y'

    @property
    def inliers(self) -> int | None:
        """After verifying or re-ranking, the number of matched features that agree on one geometry."""
        return None if self.points is None else len(self.points)


class Map:
    """Open the map in `folder`. With a `model`, one is made there when the first images are added."""

    def __init__(self, folder: PathLike, model: Model | None = None, device: str = "auto") -> None:
        self.store = Store(folder)
        if model is None and not self.store.exists():
            raise InputError(f"There is no map in {folder}. Make one with: netvlad index MODEL IMAGES -o MAP")
        self.model = model or load(self.store.model, device)
        self.fingerprint = model.fingerprint if model else read_header(self.store.model)["fingerprint"]
        self.catalogue = Catalogue(self.store, self.fingerprint)
        self.codec: Codec | None = None
        self._index: Index | None = None
        self._indexed = 0  # segments
        self._glance = self.model.glance()
        self._held_at_first = len(self)

    def __len__(self) -> int:
        self._refresh()
        return len(self.catalogue)

    @property
    def threshold(self) -> float | None:
        """The score that makes a match `known`. A compressed map has none: its scores are not the model's."""
        return None if self.codec else self.model.notes.threshold

    def add(
        self,
        images: Images,
        names: Sequence[str] | None = None,
        positions: Sequence[Position | None] | None = None,
        photos: bool = True,
        compress: bool = False,
    ) -> int:
        """Store the images that the map lacks, judged by content, and return their number.

        Positions default to those in `@` names, EXIF or XMP. Those given for images that the map holds replace theirs.
        A name that another image has is lengthened. `photos` keeps a reduced copy of each image, for verifying,
        re-ranking and pictures. `compress` makes a new dense map small and approximate.
        """
        images = as_list(images)
        if any(given is not None and len(given) != len(images) for given in (names, positions)):
            raise InputError("Give as many names and positions as images.")
        located = [None] * len(images) if positions is None else [checked_position(given) for given in positions]
        paths = [str(image) if isinstance(image, str | os.PathLike) else None for image in images]
        wanted = paths if names is None else [str(name) for name in names]
        self._check_model()
        read_all(header_size, images)
        contents = digests(images)
        with self.store.writing():
            self._refresh()
            # One image alone is a camera's next frame, unless the call is there to correct its position.
            stream_start = self._held_at_first if len(images) == 1 and positions is None else len(self.catalogue)
            entries, next_row = self.catalogue.enter(contents, wanted, paths, stream_start)
            if compress and not self.codec:
                self._fit_codec([images[entry.given] for entry in entries])
            if self.store.read() is None:
                self.model.save(self.store.model)
                self._commit()
            self._correct_positions(contents, located)
            with progress("Indexing", len(entries)) as bar:
                for start in range(0, len(entries), SEGMENT_IMAGES):
                    part = entries[start : start + SEGMENT_IMAGES]
                    self._append(part, images, contents, located, photos)
                    bar.update(len(part))
            if next_row > self.catalogue.next_row:
                self._commit(rows=next_row)
        if renamed := [entry.name for entry in entries if wanted[entry.given] not in (None, entry.name)]:
            log.warning(
                "Note: other images had the names of %d of these, which are now:%s", len(renamed), listing(renamed)
            )
        return len(entries)

    def _correct_positions(self, contents: np.ndarray, positions: Sequence[Position | None]) -> None:
        held = zip(self.catalogue.ids_of(contents), positions, strict=True)
        given = {image: position for image, position in held if image is not None and position}
        if changed := self.catalogue.write_corrections(given):
            self._commit(corrections=self.catalogue.manifest.corrections + 1)
            log.info("Updated the positions of %d images that the map held", changed)

    def _append(
        self,
        entries: Sequence[Entry],
        images: Sequence[Source],
        contents: np.ndarray,
        positions: Sequence[Position | None],
        photos: bool,
    ) -> None:
        """Write and commit one segment."""
        given, rows, names = map(list, zip(*entries, strict=True))
        chosen, number = [images[place] for place in given], len(self.catalogue.segments)
        own = iter(positions_of([images[place] for place in given if not positions[place]]))
        encoded, keypoints = self._encode(chosen)
        copied = chosen if photos and not self.codec else []
        write_segment(
            self.store.segment(number),
            self.fingerprint,
            rows,
            names,
            contents[given],
            [positions[place] or next(own) for place in given],
            self.codec.encode(np.asarray(encoded)) if self.codec else encoded,
            list(in_threads(lambda image: reduced_jpeg(image, SIFT_PIXELS), copied)),
            keypoints,
        )
        self._commit(segments=number + 1, rows=rows[-1] + 1)

    def _commit(self, **changes: Any) -> None:
        self.store.commit(self.catalogue.manifest._replace(compressed=bool(self.codec), **changes))
        self._refresh()

    def search(
        self, images: Images, k: int = 5, verify: bool = False, rerank: int = 0, skip_recent: int = 0
    ) -> list[list[Match]]:
        """Up to `k` matches for each image, best first.

        `verify` reorders the best 20 (or `k`) by SIFT and RANSAC, and `rerank` that many by the backbone's
        local features. `skip_recent` leaves out the images added last, as loop closure needs.
        """
        if k < 1 or rerank < 0 or skip_recent < 0:
            raise InputError("k must be at least 1, and rerank and skip_recent at least 0.")
        if verify and rerank:
            raise InputError("Choose either verify or rerank.")
        matcher: Matcher | None = Reranker(self.model) if rerank else None
        depth = rerank
        if verify:
            matcher, depth = Verifier(self.model.device, self.model), max(k, VERIFY_DEPTH)
        self._check_model()
        held = len(self)
        wanted, allowed = min(max(k, depth), held), self.catalogue.ids_before(self.catalogue.next_row - skip_recent)
        images, results = as_list(images), []
        for start in range(0, len(images), QUERY_CHUNK):
            chunk = images[start : start + QUERY_CHUNK]
            encoded, keypoints = self._encode(chunk, query=True)
            ranking = self.index().search(encoded, max(min(wanted + held - allowed, held), 1))
            ranking = ranking.keep(ranking.ids < allowed, wanted)
            evidence: list[list[np.ndarray]] = [[] for _ in chunk]
            if matcher:
                queries, stored = matcher.loader(keypoints or chunk), partial(self._local_features, matcher)
                ranking, evidence = matcher.reorder(ranking, depth, queries, stored)
            for ids, scores, points in zip(ranking.ids, ranking.scores, evidence, strict=True):
                found = zip(ids[:k].tolist(), scores.tolist(), [*points, *[None] * len(ids)], strict=False)
                results.append([self._match(*entry, verify) for entry in found if entry[0] >= 0])
        return results

    def photo(self, row: int) -> bytes:
        """The map's reduced JPEG of the image in a match's `row`."""
        segment, place = self.catalogue.find(self.catalogue.ids_before(row))
        return segment.photo(place)

    def index(self) -> Index:
        if self._index is None:
            self._index = self.codec.new_index() if self.codec else build_index(self.model)
        for segment in self.catalogue.segments[self._indexed :]:
            self._index.add(segment.encoded())
            self._indexed += 1
        return self._index

    def _refresh(self) -> None:
        """Take in what this or another writer has committed."""
        manifest = self.store.read()
        if manifest is None:
            return
        if manifest.fingerprint != self.fingerprint:
            raise InputError(
                f"The map {self.store.folder} was made with another model. "
                f"Use its own, {self.store.model}, or name a new map."
            )
        if manifest.compressed and not self.codec:
            from netvlad.retrieval.dense import Codec

            file = Arrays(self.store.codec, "map codec", FORMAT_VERSION)
            self.codec, self._index = Codec(file["projection"], file["quantiser"]), None
        self.catalogue.follow(manifest)

    def _check_model(self) -> None:
        """The caller may have gone on training the model that it gave."""
        if (glance := self.model.glance()) != self._glance and self.model.fingerprint != self.fingerprint:
            raise InputError(f"The model has changed since the map {self.store.folder} was opened. Make a new map.")
        self._glance = glance

    def _fit_codec(self, images: Sequence[Source]) -> None:
        from netvlad.retrieval.dense import MAX_TRAINING, Codec

        if self.model.is_sparse or len(self.catalogue):
            raise InputError("Only a new map of a dense model can be compressed.")
        Codec.check_size(len(images))
        most = min(MAX_TRAINING, 2**28 // self.model.dim)
        sample = self.model.encode([images[row] for row in spread(len(images), most)])
        self.codec, self._index = Codec.fit(np.asarray(sample), len(images)), None
        write_arrays(self.store.codec, "map codec", FORMAT_VERSION, {}, self.codec.arrays)

    def _encode(self, images: Sequence[Source], query: bool = False) -> tuple[Encoded, list[ImageFeatures]]:
        """A SIFT model's features are kept, so that verification need not detect them again."""
        if not isinstance(self.model.features, Sift):
            return self.model.encode(images, query), []

        def with_features(features: LocalFeatures) -> Any:
            return zip(self.model.aggregate(features, query), features.split(), strict=True)

        rows = [row for window in self.model.map_features(with_features, images) for row in window]
        return self.model.finish([row[0] for row in rows]), [row[1] for row in rows]

    def _local_features(self, matcher: Matcher, ids: list[int]) -> list[ImageFeatures]:
        if isinstance(self.model.features, Sift):
            return [matcher.prepare(segment.keypoints(place)) for segment, place in map(self.catalogue.find, ids)]
        return matcher.extract([segment.photo(place) for segment, place in map(self.catalogue.find, ids)])

    def _match(self, image: int, score: float, points: np.ndarray | None, verified: bool) -> Match:
        known = None if self.threshold is None else score >= self.threshold
        if verified and points is not None:
            known = bool(known) or len(points) >= MIN_INLIERS
        catalogue = self.catalogue
        return Match(catalogue.name(image), score, catalogue.position(image), catalogue.rows[image], known, points)
