"""The optimiser of a recipe, and its learning rates."""

from typing import Any

import torch

from netvlad.aggregation import NetVLAD
from netvlad.features.backbone import Backbone
from netvlad.training.settings import Recipe

WARMUP_STEPS = 20


def create_optimizer(
    backbone: Backbone, layer: NetVLAD, recipe: Recipe, saved: dict[str, Any]
) -> torch.optim.Optimizer:
    """Three groups: the backbone's top, the centroids and the assignment. `saved` is a state to go on from.

    It is fused, since only then can float16's loss scaler skip a step without waiting for the GPU.
    """
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in backbone.parameters() if parameter.requires_grad]},
        {"params": [layer.centroids]},
        {"params": [parameter for parameter in (layer.weight, layer.bias) if parameter is not None]},
    ]
    optimizer = (
        torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        if recipe.optimizer == "adam"
        else torch.optim.SGD(groups, momentum=0.9, weight_decay=recipe.weight_decay, fused=True)
    )
    if saved:
        optimizer.load_state_dict(saved | {"param_groups": optimizer.state_dict()["param_groups"]})
    if recipe.optimizer == "sgd":
        # Fused SGD fills its momentum in the first step. If the scaler skips that, it is left as any bytes.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def group_rates(layer: NetVLAD, recipe: Recipe) -> list[float]:
    """Each group's full rate. Adam's steps ignore a parameter's scale, and the assignment's is alpha times more."""
    alpha = float(layer.weight.detach().norm(dim=1).mean()) if recipe.optimizer == "adam" else 1
    return [recipe.learning_rate, recipe.layer_learning_rate, recipe.layer_learning_rate * alpha]


def halvings(recipe: Recipe, epoch: int) -> int:
    return epoch // recipe.halve_every if recipe.halve_every else 0


def rate_factor(recipe: Recipe, step: int, epoch_steps: int, epochs: int) -> float:
    """The share of the full rates at a step of the run."""
    if recipe.halve_every:
        return 0.5 ** halvings(recipe, step // epoch_steps)
    return min((step + 1) / WARMUP_STEPS, 1) * (1 - step / (epochs * epoch_steps))
