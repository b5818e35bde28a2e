"""Several methods on one split, with each image's features extracted once for all that share them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch

from netvlad.evaluation.recall import RANKS, Outcome, rank
from netvlad.evaluation.unknown import check_threshold
from netvlad.features.backbone import Backbone
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.features.sift import Sift
from netvlad.fitting import fit_on_features, sample_rows, sizing_for
from netvlad.images.batches import map_batches
from netvlad.images.sizing import Size, Sizing
from netvlad.model import Encoded, Model, place_features
from netvlad.places.places import Split
from netvlad.retrieval.index import build_index
from netvlad.retrieval.matching import Matcher

BASELINES = ("vlad", "bow", "sift-vlad", "sift-bow")
FINISH_AT_ONCE = 256


class Stopwatch:
    """Seconds by purpose. Work that a GPU has queued is waited for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def __call__(self, purpose: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[purpose] += self._now() - start


class Collector:
    """One model's descriptors for a split's images, filled in any order."""

    def __init__(self, model: Model, split: Split) -> None:
        self.model, self.split = model, split
        count = len(split.database) + len(split.queries)
        self.encoded: Any = [None] * count if model.is_sparse else np.empty((count, model.dim), np.float32)

    def put(self, rows: Sequence[int], aggregated: Sequence[Any]) -> None:
        for row, encoded in zip(rows, self.model.finish(aggregated), strict=True):
            self.encoded[row] = encoded


def judge(model: Model, split: Split, encoded: Encoded, seconds: float = 0, depth: int = 0) -> Outcome:
    """`encoded` holds the database, then the queries."""
    database, queries = encoded[: len(split.database)], encoded[len(split.database) :]
    ranking = rank(split, build_index(model, database), queries, max(depth, RANKS[-1]))
    # An inverted file's entry is an image number and either a count or a signature.
    size = (
        4 * model.dim
        if isinstance(database, np.ndarray)
        else np.mean(
            [bag.words.nbytes + (bag.counts if bag.signatures is None else bag.signatures).nbytes for bag in database]
        )
    )
    unknown = None if model.notes.threshold is None else check_threshold(model, split, encoded)
    return Outcome(split, ranking, model.dim, float(size), seconds / len(encoded), model.sizing.pixels, unknown)


def encode_split(model: Model, split: Split) -> Encoded:
    if model.is_sparse:
        return [*model.encode(split.database.paths), *model.encode(split.queries.paths, query=True)]
    return model.encode(split.paths)


def evaluate(model: Model, split: Split, depth: int = 0) -> Outcome:
    clock = Stopwatch(model.device)
    with clock("all"):
        encoded = encode_split(model, split)
    return judge(model, split, encoded, clock.seconds["all"], depth)


def second_look(outcome: Outcome, matcher: Matcher, depth: int) -> Outcome:
    split, clock = outcome.split, Stopwatch(matcher.device)
    with clock("all"):
        loaders = matcher.loader(split.queries.paths), matcher.loader(split.database.paths)
        ranking, _ = matcher.reorder(outcome.ranking, depth, *loaders)
    return replace(
        outcome, ranking=ranking, seconds_each=outcome.seconds_each + clock.seconds["all"] / len(split.queries)
    )


def compare(
    split: Split,
    sizes: Sequence[Size],
    model: Model | None,
    baselines: Sequence[str],
    default_backbone: Callable[[], Backbone],
    device: torch.device,
    precision: str = "auto",
    depth: int = 0,
    seed: int = 0,
    pixels: int | None = None,
) -> dict[str, Outcome]:
    """The model, if any, and the baselines, whose vocabularies and whitening come from the split's database.

    `vlad` and `bow` run on the model's backbone with its pretrained weights, or else on `default_backbone`.
    """
    wanted = [name for name in dict.fromkeys(baselines) if not model or name != model.method]
    on_sift = [name for name in wanted if name.startswith("sift")]
    on_backbone = [name for name in wanted if name not in on_sift]
    outcomes: dict[str, Outcome] = {}
    if model and on_backbone and isinstance(model.features, Backbone):
        outcomes = _family(split, on_backbone, model.features, model.sizing, device, seed, model, depth)
        on_backbone = []
    elif model:
        outcomes[model.method] = evaluate(model, split, depth)
    for names, create in ((on_backbone, default_backbone), (on_sift, Sift)):
        if names:
            features = create()
            place_features(features, device, precision)
            sizing = sizing_for(features, sizes, pixels if names is on_backbone else None)
            outcomes |= _family(split, names, features, sizing, device, seed)
    return outcomes


def _family(
    split: Split,
    names: Sequence[str],
    features: Extractor,
    sizing: Sizing,
    device: torch.device,
    seed: int,
    model: Model | None = None,
    depth: int = 0,
) -> dict[str, Outcome]:
    """Baselines on one extractor, and a `model` that shares its trunk. Each is charged the shared work in full."""
    clock, paths, database = Stopwatch(device), split.paths, len(split.database)

    def through_both_tops(pixels: torch.Tensor) -> Iterator[tuple[ImageFeatures, Any]]:
        assert model and isinstance(features, Backbone)
        hidden = features.trunk(pixels)
        with clock("trained top"):
            own = model.aggregate(features.locate(features.top(hidden), pixels))
        with clock("pretrained top"):
            pretrained = features.locate(features.top(hidden, pretrained=True), pixels)
        return zip(pretrained.split(), own, strict=True)

    # The images that the vocabularies are learned from go first, and their features are held until then.
    sampled = sample_rows(database, features, sizing)
    order = [*sampled, *sorted(set(range(len(paths))) - set(sampled))]
    ordered = [paths[row] for row in order]
    extracted: Iterator[tuple[ImageFeatures, Any]] = (
        chain.from_iterable(map_batches(through_both_tops, ordered, sizing, device))
        if model
        else zip(features.each(ordered, sizing, device), repeat(None))
    )
    with clock("extraction"):
        held = list(islice(extracted, len(sampled)))
    sample = [image.to("cpu") for image, _ in held]
    collectors = {model.method: Collector(model, split)} if model else {}
    for name in names:
        baseline = fit_on_features(name.removeprefix("sift-"), features, sizing, sample, device, seed=seed)
        collectors[name] = Collector(baseline, split)
    remaining = chain(held, extracted)
    for start in range(0, len(order), FINISH_AT_ONCE):
        rows = order[start : start + FINISH_AT_ONCE]
        with clock("extraction"):
            images, own = zip(*islice(remaining, len(rows)), strict=True)
        for name, collector in collectors.items():
            with clock(name):
                each = (collector.model.aggregate_one(i, row >= database) for i, row in zip(images, rows, strict=True))
                collector.put(rows, own if collector.model is model else list(each))
    outcomes = {}
    for name, collector in collectors.items():
        others = "pretrained top" if collector.model is model else "trained top"
        seconds = clock.seconds["extraction"] - clock.seconds[others] + clock.seconds[name]
        outcomes[name] = judge(collector.model, split, collector.encoded, seconds, depth)
    return outcomes
