"""Generalised mean pooling (Radenović et al., 2018)."""

import torch
from torch import Tensor, nn

from netvlad.aggregation.base import Aggregator, ParameterGroup
from netvlad.features.local import LocalFeatures

FLOOR = 1e-6  # a power needs positive values
POWER_RATE = 10  # times the learning rate, as its authors trained it


class GeM(Aggregator):
    """f_d = (mean_i x_id ** p) ** (1 / p), with p trained. At p = 1 it is the mean, and it tends to the maximum.

    With `output_dim`, a trained linear layer follows.
    """

    def __init__(self, dim: int, p: float = 3, output_dim: int | None = None) -> None:
        super().__init__()
        self.output_dim = output_dim or dim
        self.p = nn.Parameter(torch.tensor([float(p)]))
        self.head = nn.Linear(dim, output_dim, bias=False) if output_dim else nn.Identity()
        for weight in self.head.parameters():
            nn.init.orthogonal_(weight)  # which keeps distances as well as a random start can

    def forward(self, features: LocalFeatures) -> Tensor:
        """Descriptors (B, N, D) to vectors (B, output_dim)."""
        x = features.descriptors.clamp_min(FLOOR)
        peak = x.detach().amax(1, keepdim=True)  # dividing by it keeps a large power finite
        pooled = (x / peak).pow(self.p).mean(1).pow(1 / self.p) * peak[:, 0]
        return self.head(pooled)

    def parameter_groups(self) -> list[ParameterGroup]:
        """The power, at a rate of its own, and the linear layer."""
        return [ParameterGroup([self.p], POWER_RATE), ParameterGroup(list(self.head.parameters()))]
