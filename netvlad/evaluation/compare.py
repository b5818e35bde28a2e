"""Several methods on one split, with each image's features extracted once for all that share them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch

from netvlad.evaluation.measure import Stopwatch, evaluate, evaluation_needs, judge
from netvlad.evaluation.recall import Outcome, ranking_needs
from netvlad.features.backbone import Backbone
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.features.sift import Sift
from netvlad.fitting import VLAD_WORDS, bow_options, fit_on_features, sample_rows, sizing_for
from netvlad.images.batches import map_batches
from netvlad.images.sizing import Size, Sizing
from netvlad.model import Model, place_features
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval.descriptors import Descriptors, bag_bytes, descriptor_bytes
from netvlad.whitening import spread

BASELINES = ("vlad", "bow", "sift-vlad", "sift-bow")
MAX_SAMPLE_IMAGES = 4000  # that the baselines are fitted on
FINISH_AT_ONCE = 128


@dataclass
class Family:
    """Baselines on one extractor, and perhaps a `model` whose trunk that is."""

    features: Extractor
    baselines: list[str]
    model: Model | None = None
    pixels: int | None = None

    def sizing(self, sizes: Sequence[Size]) -> Sizing:
        return self.model.sizing if self.model else sizing_for(self.features, sizes, self.pixels)

    def sampled(self, split: Split, sizing: Sizing) -> list[int]:
        """The database images that the vocabularies are learned from."""
        count = len(sample_rows(len(split.database), self.features, sizing))
        return spread(len(split.database), min(count, MAX_SAMPLE_IMAGES))

    def needs(self, split: Split, sizing: Sizing) -> Needs:
        count, options = self.features.expected_count(sizing.pixels), bow_options(self.features)
        sizes = [[descriptor_bytes(self.model)] * 2] if self.model else []  # of a database image, and of a query
        for name in self.baselines:
            bag = bag_bytes(count, options["signatures"])
            vlad = 4 * VLAD_WORDS * self.features.dim
            sizes.append([bag, bag * options["query_words"]] if name.endswith("bow") else [vlad, vlad])
        ranking = ranking_needs(split, *map(sum, zip(*sizes, strict=True)))
        sample = 4 * len(self.sampled(split, sizing)) * count * self.features.dim
        return replace(ranking, memory=max(ranking.memory, 3 * sample))  # as extracted, as drawn and as unit rows


class Comparison:
    """The model, if any, and the baselines, whose vocabularies and whitening come from the split's database.

    `vlad` and `bow` run on the model's backbone with its pretrained weights, or else on `default_backbone`
    at `pixels`. Descriptors wait in the folder `scratch`.
    """

    def __init__(
        self,
        model: Model | None,
        baselines: Sequence[str],
        default_backbone: Callable[[], Backbone],
        device: torch.device,
        scratch: Path,
        precision: str = "auto",
        seed: int = 0,
        pixels: int | None = None,
    ) -> None:
        self.device, self.scratch, self.seed = device, scratch, seed
        wanted = [name for name in dict.fromkeys(baselines) if not model or name != model.method]
        on_sift = [name for name in wanted if name.startswith("sift")]
        on_backbone = [name for name in wanted if name not in on_sift]
        self.lone_model, self.families = model, []
        if on_backbone and model and isinstance(model.features, Backbone):
            self.lone_model = None
            self.families.append(Family(model.features, on_backbone, model))
        elif on_backbone:
            backbone = default_backbone()
            place_features(backbone, device, precision)
            self.families.append(Family(backbone, on_backbone, pixels=pixels))
        if on_sift:
            self.families.append(Family(Sift(), on_sift))

    def needs(self, split: Split, sizes: Sequence[Size]) -> Needs:
        """`sizes` are those of the split's images, or of a sample of them."""
        needs = evaluation_needs(self.lone_model, split) if self.lone_model else Needs()
        for family in self.families:
            needs |= family.needs(split, family.sizing(sizes))
        return needs

    def run(self, split: Split, sizes: Sequence[Size], depth: int = 0) -> dict[str, Outcome]:
        """Each method's outcome, ranked at least `depth` deep."""
        model = self.lone_model
        outcomes = {model.method: evaluate(model, split, self.scratch, depth)} if model else {}
        for family in self.families:
            with ExitStack() as stack:
                encoder = _Encoder(family, split, family.sizing(sizes), self.device, self.scratch, stack)
                encoder.encode(self.seed)
                for name, (method, descriptors) in encoder.methods.items():
                    outcomes[name] = judge(method, split, descriptors, encoder.seconds(name), depth)
        return outcomes


