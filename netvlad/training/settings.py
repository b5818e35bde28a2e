"""The training options with their valid ranges. Values and meanings are in `configs/`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from netvlad.features.options import BackboneOptions
from netvlad.options import Options, Seed, Share


class MultiSimilarity(Options):
    """`recipe.multi_similarity.*`: the arguments of `multi_similarity_loss`."""

    alpha: PositiveFloat = 1
    beta: PositiveFloat = 50
    base: float = 0
    epsilon: NonNegativeFloat | None = 0.1


class Recipe(Options):
    """`recipe.*`: the layer, the mining, the loss and the schedule.

    The real defaults are in configs/recipe/. One here serves to resume a run whose config.yaml lacks that option.
    """

    name: str
    epochs: NonNegativeInt
    final_relu: bool
    clusters: Annotated[int, Field(ge=2)]
    sides: bool = False
    max_dim: PositiveInt | None = None
    init: Literal["cosine", "distance"]
    init_ratio: Annotated[float, Field(gt=1)]

    positive_radius: PositiveFloat | None
    min_positive_distance: NonNegativeFloat | None
    max_heading_gap: PositiveFloat | None
    negative_radius: PositiveFloat | None

    batches: Literal["mined", "places"] = "mined"
    batch_queries: PositiveInt
    refresh_queries: PositiveInt
    negatives: PositiveInt
    candidates: PositiveInt | None
    share_batch: bool
    reuse_descriptors: bool = False
    batch_places: Annotated[int, Field(ge=2)] = 16
    place_images: Annotated[int, Field(ge=2)] = 4
    look_alikes: PositiveInt = 1

    loss: str | dict[str, Any]
    margin: PositiveFloat
    temperature: PositiveFloat
    multi_similarity: MultiSimilarity = MultiSimilarity()

    optimizer: Literal["adam", "sgd"]
    learning_rate: NonNegativeFloat
    layer_learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat
    halve_every: PositiveInt | None
    pretrained_share: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = 0

    monitor: Annotated[list[PositiveInt], Field(min_length=1)]
    monitor_both_ways: bool
    patience: PositiveInt | None

    def halvings(self, epoch: int) -> int:
        """How often the learning rate has halved by that epoch."""
        return epoch // self.halve_every if self.halve_every else 0


class AugmentSettings(Options):
    """`augment.*`: how strongly the training images are changed. With these defaults, not at all."""

    enabled: bool = False
    crop: Annotated[float, Field(ge=0, lt=1)] = 0
    perspective: Annotated[float, Field(ge=0, le=0.5)] = 0
    colour: Annotated[float, Field(ge=0, le=3)] = 0
    night: Annotated[float, Field(ge=0, le=1)] = 0
    views: NonNegativeInt = 0
    pixels: Annotated[PositiveInt, Field(ge=32 * 32, le=4096 * 4096)] | None = None


class WhiteningSettings(Options):
    """`whitening.*`: the PCA whitening that is fitted after training."""

    enabled: bool
    dim: PositiveInt | None
    rank: PositiveInt | None = None
    project: bool = False
    shrinkage: NonNegativeFloat
    database_only: bool


class CacheSettings(Options):
    """`cache.*`: how much GPU memory, main memory and disk the trunk cache may take."""

    enabled: bool
    memory_gb: NonNegativeFloat
    device_share: Annotated[float, Field(ge=0, le=1)]
    disk_gb: NonNegativeFloat
    dir: str | None


class TrainerSettings(Options, extra="allow"):
    """`trainer.*`. Lightning checks all but the number of epochs."""

    max_epochs: NonNegativeInt


class TrainingSettings(Options):
    """All of `configs/train.yaml`."""

    data: dict[str, Any]
    val_data: dict[str, Any] | None = None
    test_data: dict[str, Any] | None = None
    also: dict[str, Any] | None = None
    backbone: BackboneOptions
    aggregator: dict[str, Any] = {"name": "netvlad"}  # noqa: RUF012
    recipe: Recipe
    augment: AugmentSettings = AugmentSettings()
    whitening: WhiteningSettings
    trainer: TrainerSettings
    callbacks: dict[str, Any] | list[Any] | None = None
    logger: dict[str, Any]
    cache: CacheSettings
    output_dir: Path
    overwrite: bool
    resume: Path | None
    model: Path | None
    descriptor_dim: PositiveInt | None = None
    seed: Seed
    skip_damaged: bool
    unknown_precision: Share
    checkpoint_minutes: NonNegativeFloat = 10
    run_id: str | None = None  # by which W&B knows the run
    paper_rates: dict[str, float] = {}  # noqa: RUF012

    @property
    def is_demo(self) -> bool:
        """Whether the data is the generated street, on which a run also evaluates the baselines."""
        return self.data.get("name") == "demo" and not self.data.get("_target_")
