"""Each loss against a plain loop over its pairs or triplets."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from netvlad import InputError, multi_similarity_loss, softmax_loss, triplet_loss
from netvlad.losses import active_share, cosines, multi_similarity_pairs, pair_masks


@pytest.fixture(params=range(3))
def batch(request):
    """Masks with anchors that have no positive, several positives and no negative, and pairs that are neither."""
    torch.manual_seed(request.param)
    kinds = torch.randint(4, (9, 9)).fill_diagonal_(3)
    kinds[0], kinds[1] = kinds[0].clamp_min(1), 0
    return F.normalize(torch.randn(9, 3).double()).requires_grad_(), kinds == 0, (kinds == 1) | (kinds == 2)


def assert_same(found, wanted, x):
    torch.testing.assert_close(found, wanted)
    gradients = [torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in (found, wanted)]
    torch.testing.assert_close(*gradients)


def test_the_triplet_loss_is_on_squared_distances_and_divided_by_the_violators(batch):
    x, positives, negatives = batch
    squared = (F.normalize(x)[:, None] - F.normalize(x)).square().sum(2)
    triplets = [(a, p, n) for a, p, n in product(range(9), repeat=3) if positives[a, p] and negatives[a, n]]
    violating = [term for a, p, n in triplets if (term := squared[a, p] + 0.3 - squared[a, n]) > 0]
    assert 0 < len(violating) < len(triplets)
    assert_same(
        triplet_loss(x, positives=positives, negatives=negatives, margin=0.3), sum(violating) / len(violating), x
    )
    assert active_share(x, positives, negatives, 0.3) == pytest.approx(len(violating) / len(triplets))


def test_the_softmax_loss_is_the_cross_entropy_of_picking_the_positive(batch):
    x, positives, negatives = batch
    logits = -(F.normalize(x)[:, None] - F.normalize(x)).square().sum(2) / 0.1
    terms = [
        -torch.cat([logits[a, p, None], logits[a, negatives[a]]]).log_softmax(0)[0] for a, p in positives.nonzero()
    ]
    assert_same(softmax_loss(x, positives=positives, negatives=negatives, temperature=0.1), sum(terms) / len(terms), x)


@pytest.mark.parametrize("loss", [softmax_loss, triplet_loss, multi_similarity_loss])
def test_labels_stand_for_masks(loss):
    x, labels = torch.randn(6, 4, requires_grad=True), torch.tensor([7, 7, 2, 2, 2, 5])
    same = labels[:, None] == labels
    assert loss(x, labels) == loss(x, positives=same & ~torch.eye(6).bool(), negatives=~same) > 0
    for nothing_to_rank in (torch.zeros(6), torch.arange(6)):
        value = loss(x, nothing_to_rank)
        assert value == 0 and not torch.autograd.grad(value, x)[0].any()
    with pytest.raises(InputError, match="either labels"):
        loss(x, positives=same)


@pytest.mark.parametrize("epsilon", [0.1, None])
@pytest.mark.parametrize("options", [{"alpha": 1, "beta": 50, "base": 0}, {"alpha": 2, "beta": 40, "base": 0.5}])
def test_multi_similarity_and_its_miner_equal_pytorch_metric_learnings(options, epsilon):
    from pytorch_metric_learning import losses, miners

    labels = torch.arange(10).repeat_interleave(4)[:-3]  # the last place has one image, and so no positive
    x = (torch.randn(10, 16)[labels] + 0.8 * torch.randn(37, 16)).double().requires_grad_()
    pairs = None if epsilon is None else miners.MultiSimilarityMiner(epsilon)(x, labels)
    wanted = losses.MultiSimilarityLoss(**options)(x, labels, pairs)
    assert_same(multi_similarity_loss(x, labels, **options, epsilon=epsilon), wanted, x)
    if pairs:
        positives, negatives = multi_similarity_pairs(cosines(x), *pair_masks(labels, None, None), epsilon)
        assert 0 < positives.sum() < 9 * 12 and 0 < negatives.sum() < 37 * 33
        for mask, (anchors, others) in ((positives, pairs[:2]), (negatives, pairs[2:])):
            assert mask.nonzero().tolist() == sorted(torch.stack([anchors, others], 1).tolist())
