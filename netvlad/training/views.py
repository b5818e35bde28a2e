"""Augmented views of the training images, all of one size: cached at the trunk, or made anew for each step."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from netvlad import outputs, ranks
from netvlad.devices import prefetched, send_array
from netvlad.images.decode import UnreadableImage, decode
from netvlad.images.survey import DamagedImages, decoded_size, sound_images
from netvlad.training.augmentation import draw_view, render
from netvlad.training.cache import TrunkCache
from netvlad.training.job import Job
from netvlad.work import in_threads, progress

log = logging.getLogger(__name__)

FRESH_VIEWS = 2**20  # of each image, which is as good as no limit
WORTH_CACHING = 1.2  # uses of each cached view; below that, caching saves too little to wait for


class ViewCache(TrunkCache):
    """A trunk cache of augmented views. Row `view * n + image` is one view of one of the n training images.

    A view follows from the seed and its row alone. `uses_per_image` says how often the run will take each image, and so
    whether caching pays. If it does not, or there is no room, each step draws new views.
    """

    label = "Cache of views"

    def __init__(self, job: Job, device: torch.device, uses_per_image: float) -> None:
        self.job, self.augment = job, job.settings.augment
        self.images = job.step_paths
        self.views = self.augment.views if self.augment.enabled else 1
        if uses_per_image < WORTH_CACHING * self.views:
            self.views = 0
        self.size = job.view_size
        self.substitutes: dict[int, int] = {}  # for damaged images
        self.lock = threading.Lock()
        sizing = replace(job.model.sizing, pixels=self.size[0] * self.size[1], stretch=self.size)
        rows = max(self.views * len(self.images), 1)
        super().__init__(job.backbone, sizing, paths=[], sizes=[self.size] * rows, device=device)

    @property
    def is_wanted(self) -> bool:
        """Whether the views are used often enough to repay caching them."""
        return self.views > 0

    def size_of(self, row: int) -> tuple[int, int]:
        """All views have the same width and height."""
        return self.size

    def draw_rows(self, images: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The rows (M,) of one random view of each of `images` (M,)."""
        views = self.views if self.is_filled else FRESH_VIEWS
        return random.integers(views, size=len(images)) * len(self.images) + images

    def _trunk_outputs(self, rows: range) -> Iterator[Sequence[Tensor]]:
        step = 4 * self.trunk_batch
        parts = (rows[start : start + step] for start in range(0, len(rows), step))
        with progress("Caching views", len(rows)) as bar:
            for pixels in prefetched(self.device, self._pixels, parts):
                yield [self._trunk(batch) for batch in pixels.split(self.trunk_batch)]
                bar.update(len(pixels))

    def _pixels(self, rows: Sequence[int]) -> Tensor:
        """Those views (B, H, W, 3), on the device."""
        decoded = list(in_threads(lambda row: self._decode(row % len(self.images)), rows))
        pixels = send_array(np.stack(decoded), self.device)
        if not self.augment.enabled:
            return pixels
        views = [draw_view(self.augment, np.random.default_rng([self.job.settings.seed, row])) for row in rows]
        fields = [send_array(np.array(field, np.float32), self.device) for field in zip(*views, strict=True)]
        rendered = []
        for start in range(0, len(rows), self.trunk_batch):
            batch = slice(start, start + self.trunk_batch)
            rendered.append(render(pixels[batch], *(field[batch] for field in fields)))
        return torch.cat(rendered)

    def _decode(self, image: int) -> np.ndarray:
        """Checking millions of images would hold up the start, so a damaged one shows here."""
        try:
            return decode(self.images[self.substitutes.get(image, image)], self.sizing)
        except UnreadableImage as error:
            by_place, settings = self.job.by_place, self.job.settings
            if by_place is None or not settings.skip_damaged:
                raise DamagedImages([str(error)]) from error
        with self.lock:  # another image of its place stands in for it
            others = np.flatnonzero(by_place.places == by_place.places[image])
            record = self.job.folder / outputs.SKIPPED if ranks.rank() == 0 else None
            sound = sound_images(decoded_size, by_place.paths[others].tolist(), True, record)
            self.substitutes[image] = int(others[next(iter(sound))])
        return decode(self.images[self.substitutes[image]], self.sizing)
