"""Visual words by k-means, flat or as a tree (Nistér and Stewénius, 2006)."""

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
MAX_BRANCHING = 128
SCORES_AT_ONCE = 2**21
PATHS = 4  # branches followed at each level: with one, many descriptors miss their nearest word


def check_words(words: int) -> None:
    if not 1 <= words <= MAX_WORDS:
        raise InputError(f"A vocabulary holds 1 to {MAX_WORDS:,} words, not {words:,}.")


def kmeans(descriptors: Tensor, count: int, seed: int = 0, iterations: int = 20) -> Tensor:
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
    """The `count` nearest centres (N, count), found in parts that stay in the processor's cache."""
    scores = (closeness(part, centres) for part in descriptors.split(max(SCORES_AT_ONCE // len(centres), 1)))
    return torch.cat([part.topk(count).indices for part in scores])


class Vocabulary(nn.Module):
    """Levels of centres, each knowing its parent in the level above. The last level's are the words."""

    def __init__(self, sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.centres: Tensor = nn.Buffer(torch.empty(sum(sizes), dim))
        self.parents: Tensor = nn.Buffer(torch.empty(sum(sizes), dtype=torch.int32))

    @classmethod
    def fit(cls, descriptors: Tensor, words: int, seed: int = 0, flat: bool | None = None) -> "Vocabulary":
        """Exactly `words` words if flat. A tree gives each node words in proportion to its descriptors."""
        check_words(words)
        descriptors = descriptors.float().cpu()
        flat = words <= MAX_FLAT_WORDS if flat is None else flat
        depth = 1 if flat or len(descriptors) < words else math.ceil(math.log(max(words, 2), MAX_BRANCHING))
        nodes = [torch.arange(len(descriptors))]
        levels: list[list[Tensor]] = []
        for level in range(1, depth + 1):
            # Rounding the running total keeps the level's size on target.
            members = np.cumsum([0, *map(len, nodes)])
            shares = np.diff((members / max(members[-1], 1) * words ** (level / depth)).round()).astype(int)
            levels.append([])
            children: list[Tensor] = []
            with progress(f"Vocabulary {level}/{depth}", len(nodes), "node") as bar:
                for rows, share in zip(nodes, shares.tolist(), strict=True):
                    points = descriptors if level == 1 else descriptors[rows]
                    count = share if level == 1 else min(max(share, 1), len(rows))
                    centres = kmeans(points, count, seed, iterations=20 if depth == 1 else 8)
                    if level < depth:
                        used, labels = nearest(points, centres)[:, 0].unique(return_inverse=True)
                        centres = centres[used]
                        children += rows[labels.argsort(stable=True)].split(labels.bincount().tolist())
                    levels[-1].append(centres)
                    bar.update()
            nodes = children
        vocabulary = cls([sum(map(len, level)) for level in levels], descriptors.shape[1])
        vocabulary.centres = torch.cat([centres for level in levels for centres in level])
        parents = [torch.repeat_interleave(torch.tensor(list(map(len, level)))) for level in levels]
        vocabulary.parents = torch.cat(parents).int()
        return vocabulary

    @property
    def words(self) -> Tensor:
        return self.centres[-self.sizes[-1] :]

    def assign(self, descriptors: Tensor, count: int = 1) -> Tensor:
        """The `count` nearest words (N, count) of descriptors (N, D), or -1 where a tree finds fewer."""
        count = min(count, self.sizes[-1])
        if len(self.sizes) == 1:
            return nearest(descriptors, self.words, count)
        return torch.from_numpy(self._tree.search(descriptors.cpu().numpy(), count)[1]).to(descriptors.device)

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
