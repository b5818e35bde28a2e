"""What training and a model ask of an aggregator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.errors import InputError
from netvlad.features.local import LocalFeatures
from netvlad.registry import Part, Registry

AGGREGATORS = Registry("aggregator")
register_aggregator = AGGREGATORS.register


def unit(vectors: Tensor) -> Tensor:
    """Float32 rows of length 1. Zero rows stay zero."""
    return F.normalize(vectors.float(), dim=-1)


class ParameterGroup(NamedTuple):
    """Parameters that share a learning rate. Adam's steps ignore their size, so the rate is multiplied by `scale`."""

    parameters: Sequence[Tensor]
    scale: float = 1


class Aggregator(Part, nn.Module):
    """Pools local features into a descriptor. A subclass sets `output_dim` and writes `forward`.

    Its constructor is given `dim`, the channels D of the local features, and its options from the config.
    Defining a subclass registers it under the name of the class.
    """

    output_dim: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("netvlad.") and cls.__name__ not in AGGREGATORS.built_in:
            register_aggregator(cls.__name__)(cls)

    def forward(self, features: LocalFeatures) -> Tensor:
        """Float32 descriptors (B, N, D) at positions (B, N, 2) to vectors (B, output_dim), of any length."""
        raise NotImplementedError

    def initialise(self, descriptors: Tensor, seed: int = 0) -> None:
        """Called once before training, with a sample (N, D) of the training images' local descriptors."""

    def parameter_groups(self) -> list[ParameterGroup]:
        """What the optimiser trains, at `recipe.layer_learning_rate`."""
        return [ParameterGroup([parameter for parameter in self.parameters() if parameter.requires_grad])]

    def aggregate(self, features: LocalFeatures) -> Tensor:
        """`forward` in float32, as unit vectors (B, output_dim)."""
        with torch.autocast(features.descriptors.device.type, enabled=False):
            vectors = self(features._replace(descriptors=features.descriptors.float()))
        if vectors.ndim != 2 or vectors.shape[1] != self.output_dim:
            raise InputError(
                f"{type(self).__name__} has output_dim={self.output_dim}, and gave the shape {tuple(vectors.shape)}."
            )
        return unit(vectors)
