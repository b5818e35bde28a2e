"""The model and the loss of a run, from its settings and from the objects that a Python call gave."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from netvlad.aggregation import AGGREGATORS, Aggregator, GeM, NetVLAD
from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.fitting import sizing_for
from netvlad.images.sizing import Size
from netvlad.losses import LOSSES, takes_labels, takes_masks
from netvlad.model import Model, load
from netvlad.places.places import Places
from netvlad.shrinking import width_before_pca
from netvlad.training.settings import Recipe, TrainingSettings


@dataclass
class Objects:
    """The Python objects given to `netvlad.train`, which a config cannot hold. Each replaces the option of its name."""

    data: Places | None = None
    val_data: Places | None = None
    test_data: Places | None = None
    also: dict[str, Places] = field(default_factory=dict)
    model: Model | None = None
    aggregator: Aggregator | None = None
    loss: Callable[..., Tensor] | None = None
    trainer: dict[str, Any] = field(default_factory=dict)  # callbacks and loggers among them


def create_model(settings: TrainingSettings, sizes: Sequence[Size], objects: Objects) -> Model:
    """A model that is ready to train on images of about these `sizes`: a new one, or a copy of the one to fine-tune."""
    torch.manual_seed(settings.seed)
    pixels = settings.backbone.pixels
    model = load(settings.model, "cpu") if settings.model else copy.deepcopy(objects.model)
    if model is None:
        backbone = settings.backbone.create()
        aggregator = copy.deepcopy(objects.aggregator) or create_aggregator(settings, backbone.dim)
        aggregator.check_config()
        model = Model(sizing_for(backbone, sizes, pixels), backbone, aggregator)
    elif pixels:
        model.sizing = sizing_for(model.features, sizes, pixels)
    if not isinstance(model.features, Backbone) or model.method in ("vlad", "bow"):
        raise InputError(f"A {model.method} model cannot be fine-tuned. Give one that was trained or imported.")
    model.whitening = model.notes.calibration = model.notes.precision = None  # these fit the old weights only
    model.features.train_from(settings.backbone.train_from or "none")
    return model


def create_aggregator(settings: TrainingSettings, dim: int) -> Aggregator:
    """The chosen aggregator, for local features of `dim` channels. NetVLAD's options are part of the recipe."""
    recipe = settings.recipe
    offered: dict[str, Any] = {"dim": dim}  # the aggregator gets those of these that its constructor takes
    kind, options = AGGREGATORS.choose(settings.aggregator)
    if kind is NetVLAD:
        offered |= {"num_clusters": recipe.clusters, "sides": recipe.sides, "bias": recipe.init == "distance"}
        offered |= {"init": recipe.init, "init_ratio": recipe.init_ratio}
        arguments = offered | options
        regions = 2 if arguments["sides"] else 1
        offered["output_dim"] = _netvlad_dim(settings, arguments["num_clusters"] * dim * regions)
    elif kind is GeM:
        offered["output_dim"] = settings.descriptor_dim
    aggregator = AGGREGATORS.create(settings.aggregator, **offered)
    if not (isinstance(aggregator, Aggregator) and hasattr(aggregator, "output_dim")):
        raise InputError(f"{type(aggregator).__name__} must subclass netvlad.Aggregator, and set output_dim.")
    return aggregator


def _netvlad_dim(settings: TrainingSettings, full_dim: int) -> int:
    """What a layer of `full_dim` dimensions is projected to. A small `descriptor_dim` is reached by a PCA afterwards.

    That keeps more recall than training a layer of that size: 93% of the default's at 1,024, against 88%.
    """
    limit, asked = settings.recipe.max_dim, settings.descriptor_dim
    if limit and asked:
        limit = max(min(limit, width_before_pca(asked)), asked)
    return min(limit or full_dim, full_dim)


def create_loss(recipe: Recipe, given: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
    """The `given` loss, or the one that `recipe.loss` names: a function with its options bound, or a new instance."""
    options = {"name": recipe.loss} if isinstance(recipe.loss, str) else recipe.loss
    if given is not None:
        loss = copy.deepcopy(given) if isinstance(given, torch.nn.Module) else given
    elif inspect.isclass(LOSSES.choose(options)[0]):
        loss = LOSSES.create(options)
    else:
        function, arguments = LOSSES.choose(options)
        if function in LOSSES.built_in.values():
            named = inspect.signature(function).parameters
            offered = {"margin": recipe.margin, "temperature": recipe.temperature, **vars(recipe.multi_similarity)}
            arguments = {name: value for name, value in offered.items() if name in named} | arguments
        loss = partial(function, **arguments)
    gets_labels = recipe.batches == "places" and takes_labels(loss)
    if not (takes_masks(loss) or gets_labels):
        raise InputError(
            "A loss is called as loss(descriptors, positives=MASK, negatives=MASK), or with recipe=places as "
            "loss(descriptors, labels). This one, with its options, takes neither."
        )
    return loss
