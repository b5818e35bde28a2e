"""A stored map: images of known places, and everything needed to find a photo among them."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from netvlad.errors import InputError
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.files import PathLike, open_arrays, write_arrays
from netvlad.images.decode import Source, reduced_jpeg
from netvlad.images.survey import digests, header_size, read_all
from netvlad.model import Encoded, Images, Model, as_list, load
from netvlad.places.locate import Position, positions_of
from netvlad.retrieval.index import build_index
from netvlad.retrieval.matching import Matcher
from netvlad.retrieval.ranking import Index
from netvlad.retrieval.rerank import Reranker
from netvlad.retrieval.segment import Segment, write_segment
from netvlad.retrieval.store import FORMAT_VERSION, Store
from netvlad.retrieval.verify import MIN_INLIERS, Verifier
from netvlad.whitening import spread
from netvlad.work import in_threads, progress

if TYPE_CHECKING:
    from netvlad.retrieval.dense import Codec

SEGMENT_IMAGES = 1024
QUERY_CHUNK = 256
VERIFY_DEPTH = 20


@dataclass(frozen=True)
class Match:
    name: str
    score: float  # cosine similarity
    position: Position | None
    row: int  # in the order of adding
    known: bool | None  # whether the score reaches the model's calibrated threshold, if it has one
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
        self.fingerprint = self.model.fingerprint
        self.segments: list[Segment] = []
        self.starts = [0]
        self.codec: Codec | None = None
        self._index: Index | None = None
        self._indexed = 0  # segments
        self._digests: set[bytes] = set()
        self._digested = 0
        self._refresh()

    def __len__(self) -> int:
        return self.starts[-1]

    def add(
        self,
        images: Images,
        names: Sequence[str] | None = None,
        positions: Sequence[Position | None] | None = None,
        photos: bool = True,
        compress: bool = False,
    ) -> int:
        """Store the images that the map lacks, judged by content, and return their number.

        Positions default to those in `@` names or EXIF. `photos` keeps a reduced copy of each image, for
        verifying, re-ranking and pictures. `compress` makes a new dense map small and approximate.
        """
        images = as_list(images)
        if any(given is not None and len(given) != len(images) for given in (names, positions)):
            raise InputError("Give as many names and positions as images.")
        read_all(header_size, images)
        contents = digests(images)
        with self.store.writing():
            self._refresh()
            rows = self._new_rows(contents)
            if compress and not self.codec:
                self._fit_codec([images[row] for row in rows])
            if self.store.read() is None:
                self.model.save(self.store.model)
                self.store.commit(self.fingerprint, 0, False)
            with progress("Indexing", len(rows)) as bar:
                for start in range(0, len(rows), SEGMENT_IMAGES):
                    part = rows[start : start + SEGMENT_IMAGES]
                    chosen = [images[row] for row in part]
                    encoded, keypoints = self._encode(chosen)
                    copied = chosen if photos and not self.codec else []
                    write_segment(
                        self.store.segment(len(self.segments)),
                        self.fingerprint,
                        [names[row] for row in part] if names else self._default_names(chosen),
                        contents[part],
                        [positions[row] for row in part] if positions else positions_of(chosen),
                        self.codec.encode(np.asarray(encoded)) if self.codec else encoded,
                        list(in_threads(lambda image: reduced_jpeg(image, SIFT_PIXELS), copied)),
                        keypoints,
                    )
                    self.store.commit(self.fingerprint, len(self.segments) + 1, bool(self.codec))
                    self._refresh()
                    bar.update(len(part))
        return len(rows)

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
        wanted = min(max(k, depth), len(self))
        images, results = as_list(images), []
        for start in range(0, len(images), QUERY_CHUNK):
            chunk = images[start : start + QUERY_CHUNK]
            encoded, keypoints = self._encode(chunk, query=True)
            ranking = self.index().search(encoded, max(min(wanted + skip_recent, len(self)), 1))
            ranking = ranking.keep(ranking.ids < len(self) - skip_recent, wanted)
            evidence: list[list[np.ndarray]] = [[] for _ in chunk]
            if matcher:
                queries, stored = matcher.loader(keypoints or chunk), partial(self._local_features, matcher)
                ranking, evidence = matcher.reorder(ranking, depth, queries, stored)
            for ids, scores, points in zip(ranking.ids, ranking.scores, evidence, strict=True):
                found = zip(ids[:k].tolist(), scores.tolist(), [*points, *[None] * len(ids)], strict=False)
                results.append([self._match(*entry, verify) for entry in found if entry[0] >= 0])
        return results

    def photo(self, row: int) -> bytes:
        """The map's reduced JPEG of an image."""
        segment, place = self._find(row)
        return segment.photo(place)

    def index(self) -> Index:
        if self._index is None:
            self._index = self.codec.new_index() if self.codec else build_index(self.model)
        for segment in self.segments[self._indexed :]:
            self._index.add(segment.encoded())
            self._indexed += 1
        return self._index

    def _refresh(self) -> None:
        """Take in what this or another writer has committed."""
        state = self.store.read()
        if state is None:
            return
        if state["fingerprint"] != self.fingerprint:
            raise InputError(
                f"The map {self.store.folder} was made with another model. "
                f"Use its own, {self.store.model}, or name a new map."
            )
        if state["compressed"] and not self.codec:
            from netvlad.retrieval.dense import Codec

            file = open_arrays(self.store.codec, "map codec", FORMAT_VERSION)[1]
            self.codec, self._index = Codec(file.get_tensor("projection"), file.get_tensor("quantiser")), None
        for number in range(len(self.segments), state["segments"]):
            self.segments.append(Segment(self.store.segment(number), self.fingerprint))
            self.starts.append(len(self) + len(self.segments[-1].names))

    def _new_rows(self, contents: np.ndarray) -> list[int]:
        for segment in self.segments[self._digested :]:
            self._digests.update(segment.digests.tolist())
        self._digested = len(self.segments)
        first_rows = np.sort(np.unique(contents, return_index=True)[1]).tolist()
        return [row for row in first_rows if bytes(contents[row]) not in self._digests]

    def _fit_codec(self, images: Sequence[Source]) -> None:
        from netvlad.retrieval.dense import MAX_TRAINING, Codec

        if self.model.is_sparse or len(self):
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

    def _local_features(self, matcher: Matcher, rows: list[int]) -> list[ImageFeatures]:
        if isinstance(self.model.features, Sift):
            return [matcher.prepare(segment.keypoints(place)) for segment, place in map(self._find, rows)]
        return matcher.extract([self.photo(row) for row in rows])

    def _default_names(self, images: Sequence[Source]) -> list[str]:
        """A path as it was given; for an image with none, its number in the map."""
        return [
            str(image if isinstance(image, str | os.PathLike) else row) for row, image in enumerate(images, len(self))
        ]

    def _find(self, row: int) -> tuple[Segment, int]:
        number = bisect_right(self.starts, row) - 1
        return self.segments[number], row - self.starts[number]

    def _match(self, row: int, score: float, points: np.ndarray | None, verified: bool) -> Match:
        segment, place = self._find(row)
        threshold = self.model.notes.threshold
        known = None if threshold is None else score >= threshold
        if verified and points is not None:
            known = bool(known) or len(points) >= MIN_INLIERS
        return Match(segment.names[place], score, segment.position(place), row, known, points)
