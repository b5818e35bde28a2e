"""From the trunk cache to descriptors and to training batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netvlad.devices import beside, send
from netvlad.features.local import LocalFeatures
from netvlad.images.batches import fitting_batch, group_by_shape
from netvlad.images.sizing import Size
from netvlad.resources import GB, free_memory
from netvlad.training import ranks
from netvlad.training.cache import TrunkCache
from netvlad.training.mining import Plan
from netvlad.work import Item, Result, progress

CHUNK_IMAGES = 512  # whose descriptors are on the device at once
BATCH_BYTES = 3 * GB


class Batch(NamedTuple):
    groups: list[tuple[Tensor, Size]]  # from the cache, one for each image size; the indices count through them
    anchors: Tensor
    positives: Tensor
    negatives: Tensor


class Feeder:
    """`image_bytes` is the most memory that one image takes in the backbone's top and the layer."""

    def __init__(self, cache: TrunkCache, image_bytes: float) -> None:
        self.cache, self.device, self.image_bytes = cache, cache.device, image_bytes

    def _ahead(self, load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(load, items) if self.cache.on_gpu else beside(self.device, load, items)

    def _read(self, images: np.ndarray) -> tuple[Tensor, Size]:
        return send(self.cache.read(images.tolist()), self.device), self.cache.sizes[images[0]]

    def _groups(self, images: np.ndarray, most: int) -> list[list[int]]:
        return group_by_shape((self.cache.sizes[image] for image in images), most)

    def batches(self, plans: Iterable[Plan]) -> Iterator[Batch]:
        def load(plan: Plan) -> Batch:
            groups = self._groups(plan.images, len(plan.images))
            order = np.concatenate(groups)
            place = np.argsort(order)
            roles = place[plan.anchors], place[plan.positives], plan.negatives[:, order]
            on_device = (send(torch.from_numpy(role), self.device) for role in roles)
            return Batch([self._read(plan.images[group]) for group in groups], *on_device)

        return self._ahead(load, plans)

    def stream(self, function: Callable[[LocalFeatures], Tensor], images: np.ndarray, label: str) -> Iterator[Tensor]:
        """`function` of each image's local features, in order, in chunks. The ranks share the work of each chunk."""
        chunks = np.split(images, range(CHUNK_IMAGES, len(images), CHUNK_IMAGES))
        shares, most = [ranks.own_share(chunk) for chunk in chunks], self._batch_size()
        groupings = [self._groups(share, most) for share in shares]
        wanted = (share[group] for share, groups in zip(shares, groupings, strict=True) for group in groups)
        batches = self._ahead(self._read, wanted)
        with progress(label, len(images)) as bar:
            for chunk, groups in zip(chunks, groupings, strict=True):
                with torch.no_grad():
                    values = torch.cat([function(self.cache.features(*next(batches))) for _ in groups])
                values = values[send(torch.from_numpy(np.argsort(np.concatenate(groups))), self.device)]
                if self.device.type == "cuda" and not self.cache.on_gpu:
                    torch.cuda.synchronize(self.device)  # or uploads for a slow GPU pile up in pinned memory
                ranks.stop_together()
                yield ranks.gather(values, len(chunk))
                bar.update(len(chunk))

    def _batch_size(self) -> int:
        """The top alone has room for more images at once than a whole network."""
        room = min(free_memory(self.device) // 2, BATCH_BYTES) if self.device.type == "cuda" else BATCH_BYTES
        return fitting_batch(4 * self.cache.trunk_batch, self.image_bytes, room)
