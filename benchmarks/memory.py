"""Peak main memory on generated images: `memory.py train|eval [IMAGES]... [TRAIN OVERRIDES]...`.

The images are small, and the descriptors have their usual size. Training's splits have Pitts250k's proportions, and
its trunk cache goes to disk, so it is not counted. `eval.py` runs an untrained default model and all baselines on
one split, in which one image in 96 is a query, since a city's database dwarfs its queries.
"""

import sys

import numpy as np
from common import SCRATCH, experiment, show
from PIL import Image

from netvlad.resources import folder_bytes
from netvlad.work import in_threads

VIEWS = 12  # of one wall
OVERRIDES = [argument for argument in sys.argv[2:] if "=" in argument]


def generate(root, count, width=96, height=64, images_a_query=VIEWS):
    """Views of blotchy walls, 4 m apart along a road."""

    def photograph(first):
        random = np.random.default_rng(first)
        wall = Image.fromarray(random.integers(256, size=(16, 40, 3), dtype=np.uint8)).resize(
            (200, 80), Image.Resampling.BICUBIC
        )
        for number in range(first, min(first + VIEWS, count)):
            role = "queries" if number % images_a_query == VIEWS // 2 else "database"
            split = ["train", "val", "test"][3 * first // count]
            path = root / "images" / split / role / f"@{4 * number}@0@.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            left, top = 8 * (number - first), int(random.integers(16))
            wall.crop((left, top, left + width, top + height)).save(path)

    list(in_threads(photograph, range(0, count, VIEWS)))
    return ["data=folders", f"data.root={root}"]


def train(count, *options):
    on_disk = ["backbone.pixels=6144", "trainer.max_epochs=1", "cache.memory_gb=0", "cache.device_share=0"]
    data = generate(SCRATCH / f"train-{count}", count)
    return experiment("train", *data, *on_disk, *options, *OVERRIDES, folder=SCRATCH / f"run-{count}")[0]


def evaluate(count):
    data, folder = generate(SCRATCH / f"eval-{count}", count, 64, 48, 96), SCRATCH / f"results-{count}"
    ran, _ = experiment("eval", *data, f"model={SCRATCH}/run-900/model.safetensors", "split=all", folder=folder)
    print(ran.output, f"{folder_bytes(folder) / 1e9:.2f} GB on disk", sep="\n", file=sys.stderr)
    return ran


if __name__ == "__main__":
    name, rows, counts = sys.argv[1], [], sorted(int(count) for count in sys.argv[2:] if count.isdigit())
    if name == "eval":
        train(900, "backbone.pixels=3072", "trainer.max_epochs=0")
    for count in counts or [10_000, 100_000]:
        ran = {"train": train, "eval": evaluate}[name](count)
        rows.append([f"{name}.py", count, ran.megabytes / 1024, ran.seconds])
        print(rows[-1], file=sys.stderr, flush=True)
    show(["command", "images", "peak GB", "seconds"], rows)
