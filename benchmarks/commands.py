"""Every command and Python call, on a small input and on a larger one: `commands.py MODEL [TIMES]`.

The photos are crops of sets that nothing was tuned on, 100 of them and TIMES (10) as many. The floor is
importing torch, plus decoding the photos, plus the backbone's arithmetic at this machine's measured
matrix rate or OpenCV's SIFT on every core.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
from common import DEVICE, SCRATCH, command, data, python, show, side_by_side, timed
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import netvlad
from netvlad.devices import pick_dtype
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import decode
from netvlad.images.find import images_in
from netvlad.images.sizing import Sizing
from netvlad.work import in_threads

MODEL, CHECKOUT = Path(sys.argv[1]).absolute(), Path(__file__).absolute().parents[1]


def write_photos(root, count):
    """A data set in the `@` layout, and the same photos as two classes."""
    random, sources = (np.random.default_rng(0), images_in(data("sceaux_castle")) + images_in(data("sacre_coeur")))
    for place in range(count // 2):
        image = Image.open(sources[place % len(sources)]).convert("RGB").resize((900, 700))
        split, corner = (["train"] * 6 + ["val"] * 2 + ["test"] * 2)[place % 10], random.integers(0, 380, 2)
        for role in ("database", "queries"):
            left, top = corner + random.integers(0, 40, 2)
            path = root / "images" / split / role / f"@{place * 60}@0@.jpg"
            link = root / "classes" / str(place % len(sources) < 11) / f"{role}{place}.jpg"
            for folder in (path.parent, link.parent):
                folder.mkdir(parents=True, exist_ok=True)
            image.crop((left, top, left + 341, top + 256)).save(path)
            link.symlink_to(path)
    return images_in(root / "images")


def floors(paths):
    """Seconds an image: with the backbone, with SIFT, and to decode."""
    model, square = netvlad.load(MODEL), torch.randn(2048, 2048, device=DEVICE).to(pick_dtype(DEVICE))
    rate = 2 * 2048**3 / side_by_side(lambda: square @ square, rounds=5)[0]
    with FlopCounterMode(display=False) as counter:
        model.features(torch.tensor(decode(paths[0], model.sizing)[None], device=DEVICE))
    decoding, _ = timed(list, in_threads(lambda path: decode(path, model.sizing), paths))
    sizing = Sizing(SIFT_PIXELS, enlarge=False)
    sift, _ = timed(list, in_threads(lambda path: Sift().detect(decode(path, sizing, grey=True)), paths))
    return decoding / len(paths) + counter.get_total_flops() / rate, sift / len(paths), decoding / len(paths)


def runs(paths, cnn, sift, decoding):
    """Each one's name, Python's arguments, and the floor for an image."""
    folders, tool = ["data=folders", "data.root=."], ["-m", "netvlad"]
    call = "import netvlad; from netvlad.images.find import images_in; images = images_in('images'); "
    yield "train.py", [CHECKOUT / "train.py", *folders, "output_dir=run"], cnn
    yield "eval.py", [CHECKOUT / "eval.py", f"model={MODEL}", *folders, "split=all"], cnn + sift
    yield "check", [*tool, "check", *folders], decoding
    yield "embed .npz", [*tool, "embed", MODEL, "images", "-o", "e.npz"], cnn
    yield "embed .h5", [*tool, "embed", MODEL, "images", "-o", "e.h5"], cnn
    yield "Python embed", ["-c", f"{call}netvlad.load({str(MODEL)!r}).embed(images)"], cnn
    yield "index", [*tool, "index", MODEL, "images", "-o", "map"], cnn
    yield "search", [*tool, "search", "map", "images"], cnn
    yield "search, one photo", [*tool, "search", "map", paths[0]], 0
    yield "Python search", ["-c", f"{call}netvlad.Map('map').search(images)"], cnn
    yield "pairs", [*tool, "pairs", MODEL, "images", "-o", "pairs.txt"], cnn
    yield "fit sift-bow", [*tool, "fit", "sift-bow", "images", "-o", "sift"], sift
    yield "index, SIFT", [*tool, "index", "sift", "images", "-o", "sift-map"], sift
    yield "search --verify, SIFT", [*tool, "search", "sift-map", "images", "--verify"], sift
    yield "classify", [*tool, "classify", "train=classes", "output_dir=scenes"], decoding
    yield "label", [*tool, "label", "scenes/classifier.safetensors", "classes"], decoding


importing = min(python("-c", "import torch").seconds for _ in range(3))
quick = [
    [words, min(command(*words.split(), check=False).seconds for _ in range(3))]
    for words in ("--help", "embed --typo", "train typo=1")
]
show(["", "seconds"], [["import torch", importing], *quick])
rows = {}
for count in (100, 100 * int(sys.argv[2] if sys.argv[2:] else 10)):
    paths = write_photos(SCRATCH / str(count), count)
    for name, arguments, floor in runs(paths, *floors(paths[:100])):
        with contextlib.chdir(SCRATCH / str(count)):
            ran = python(*arguments)
        rows.setdefault(name, [name]).extend(
            [ran.seconds, round(ran.megabytes), ran.seconds / (importing + count * floor)]
        )
show(["", "100: s", "MB", "over floor", f"{count}: s", "MB", "over floor"], rows.values())
