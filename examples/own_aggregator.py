"""An aggregator of your own: a mean of the local features, weighted by attention.

NETVLAD_IMPORT=examples.own_aggregator python train.py aggregator=attention aggregator.heads=8 output_dir=OUT
NETVLAD_IMPORT=examples.own_aggregator netvlad embed OUT/model.safetensors PHOTOS -o embeddings.npz
"""

import torch
import torch.nn.functional as F

import netvlad


@netvlad.register_aggregator("attention")
class AttentionPooling(netvlad.Aggregator):
    def __init__(self, dim, heads=4):
        super().__init__()
        self.output_dim = heads * dim
        self.attention = torch.nn.Linear(dim, heads)
        self.mean = torch.nn.Buffer(torch.zeros(dim))

    def initialise(self, descriptors, seed=0):
        """Optional: a sample (N, D) of the local descriptors, before training."""
        self.mean.copy_(descriptors.mean(0))

    def forward(self, features):
        x = features.descriptors - self.mean  # (B, N, D)
        weights = self.attention(x).softmax(1)  # (B, N, heads)
        return F.normalize(weights.mT @ x, dim=2).flatten(1)
