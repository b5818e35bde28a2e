"""Visual words by k-means, flat or as a tree (Nistér and Stewénius, 2006).

Shapes: N descriptors, D channels, K centres.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netvlad.errors import InputError
from netvlad.work import progress

MAX_WORDS = 1_000_000
MAX_FLAT_WORDS = 1024  # a tree is many times faster beyond this
MAX_BRANCHING = 128  # three levels then hold the most words
FLAT_ITERATIONS, TREE_ITERATIONS = 20, 8  # of k-means, which a tree runs once for each of thousands of nodes
SCORES_AT_ONCE = 2**21  # 8 MB, which stay in the processor's cache
PATHS = 4  # branches followed at each level: with one, many descriptors miss their nearest word


def check_words(words: int) -> None:
    """Raise `InputError` unless a vocabulary can have that many words."""
    if not 1 <= words <= MAX_WORDS:
        raise InputError(f"A vocabulary holds 1 to {MAX_WORDS:,} words, not {words:,}.")


def kmeans(descriptors: Tensor, count: int, seed: int = 0, iterations: int = FLAT_ITERATIONS) -> Tensor:
    """Centres (count, D) of descriptors (N, D)."""
    import faiss

    if len(descriptors) < count:
        raise InputError(
            f"The images have {len(descriptors):,} local features, too few for {count:,} words or clusters. "
            "Give more images, or ask for fewer."
        )
    clustering = faiss.Kmeans(
        descriptors.shape[1],
        count,
        niter=iterations,
        seed=seed,
        min_points_per_centroid=1,
        max_points_per_centroid=1000,
    )
    clustering.train(descriptors.float().cpu().numpy())
    return torch.from_numpy(clustering.centroids)


def closeness(descriptors: Tensor, centres: Tensor) -> Tensor:
    """(..., K): minus the squared distance to each centre, up to a constant for each descriptor."""
    return nn.functional.linear(descriptors, 2 * centres, -centres.square().sum(1))


def nearest(descriptors: Tensor, centres: Tensor, count: int = 1) -> Tensor:
    """The indices (N, count) of the nearest centres (K, D) of descriptors (N, D)."""
    parts = descriptors.split(max(SCORES_AT_ONCE // len(centres), 1))
    return torch.cat([closeness(part, centres).topk(count).indices for part in parts])


def _share_out(centres: float, nodes: Sequence[Tensor]) -> list[int]:
    """How many of a level's centres each node gets, in proportion to its descriptors."""
    running_total = np.cumsum([0, *map(len, nodes)])
    # Rounding the running total, and not each share, keeps the level's size on target.
    boundaries = (running_total / max(running_total[-1], 1) * centres).round()
    return np.diff(boundaries).astype(int).tolist()


def _split_node(rows: Tensor, points: Tensor, centres: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """The centres that are nearest to any of a node's `points` (N, D), and for each of them those points' `rows`."""
    used, labels = nearest(points, centres)[:, 0].unique(return_inverse=True)
    return centres[used], rows[labels.argsort(stable=True)].split(labels.bincount().tolist())


class Vocabulary(nn.Module):
    """Levels of centres, each knowing its parent in the level above. The last level's are the words."""

    def __init__(self, sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.centres: Tensor = nn.Buffer(torch.empty(sum(sizes), dim))
        self.parents: Tensor = nn.Buffer(torch.empty(sum(sizes), dtype=torch.int32))

    @classmethod
    def fit(cls, descriptors: Tensor, words: int, seed: int = 0, flat: bool | None = None) -> "Vocabulary":
        """From descriptors (N, D). A flat vocabulary has exactly `words` words, and a tree about that many."""
        check_words(words)
        descriptors = descriptors.float().cpu()
        if flat is None:
            flat = words <= MAX_FLAT_WORDS
        depth = 1
        if not flat and len(descriptors) >= words:  # with fewer descriptors, one flat k-means says so
            depth = math.ceil(math.log(max(words, 2), MAX_BRANCHING))
        iterations = FLAT_ITERATIONS if depth == 1 else TREE_ITERATIONS

        nodes = [torch.arange(len(descriptors))]  # the rows of each node's descriptors, beginning with the root's
        all_centres, parents, sizes = [], [], []
        for level in range(1, depth + 1):
            shares = _share_out(words ** (level / depth), nodes)
            children: list[Tensor] = []
            sizes.append(0)
            with progress(f"Vocabulary {level}/{depth}", len(nodes), "node") as bar:
                for parent, (rows, share) in enumerate(zip(nodes, shares, strict=True)):
                    if level == 1:
                        points, count = descriptors, share
                    else:
                        points, count = descriptors[rows], min(max(share, 1), len(rows))
                    centres = kmeans(points, count, seed, iterations)
                    if level < depth:
                        centres, rows_by_centre = _split_node(rows, points, centres)
                        children += rows_by_centre
                    all_centres.append(centres)
                    parents += [parent] * len(centres)
                    sizes[-1] += len(centres)
                    bar.update()
            nodes = children
        vocabulary = cls(sizes, descriptors.shape[1])
        vocabulary.centres = torch.cat(all_centres)
        vocabulary.parents = torch.tensor(parents, dtype=torch.int32)
        return vocabulary

    @property
    def words(self) -> Tensor:
        """The last level's centres (K, D)."""
        return self.centres[-self.sizes[-1] :]

    def assign(self, descriptors: Tensor, count: int = 1) -> Tensor:
        """The `count` nearest words (N, count) of descriptors (N, D), or -1 where a tree finds fewer."""
        count = min(count, self.sizes[-1])
        if len(self.sizes) == 1:
            return nearest(descriptors, self.words, count)
        _, words = self._tree.search(descriptors.cpu().numpy(), count)
        return torch.from_numpy(words).to(descriptors.device)

    @cached_property
    def _tree(self) -> Any:
        """Each level is a FAISS inverted index whose coarse quantiser is the level above."""
        import faiss
        from faiss.contrib.ivf_tools import add_preassigned

        centres, parents = (array.cpu().split(self.sizes) for array in (self.centres, self.parents))
        index = faiss.IndexFlatL2(self.centres.shape[1])
        index.add(centres[0].numpy())
        for level in range(1, len(self.sizes)):
            index = faiss.IndexIVFFlat(index, index.d, index.ntotal)
            index.nprobe = PATHS
            add_preassigned(index, centres[level].numpy(), parents[level].long().numpy())
        return index
