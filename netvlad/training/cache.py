"""The frozen trunk's output for every image, computed once and kept in 16 bits."""

import logging
import math
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netvlad import ranks
from netvlad.features.backbone import Backbone
from netvlad.features.local import LocalFeatures, cell_centres
from netvlad.images.batches import batch_size, map_batches
from netvlad.images.decode import decode
from netvlad.images.sizing import Size, Sizing
from netvlad.resources import CPU, GB, Needs, free_disk, free_memory
from netvlad.scratch import ScratchFile
from netvlad.training.settings import CacheSettings
from netvlad.work import in_threads

log = logging.getLogger(__name__)

USABLE = 0.9  # of the memory and disk that are free; the rest is a margin, since the other needs are estimates


class TrunkCache:
    """The output of the backbone's frozen layers for each of `paths`, so that a step runs only the trained layers.

    It is one flat buffer with an offset for each row, kept on the device, in memory or in a file, whichever is first to
    fit. Where none does, images are decoded and sent through the trunk each time they are read. So are the rows before
    `first_cached`, which are read too seldom to cache. `sizes` are those of the image files.
    """

    label = "Trunk cache"

    def __init__(
        self,
        backbone: Backbone,
        sizing: Sizing,
        paths: Sequence[str],
        sizes: Sequence[Size],
        device: torch.device,
        first_cached: int = 0,
    ) -> None:
        self.backbone, self.sizing, self.paths, self.device = backbone, sizing, paths, device
        resized = {size: sizing(size) for size in set(sizes)}
        self.sizes = [resized[size] for size in sizes]
        self.rows = range(first_cached, len(sizes))  # those to cache
        self.shapes: dict[Size, torch.Size] = {}  # of the trunk's output, by image size
        self.positions: dict[Size, Tensor] = {}
        for width, height in set(resized.values()):
            probe = self._trunk(torch.zeros(1, height, width, 3, dtype=torch.uint8, device=device))
            self.shapes[width, height], self.dtype = probe.shape[1:], probe.dtype
            self.positions[width, height] = cell_centres(height // backbone.stride, width // backbone.stride, device)
        lengths = {size: shape.numel() for size, shape in self.shapes.items()}
        row_lengths = [0] * first_cached + [lengths[size] for size in self.sizes[first_cached:]]
        self.offsets = np.cumsum([0, *row_lengths])
        self.bytes = int(self.offsets[-1]) * self.dtype.itemsize
        self.trunk_batch = batch_size(sizing, device)
        self.buffer: Tensor | None = None
        self.file: ScratchFile | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether the rows are read often enough to repay caching them."""
        return True

    @property
    def is_filled(self) -> bool:
        """Whether `fill` found room. If not, `read` decodes the images."""
        return self.buffer is not None or self.file is not None

    def size_of(self, row: int) -> Size:
        """The width and height to which a row's image is resized."""
        return self.sizes[row]

    def _trunk(self, pixels: Tensor) -> Tensor:
        hidden = self.backbone.trunk(pixels)
        # The presets stay within float16's range, where another network's residual stream may not.
        needs_range = self.backbone.network or self.backbone.compute_dtype == torch.bfloat16
        half = torch.bfloat16 if needs_range else torch.float16
        return hidden.to(half) if hidden.is_floating_point() else hidden

    def fill(self, settings: CacheSettings, folder: Path, reserved: Needs, local_rank: int = 0, nodes: int = 1) -> None:
        """Compute the cache, if it fits within `settings` beside what is `reserved` for the rest of the run.

        The ranks of a node fill one file in `folder` between them, since mining reaches every image.
        """
        if not (settings.enabled and self.is_wanted):
            return
        free = free_memory(self.device) if self.device.type == "cuda" else 0
        on_device = self.bytes <= min(settings.device_share * free, USABLE * free - reserved.compute)
        memory = min(settings.memory_gb * GB, USABLE * free_memory(CPU) - reserved.main_memory(self.device))
        disk = min(settings.disk_gb * GB, USABLE * free_disk(folder) - reserved.disk)
        if ranks.world() == 1 and (on_device or self.bytes <= memory):
            self.buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device if on_device else CPU)
            log.info("%s: %.3g GB in %s memory", self.label, self.bytes / GB, "GPU" if on_device else "main")
        elif not ranks.any_of(self.bytes > disk):  # all ranks must choose alike
            self.file = _shared_file(folder, ranks.rank() - local_rank)
            log.info("%s: %.3g GB on disk in %s", self.label, self.bytes / GB, folder)
        else:
            log.warning(
                "%s: it needs %.1f GB, over its budget of %.1f GB on disk. Training will be slower.",
                self.label,
                self.bytes / GB,
                max(disk, 0) / GB,
            )
            return
        self._compute(local_rank, ranks.world() // nodes)
        if self.file and on_device:  # each rank has computed a part, and takes a copy of the whole
            buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device)
            for row in self.rows:
                buffer[self.offsets[row] : self.offsets[row + 1]] = self.read([row]).flatten()
            self.buffer = buffer

    def remaining_budget(self, budget: CacheSettings) -> CacheSettings:
        """What this cache leaves of `budget` for a second one."""
        if not self.is_filled or self.on_gpu:
            return budget
        name = "disk_gb" if self.file else "memory_gb"
        return budget.model_copy(update={name: getattr(budget, name) - self.bytes / GB})

    def _compute(self, local_rank: int, local_ranks: int) -> None:
        """Fill this rank's rows. All take as many, so that they keep step, and the last parts overlap a little."""
        per_rank = math.ceil(len(self.rows) / local_ranks)
        first = min(local_rank * per_rank, len(self.rows) - per_rank)
        rows = self.rows[first : first + per_rank]
        start = int(self.offsets[rows.start])
        for window in self._trunk_outputs(rows):
            values = torch.cat([hidden.flatten() for hidden in window])
            if self.buffer is not None:
                self.buffer[start : start + len(values)] = values
            elif self.file:
                self.file.write(start * self.dtype.itemsize, values.cpu().view(torch.uint8).numpy())
            start += len(values)
            ranks.stop_together()

    def _trunk_outputs(self, rows: range) -> Iterator[Sequence[Tensor]]:
        """The trunk's output for these rows, in order."""
        return map_batches(self._trunk, self.paths[rows.start : rows.stop], self.sizing, self.device, label="Caching")

    def _pixels(self, rows: Sequence[int]) -> Tensor:
        images = in_threads(lambda row: decode(self.paths[row], self.sizing), rows)
        return torch.from_numpy(np.stack(list(images)))

    def read(self, rows: Sequence[int]) -> Tensor:
        """A batch of rows of one image size: the trunk's output, or uint8 pixels (B, H, W, 3) if they are not cached.

        Give it to `features` once it is on the device. Threads may read at the same time.
        """
        if not self.is_filled or rows[0] not in self.rows:
            return self._pixels(rows)
        shape = self.shapes[self.size_of(rows[0])]
        starts = self.offsets[list(rows)].tolist()
        if self.buffer is not None:
            return torch.stack([self.buffer[start : start + shape.numel()].view(shape) for start in starts])
        assert self.file is not None
        batch = torch.empty(len(rows), *shape, dtype=self.dtype, pin_memory=self.device.type == "cuda")
        for start, target in zip(starts, batch.view(torch.uint8).numpy(), strict=True):
            self.file.read_into(target, start * self.dtype.itemsize)
        return batch

    def features(self, batch: Tensor, size: Size) -> LocalFeatures:
        """The local features (B, N, D) of a batch from `read`, with gradients for the trained layers."""
        if batch.dtype == torch.uint8:  # pixels, which take the trunk far more memory an image than the top
            batch = torch.cat([self._trunk(pixels) for pixels in batch.split(self.trunk_batch)])
        return LocalFeatures(self.backbone.top(batch), self.positions[size])

    @property
    def on_gpu(self) -> bool:
        """Whether the cache is in GPU memory, where reading needs no thread and no upload."""
        return self.buffer is not None and self.buffer.is_cuda

    def close(self) -> None:
        """Free the memory and the disk."""
        self.buffer = None
        if self.file:
            self.file.close()


def _shared_file(folder: Path, first_of_node: int) -> ScratchFile:
    """One file for all ranks of a node. It has a name only until they have opened it."""
    name = f".trunk-cache-{ranks.largest(secrets.randbits(62)):x}-{first_of_node}"
    try:
        file = ScratchFile(folder, name)
        ranks.wait_for_all()
    finally:
        (folder / name).unlink(missing_ok=True)
    return file
