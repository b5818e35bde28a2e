"""VLAD and bag of words on one extractor: fitted on a sample of a split's database, then run over all its images."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from netvlad import launcher
from netvlad.aggregation import VLAD
from netvlad.errors import InputError
from netvlad.evaluation.measure import SplitStorage, Stopwatch
from netvlad.evaluation.recall import ranking_needs
from netvlad.evaluation.searching import EncodedSplit, search_needs
from netvlad.features.backbone import Backbone
from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures
from netvlad.features.sift import Sift
from netvlad.fitting import VLAD_WORDS, bow_options, fit_on_features, sample_rows
from netvlad.images.batches import map_batches
from netvlad.images.sizing import Sizing
from netvlad.model import Model, load
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval.descriptors import bag_bytes, descriptor_bytes
from netvlad.retrieval.local_records import OnDevice, begin_records, finish_records, record_bytes
from netvlad.retrieval.shards import Chunk, compute_missing, store_name
from netvlad.work import spread

RECORDS = "local records"  # stands among the names of the methods
MAX_SAMPLE_IMAGES = 4000  # that the baselines are fitted on


class _Window(NamedTuple):
    """The next few hundred images at most, all of one role."""

    features: Sequence[ImageFeatures]  # for the baselines
    seconds: float  # that those took
    is_query: bool
    by_model: Chunk | None = None  # the descriptors of the model that shares the trunk
    records: Chunk | None = None  # and its local records


class Baselines:
    """The baselines `names` on one extractor. VLAD has at most `dim` dimensions.

    If `features` is the backbone of a `model`, they use its pretrained weights, and one pass through the frozen
    trunk serves the model too. Each method's time includes the shared work in full.
    """

    def __init__(
        self,
        features: Extractor,
        names: Sequence[str],
        *,
        device: torch.device,
        dim: int,
        seed: int = 0,
        model: Model | None = None,
    ) -> None:
        self.features = features.as_pretrained() if isinstance(features, Backbone) else features
        self.names, self.device, self.dim, self.seed, self.model = names, device, dim, seed, model

    def needs(self, split: Split, sizing: Sizing) -> Needs:
        count, options = self.features.expected_count(sizing.pixels), bow_options(self.features)
        sizes = []
        if self.model:
            sizes.append([descriptor_bytes(self.model, query) + record_bytes(self.model) for query in (False, True)])
        for name in self.names:  # the sizes of a database image and of a query
            bag = bag_bytes(count, options["signatures"])
            vlad = 4 * min(VLAD_WORDS * self.features.dim, self.dim)
            sizes.append([bag, bag * options["query_words"]] if name.endswith("bow") else [vlad, vlad])
        ranking = ranking_needs(split, *map(sum, zip(*sizes, strict=True))) + search_needs(split, sizes[0][1])
        sample = 4 * len(self._sampled_rows(split, sizing)) * count * self.features.dim
        return replace(ranking, memory=max(ranking.memory, 3 * sample))  # as extracted, as drawn and as unit rows

    def encode(
        self, storage: SplitStorage, sizing: Sizing, open_stores: ExitStack
    ) -> dict[str, tuple[Model, EncodedSplit]]:
        """Each method's model, and its descriptors of the split. They can be read until `open_stores` closes."""
        split, sampled = storage.split, self._sampled_rows(storage.split, sizing)
        fitted, sample = self._fit(storage, sizing, sampled)
        models = {self.model.method: self.model, **fitted} if self.model else fitted
        stores = {name: open_stores.enter_context(storage.open(model, name)) for name, model in models.items()}
        if self.model:
            stores[RECORDS] = open_stores.enter_context(storage.open_records(self.model))
        unfinished = launcher.on_first(lambda: [name for name in stores if stores[name].is_missing.any()])
        while sample:  # its features are at hand, and each window's are freed in turn
            window = sample.pop(0)
            rows, sampled = np.split(sampled, [len(window.features)])
            for name in unfinished:
                stores[name].put(rows, *self._chunk(models.get(name), window))

        def encoder(rows: np.ndarray) -> Iterator[list[Chunk]]:
            with_model = self.model is not None and (self.model.method in unfinished or RECORDS in unfinished)
            for window in self._extract(split, rows, sizing, with_model):
                yield [self._chunk(models.get(name), window) for name in unfinished]

        if unfinished:
            compute_missing([stores[name] for name in unfinished], [encoder])
        encoded = {}
        for name, model in models.items():
            records = stores[RECORDS] if model is self.model else None
            encoded[name] = model, EncodedSplit(split, stores[name], records, self.device, storage.folder)
        return encoded

    def _dim(self, name: str) -> int | None:
        """A bag of words has no such size: it takes 8 or 16 bytes for each local feature, at most."""
        return None if name.endswith("bow") else self.dim

    def _sampled_rows(self, split: Split, sizing: Sizing) -> np.ndarray:
        """The database images that the vocabularies are learned from."""
        count = len(sample_rows(len(split.database), self.features, sizing))
        return np.array(spread(len(split.database), min(count, MAX_SAMPLE_IMAGES)))

    def _fit(self, storage: SplitStorage, sizing: Sizing, rows: np.ndarray) -> tuple[dict[str, Model], list[_Window]]:
        """Each baseline's model, and the features of the sample `rows` if this process had to extract them."""
        files = self._files(storage, sizing, rows) if storage.resumable else {}
        models: dict[str, Model] = {}
        sample: list[_Window] = []

        def fit_the_missing() -> None:
            for name, file in files.items():
                try:
                    models[name] = self._load(file)
                except InputError:  # it is missing, or damaged
                    file.unlink(missing_ok=True)
            if missing := [name for name in self.names if name not in models]:
                for window in self._extract(storage.split, rows, sizing, self.model is not None):
                    sample.append(window._replace(features=[image.to("cpu") for image in window.features]))
            images = [image for window in sample for image in window.features]
            for name in missing:
                kind = name.removeprefix("sift-")
                models[name] = fit_on_features(
                    kind, self.features, sizing, images, self.device, seed=self.seed, dim=self._dim(name)
                )
                if storage.resumable:
                    self._save(models[name], files[name])

        launcher.on_first(fit_the_missing)
        return {name: models.get(name) or self._load(files[name]) for name in self.names}, sample

    def _files(self, storage: SplitStorage, sizing: Sizing, rows: np.ndarray) -> dict[str, Path]:
        """Where each baseline's model is kept, named after all that it is fitted from."""
        unfitted = store_name([Model(sizing, self.features, VLAD(1, self.features.dim))])
        files = {}
        for name in self.names:
            settings = unfitted, self.seed, self._dim(name)
            key = hashlib.sha256(repr(settings).encode() + storage.contents[rows].tobytes())
            files[name] = storage.folder / f"{name}-{key.hexdigest()[:16]}.vocabulary"
        return files

    def _save(self, model: Model, file: Path) -> None:
        """All but the extractor, for which SIFT stands in because it has no weights."""
        Model(model.sizing, Sift(), model.aggregation, model.whitening).save(file)

    def _load(self, file: Path) -> Model:
        saved = load(file, "cpu")
        return Model(saved.sizing, self.features, saved.aggregation, saved.whitening).to(self.device)

    def _extract(self, split: Split, rows: np.ndarray, sizing: Sizing, with_model: bool) -> Iterator[_Window]:
        """The images of `split.paths` in these rising `rows`."""
        paths, is_query = split.paths, rows >= len(split.database)
        for query in (False, True):
            images, clock = [paths[row] for row in rows[is_query == query]], Stopwatch(self.device)
            if with_model and self.model:
                yield from self._extract_with_model(self.model, images, query)
                continue
            for features in clock.each(self.features.map(LocalFeatures.split, images, sizing, self.device), "all"):
                yield _Window(features, clock.take("all"), query)

    def _extract_with_model(self, model: Model, images: list[str], query: bool) -> Iterator[_Window]:
        trained, pretrained, clock = model.features, self.features, Stopwatch(self.device)
        assert isinstance(trained, Backbone) and isinstance(pretrained, Backbone)

        def through_both_tops(pixels: torch.Tensor) -> Iterator[tuple[ImageFeatures, Any, OnDevice]]:
            hidden = trained.trunk(pixels)
            with clock("trained top"):
                own = trained.locate(trained.top(hidden), pixels)
                sums, records = model.aggregate(own, query), begin_records(model, pixels, own)
            with clock("pretrained top"):
                features = pretrained.locate(pretrained.top(hidden), pixels)
            return zip(features.split(), sums, records, strict=True)

        for window in clock.each(map_batches(through_both_tops, images, model.sizing, self.device), "all"):
            features, sums, records = zip(*window, strict=True)
            with clock("whitening"):
                encoded = model.finish(sums)
            seconds = clock.take("all")
            by_model = Chunk(encoded, seconds - clock.take("pretrained top") + clock.take("whitening"))
            yield _Window(
                features, seconds - clock.take("trained top"), query, by_model, Chunk(finish_records(records))
            )

    def _chunk(self, model: Model | None, window: _Window) -> Chunk:
        """One method's descriptors of a window; with no method, its local records."""
        if model is None:
            assert window.records
            return window.records
        if model is self.model and window.by_model:
            return window.by_model
        with (clock := Stopwatch(self.device))("aggregation"):
            encoded = model.finish(list(map(partial(model.aggregate_one, query=window.is_query), window.features)))
        return Chunk(encoded, window.seconds + clock.take("aggregation"))
