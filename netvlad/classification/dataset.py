"""Folders with one subfolder a class."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netvlad.errors import InputError, listing
from netvlad.images.find import HIDDEN, absolute, images_in
from netvlad.places.check import duplicates

log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """A set of n images with their classes."""

    paths: np.ndarray  # (n,)
    labels: np.ndarray  # (n,) indices into the classes

    def take(self, rows: np.ndarray) -> "Labelled":
        """The images at these indices, or under this mask."""
        return Labelled(self.paths[rows], self.labels[rows])


def _read_classes(folder: Path) -> dict[str, list[str]]:
    """Each class's images, by its name."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Check the path.")
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith(HIDDEN)]
    classes = {path.name: images_in(path) for path in entries if path.is_dir()}
    if not classes:
        raise InputError(f"{folder} has no subfolders. Put each class's images in a subfolder of its own.")
    if empty := [folder / name for name, paths in classes.items() if not paths]:
        raise InputError(f"These classes have no images. Add some, or remove the folders:{listing(empty)}")
    used = {path for paths in classes.values() for path in paths}
    files = [*entries, *(path for name in classes for path in sorted((folder / name).glob("[!.]*")))]
    if stray := [path for path in files if not path.is_dir() and absolute(path) not in used]:
        log.warning("Ignored %d stray files, which are not images or are in no class:%s", len(stray), listing(stray))
    return classes


def _labelled(folders: dict[str, list[str]], classes: list[str]) -> Labelled:
    paths = [path for paths in folders.values() for path in paths]
    labels = np.repeat([classes.index(name) for name in folders], [len(paths) for paths in folders.values()])
    return Labelled(np.array(paths, object), labels)


def read_sets(train: Path, test: Path | None, holdout: float, seed: int) -> tuple[list[str], Labelled, Labelled]:
    """The classes, and the training and test images. With no `test`, a share of each class is held out."""
    folders = _read_classes(train)
    classes = list(folders)
    if len(classes) < 2:
        raise InputError(f"{train} has one class only, {classes[0]}. A classifier needs at least two.")
    training = _labelled(folders, classes)
    if test is None:
        return classes, *_hold_out(_without_copies(training), classes, holdout, seed)
    test_folders = _read_classes(test)
    if unknown := [name for name in test_folders if name not in folders]:
        raise InputError(f"{test} has classes that {train} lacks. Add them there, or remove them:{listing(unknown)}")
    testing = _labelled(test_folders, classes)
    _refuse_shared_images(training, testing)
    return classes, training, testing


def _without_copies(images: Labelled) -> Labelled:
    """Copies of one image could land on both sides of a split."""
    copies = [row for rows in duplicates(images.paths.tolist()) for row in rows[1:]]
    if copies:
        log.warning("Left out %d copies of other images:%s", len(copies), listing(images.paths[copies].tolist()))
    return images.take(np.delete(np.arange(len(images.paths)), copies))


def _hold_out(images: Labelled, classes: list[str], share: float, seed: int) -> tuple[Labelled, Labelled]:
    """The training and the test images. Each side has at least one of each class."""
    sizes = np.bincount(images.labels, minlength=len(classes))
    if sizes.min() < 2:
        raise InputError(f"The class {classes[sizes.argmin()]} has too few images to hold one out. Give test=DIR.")
    test_sizes = (sizes * share).round().clip(1, sizes - 1)
    test_rows = draw_by_class(images.labels, test_sizes, np.random.default_rng(seed))
    return images.take(np.delete(np.arange(len(images.paths)), test_rows)), images.take(test_rows)


def _refuse_shared_images(training: Labelled, testing: Labelled) -> None:
    paths, first_test = [*training.paths, *testing.paths], len(training.paths)
    shared = [f"{paths[rows[0]]} = {paths[rows[-1]]}" for rows in duplicates(paths) if rows[0] < first_test <= rows[-1]]
    if shared:
        raise InputError(
            f"{len(shared)} images are in both the training and the test set. Keep each in one:{listing(shared)}"
        )


def draw_by_class(labels: np.ndarray, most: np.ndarray | int, random: np.random.Generator) -> np.ndarray:
    """The sorted rows of up to `most` random images of each class. `most` is one number, or one a class."""
    limits = np.broadcast_to(most, labels.max() + 1).astype(int)
    drawn = [random.permutation(np.flatnonzero(labels == label))[:limit] for label, limit in enumerate(limits)]
    return np.sort(np.concatenate(drawn))
