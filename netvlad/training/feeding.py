"""From the trunk cache to descriptors and to training batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netvlad.devices import beside, send
from netvlad.features.local import LocalFeatures
from netvlad.images.batches import batch_size, group_by_shape
from netvlad.images.sizing import Size
from netvlad.training import ranks
from netvlad.training.cache import TrunkCache
from netvlad.training.mining import Plan
from netvlad.work import Item, Result, progress


class Batch(NamedTuple):
    groups: list[
        tuple[Tensor, Size]
    ]  # from the cache, one for each image size; the indices count through them in order
    anchors: Tensor
    positives: Tensor
    negatives: Tensor


class Feeder:
    def __init__(self, cache: TrunkCache) -> None:
        self.cache, self.device = cache, cache.device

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

    @torch.no_grad()
    def map(self, function: Callable[[LocalFeatures], Tensor], images: np.ndarray, label: str) -> Tensor:
        """`function` of each image's local features, in order, with the work shared between ranks."""

        def compute(mine: np.ndarray) -> Tensor:
            groups = self._groups(mine, 4 * batch_size(self.cache.sizing, self.device))
            results = None
            with progress(label, len(mine)) as bar:
                batches = self._ahead(lambda group: self._read(mine[group]), groups)
                for group, batch in zip(groups, batches, strict=True):
                    values = function(self.cache.features(*batch))
                    if results is None:
                        results = values.new_empty(len(mine), *values.shape[1:])
                    results[send(torch.tensor(group), self.device)] = values
                    bar.update(len(group))
            assert results is not None
            return results

        return ranks.share(compute, images)
