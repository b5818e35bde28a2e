"""A generated street for trying the pipeline: distinct house fronts, revisited from other spots in other light."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.places.folders import read_folders
from netvlad.places.places import Places
from netvlad.work import in_threads

SIZE = (256, 192)  # of a photo
FRONT = (512, 256)  # of the drawing of one place, from which its photos are cut
SPACING = 60  # metres between places
SYNTHETIC = "The data is synthetic: a generated street, which says nothing about real photos."


def make_demo(
    root: PathLike = "outputs/street", train: int = 400, val: int = 100, test: int = 100, seed: int = 0
) -> Places:
    """Write that many places for each split, with two database images and two queries each."""
    splits = ["train"] * train + ["val"] * val + ["test"] * test

    def photograph(place: int) -> None:
        random = np.random.default_rng([seed, place])
        front = _draw_front(random)
        for shot, role in enumerate(["database", "database", "queries", "queries"]):
            offset = random.uniform(-4, 4)
            path = Path(root, "images", splits[place], role, f"@{place * SPACING + offset:.2f}@{shot}@.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            _view(front, offset, role == "queries", random).save(path, quality=90)

    finished = Path(root, f".street-{train}-{val}-{test}-{seed}")
    if not finished.exists():
        _clear(Path(root))
        begun = Path(root, ".street-unfinished")
        begun.parent.mkdir(parents=True, exist_ok=True)
        begun.touch()
        list(in_threads(photograph, range(len(splits))))
        begun.replace(finished)
    return replace(read_folders(root), caveats=(SYNTHETIC,))


def _clear(root: Path) -> None:
    """Remove an earlier generated street. A folder that holds anything else is refused."""
    markers = list(root.glob(".street-*"))
    files = [path for path in (root / "images").rglob("*") if not path.is_dir()]
    if foreign := [path for path in files if not (markers and re.fullmatch(r"@-?\d+\.\d\d@[0-3]@\.jpg", path.name))]:
        raise InputError(f"The demo is written to {root}, which holds {foreign[0]}. Choose another output_dir.")
    for path in files + markers:
        path.unlink()


def _colour(random: np.random.Generator, low: int, high: int) -> tuple[int, ...]:
    return tuple(np.clip(random.uniform(low, high) + random.normal(0, 18, 3), 0, 255).astype(int).tolist())


def _draw_front(random: np.random.Generator) -> Image.Image:
    """A row of houses, each with its own size, colours, roof and windows."""
    front = Image.new("RGB", FRONT, (175, 200, 230))
    draw = ImageDraw.Draw(front)
    left, ground = 0, 215
    while left < FRONT[0]:
        width, top = int(random.integers(70, 150)), int(random.integers(25, 100))
        draw.rectangle((left, top, left + width, ground), _colour(random, 110, 210), "black")
        if random.random() < 0.5:
            draw.polygon([(left, top), (left + width / 2, top - 25), (left + width, top)], _colour(random, 50, 110))
        window = [draw.rectangle, draw.ellipse][random.integers(2)]
        across, down = random.integers(18, 44, 2).tolist()
        glass, (wide, tall) = _colour(random, 20, 80), random.uniform(0.35, 0.8, 2)
        for x in range(left + 6, left + width - across + 6, across):
            for y in range(top + 8, ground - down, down):
                window((x, y, x + across * wide, y + down * tall), glass)
        left += width
    draw.rectangle((0, ground, *FRONT), (90, 90, 95))
    return front


def _view(front: Image.Image, offset: float, revisit: bool, random: np.random.Generator) -> Image.Image:
    """A photo from `offset` metres along the street. Each has its own traffic, and revisits come in poorer light."""
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * [150, 108] * random.uniform(0.8, 1)
    corners += random.uniform(-14, 14, (4, 2)) + np.array([FRONT[0] / 2 + 16 * offset, FRONT[1] / 2])
    view = front.transform(SIZE, Image.Transform.QUAD, corners.ravel().tolist(), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(view)
    for _ in range(random.integers(1, 4)):
        x, y = random.uniform(-30, SIZE[0] - 30), random.uniform(125, 165)
        draw.rounded_rectangle((x, y, x + 70, y + 28), 9, tuple(random.integers(0, 255, 3).tolist()))
        for wheel in (x + 8, x + 46):
            draw.ellipse((wheel, y + 20, wheel + 16, y + 36), "black")
    pixels = np.asarray(view, np.float32) / 255
    if revisit:
        pixels = pixels ** float(random.uniform(0.7, 1.8)) * random.uniform(0.45, 1, 3).astype(np.float32)
        pixels += 0.04 * random.standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
