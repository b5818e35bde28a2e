"""The interface of a batch sampler. Images are numbered as in `Job.step_paths`."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from netvlad.training.memory import DescriptorMemory

Embed = Callable[[np.ndarray], Iterable[Tensor]]  # from image numbers to their descriptors (n, d), in chunks


class Plan(NamedTuple):
    """One batch before it is loaded: its M images, and for each one as an anchor its positives and its negatives."""

    images: np.ndarray  # (M,)
    positives: np.ndarray  # (M, M) bool
    negatives: np.ndarray  # (M, M) bool
    labels: np.ndarray | None = None  # (M,) places. All ranks share a plan that has these, and each embeds a part.


class BatchSource(Protocol):
    """Chooses the images of each training step.

    An epoch is divided into mining rounds. Before each round, the source chooses its images with the model's current
    descriptors. Anchors are what it builds batches around: queries for `Miner`, and places for `PlaceBatches`.
    """

    summary: str  # what it trains on, for the log
    hard_negatives: np.ndarray  # (anchors, n): the hardest of the last round; checkpoints hold them
    memory: DescriptorMemory  # descriptors from earlier steps; checkpoints hold them too

    def batches_per_step(self, world: int) -> int:
        """`world`, the number of ranks, if each takes its own batch, and 1 if they share one."""

    def epoch_images(self) -> int:
        """About how many images the steps of an epoch embed."""

    def epoch_steps(self, world: int) -> int:
        """The number of steps in an epoch on `world` ranks."""

    def rounds(self, world: int, epoch: int, random: np.random.Generator) -> list[np.ndarray]:
        """The anchors of each of the epoch's rounds, as an array with a row for each step."""

    def choose(self, anchors: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """Mine the images for a round's anchors. They depend on the weights, so checkpoints hold them."""

    def plans(self, anchors: np.ndarray, chosen: np.ndarray, steps: range) -> Iterator[Plan]:
        """This rank's batches for those steps of the round, given what `choose` returned."""

    def observe(self, images: np.ndarray, descriptors: Tensor) -> None:
        """Receive the descriptors (M, d) that a step has computed. It must not wait for the device."""
