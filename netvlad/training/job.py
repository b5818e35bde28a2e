"""What a training run is given, and the memory and disk that it will need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netvlad.aggregation import Aggregator
from netvlad.errors import InputError
from netvlad.evaluation.recall import ranking_needs
from netvlad.evaluation.searching import search_needs
from netvlad.features.backbone import Backbone
from netvlad.images.sizing import Size
from netvlad.model import Model
from netvlad.places.place_set import PlaceSet
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.retrieval.local_records import record_bytes
from netvlad.shrinking import pca_bytes
from netvlad.training.batches import BatchSource
from netvlad.training.mining import WHOLE_DATABASE, Miner, mining_bytes
from netvlad.training.place_batches import SKETCH_DIM, PlaceBatches
from netvlad.training.settings import TrainingSettings
from netvlad.whitening import COMPACT_RANK, LARGE_SET_DIM, MAX_SAMPLES, Footprint, footprint

PROBE_CELLS = 6  # along each side of the feature map of the image that activations are measured on
RECORD_BYTES = 500  # for each image: its row in split.csv, its hash and its remembered negatives
PRETRAINED_SHARE = 0.5  # it beat 0 and 0.25 even on the training city's own validation split
MAX_REUSED_BYTES = 2**29  # of descriptors that mining reuses; every checkpoint holds them too
BACKWARD_FACTOR = 1.3  # the gradients of the layer in hand join the saved activations
WIDEST_KEPT = 8192  # dimensions: a training set that is large enough projects a wider descriptor to 4,096


@dataclass
class Job:
    """The model, loss, data and settings of one training run, and what follows from them."""

    model: Model
    loss: Callable[..., Tensor]
    train: Split
    val: Split
    sizes: Sequence[Size]  # of the training images, then of the validation images
    settings: TrainingSettings
    epochs: int
    folder: Path
    scratch: Path  # where the trunk cache and descriptors wait
    by_place: PlaceSet | None = None  # the images of the steps, if not those of `train`
    from_scratch: bool = True  # False when fine-tuning a saved model
    world: int = 1  # ranks
    has_finished_model: bool = False  # in `folder`, which only another finished one may replace

    def __post_init__(self) -> None:
        assert isinstance(self.model.features, Backbone) and isinstance(self.model.aggregation, Aggregator)
        self.backbone, self.aggregator = self.model.features, self.model.aggregation
        self.model.place("cpu", "float32")  # Lightning moves it, once each process has its device
        self.activations_per_pixel = _activations_per_pixel(self.model)

    def create_source(self) -> BatchSource:
        """The batch sampler that the recipe asks for."""
        if self.by_place is not None:
            return PlaceBatches(self.by_place, self.settings.recipe)
        return Miner(self.train, self.settings.recipe, reuse_descriptors=self._reused_bytes > 0)

    @property
    def _reused_bytes(self) -> int:
        """The size of the steps' descriptors that mining reuses. A large set's rounds meet other images each time."""
        if not self.settings.recipe.reuse_descriptors or self.by_place is not None:
            return 0
        size = torch.float16.itemsize * len(self.train.paths) * self.aggregator.output_dim
        is_small = size <= MAX_REUSED_BYTES and len(self.train.database) <= WHOLE_DATABASE
        return size if is_small else 0

    @property
    def step_paths(self) -> Sequence[str]:
        """The images that training steps draw from. A batch source's image numbers index this list."""
        return self.train.paths if self.by_place is None else self.by_place.paths.tolist()

    @property
    def uses_views(self) -> bool:
        """Whether the steps see images at one size of their own, perhaps augmented."""
        return self.by_place is not None or self.settings.augment.enabled or self.settings.augment.pixels is not None

    @property
    def view_size(self) -> Size:
        """The width and height of the augmented views, with the aspect ratio of the median image."""
        sizing = self.model.sizing
        if self.settings.augment.pixels:
            sizing = replace(sizing, pixels=self.settings.augment.pixels)
        by_aspect_ratio = sorted(self.sizes, key=lambda size: size[0] / size[1])
        return sizing(by_aspect_ratio[len(self.sizes) // 2])

    @property
    def pretrained_share(self) -> float:
        """The weight of the initial backbone in the saved one. Weights that began at random hold nothing to keep."""
        share, weights = self.settings.recipe.pretrained_share, self.settings.backbone.weights
        if share != "auto":
            return share
        is_own = "own" in (self.backbone.network or {})
        may_be_random = weights == "random" or (is_own and self.from_scratch and not weights)
        return 0 if may_be_random else PRETRAINED_SHARE

    @property
    def val_images(self) -> np.ndarray:
        """The validation images' rows (n,) in the trunk cache, where they follow the training images."""
        return len(self.train.paths) + np.arange(len(self.val.paths))

    @property
    def whitening_images(self) -> int:
        """How many of the first training images the whitening is sampled from."""
        settings = self.settings.whitening
        if not settings.enabled:
            return 0
        queries = 0 if settings.database_only else len(self.train.queries)
        return len(self.train.database) + queries

    @property
    def whitening_dim(self) -> int | None:
        """What the whitening is to project to, if that does not follow from the number of images."""
        settings = self.settings.whitening
        if settings.dim:
            return settings.dim
        if settings.project:
            return self.settings.descriptor_dim or LARGE_SET_DIM
        return None

    @property
    def whitening_rank(self) -> int | None:
        """How many directions a whitening damps if it keeps every dimension. With None, a large set is projected."""
        rank = self.settings.whitening.rank
        if self.settings.descriptor_dim:
            return rank or COMPACT_RANK
        if self.aggregator.output_dim > WIDEST_KEPT and self.whitening_images >= MAX_SAMPLES:
            return None
        return rank

    def check_whitening(self, spanned: int | None = None) -> None:
        """Refuse a descriptor size that the aggregator or the whitening cannot give.

        `spanned` is the rank of the whitening's sample, once that is known. Until then its upper bound serves.
        """
        size = self.settings.descriptor_dim
        option, asked = "whitening.dim", self.settings.whitening.dim
        if size and asked not in (None, size):
            raise InputError(f"descriptor_dim={size} and whitening.dim={asked} disagree. Give one of them.")
        if size and size > self.aggregator.output_dim:
            raise InputError(
                f"descriptor_dim={size} is more than the {self.aggregator.output_dim:,} dimensions that the aggregator "
                "gives. Lower it, or use a larger aggregator, as with more recipe.clusters."
            )
        if size and not asked and self.settings.whitening.project:
            option, asked = "descriptor_dim", size
        samples = min(self.whitening_images, MAX_SAMPLES)
        most = min(samples - 1, self.model.aggregation.output_dim) if spanned is None else spanned
        if samples and asked and asked > most:
            again = "" if spanned is None or size else f"resume={self.folder} "
            raise InputError(
                f"{option}={asked} is out of reach: the {samples:,} training images that it is fitted on span at "
                f"most {most:,} dimensions. Add images, or use {again}{option}={most} or less."
            )

    def image_bytes(self, dtype: torch.dtype) -> float:
        """About the memory that one image takes in a step."""
        activations = self.activations_per_pixel * self.model.sizing.pixels * dtype.itemsize
        descriptor_bytes = 4 * self.model.aggregation.output_dim
        return BACKWARD_FACTOR * activations + 4 * descriptor_bytes

    def needs(self, dtype: torch.dtype, test: Split | None = None) -> Needs:
        """The most that any stage takes when the backbone computes in `dtype`, the trunk cache aside."""
        width = self.model.aggregation.output_dim
        samples = min(self.whitening_images, MAX_SAMPLES)
        whitening = Footprint(0, 0, width)
        if samples:
            whitening = footprint(samples, width, self.whitening_dim, self.whitening_rank)
        size = self.settings.descriptor_dim
        if size and size < whitening.output_dim:  # a PCA follows
            whitening = Footprint(max(whitening.peak_bytes, pca_bytes(width, size)), 4 * size * width, size)

        # The stages come one after another: validation, whitening, the steps, and the finished model's evaluation.
        needs = ranking_needs(self.val, 4 * width, 4 * width)
        needs |= Needs(compute=whitening.peak_bytes, disk=4 * samples * width)
        if self.epochs:
            needs |= self._step_needs(dtype)
        stored = 4 * whitening.output_dim + record_bytes(self.model)  # an image's descriptor and local codes
        for split in filter(None, [self.val, test]):
            search = ranking_needs(split, stored, stored) + search_needs(split, stored)
            needs |= search + Needs(compute=whitening.layer_bytes)
        return needs + self._lasting_needs() + Needs(disk=whitening.layer_bytes)

    def _lasting_needs(self) -> Needs:
        """What is held through all stages: the weights, the optimiser, the memory bank, and their files."""
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        trained = sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)
        if self.by_place is None:
            images = len(self.train.paths)
            memory_bank = self._reused_bytes
        else:
            images = len(self.by_place.paths)
            memory_bank = torch.float16.itemsize * SKETCH_DIM * self.by_place.place_count
        # A trained weight has a gradient and up to two moments. A checkpoint has it, its moments and its best value.
        files = weights + 4 * trained + memory_bank + RECORD_BYTES * images
        return Needs(compute=weights + 3 * trained + memory_bank, disk=files)

    def _step_needs(self, dtype: torch.dtype) -> Needs:
        """The memory of a training step, or of the mining between steps if that takes more."""
        recipe, image_bytes = self.settings.recipe, self.image_bytes(dtype)
        if self.uses_views:
            image_bytes *= self.view_size[0] * self.view_size[1] / self.model.sizing.pixels
        if self.by_place is not None:
            images = min(recipe.batch_places, self.by_place.place_count) * recipe.place_images
            return Needs(compute=images * image_bytes / self.world)
        tuple_images = 2 + recipe.negatives  # with the query and its positive
        step = min(recipe.batch_queries * tuple_images, len(self.train.paths)) * image_bytes
        mining = mining_bytes(self.train, recipe, self.aggregator.output_dim * dtype.itemsize)
        return Needs(compute=max(step, mining))


def _activations_per_pixel(model: Model) -> float:
    """For each pixel, how many numbers a forward pass keeps for the backward pass."""
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    saved: set[torch.UntypedStorage] = set()

    def note(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    side = PROBE_CELLS * model.features.stride
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        features = model.features(torch.zeros(1, side, side, 3, dtype=torch.uint8))
    kept = sum(storage.nbytes() // 4 for storage in saved - weights)
    # NetVLAD keeps the features in float32, and makes their gradient: four 16-bit numbers for each.
    return (kept + 4 * features.descriptors.numel()) / side**2
