"""Peak main memory of train.py and eval.py on generated images: `memory.py [IMAGES]... [--train-only]`.

The splits have Pitts250k's proportions. The images are small, and the descriptors have their usual size.
The trunk cache goes to disk, so it is not counted. `eval.py` runs the last model and all baselines on all images.
"""

import sys

import numpy as np
from common import SCRATCH, experiment, show
from PIL import Image

from netvlad.work import in_threads

WIDTH, HEIGHT = 96, 64
IMAGES_A_QUERY = 12


def generate(root, count):
    """Views of blotchy walls, 4 m apart along a road."""

    def photograph(first):
        random = np.random.default_rng(first)
        wall = Image.fromarray(random.integers(256, size=(16, 40, 3), dtype=np.uint8)).resize((200, 80), Image.BICUBIC)
        for number in range(first, min(first + IMAGES_A_QUERY, count)):
            role = "queries" if number == first + IMAGES_A_QUERY // 2 else "database"
            split = ["train", "val", "test"][3 * first // count]
            path = root / "images" / split / role / f"@{4 * number}@0@.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            left, top = 8 * (number - first), int(random.integers(16))
            wall.crop((left, top, left + WIDTH, top + HEIGHT)).save(path)

    list(in_threads(photograph, range(0, count, IMAGES_A_QUERY)))
    return ["data=folders", f"data.root={root}"]


if __name__ == "__main__":
    counts = sorted(int(count) for count in sys.argv[1:] if count.isdigit()) or [5000, 50_000]
    sets, rows = {count: generate(SCRATCH / str(count), count) for count in counts}, []
    options = [f"backbone.pixels={WIDTH * HEIGHT}", "trainer.max_epochs=1", "cache.memory_gb=0", "cache.device_share=0"]
    for count, data in sets.items():
        ran, _ = experiment("train", *data, *options, folder=SCRATCH / f"run-{count}")
        rows.append(["train.py", count, ran.megabytes / 1024, ran.seconds])
        print(rows[-1], file=sys.stderr, flush=True)
    for count, data in [] if "--train-only" in sys.argv else sets.items():
        ran, _ = experiment("eval", *data, f"model={SCRATCH}/run-{counts[-1]}/model.safetensors", "split=all")
        rows.append(["eval.py", count, ran.megabytes / 1024, ran.seconds])
        print(rows[-1], file=sys.stderr, flush=True)
    show(["command", "images", "peak GB", "seconds"], rows)