class _Encoder:
    """One pass over a split's images that gives the descriptors of all of a family's methods."""

    def __init__(
        self, family: Family, split: Split, sizing: Sizing, device: torch.device, scratch: Path, stack: ExitStack
    ) -> None:
        self.family, self.split, self.sizing, self.device = family, split, sizing, device
        self.scratch, self.stack, self.clock = scratch, stack, Stopwatch(device)
        self.methods: dict[str, tuple[Model, Descriptors]] = {}

    def encode(self, seed: int) -> None:
        """The images that the vocabularies are learned from go first, and their features are held until then."""
        family, paths = self.family, self.split.paths
        if family.model:
            self._add_method(family.model.method, family.model)
        sampled = family.sampled(self.split, self.sizing)
        others = sorted(set(range(len(paths))) - set(sampled))
        extracted = self._extract([paths[row] for row in sampled + others])
        sample = [image.to("cpu") for rows in _parts(sampled) for image in self._take(extracted, rows)]
        for name in family.baselines:
            kind = name.removeprefix("sift-")
            self._add_method(name, fit_on_features(kind, family.features, self.sizing, sample, self.device, seed=seed))
        for rows in _parts(sampled):
            self._encode_baselines(rows, sample[: len(rows)])
            del sample[: len(rows)]
        for rows in _parts(others):
            self._encode_baselines(rows, self._take(extracted, rows))

    def seconds(self, name: str) -> float:
        """Each method is charged the shared work in full."""
        others = "trained top" if name in self.family.baselines else "pretrained top"
        return self.clock.seconds["extraction"] - self.clock.seconds[others] + self.clock.seconds[name]

    def _add_method(self, name: str, model: Model) -> None:
        count = len(self.split.database) + len(self.split.queries)
        self.methods[name] = model, self.stack.enter_context(Descriptors(count, model.dim, self.scratch))

    def _extract(self, paths: list[str]) -> Iterator[tuple[ImageFeatures, Any]]:
        """Each image's features for the baselines, and its sums by the family's model."""
        features, model = self.family.features, self.family.model
        if not (model and isinstance(features, Backbone)):
            return zip(features.each(paths, self.sizing, self.device), repeat(None))

        def through_both_tops(pixels: torch.Tensor) -> Iterator[tuple[ImageFeatures, Any]]:
            hidden = features.trunk(pixels)
            with self.clock("trained top"):
                own = model.aggregate(features.locate(features.top(hidden), pixels))
            with self.clock("pretrained top"):
                pretrained = features.locate(features.top(hidden, pretrained=True), pixels)
            return zip(pretrained.split(), own, strict=True)

        return chain.from_iterable(map_batches(through_both_tops, paths, self.sizing, self.device))

    def _take(self, extracted: Iterator[tuple[ImageFeatures, Any]], rows: list[int]) -> Sequence[ImageFeatures]:
        """The features of the next images. The model's descriptors of them are stored at once."""
        with self.clock("extraction"):
            images, own = zip(*islice(extracted, len(rows)), strict=True)
        if self.family.model:
            name = self.family.model.method
            model, descriptors = self.methods[name]
            with self.clock(name):
                descriptors.put(rows, model.finish(own))
        return images

    def _encode_baselines(self, rows: list[int], images: Sequence[ImageFeatures]) -> None:
        is_query = [row >= len(self.split.database) for row in rows]
        for name in self.family.baselines:
            model, descriptors = self.methods[name]
            with self.clock(name):
                descriptors.put(rows, model.finish(list(map(model.aggregate_one, images, is_query))))


def _parts(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + FINISH_AT_ONCE] for start in range(0, len(rows), FINISH_AT_ONCE)]
