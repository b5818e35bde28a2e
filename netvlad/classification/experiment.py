"""Fitting and testing a classifier, with each image's features extracted and quantised once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from netvlad.aggregation import VLAD, BagOfWords
from netvlad.classification.dataset import Labelled, draw_by_class
from netvlad.classification.describer import Describer
from netvlad.classification.svm import PENALTIES, Svm, fit_svm, mean_accuracy
from netvlad.errors import InputError
from netvlad.features.dense_sift import DenseSift
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.fitting import draw_descriptors, extract, sample_rows
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.vocabulary import kmeans
from netvlad.work import progress, spread

# K-means' sample. On scene15, three times the descriptors from three times the images cross-validate no better.
DESCRIPTORS_A_WORD = 100
MIN_DESCRIPTORS = {"bow": 25_000, "pyramid": 25_000, "vlad": 50_000}  # VLAD has few words, so more cost little
VOCABULARY_IMAGES = 200
# Two-stage clustering. The first stage only thins an image's descriptors out, so it can be rough.
CENTRES_AN_IMAGE, FIRST_STAGE_ITERATIONS = 50, 5
MAX_VALUES = 2**31  # in the descriptors of one set: 8 GB
DESCRIBED_AT_ONCE = 256  # images whose features are in memory
CURVE_SHARE = 0.8  # of each class's training images, in each draw for the vocabulary curve


class CurvePoint(NamedTuple):
    """Test accuracy at one value of one setting."""

    varied: str  # the setting's name
    value: int
    accuracies: list[float]  # one for each draw of the training images


@dataclass
class Experiment:
    """One method on one training and test set. The settings are those of configs/classify.yaml."""

    method: str  # bow, pyramid or vlad
    features: Extractor
    sizing: Sizing
    device: torch.device
    train: Labelled
    test: Labelled
    levels: int
    power: float
    two_stage: bool
    seed: int
    cache: dict[str, ImageFeatures] = field(default_factory=dict)  # by path

    def cached_features(self, paths: Sequence[str]) -> list[ImageFeatures]:
        """The local features of these images, which stay in memory from now on."""
        missing = [path for path in paths if path not in self.cache]
        self.cache |= zip(missing, extract(self.features, self.sizing, missing, self.device), strict=True)
        return [self.cache[path] for path in paths]

    def fit_model(self, words: int) -> Model:
        """VLAD or a bag of words, with a vocabulary from the training images alone."""
        descriptors = self._vocabulary_sample(max(DESCRIPTORS_A_WORD * words, MIN_DESCRIPTORS[self.method]))
        aggregation = VLAD if self.method == "vlad" else BagOfWords
        return Model(self.sizing, self.features, aggregation.fit(descriptors, words, self.seed)).to(self.device)

    def _vocabulary_sample(self, count: int) -> torch.Tensor:
        """About `count` local descriptors (N, D), or with `two_stage` each image's own centres."""
        paths = self.train.paths[sample_rows(len(self.train.paths), self.features, self.sizing)]

        def features_of(images: int) -> list[ImageFeatures]:
            return self.cached_features(paths[spread(len(paths), images)].tolist())

        if self.two_stage:
            return torch.cat([self._own_centres(image) for image in features_of(len(paths))])
        if self.method == "vlad":
            return draw_descriptors(features_of(len(paths)), count, self.seed)
        sample = features_of(VOCABULARY_IMAGES)
        found = sum(len(image.descriptors) for image in sample)
        if found < count:  # small images, or very many words
            sample = features_of(math.ceil(VOCABULARY_IMAGES * count / max(found, 1)))
        return draw_descriptors(sample, count, self.seed)

    def _own_centres(self, image: ImageFeatures) -> torch.Tensor:
        textured = image.descriptors[image.descriptors.any(1)]
        if not len(textured):
            return textured
        return kmeans(textured, min(CENTRES_AN_IMAGE, len(textured)), self.seed, FIRST_STAGE_ITERATIONS)

    def describe(self, describer: Describer, paths: np.ndarray) -> np.ndarray:
        """`describer.from_images`, (V, n, d), by way of the cached features where there are any."""
        if len(paths) * describer.dim > MAX_VALUES:
            raise InputError(
                f"{len(paths):,} descriptors of {describer.dim:,} numbers are over the limit of 8 GB. "
                "Use fewer words or levels."
            )
        descriptors = np.empty((len(describer.mirror_choices), len(paths), describer.dim), np.float32)
        is_cached = np.array([path in self.cache for path in paths])
        if not is_cached.all():
            descriptors[:, ~is_cached] = describer.from_images(paths[~is_cached].tolist())
        cached_rows = np.flatnonzero(is_cached)
        for start in range(0, len(cached_rows), DESCRIBED_AT_ONCE):
            rows = cached_rows[start : start + DESCRIBED_AT_ONCE]
            descriptors[:, rows] = describer.from_features([self.cache[path] for path in paths[rows]])
        return descriptors

    def fit(self, model: Model, mirror: bool | None) -> tuple[Describer, Svm]:
        """Most scenes keep their class in a mirror, but not all: with no `mirror`, cross-validation decides."""
        can_mirror = isinstance(self.features, DenseSift) and model.is_sparse
        levels = self.levels if self.method == "pyramid" else 0
        describer = Describer(model, levels, self.power, mirror if can_mirror else False)
        descriptors = self.describe(describer, self.train.paths)
        if describer.mirror is not None:
            return describer, self._fit_svm(descriptors[0], self.train.labels)
        with_mirror = self._fit_svm(descriptors[1], self.train.labels)
        # Penalties are relative to the descriptors' variance, so one search serves both.
        without = self._fit_svm(descriptors[0], self.train.labels, [with_mirror.penalty])
        if with_mirror.validated > without.validated:
            return replace(describer, mirror=True), with_mirror
        return replace(describer, mirror=False), without

    def _fit_svm(self, descriptors: np.ndarray, labels: np.ndarray, penalties: Sequence[float] = PENALTIES) -> Svm:
        return fit_svm(descriptors, labels, self.method == "pyramid", self.seed, penalties)

    def curves(
        self, describer: Describer, word_counts: Sequence[int], class_sizes: Sequence[int], repeats: int
    ) -> Iterator[CurvePoint]:
        """Test accuracy over random draws of the training images. Every image's features are held in memory."""
        self.cached_features([*self.train.paths, *self.test.paths])
        random, available = np.random.default_rng(self.seed), np.bincount(self.train.labels)
        class_sizes = sorted({min(size, int(available.max())) for size in class_sizes})

        def describe_sets(describer: Describer) -> tuple[np.ndarray, np.ndarray]:
            return self.describe(describer, self.train.paths)[0], self.describe(describer, self.test.paths)[0]

        def accuracy(train: np.ndarray, test: np.ndarray, per_class: np.ndarray | int) -> float:
            rows = draw_by_class(self.train.labels, per_class, random)
            svm = self._fit_svm(train[rows], self.train.labels[rows])
            bar.update()
            return mean_accuracy(self.test.labels, svm.predict(test))

        with progress("Curves", repeats * (len(word_counts) + len(class_sizes)), "fit") as bar:
            per_class = np.ceil(CURVE_SHARE * available)
            for words in word_counts:
                train, test = describe_sets(replace(describer, model=self.fit_model(words)))
                yield CurvePoint("words", words, [accuracy(train, test, per_class) for _ in range(repeats)])
            train, test = describe_sets(describer)
            for size in class_sizes:
                yield CurvePoint("training images a class", size, [accuracy(train, test, size) for _ in range(repeats)])
