"""The optimiser of a recipe, and its learning rates."""

from typing import Any

import torch

from netvlad.aggregation.base import ParameterGroup
from netvlad.training.job import Job
from netvlad.training.settings import Recipe

WARMUP_STEPS = 20  # over which the learning rate rises, since Adam's first steps rest on few gradients
SGD_MOMENTUM = 0.9  # the NetVLAD paper's


def _groups(job: Job) -> list[ParameterGroup]:
    """The backbone's top, the aggregator's groups, and the loss's parameters if it has any."""
    top = [parameter for parameter in job.backbone.parameters() if parameter.requires_grad]
    groups = [ParameterGroup(top), *job.aggregator.parameter_groups()]
    if isinstance(job.loss, torch.nn.Module):
        groups.append(ParameterGroup(list(job.loss.parameters())))
    return groups


def create_optimizer(job: Job, saved: dict[str, Any]) -> torch.optim.Optimizer:
    """The recipe's AdamW or SGD, with the `saved` state of a checkpoint if there is one.

    It is fused, since only then can float16's loss scaler skip a step without waiting for the GPU.
    """
    recipe = job.settings.recipe
    groups = [{"params": list(group.parameters)} for group in _groups(job)]
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "adam":
        optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
    else:
        optimizer = torch.optim.SGD(groups, momentum=SGD_MOMENTUM, weight_decay=recipe.weight_decay, fused=True)
    if saved:  # the moments are the checkpoint's, and the options this run's
        optimizer.load_state_dict(saved | {"param_groups": optimizer.state_dict()["param_groups"]})
    if recipe.optimizer == "sgd":
        # Fused SGD fills its momentum in the first step. If the scaler skips that, it is left uninitialised.
        for group in groups:
            for parameter in group["params"]:
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def group_rates(job: Job) -> list[float]:
    """The base learning rate of each parameter group. The first is the backbone's."""
    recipe = job.settings.recipe
    rates = [recipe.learning_rate]
    for group in _groups(job)[1:]:
        scale = group.scale if recipe.optimizer == "adam" else 1
        rates.append(recipe.layer_learning_rate * scale)
    return rates


def rate_factor(recipe: Recipe, step: int, epoch_steps: int, total_steps: int) -> float:
    """The schedule's factor on the base rates: the paper's halving, or a linear warm-up and a linear decay."""
    if recipe.halve_every:
        return 0.5 ** recipe.halvings(step // epoch_steps)
    warm_up = min((step + 1) / WARMUP_STEPS, 1)
    decay = max(1 - step / total_steps, 0)
    return warm_up * decay
