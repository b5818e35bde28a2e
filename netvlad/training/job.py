"""What a training run is given, and the memory and disk that it will need."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from netvlad.errors import InputError
from netvlad.evaluation.recall import ranking_needs
from netvlad.images.sizing import Size
from netvlad.model import Model
from netvlad.places.places import Split
from netvlad.resources import Needs
from netvlad.training.mining import mining_bytes
from netvlad.training.settings import TrainingSettings
from netvlad.whitening import LARGE_SET_DIM, MAX_SAMPLES, Footprint, footprint

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.pt"
PROBE_CELLS = 6  # along each side of the feature map of the image that activations are measured on
RECORD_BYTES = 500  # for each image: its row in split.csv, its hash and its remembered negatives
BACKWARD_FACTOR = 1.3  # the gradients of the layer in hand join the saved activations


@dataclass
class Job:
    model: Model
    train: Split
    val: Split
    sizes: Sequence[Size]  # of the training images, then of the validation images
    settings: TrainingSettings
    epochs: int
    folder: Path
    scratch: Path  # where the trunk cache and descriptors wait
    from_scratch: bool = True  # False when fine-tuning a saved model
    has_finished_model: bool = False  # in `folder`, which only another finished one may replace

    def __post_init__(self) -> None:
        self.model.place("cpu", "float32")  # Lightning moves it, once each process has its device
        self.saved_numbers = _saved_numbers(self.model)

    @property
    def whitening_images(self) -> int:
        """How many of the first training images the whitening is sampled from."""
        settings = self.settings.whitening
        queries = 0 if settings.database_only else len(self.train.queries)
        return len(self.train.database) + queries if settings.enabled else 0

    @property
    def whitening_dim(self) -> int | None:
        """What the whitening is to project to, if that does not follow from the number of images."""
        settings = self.settings.whitening
        return settings.dim or (LARGE_SET_DIM if settings.project else None)

    def check_whitening(self, spanned: int | None = None) -> None:
        """Refuse a `whitening.dim` beyond the directions that the sample can span, or was found to."""
        asked, samples = self.settings.whitening.dim, min(self.whitening_images, MAX_SAMPLES)
        most = min(samples - 1, self.model.aggregation.output_dim) if spanned is None else spanned
        if samples and asked and asked > most:
            again = "" if spanned is None else f"resume={self.folder} "
            raise InputError(
                f"whitening.dim={asked} is out of reach: the {samples:,} training images that it is fitted on span at "
                f"most {most:,} dimensions. Add images, or use {again}whitening.dim={most} or less."
            )

    def image_bytes(self, dtype: torch.dtype) -> float:
        """About the memory that one image takes in a step."""
        activations = self.saved_numbers * self.model.sizing.pixels * dtype.itemsize
        return BACKWARD_FACTOR * activations + 4 * 4 * self.model.aggregation.output_dim

    def needs(self, dtype: torch.dtype, test: Split | None = None) -> Needs:
        """The most that any stage takes when the backbone computes in `dtype`, the trunk cache aside."""
        recipe, width = self.settings.recipe, self.model.aggregation.output_dim
        samples = min(self.whitening_images, MAX_SAMPLES)
        whitening = footprint(samples, width, self.whitening_dim) if samples else Footprint(0, 0, width)
        needs = ranking_needs(self.val, 4 * width, 4 * width)
        needs |= Needs(compute=whitening.peak_bytes, disk=4 * samples * width)
        if self.epochs:
            images = min(recipe.batch_queries * (2 + recipe.negatives), len(self.train.paths))
            needs |= Needs(compute=images * self.image_bytes(dtype))
            needs |= Needs(compute=mining_bytes(self.train, recipe, width * dtype.itemsize))
        for split in filter(None, [self.val, test]):
            last = ranking_needs(split, 4 * whitening.output_dim, 4 * whitening.output_dim)
            needs |= last + Needs(compute=whitening.layer_bytes)
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        trained = sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)
        # Each trained weight has a gradient and up to two moments. The checkpoint has those, and the best weights.
        files = weights + whitening.layer_bytes + 4 * trained + RECORD_BYTES * len(self.train.paths)
        return needs + Needs(compute=weights + 3 * trained, disk=files)


def _saved_numbers(model: Model) -> float:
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
