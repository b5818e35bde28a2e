"""Loading from the trunk cache: training batches, and streams of descriptors for mining and validation."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netvlad import ranks
from netvlad.devices import prefetched, send, send_array
from netvlad.features.local import LocalFeatures
from netvlad.images.batches import fitting_batch, group_by_shape
from netvlad.images.sizing import Size
from netvlad.resources import GB, free_memory
from netvlad.training.batches import Plan
from netvlad.training.cache import TrunkCache
from netvlad.work import progress

CHUNK_IMAGES = 512  # whose descriptors are on the device at once
BATCH_BYTES = 3 * GB  # the most that the activations of one batch may take, with no gradients


class Batch(NamedTuple):
    """A `Plan` with its M images loaded, and its masks on the device."""

    groups: list[tuple[Tensor, Size]]  # this rank's images, from the cache, one group for each size
    images: np.ndarray  # (M,) their numbers, through the groups and then through the ranks that share the batch
    positives: Tensor  # (M, M)
    negatives: Tensor  # (M, M)
    labels: Tensor | None  # (M,)


class Feeder:
    """Reads batches from a cache ahead of their use.

    `image_bytes` is the most memory that one image takes in the backbone's top and the aggregator.
    """

    def __init__(self, cache: TrunkCache, image_bytes: float) -> None:
        self.cache, self.device, self.image_bytes = cache, cache.device, image_bytes

    def _prefetch[Item, Result](self, load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(load, items) if self.cache.on_gpu else prefetched(self.device, load, items)

    def _read(self, rows: np.ndarray) -> tuple[Tensor, Size]:
        return send(self.cache.read(rows.tolist()), self.device), self.cache.size_of(rows[0])

    def _group_by_size(self, rows: np.ndarray, batch_size: int) -> list[list[int]]:
        return group_by_shape(map(self.cache.size_of, rows), batch_size)

    def batches(self, plans: Iterable[tuple[Plan, np.ndarray]]) -> Iterator[Batch]:
        """Load each plan. It comes with the cache's rows (M,) for its images."""
        return self._prefetch(lambda planned: self._load(*planned), plans)

    def _load(self, plan: Plan, rows: np.ndarray) -> Batch:
        images, positives, negatives = plan.images, plan.positives, plan.negatives
        if plan.labels is not None:  # a batch by place has one image size, and the ranks share it
            groups = [self._read(ranks.own_share(rows))]
            labels = send_array(plan.labels, self.device)
        else:
            by_size = self._group_by_size(rows, len(rows))
            groups = [self._read(rows[group]) for group in by_size]
            labels = None
            order = np.concatenate(by_size)
            pairs = np.ix_(order, order)
            images, positives, negatives = images[order], positives[pairs], negatives[pairs]
        return Batch(groups, images, send_array(positives, self.device), send_array(negatives, self.device), labels)

    def stream(self, function: Callable[[LocalFeatures], Tensor], images: np.ndarray, label: str) -> Iterator[Tensor]:
        """Apply `function` to the local features of `images` (n,), with no gradients.

        The results come in order, in chunks of up to `CHUNK_IMAGES` rows. The ranks share the work of each chunk.
        """
        chunks = np.split(images, range(CHUNK_IMAGES, len(images), CHUNK_IMAGES))
        shares = [ranks.own_share(chunk) for chunk in chunks]
        batch_size = self._batch_size()
        groupings = [self._group_by_size(share, batch_size) for share in shares]
        batch_rows = []
        for share, groups in zip(shares, groupings, strict=True):
            batch_rows += [share[group] for group in groups]
        batches = self._prefetch(self._read, batch_rows)
        with progress(label, len(images)) as bar:
            for chunk, groups in zip(chunks, groupings, strict=True):
                with torch.no_grad():
                    values = torch.cat([function(self.cache.features(*next(batches))) for _ in groups])
                original_order = np.argsort(np.concatenate(groups))
                values = values[send_array(original_order, self.device)]
                if self.device.type == "cuda" and not self.cache.on_gpu:
                    torch.cuda.synchronize(self.device)  # or uploads for a slow GPU pile up in pinned memory
                ranks.stop_together()
                yield ranks.gather(values, len(chunk))
                bar.update(len(chunk))

    def _batch_size(self) -> int:
        """The top alone has room for more images at once than a whole network."""
        room = min(free_memory(self.device) // 2, BATCH_BYTES) if self.device.type == "cuda" else BATCH_BYTES
        return fitting_batch(4 * self.cache.trunk_batch, self.image_bytes, room)
