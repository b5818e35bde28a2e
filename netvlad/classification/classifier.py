"""A model's descriptors and an SVM, as one file that labels images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from netvlad.aggregation import BagOfWords
from netvlad.classification.svm import Svm
from netvlad.features.dense_sift import mirrored
from netvlad.features.local import ImageFeatures
from netvlad.files import Arrays, PathLike, write_arrays
from netvlad.images.decode import Source
from netvlad.model import Images, Model, as_list, unpack

FORMAT_VERSION = 2  # as its model's
SVM_ARRAYS = ("weights", "biases", "support")
LABELLED_AT_ONCE = 1024


def pyramid(words: torch.Tensor, positions: torch.Tensor, vocabulary: int, levels: int) -> torch.Tensor:
    """Word counts in grids of 1 to 2^levels cells a side, divided by the number of features.

    The levels are weighted as in Lazebnik, Schmid and Ponce (2006), so the whole sums to 1.
    """
    parts = []
    for level in range(levels + 1):
        side = 2**level
        column, row = (positions * side).long().clamp(0, side - 1).T
        counts = torch.bincount((row * side + column) * vocabulary + words, minlength=side * side * vocabulary)
        parts.append(counts / 2 ** (levels - max(level, 1) + 1))
    return torch.cat(parts) / max(len(words), 1)


@dataclass
class Describer:
    """One dense row an image: the model's own descriptor, or for bags of words a pyramid of histograms."""

    model: Model
    levels: int = 0
    power: float = 1  # of a histogram's values
    mirror: bool = False  # count the words of the mirror image too; for dense SIFT

    @property
    def dim(self) -> int:
        return self.model.dim * (sum(4**level for level in range(self.levels + 1)) if self.model.is_sparse else 1)

    @torch.no_grad()
    def from_features(self, images: Sequence[ImageFeatures]) -> np.ndarray:
        if not isinstance(self.model.aggregation, BagOfWords):
            return np.asarray(self.model.finish([self.model.aggregate_one(image) for image in images]))
        rows = []
        for image in images:
            views = [image, mirrored(image)] if self.mirror else [image]
            descriptors, positions = (torch.cat(parts).to(self.model.device) for parts in zip(*views, strict=True))
            features, words = self.model.aggregation.quantise(descriptors)[1:]
            rows.append(pyramid(words, positions[features], self.model.dim, self.levels) ** self.power)
        return torch.stack(rows).cpu().numpy()

    def from_images(self, images: Sequence[Source]) -> np.ndarray:
        windows = self.model.map_features(lambda features: features.split(), images)
        return np.concatenate([np.zeros((0, self.dim), np.float32), *map(self.from_features, windows)])


@dataclass
class Classifier:
    describer: Describer
    svm: Svm
    classes: list[str]

    def predict(self, images: Images) -> list[str]:
        """The class of each path or PIL image."""
        images = as_list(images)
        parts = (images[start : start + LABELLED_AT_ONCE] for start in range(0, len(images), LABELLED_AT_ONCE))
        return [self.classes[label] for part in parts for label in self.svm.predict(self.describer.from_images(part))]

    def save(self, path: PathLike) -> None:
        model, arrays = self.describer.model.pack()
        describer = {name: getattr(self.describer, name) for name in ("levels", "power", "mirror")}
        header = {"model": model, "describer": describer, "form": self.svm.form, "classes": self.classes}
        arrays |= {f"svm.{name}": getattr(self.svm, name) for name in SVM_ARRAYS}
        write_arrays(path, "classifier", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> "Classifier":
        file = Arrays(path, "classifier", FORMAT_VERSION)
        header = file.header
        model = unpack(header["model"], file).place(device)
        weights, biases, support = (file[f"svm.{name}"] for name in SVM_ARRAYS)
        svm = Svm(header["form"], weights, biases, support)
        return cls(Describer(model, **header["describer"]), svm, header["classes"])
