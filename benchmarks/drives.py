"""Real routes, and drives along them that stop and change speed."""

from pathlib import Path

import numpy as np
from common import SCRATCH, data
from PIL import Image, ImageFilter
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sets import REPORTING, london, nordland

import netvlad
from netvlad.places.places import Split

SPEEDS = 0.5, 2.5  # frames of the route for each frame of the drive
STOPS = 0.25  # the share of stretches that end in one


def uneven(length, seed):
    """The frames of a route that a drive takes. Each stretch has its own speed, and some end in a stop."""
    random, speeds = np.random.default_rng(seed), []
    while sum(speeds) < length:
        speeds += [random.uniform(*SPEEDS)] * random.integers(8, 30)
        speeds += [0] * random.integers(4, 20) * (random.random() < STOPS)
    frames = np.cumsum([0, *speeds]).round().astype(int)
    return frames[frames < length]


def shaken(path, seed):
    """Another picture from the same spot, with a sensor's noise and a shift of up to 1%."""
    random, image = np.random.default_rng(seed), Image.open(path).convert("RGB")
    width, height = image.size
    left, top = random.uniform(0, 0.01, 2) * image.size
    image = image.resize(image.size, Image.Resampling.BICUBIC, (left, top, left + 0.99 * width, top + 0.99 * height))
    noisy = np.asarray(image) + random.normal(0, 2, (height, width, 1))
    return _saved(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), f"shaken-{seed}-{Path(path).stem}")


def chained(photos, shortest=20):
    """Photos of `london`, which have no order, as drives one after another."""
    offsets = photos.positions[None, :, :2] - photos.positions[:, None, :2]
    distances = np.linalg.norm(offsets, axis=2)
    facing = np.column_stack([np.sin(np.radians(photos.headings)), np.cos(np.radians(photos.headings))])
    is_ahead = (np.vecdot(offsets, facing[:, None]) > distances / 2) & (distances < 30) & (facing @ facing.T > 0)
    thumbnails = np.array([np.ravel(Image.open(path).resize((8, 6))) for path in photos.paths])
    costs = distances + cdist(thumbnails, thumbnails, "cityblock") / thumbnails[0].size / 2  # keep to one camera
    costs = np.where(is_ahead, np.minimum(costs, 60), 60)
    following = {one: other for one, other in zip(*linear_sum_assignment(costs), strict=True) if costs[one, other] < 60}
    rows = []
    for first in sorted(set(following) - set(following.values())):
        chain = [first]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        rows += chain if len(chain) >= shortest else []
    return photos[np.array(rows)]


def streets(name):
    split = london(name)
    return Split(name, split.database, chained(split.queries))


def pan(frames=160, step=20):
    """A camera that moves slowly past a row of rooms, so that neighbouring frames share nine tenths of their view."""
    rooms = sorted(data("scene15/train").glob("[Oo]ffice/*"))
    wall = np.hstack([Image.open(room).convert("L").resize((256, 200)) for room in rooms[: frames * step // 256 + 3]])
    day, random = Image.fromarray(wall), np.random.default_rng(0)
    dusk = day.point(lambda grey: 120 * (grey / 255) ** 2).filter(ImageFilter.GaussianBlur(2))
    paths = [_saved(day.crop((frame * step, 0, frame * step + 220, 160)), f"day-{frame}") for frame in range(frames)]
    for frame in range(frames):
        noisy = dusk.crop((frame * step + 10, 50, frame * step + 210, 195)) + random.normal(0, 3, (145, 200))
        paths.append(_saved(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), f"dusk-{frame}"))
    positions = np.column_stack([np.tile(np.arange(frames), 2), np.zeros(2 * frames)])
    places = netvlad.Places(paths, positions, is_query=np.arange(2 * frames) >= frames, radius=2, unit="frames")
    return places.split("all")


def _saved(image, name):
    image.save(path := SCRATCH / f"{name}.png", compress_level=1)
    return str(path)


TUNING_ROUTES = {"nordland to 899": lambda: nordland(0, 900), "london val": lambda: streets("val"), "pan": pan}
REPORTING_ROUTES = {name: REPORTING[name] for name in ("nordland", "night", "corridor")}
