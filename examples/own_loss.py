"""A loss and a callback of your own. The experiment file conf/experiment/contrastive.yaml names both.

python train.py --config-dir examples/conf +experiment=contrastive
"""

import pytorch_lightning as pl


def contrastive_loss(descriptors, positives, negatives, margin=0.2):
    """Unit descriptors (M, d). Row a of each mask (M, M) marks the positives, or the negatives, of the anchor a."""
    cosines = descriptors @ descriptors.T
    pull = (1 - cosines) * positives
    push = (cosines - margin).relu() * negatives
    return pull.sum() / positives.sum().clamp_min(1) + push.sum() / (push > 0).sum().clamp_min(1)


class CentroidDrift(pl.Callback):
    """Logs how far NetVLAD's centroids have moved since this fit began."""

    def on_train_start(self, trainer, module):
        self.start = module.job.model.aggregation.centroids.detach().clone()

    def on_train_epoch_end(self, trainer, module):
        centroids = module.job.model.aggregation.centroids.detach()
        self.log("centroid_drift", (centroids - self.start).norm(dim=1).mean())
