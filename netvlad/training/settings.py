"""The training options with their valid ranges. Values and meanings are in `configs/`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Recipe(Settings):
    """A default here serves to resume a run whose config.yaml lacks that option."""

    name: str
    epochs: NonNegativeInt
    final_relu: bool
    transformer_output: str = "norm"
    clusters: Annotated[int, Field(ge=2)]
    sides: bool = False
    init: Literal["cosine", "distance"]
    init_ratio: Annotated[float, Field(gt=1)]

    positive_radius: PositiveFloat | None
    min_positive_distance: NonNegativeFloat | None
    max_heading_gap: PositiveFloat | None
    negative_radius: PositiveFloat | None

    batch_queries: PositiveInt
    refresh_queries: PositiveInt
    negatives: PositiveInt
    candidates: PositiveInt | None
    share_batch: bool

    loss: Literal["triplet", "softmax"]
    margin: PositiveFloat
    temperature: PositiveFloat

    optimizer: Literal["adam", "sgd"]
    learning_rate: NonNegativeFloat
    layer_learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat
    halve_every: PositiveInt | None

    monitor: Annotated[list[PositiveInt], Field(min_length=1)]
    monitor_both_ways: bool
    patience: PositiveInt | None


class WhiteningSettings(Settings):
    enabled: bool
    dim: PositiveInt | None
    project: bool = False
    shrinkage: NonNegativeFloat
    database_only: bool


class CacheSettings(Settings):
    enabled: bool
    memory_gb: NonNegativeFloat
    device_share: Annotated[float, Field(ge=0, le=1)]
    disk_gb: NonNegativeFloat
    dir: str | None


class TrainingSettings(Settings):
    seed: Annotated[NonNegativeInt, Field(lt=2**31)]
    recipe: Recipe
    whitening: WhiteningSettings
    cache: CacheSettings
    checkpoint_minutes: NonNegativeFloat = 10
