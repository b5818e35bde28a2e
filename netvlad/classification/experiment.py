"""Fitting and testing a classifier, with each image's features extracted once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from netvlad.aggregation import VLAD, BagOfWords
from netvlad.classification.classifier import Describer
from netvlad.classification.dataset import Labelled, draw_each
from netvlad.classification.svm import Svm, fit_svm, mean_accuracy
from netvlad.errors import InputError
from netvlad.features.dense_sift import DenseSift
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.fitting import draw_descriptors, extract, sample_rows
from netvlad.images.sizing import Sizing
from netvlad.model import Model
from netvlad.vocabulary import kmeans
from netvlad.work import progress

DESCRIPTORS_A_WORD = 300
CENTRES_AN_IMAGE = 50  # in two-stage clustering
MAX_VALUES = 2**31  # in the descriptors of all images together
DESCRIBED_AT_ONCE = 256
CURVE_SHARE = 0.8  # of each class's training images, in each draw for the vocabulary curve


class CurvePoint(NamedTuple):
    varied: str
    value: int
    accuracies: list[float]  # one for each draw


@dataclass
class Experiment:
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

    def __post_init__(self) -> None:
        self.held: dict[str, ImageFeatures] = {}

    def hold(self, paths: Sequence[str]) -> list[ImageFeatures]:
        missing = [path for path in paths if path not in self.held]
        self.held |= zip(missing, extract(self.features, self.sizing, missing, self.device), strict=True)
        return [self.held[path] for path in paths]

    def fit_describer(self, words: int) -> Describer:
        """The vocabulary comes from training images only."""
        sample = self.hold(self.train.paths[sample_rows(len(self.train.paths), self.features, self.sizing)].tolist())
        if self.two_stage:
            detailed = (x[x.any(1)] for x, _ in sample)
            descriptors = torch.cat(
                [kmeans(x, min(CENTRES_AN_IMAGE, len(x)), self.seed, 5) for x in detailed if len(x)]
            )
        else:
            descriptors = draw_descriptors(sample, max(DESCRIPTORS_A_WORD * words, 50_000), self.seed)
        layer = (
            VLAD.fit(descriptors, words, self.seed)
            if self.method == "vlad"
            else BagOfWords.fit(descriptors, words, self.seed)
        )
        return self.describer_of(Model(self.sizing, self.features, layer).to(self.device))

    def describer_of(self, model: Model) -> Describer:
        return Describer(model, self.levels if self.method == "pyramid" else 0, self.power)

    def describe(self, describer: Describer, paths: np.ndarray) -> np.ndarray:
        if len(paths) * describer.dim > MAX_VALUES:
            raise InputError(
                f"{len(paths):,} descriptors of {describer.dim:,} numbers are over the limit of 8 GB. "
                "Use fewer words or levels."
            )
        descriptors = np.empty((len(paths), describer.dim), np.float32)
        held = np.array([path in self.held for path in paths])
        descriptors[~held] = describer.from_images(paths[~held].tolist())
        for start in range(0, held.sum(), DESCRIBED_AT_ONCE):
            rows = np.flatnonzero(held)[start : start + DESCRIBED_AT_ONCE]
            descriptors[rows] = describer.from_features(self.hold(paths[rows].tolist()))
        return descriptors

    def fit(self, describer: Describer, mirror: bool | None) -> tuple[Describer, Svm]:
        """Most scenes keep their class in a mirror, but not all: with no `mirror`, cross-validation decides."""
        possible = isinstance(self.features, DenseSift) and describer.model.is_sparse
        choices = [False] if not possible else [False, True] if mirror is None else [mirror]
        describers = [replace(describer, mirror=choice) for choice in choices]
        fits = [(each, self._fit_svm(self.describe(each, self.train.paths), self.train.labels)) for each in describers]
        return max(fits, key=lambda fit: fit[1].validated)

    def _fit_svm(self, descriptors: np.ndarray, labels: np.ndarray) -> Svm:
        return fit_svm(descriptors, labels, self.method == "pyramid", self.seed)

    def curves(
        self, describer: Describer, word_counts: Sequence[int], class_sizes: Sequence[int], repeats: int
    ) -> Iterator[CurvePoint]:
        """Test accuracy over random draws of the training images. Every image's features are held in memory."""
        self.hold([*self.train.paths, *self.test.paths])
        random, sizes = np.random.default_rng(self.seed), np.bincount(self.train.labels)
        class_sizes = sorted({min(size, int(sizes.max())) for size in class_sizes})

        def draws(train: np.ndarray, test: np.ndarray, most: np.ndarray | int) -> Iterator[float]:
            for _ in range(repeats):
                rows = draw_each(self.train.labels, most, random)
                svm = self._fit_svm(train[rows], self.train.labels[rows])
                yield mean_accuracy(self.test.labels, svm.predict(test))
                bar.update()

        def both(describer: Describer) -> tuple[np.ndarray, np.ndarray]:
            return self.describe(describer, self.train.paths), self.describe(describer, self.test.paths)

        with progress("Curves", repeats * (len(word_counts) + len(class_sizes)), "fit") as bar:
            for words in word_counts:
                described = both(replace(describer, model=self.fit_describer(words).model))
                yield CurvePoint("words", words, list(draws(*described, np.ceil(CURVE_SHARE * sizes))))
            described = both(describer)
            for size in class_sizes:
                yield CurvePoint("training images a class", size, list(draws(*described, size)))
