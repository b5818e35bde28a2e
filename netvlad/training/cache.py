"""The frozen trunk's output for every image, computed once and kept in 16 bits."""

import logging
import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netvlad.features.backbone import Backbone
from netvlad.features.local import LocalFeatures, cell_centres
from netvlad.images.batches import map_batches
from netvlad.images.decode import decode
from netvlad.images.sizing import Size, Sizing
from netvlad.training import ranks
from netvlad.training.settings import CacheSettings
from netvlad.work import in_threads

log = logging.getLogger(__name__)

GB = 10**9


class TrunkCache:
    """One flat buffer with offsets: on the device, in memory or in a file, whichever is first to fit.

    Where none does, images are decoded and sent through the trunk each time they are read.
    """

    def __init__(
        self, backbone: Backbone, sizing: Sizing, paths: Sequence[str], sizes: Sequence[Size], device: torch.device
    ) -> None:
        self.backbone, self.sizing, self.paths, self.device = backbone, sizing, paths, device
        self.sizes = [sizing(size) for size in sizes]
        probes = {
            size: self._trunk(torch.zeros(1, size[1], size[0], 3, dtype=torch.uint8, device=device))
            for size in set(self.sizes)
        }
        self.shapes = {size: probe.shape[1:] for size, probe in probes.items()}
        self.positions = {(w, h): cell_centres(h // backbone.stride, w // backbone.stride, device) for w, h in probes}
        self.dtype = probes[self.sizes[0]].dtype
        self.offsets: list[int] = np.cumsum([0, *(self.shapes[size].numel() for size in self.sizes)]).tolist()
        self.bytes = self.offsets[-1] * self.dtype.itemsize
        self.buffer: Tensor | None = None
        self.file: Path | None = None

    def _trunk(self, pixels: Tensor) -> Tensor:
        hidden = self.backbone.trunk(pixels)
        half = torch.bfloat16 if self.backbone.compute_dtype == torch.bfloat16 else torch.float16
        return hidden.to(half) if hidden.is_floating_point() else hidden

    def fill(self, settings: CacheSettings, file: Path, local_rank: int = 0, local_ranks: int = 1) -> None:
        """The ranks of a node fill one file between them, since mining reaches every image."""
        if not settings.enabled:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        if local_rank == 0:
            file.unlink(missing_ok=True)  # left by a run that was killed
        ranks.wait_for_all()
        free = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0
        on_device = self.bytes <= settings.device_share * free
        on_disk = self.bytes <= min(settings.disk_gb * GB, 0.9 * shutil.disk_usage(file.parent).free)
        if ranks.world() > 1:  # all must choose alike
            on_disk = bool(ranks.average(torch.tensor(float(on_disk), device=self.device)) == 1)
        if ranks.world() == 1 and (on_device or self.bytes <= settings.memory_gb * GB):
            self.buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device if on_device else "cpu")
            log.info("Trunk cache: %.3g GB in %s memory", self.bytes / GB, "GPU" if on_device else "main")
        elif on_disk:
            self.file = file
            file.touch()
            log.info("Trunk cache: %.3g GB in %s", self.bytes / GB, file)
        else:
            log.warning("The trunk cache needs %.1f GB, over its budget. Training will be slower.", self.bytes / GB)
            return
        rows = range(local_rank, len(self.paths), local_ranks)
        windows = map_batches(self._trunk, [self.paths[row] for row in rows], self.sizing, self.device, label="Caching")
        for row, hidden in zip(rows, chain.from_iterable(windows), strict=True):
            self._write(row, hidden.flatten())
        ranks.wait_for_all()
        if self.file and on_device:
            buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device)
            for row in range(len(self.paths)):
                buffer[self.offsets[row] : self.offsets[row + 1]] = self.read([row]).flatten()
            self.buffer = buffer

    def _write(self, row: int, values: Tensor) -> None:
        if self.buffer is not None:
            self.buffer[self.offsets[row] : self.offsets[row + 1]] = values
        elif self.file:
            # Plain reads and writes leave the pages to the system's cache; a memory map would count them as ours.
            with self.file.open("r+b") as file:
                file.seek(self.offsets[row] * self.dtype.itemsize)
                file.write(values.cpu().view(torch.uint8).numpy().data)

    def read(self, rows: Sequence[int]) -> Tensor:
        """A batch of images of one size, for `features` once it is on the device. Safe to call from a thread."""
        shape = self.shapes[self.sizes[rows[0]]]
        if self.buffer is not None:
            return torch.stack([self.buffer[self.offsets[row] : self.offsets[row + 1]].view(shape) for row in rows])
        if self.file is None:
            decoded = in_threads(lambda row: decode(self.paths[row], self.sizing), rows)
            return torch.from_numpy(np.stack(list(decoded)))
        batch = torch.empty(len(rows), *shape, dtype=self.dtype)
        with self.file.open("rb") as file:
            for row, target in zip(rows, batch.view(torch.uint8).numpy(), strict=True):
                file.seek(self.offsets[row] * self.dtype.itemsize)
                file.readinto(target)
        return batch

    def features(self, batch: Tensor, size: Size) -> LocalFeatures:
        """What the backbone's top makes of a batch."""
        hidden = self._trunk(batch) if self.buffer is None and self.file is None else batch
        return LocalFeatures(self.backbone.top(hidden), self.positions[size])

    @property
    def on_gpu(self) -> bool:
        return self.buffer is not None and self.buffer.is_cuda

    def close(self) -> None:
        self.buffer = None
        if self.file:
            self.file.unlink(missing_ok=True)
