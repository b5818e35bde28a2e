"""Every command and Python call, on a small input and on a larger one: `commands.py MODEL [TIMES]`.

The photos are crops of sets that nothing was tuned on, 100 of them and TIMES (10) as many. The floor is
importing torch, plus decoding the photos, plus the backbone's arithmetic at this machine's measured
matrix rate or OpenCV's SIFT on every core.
"""

import contextlib
import sys
from pathlib import Path

import torch
from common import DEVICE, SCRATCH, command, matrix_rate, operations, python, show, timed
from photos import data_set

import netvlad
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import decode
from netvlad.images.sizing import Sizing
from netvlad.work import in_threads

MODEL, CHECKOUT = Path(sys.argv[1]).absolute(), Path(__file__).absolute().parents[1]


def floors(paths):
    """Seconds an image: with the backbone, with SIFT, and to decode."""
    model = netvlad.load(MODEL)
    work = operations(lambda: model.features(torch.tensor(decode(paths[0], model.sizing)[None], device=DEVICE)))
    decoding, _ = timed(list, in_threads(lambda path: decode(path, model.sizing), paths))
    sizing = Sizing(SIFT_PIXELS, enlarge=False)
    sift, _ = timed(list, in_threads(lambda path: Sift().detect(decode(path, sizing, grey=True)), paths))
    return decoding / len(paths) + work / matrix_rate(), sift / len(paths), decoding / len(paths)


def runs(paths, cnn, sift, decoding):
    """Each one's name, Python's arguments, and the floor for an image."""
    folders, tool = ["data=folders", "data.root=."], ["-m", "netvlad"]
    yield "train.py", [CHECKOUT / "train.py", *folders, "output_dir=run"], cnn
    yield "eval.py", [CHECKOUT / "eval.py", f"model={MODEL}", *folders, "split=all"], cnn + sift
    yield "check", [*tool, "check", *folders], decoding
    yield "embed .npz", [*tool, "embed", MODEL, "images", "-o", "e.npz"], cnn
    yield "embed .h5", [*tool, "embed", MODEL, "images", "-o", "e.h5"], cnn
    yield "Python embed", ["-c", f"import netvlad; netvlad.load({str(MODEL)!r}).embed('images')"], cnn
    yield "index", [*tool, "index", MODEL, "images", "-o", "map"], cnn
    yield "search", [*tool, "search", "map", "images"], cnn
    yield "search, one photo", [*tool, "search", "map", paths[0]], 0
    yield "Python search", ["-c", "import netvlad; netvlad.Map('map').search('images')"], cnn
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
    paths = data_set(SCRATCH / str(count), count)
    for name, arguments, floor in runs(paths, *floors(paths[:100])):
        with contextlib.chdir(SCRATCH / str(count)):
            ran = python(*arguments)
        rows.setdefault(name, [name]).extend(
            [ran.seconds, round(ran.megabytes), ran.seconds / (importing + count * floor)]
        )
show(["", "100: s", "MB", "over floor", f"{count}: s", "MB", "over floor"], rows.values())
