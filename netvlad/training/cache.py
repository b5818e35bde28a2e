"""The frozen trunk's output for every image, computed once and kept in 16 bits."""

import logging
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netvlad.features.backbone import Backbone
from netvlad.features.local import LocalFeatures, cell_centres
from netvlad.images.batches import batch_size, map_batches
from netvlad.images.decode import decode
from netvlad.images.sizing import Size, Sizing
from netvlad.resources import CPU, GB, Needs, free_disk, free_memory
from netvlad.scratch import ScratchFile
from netvlad.training import ranks
from netvlad.training.settings import CacheSettings
from netvlad.work import in_threads

log = logging.getLogger(__name__)

USABLE = 0.9  # of the memory and disk that are free


class TrunkCache:
    """One flat buffer with offsets: on the device, in memory or in a file, whichever is first to fit.

    Where none does, images are decoded and sent through the trunk each time they are read.
    """

    def __init__(
        self, backbone: Backbone, sizing: Sizing, paths: Sequence[str], sizes: Sequence[Size], device: torch.device
    ) -> None:
        self.backbone, self.sizing, self.paths, self.device = backbone, sizing, paths, device
        self.sizes = [sizing(size) for size in sizes]
        self.shapes: dict[Size, torch.Size] = {}
        for width, height in set(self.sizes):
            probe = self._trunk(torch.zeros(1, height, width, 3, dtype=torch.uint8, device=device))
            self.shapes[width, height], self.dtype = probe.shape[1:], probe.dtype
        stride = backbone.stride
        self.positions = {(w, h): cell_centres(h // stride, w // stride, device) for w, h in self.shapes}
        self.offsets: list[int] = np.cumsum([0, *(self.shapes[size].numel() for size in self.sizes)]).tolist()
        self.bytes = self.offsets[-1] * self.dtype.itemsize
        self.trunk_batch = batch_size(sizing, device)
        self.buffer: Tensor | None = None
        self.file: ScratchFile | None = None

    def _trunk(self, pixels: Tensor) -> Tensor:
        hidden = self.backbone.trunk(pixels)
        half = torch.bfloat16 if self.backbone.compute_dtype == torch.bfloat16 else torch.float16
        return hidden.to(half) if hidden.is_floating_point() else hidden

    def fill(self, settings: CacheSettings, folder: Path, reserved: Needs, local_rank: int = 0, nodes: int = 1) -> None:
        """Take the room that `settings` allow, once the rest of the run has what is `reserved` for it.

        The ranks of a node fill one file in `folder` between them, since mining reaches every image.
        """
        if not settings.enabled:
            return
        free = free_memory(self.device) if self.device.type == "cuda" else 0
        on_device = self.bytes <= min(settings.device_share * free, USABLE * free - reserved.compute)
        memory = min(settings.memory_gb * GB, USABLE * free_memory(CPU) - reserved.main_memory(self.device))
        disk = min(settings.disk_gb * GB, USABLE * free_disk(folder) - reserved.disk)
        if ranks.world() == 1 and (on_device or self.bytes <= memory):
            self.buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device if on_device else CPU)
            log.info("Trunk cache: %.3g GB in %s memory", self.bytes / GB, "GPU" if on_device else "main")
        elif not ranks.largest(int(self.bytes > disk)):  # all must choose alike
            self.file = _shared_file(folder, ranks.rank() - local_rank)
            log.info("Trunk cache: %.3g GB on disk in %s", self.bytes / GB, folder)
        else:
            log.warning(
                "The trunk cache needs %.1f GB, over its budget of %.1f GB on disk. Training will be slower.",
                *(max(size, 0) / GB for size in (self.bytes, disk)),
            )
            return
        self._compute(local_rank, ranks.world() // nodes)
        if self.file and on_device:
            buffer = torch.empty(self.offsets[-1], dtype=self.dtype, device=self.device)
            for row in range(len(self.paths)):
                buffer[self.offsets[row] : self.offsets[row + 1]] = self.read([row]).flatten()
            self.buffer = buffer

    def _compute(self, share: int, shares: int) -> None:
        """Shares are equally long, so that the ranks keep step. The last ones overlap a little."""
        each = -(-len(self.paths) // shares)
        row = min(share * each, len(self.paths) - each)
        for window in map_batches(self._trunk, self.paths[row : row + each], self.sizing, self.device, label="Caching"):
            values, start = torch.cat([hidden.flatten() for hidden in window]), self.offsets[row]
            if self.buffer is not None:
                self.buffer[start : start + len(values)] = values
            elif self.file:
                self.file.write(start * self.dtype.itemsize, values.cpu().view(torch.uint8).numpy())
            row += len(window)
            ranks.stop_together()

    def read(self, rows: Sequence[int]) -> Tensor:
        """A batch of images of one size, for `features` once it is on the device. Safe to call from a thread."""
        shape = self.shapes[self.sizes[rows[0]]]
        if self.buffer is not None:
            return torch.stack([self.buffer[self.offsets[row] : self.offsets[row + 1]].view(shape) for row in rows])
        if self.file is None:
            decoded = in_threads(lambda row: decode(self.paths[row], self.sizing), rows)
            return torch.from_numpy(np.stack(list(decoded)))
        batch = torch.empty(len(rows), *shape, dtype=self.dtype, pin_memory=self.device.type == "cuda")
        for row, target in zip(rows, batch.view(torch.uint8).numpy(), strict=True):
            self.file.read_into(target, self.offsets[row] * self.dtype.itemsize)
        return batch

    def features(self, batch: Tensor, size: Size) -> LocalFeatures:
        """What the backbone's top makes of a batch."""
        if self.buffer is None and self.file is None:  # the trunk takes far more memory an image than the top
            batch = torch.cat([self._trunk(pixels) for pixels in batch.split(self.trunk_batch)])
        return LocalFeatures(self.backbone.top(batch), self.positions[size])

    @property
    def on_gpu(self) -> bool:
        return self.buffer is not None and self.buffer.is_cuda

    def close(self) -> None:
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
