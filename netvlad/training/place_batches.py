"""Batches of P places by K images, with places that look alike drawn together."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from torch import Tensor

from netvlad.errors import InputError
from netvlad.places.place_set import PlaceSet
from netvlad.training.batches import Embed, Plan
from netvlad.training.memory import DescriptorMemory
from netvlad.training.settings import Recipe

MIN_EPOCH_STEPS = 40  # a small set is gone through several times an epoch, so that validation does not dominate
SKETCH_DIM = 1024  # of a place's remembered descriptor; its cosines are off by about 1 / sqrt(1024)


class PlaceBatches:
    """The `BatchSource` for images grouped by place. The ranks share each batch, so their number changes nothing.

    A round is a random few thousand places. Each of its batches starts from a few random ones, and adds those whose
    descriptors, as the steps last computed them, are nearest. Neighbours on the ground are kept out of one batch.
    """

    def __init__(self, images: PlaceSet, recipe: Recipe) -> None:
        self.images, self.recipe = images, recipe
        self.counts = np.bincount(images.places)  # each place's number of images
        self.firsts = np.cumsum(self.counts) - self.counts  # and its first image; the others follow it
        self.centres = np.add.reduceat(images.positions, self.firsts) / self.counts[:, None]
        # Positions are in units of the negative radius, so images over 1 apart are negatives.
        if len(self.counts) < 2 or np.linalg.norm(np.ptp(images.positions, axis=0)) <= 1:
            raise InputError("Training by place needs places that lie apart. Add places, or lower data.radius.")
        self.batch_places = min(recipe.batch_places, len(self.counts))
        self.place_images = min(recipe.place_images, int(self.counts.max()))
        self.pass_steps = len(self.counts) // self.batch_places  # a shuffle decides which few places wait a pass
        self.passes = math.ceil(MIN_EPOCH_STEPS / self.pass_steps)
        self.summary = f"{len(self.counts):,} places in {len(images.paths):,} images"
        # There are none, but the shape tells a resumed run whether the data is the same.
        self.hard_negatives = np.zeros((len(self.counts), 0), int)
        self.memory = DescriptorMemory(len(self.counts))
        self.signs: Tensor | None = None

    def batches_per_step(self, world: int) -> int:
        """The ranks share one batch, so that the loss sees all its pairs."""
        return 1

    def epoch_steps(self, world: int) -> int:
        """The steps of whole passes over the places, at least `MIN_EPOCH_STEPS`."""
        return self.passes * self.pass_steps

    def epoch_images(self) -> int:
        """Each step embeds P x K images."""
        return self.epoch_steps(1) * self.batch_places * self.place_images

    def rounds(self, world: int, epoch: int, random: np.random.Generator) -> list[np.ndarray]:
        """The places (steps, P) of each round."""
        used = self.pass_steps * self.batch_places
        rounds_per_pass = min(math.ceil(used / self.recipe.refresh_queries), self.pass_steps)
        rounds = []
        for _ in range(self.passes):
            places = random.permutation(len(self.counts))[:used].reshape(self.pass_steps, self.batch_places)
            rounds += np.array_split(places, rounds_per_pass)
        return rounds

    def choose(self, anchors: np.ndarray, embed: Embed, random: np.random.Generator) -> np.ndarray:
        """The images (steps, P, K). A place with fewer than K repeats some, which augmentation then makes differ."""
        slots = np.arange(self.place_images)
        chosen = []
        for place in self._group_look_alikes(anchors.ravel()):
            shuffled = self.firsts[place] + random.permutation(self.counts[place])
            chosen.append(shuffled[slots % len(shuffled)])
        return np.reshape(chosen, (*anchors.shape, self.place_images))

    def _group_look_alikes(self, places: np.ndarray) -> np.ndarray:
        """Reorder shuffled places, so that each run of P is a batch made of groups that look alike."""
        if self.memory.vectors is None:  # no step has run, so all look the same
            sketches = np.zeros((len(places), 1))
        else:
            sketches = self.memory.read(places).cpu().float().numpy()
        centres = self.centres[places]
        neighbours = cKDTree(centres).query_ball_point(centres, 1)
        is_unused = np.ones(len(places), bool)
        order: list[int] = []
        while len(order) < len(places):
            is_apart = np.ones(len(places), bool)  # from the places of this batch
            for slot in range(self.batch_places):
                allowed = is_unused & is_apart
                if not allowed.any():
                    allowed = is_unused
                if slot % self.recipe.look_alikes == 0:  # a new group starts from the next place in the shuffle
                    pick = int(allowed.argmax())
                    similarities = sketches @ sketches[pick]
                else:
                    pick = int(np.where(allowed, similarities, -np.inf).argmax())
                order.append(pick)
                is_unused[pick] = False
                is_apart[neighbours[pick]] = False
        return places[order]

    def plans(self, anchors: np.ndarray, chosen: np.ndarray, steps: range) -> Iterator[Plan]:
        """The batch of each of `steps`. Images of two places are negatives only if they also lie apart."""
        for images in chosen[steps].reshape(len(steps), -1):
            labels, positions = self.images.places[images], self.images.positions[images]
            same_place = labels[:, None] == labels
            positives = same_place & ~np.eye(len(images), dtype=bool)
            negatives = ~same_place & (cdist(positions, positions) > 1)
            yield Plan(images, positives, negatives, labels)

    def observe(self, images: np.ndarray, descriptors: Tensor) -> None:
        """Keep a count sketch of each place's mean descriptor: flip signs at random, and sum into `SKETCH_DIM` bins."""
        means = descriptors.unflatten(0, (-1, self.place_images)).mean(1)
        if self.signs is None:
            # A hash of the dimension's index in place of a generator, to be the same in every run and on every rank.
            index = torch.arange(means.shape[1], device=means.device)
            bits = index * index * 40_503 % 65_521 % 2
            self.signs = 1 - 2 * bits
        padded = F.pad(means * self.signs, (0, -means.shape[1] % SKETCH_DIM))
        sketches = F.normalize(padded.unflatten(1, (-1, SKETCH_DIM)).sum(1))
        self.memory.write(self.images.places[images[:: self.place_images]], sketches)
