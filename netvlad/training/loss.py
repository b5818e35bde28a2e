"""Ranking losses on squared distances between unit descriptors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def distance_gaps(descriptors: Tensor, anchors: Tensor, positives: Tensor) -> Tensor:
    """(A, M): d2(anchor, its positive) - d2(anchor, image), for A anchors among descriptors (M, D)."""
    with torch.autocast(descriptors.device.type, enabled=False):
        squared = 2 - 2 * descriptors.index_select(0, anchors) @ descriptors.T
    return squared.gather(1, positives[:, None]) - squared


def triplet_loss(gaps: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """The paper's hinge, summed over the pairs in the mask `negatives` and divided by those that violate it."""
    hinges = (gaps + margin).relu() * negatives
    return hinges.sum() / (hinges > 0).sum().clamp_min(1)


def softmax_loss(gaps: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """The triplet loss made smooth: the cross-entropy of picking the positive from among the negatives."""
    return F.softplus((gaps / temperature).masked_fill(~negatives, -1e4).logsumexp(1)).mean()


def active_share(gaps: Tensor, negatives: Tensor, margin: float) -> Tensor:
    return ((gaps + margin > 0) & negatives).sum() / negatives.sum().clamp_min(1)
