"""Generated roads with the candidates that a search would give along them, and walls to take pictures of."""

import numpy as np
from PIL import Image, ImageDraw

from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.sequence import DEPTH, follow

DIMENSIONS = 256
SPACING = 5.0  # metres between a map's images


def road(*corners):
    """A function from metres along the road (n,) to positions (n, 3)."""
    corners = np.array(corners, float)
    along = np.concatenate([[0], np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum()])
    return lambda metres: np.column_stack([*(np.interp(metres, along, axis) for axis in corners.T), 0 * metres])


def evenly(length, start=0.0):
    return np.arange(start, length, SPACING)


def unevenly(length, rng, start=0.0):
    """Metres along a road, at 0.5 to 2.5 images a frame."""
    speeds = np.repeat(rng.uniform(0.5, 2.5, int(length)), rng.integers(8, 30, int(length)))
    metres = start + SPACING * speeds.cumsum()
    return metres[metres < length]


class World:
    """Places look alike within about `blur` metres. `noise` is that of a query, against a signal of 1."""

    def __init__(self, seed=0, blur=4.0, noise=4.0):
        self.rng, self.noise = np.random.default_rng(seed), noise
        self.waves = self.rng.normal(size=(3, DIMENSIONS)) / blur
        self.phases = self.rng.uniform(0, 2 * np.pi, DIMENSIONS)

    def photograph(self, positions, noise=None):
        views = np.sqrt(2) * np.cos(positions @ self.waves + self.phases)
        return views + (self.noise if noise is None else noise) * self.rng.normal(size=views.shape)

    def search(self, places, views):
        """The candidates of `views` in a map photographed at `places`. A view of zeros is a blank frame."""
        scores = views @ self.photograph(places, 0.5).T
        scores = (scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-9)
        ids = np.argsort(-scores, axis=1)[:, :DEPTH]
        scores = np.take_along_axis(scores, ids, 1)
        return Candidates(ids, scores / 16, scores, places[ids], 0 * scores, len(places)).without(~views.any(1))


def outcome(candidates, places, truth, mode, layout=None, radius=2 * SPACING):
    """Whether each frame's answer is right, and its confidence."""
    found = follow(candidates, layout or Layout(places), mode)
    errors = np.linalg.norm(places[found.ids[:, 0]] - truth, axis=1)
    return (errors <= radius) & (found.ids[:, 0] >= 0), found.confidence[:, 0]


def wall(seed, frames, step=40):
    """A painted wall (96, W, 3) that is long enough for so many `views`."""
    rng, width = np.random.default_rng(seed), frames * step + 128
    picture = Image.new("RGB", (width, 96), "grey")
    draw = ImageDraw.Draw(picture)
    for x in rng.uniform(0, width, width // 2):
        corners = np.array([x, rng.uniform(0, 96)]) + rng.uniform(-12, 12, (3, 2))
        draw.polygon(corners.ravel().tolist(), tuple(rng.integers(0, 256, 3).tolist()))
    return np.asarray(picture)


def views(painted, places, seed=0, step=40):
    """Pictures (96, 128, 3) from these places along a wall, each with its own noise. Neighbours overlap."""
    rng = np.random.default_rng(seed)
    crops = [painted[:, round(place * step) :][:, :128] for place in places]
    return [(0.9 * crop + rng.normal(10, 2, crop.shape)).clip(0, 255).astype(np.uint8) for crop in crops]
