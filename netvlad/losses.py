"""Ranking losses on the descriptors (M, d) of a batch.

Each takes either `labels` (M,), equal for the images of one place, or the masks `positives` and `negatives` (M, M),
whose row a marks the images to pull towards the anchor a and to push away from it. With GPS tags some pairs are
neither. No loss makes the host wait for a GPU.
"""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from netvlad.errors import InputError
from netvlad.registry import Registry

EXCLUDED = -1e4  # in a logsumexp it counts for nothing; -inf would give an empty row a gradient of NaN


def pair_masks(labels: Tensor | None, positives: Tensor | None, negatives: Tensor | None) -> tuple[Tensor, Tensor]:
    """The masks of positive and of negative pairs, each (M, M) bool: as given, or made from `labels` (M,)."""
    if labels is None and positives is not None and negatives is not None:
        return positives, negatives
    if labels is None or positives is not None or negatives is not None:
        raise InputError("Give a loss either labels, or both positives and negatives.")
    same_place = labels[:, None] == labels
    return same_place & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), ~same_place


def cosines(descriptors: Tensor) -> Tensor:
    """The cosine similarities (M, M) of descriptors (M, d), in float32 or better."""
    with torch.autocast(descriptors.device.type, enabled=False):
        x = F.normalize(descriptors.to(torch.promote_types(descriptors.dtype, torch.float32)))
        return x @ x.T


def triplet_loss(
    descriptors: Tensor,
    labels: Tensor | None = None,
    *,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
    margin: float = 0.1,
) -> Tensor:
    """The NetVLAD paper's hinge loss, d2(a, p) + margin - d2(a, n), where d2 is the squared distance.

    It is averaged over the active triplets, those for which it is above zero.
    """
    positives, negatives = pair_masks(labels, positives, negatives)
    squared = _squared_distances(descriptors)
    # The sum over triplets, taken pair by pair: each distance counts once for every active triplet that it is in.
    as_positive, as_negative = _count_active_triplets(squared, positives, negatives, margin)
    total = (as_positive * (squared + margin) - as_negative * squared).sum()
    return total / as_positive.sum().clamp_min(1)


def softmax_loss(
    descriptors: Tensor,
    labels: Tensor | None = None,
    *,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
    temperature: float = 0.04,
) -> Tensor:
    """The triplet loss made smooth: the cross-entropy of picking a positive from among the anchor's negatives.

    With the logits z = -d2 / temperature, it is the mean over positive pairs of log(1 + sum_n exp(z(a, n) - z(a, p))).
    """
    positives, negatives = pair_masks(labels, positives, negatives)
    logits = 2 * cosines(descriptors) / temperature  # minus the squared distances, but for a constant
    negative_logits = logits.masked_fill(~negatives, EXCLUDED).logsumexp(1, keepdim=True)
    return (F.softplus(negative_logits - logits) * positives).sum() / positives.sum().clamp_min(1)


def multi_similarity_loss(
    descriptors: Tensor,
    labels: Tensor | None = None,
    *,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
    alpha: float = 1,
    beta: float = 50,
    base: float = 0,
    epsilon: float | None = 0.1,
) -> Tensor:
    """Wang et al. (2019), on the pairs that their miner keeps, or on all with `epsilon=None`. For cosines s:

    the mean over anchors of log(1 + sum_p exp(-alpha (s - base))) / alpha + log(1 + sum_n exp(beta (s - base))) / beta

    An anchor that has no pair left does not count in the mean, as in pytorch-metric-learning 3.
    """
    positives, negatives = pair_masks(labels, positives, negatives)
    similarities = cosines(descriptors)
    if epsilon is not None:
        positives, negatives = multi_similarity_pairs(similarities, positives, negatives, epsilon)
    positive_term = F.softplus((alpha * (base - similarities)).masked_fill(~positives, EXCLUDED).logsumexp(1)) / alpha
    negative_term = F.softplus((beta * (similarities - base)).masked_fill(~negatives, EXCLUDED).logsumexp(1)) / beta
    anchors = (positives | negatives).any(1).sum()
    return (positive_term + negative_term).sum() / anchors.clamp_min(1)


@torch.no_grad()
def multi_similarity_pairs(
    similarities: Tensor, positives: Tensor, negatives: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The multi-similarity miner. Returns the masks (M, M) of the hard positives and of the hard negatives.

    A pair is hard if its similarity comes within `epsilon` of the anchor's hardest pair of the other kind.
    """
    hardest_positive = similarities.masked_fill(~positives, torch.inf).amin(1, keepdim=True)
    hardest_negative = similarities.masked_fill(~negatives, -torch.inf).amax(1, keepdim=True)
    hard_positives = positives & (similarities - epsilon < hardest_negative)
    hard_negatives = negatives & (similarities + epsilon > hardest_positive)
    return hard_positives, hard_negatives


@torch.no_grad()
def active_share(descriptors: Tensor, positives: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """The fraction of the batch's triplets that violate the margin, as a scalar on the device."""
    as_positive, _ = _count_active_triplets(_squared_distances(descriptors), positives, negatives, margin)
    triplets = (positives.sum(1) * negatives.sum(1)).sum()
    return as_positive.sum() / triplets.clamp_min(1)


def _squared_distances(descriptors: Tensor) -> Tensor:
    """Squared Euclidean distances (M, M) between the L2-normalised descriptors."""
    return 2 - 2 * cosines(descriptors)


@torch.no_grad()
def _count_active_triplets(
    squared: Tensor, positives: Tensor, negatives: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """How many violating triplets each pair (M, M) is in, as the positive pair and as the negative one.

    Counting in sorted rows spares the (M, M, M) tensor of all triplets.
    """
    limits = (squared + margin).masked_fill(~positives, -torch.inf)  # a negative nearer than this violates
    distances = squared.masked_fill(~negatives, torch.inf)
    as_positive = torch.searchsorted(distances.sort(1).values, limits)
    as_negative = len(squared) - torch.searchsorted(limits.sort(1).values, distances, right=True)
    return as_positive, as_negative


def takes_masks(loss: Callable[..., Tensor]) -> bool:
    """Whether it can be called as `loss(descriptors, positives=..., negatives=...)`."""
    return _accepts(loss, "descriptors", positives=None, negatives=None)


def takes_labels(loss: Callable[..., Tensor]) -> bool:
    """Whether it can be called as `loss(descriptors, labels)`, as those of pytorch-metric-learning can."""
    return _accepts(loss, "descriptors", "labels")


def _accepts(loss: Callable[..., Tensor], *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(loss.forward if isinstance(loss, torch.nn.Module) else loss).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


LOSSES = Registry("loss", {"softmax": softmax_loss, "triplet": triplet_loss, "multi_similarity": multi_similarity_loss})
register_loss = LOSSES.register
