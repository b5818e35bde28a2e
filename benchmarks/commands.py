"""Every command and Python call beside its floor: `commands.py MODEL [--rows NAME...] [--sizes N...] [--dinov2]`.

The photos are crops of sets that nothing was tuned on. The floor is importing torch, plus decoding the photos, plus
one pass of the backbone at this machine's matrix rate or of OpenCV's SIFT on every core. It leaves out training steps,
k-means, matching and SVMs. A command and its floor run at the same precision, which each row names.

`--rows` takes shell patterns, such as 'search*'. The rows that make their inputs run too.
"""

import argparse
import contextlib
import sys
from collections import deque
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import av
import torch
from common import CLOCK, DEVICE, PRECISION, SCRATCH, command, matrix_rate, operations, python, show, timed
from photos import data_set, drive

import netvlad
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import decode
from netvlad.images.sizing import Sizing
from netvlad.work import in_threads

CHECKOUT = Path(__file__).absolute().parents[1]
SAMPLE = 50  # photos that the floors are timed on


class Row(NamedTuple):
    """One process to time, in the folder of a data set."""

    arguments: list  # Python's
    floor: tuple[str, ...]  # what it must do for each photo: attributes of `Floors`
    needs: tuple[str, ...]  # the rows that write its inputs


def tool(words, *floor, needs=()):
    return Row(["-m", "netvlad", *words.split()], floor, needs)


def script(words, *floor):
    name, *overrides = words.split()
    return Row([CHECKOUT / name, *overrides], floor, ())


def call(code, *floor, needs=()):
    return Row(["-c", f"import netvlad, numpy as np; from netvlad.images.find import images_in\n{code}"], floor, needs)


FOLDERS, PLACES = "data=folders data.root=.", "netvlad.read('folders', root='.')"
MAP, SIFT_MAP = ("index",), ("index, SIFT",)
FRAME_BY_FRAME = """camera = netvlad.Localiser('map')
for frame in images_in('images'):
    camera.locate(frame)"""
ROWS = {
    "train.py": script(f"train.py {FOLDERS} output_dir=run", "backbone"),
    "train.py recipe=places": script(
        f"train.py {FOLDERS} recipe=places recipe.epochs=1 output_dir=by-place", "backbone"
    ),
    "Python train": call(f"netvlad.train({PLACES}, output_dir='python-run')", "backbone"),
    "eval.py": script(f"eval.py model=model {FOLDERS} split=all", "backbone", "sift"),
    "Python evaluate": call(f"netvlad.evaluate('model', {PLACES}, baselines=[], split='all')", "backbone"),
    "check": tool(f"check {FOLDERS}", "decoding"),
    "embed .npz": tool("embed model images -o e.npz", "backbone"),
    "embed .h5": tool("embed model images -o e.h5", "backbone"),
    "Python embed": call("netvlad.load('model').embed('images')", "backbone"),
    "shrink": tool("shrink model images --dim 1024 -o small", "backbone"),
    "eval, two models": tool(
        f"eval model=[model,small] {FOLDERS} split=all baselines=[]", "backbone", "backbone", needs=("shrink",)
    ),
    "index": tool("index model images -o map", "backbone"),
    "info": tool("info map", needs=MAP),
    "search": tool("search map images", "backbone", needs=MAP),
    "search, one photo": tool("search map first.jpg", needs=MAP),
    "search --rerank": tool("search map images --rerank 20", "backbone", needs=MAP),
    "search --near": tool("search map images --near 0,0,1000", "backbone", needs=MAP),
    "search --sequence": tool("search map images --sequence", "backbone", needs=MAP),
    "Python search": call("netvlad.Map('map').search('images')", "backbone", needs=MAP),
    "Python search by vector": call(
        "netvlad.Map('map').search_vectors(np.load('e.npz')['embeddings'])", needs=(*MAP, "embed .npz")
    ),
    "Python Localiser": call(FRAME_BY_FRAME, "backbone", needs=MAP),
    "Python LoopCloser": call("netvlad.LoopCloser('model', skip_recent=10).add('images')", "backbone"),
    "remove": tool("remove map train/database/@0@0@.jpg", needs=MAP),
    "index, video": tool("index model drive.mp4 --positions drive.gpx -o video-map", "backbone", "video"),
    "search, video": tool("search video-map drive.mp4", "backbone", "video", needs=("index, video",)),
    "pairs": tool("pairs model images -o pairs.txt", "backbone"),
    "pairs, no model": tool("pairs images -o sift-pairs.txt", "sift"),
    "fit sift-bow": tool("fit sift-bow images -o sift", "sift"),
    "index, SIFT": tool("index sift images -o sift-map", "sift", needs=("fit sift-bow",)),
    "search --verify, SIFT": tool("search sift-map images --verify", "sift", needs=SIFT_MAP),
    "classify": tool("classify train=classes output_dir=scenes", "decoding"),
    "label": tool("label scenes/classifier.safetensors classes", "decoding", needs=("classify",)),
    "index, no model": tool("index images -o fitted-map", "dinov2"),
}


class Floors:
    """Seconds a photo, for each kind of work. Each is timed when first asked for, beside the row that asks."""

    def __init__(self, paths):
        self.paths, self.count = paths[:SAMPLE], len(paths)

    def _each(self, function):
        return timed(list, in_threads(function, self.paths))[0] / len(self.paths)

    def _network(self, model_file):
        model = netvlad.load(model_file)
        pixels = torch.tensor(decode(self.paths[0], model.sizing)[None], device=DEVICE)
        arithmetic = operations(lambda: model.features(pixels)) / matrix_rate()
        return self._each(lambda path: decode(path, model.sizing)) + arithmetic

    @cached_property
    def decoding(self):
        return self._each(lambda path: decode(path, Sizing(SIFT_PIXELS, enlarge=False)))

    @cached_property
    def sift(self):
        return self._each(lambda path: Sift().detect(decode(path, Sizing(SIFT_PIXELS, enlarge=False), grey=True)))

    @cached_property
    def backbone(self):
        return self._network("model")

    @cached_property
    def dinov2(self):
        return self._network("fitted-map/model.safetensors")

    @cached_property
    def video(self):
        """Every frame must be decoded, though only some are taken."""
        with av.open("drive.mp4") as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            return timed(deque, container.decode(video=0), 0)[0] / self.count


def chosen_rows(patterns, with_dinov2):
    """The names that match, and those of the rows that they need, in the table's order."""
    names = {name for name in ROWS if any(fnmatch(name, pattern) for pattern in patterns)}
    for name in reversed(ROWS):  # a row needs only earlier ones
        if name in names:
            names.update(ROWS[name].needs)
    return [name for name in ROWS if name in names and (with_dinov2 or "dinov2" not in ROWS[name].floor)]


def precision(row):
    """Of the command and of its floor alike. Only a backbone runs in 16 bits."""
    if not {"backbone", "dinov2"} & set(row.floor):
        return "float32"
    return f"{PRECISION}, SIFT in float32" if "sift" in row.floor else PRECISION


def measure(names, model, count, importing):
    """For each row, its seconds, megabytes and ratio to its floor on `count` photos."""
    folder = SCRATCH / str(count)
    paths = data_set(folder, count)
    (folder / "model").symlink_to(model)
    (folder / "first.jpg").symlink_to(paths[0])
    if any("video" in ROWS[name].floor for name in names):
        drive(paths, folder / "drive.mp4")
    floors = Floors(paths)
    with contextlib.chdir(folder):
        for name in names:
            try:
                ran = python(*ROWS[name].arguments)
            except SystemExit as failure:  # the other rows are still worth having
                print(f"{name}, {count} photos, failed:\n{failure}", flush=True)
                yield None, None, None
                continue
            floor = importing + count * sum(getattr(floors, work) for work in ROWS[name].floor)
            print(f"{name}, {count} photos: {ran.seconds:.1f} s, and a floor of {floor:.1f} s", flush=True)
            yield ran.seconds, round(ran.megabytes), ran.seconds / floor


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a trained ResNet18 model")
    parser.add_argument("--rows", nargs="+", default=["*"], help=f"from: {'; '.join(ROWS)}")
    parser.add_argument("--sizes", nargs="+", type=int, default=[50, 500], help="numbers of photos")
    parser.add_argument("--dinov2", action="store_true", help="also the rows that run DINOv2, which are slow on a CPU")
    options = parser.parse_args()
    names = chosen_rows(options.rows, options.dinov2)
    if not names:
        parser.error("no row is left: check --rows, or add --dinov2")

    importing = min(python("-c", "import torch").seconds for _ in range(3))
    starts = [["import torch", importing]]
    for words in ("--help", "embed --typo", "train typo=1") if options.rows == ["*"] else ():
        starts.append([words, min(command(*words.split(), check=False).seconds for _ in range(3))])
    show(["", CLOCK], starts)

    headers, rows = ["", "both sides in"], [[name, precision(ROWS[name])] for name in names]
    for count in options.sizes:
        headers += [f"{count}: {CLOCK}", "MB", "over floor"]
        for row, figures in zip(rows, measure(names, options.model.absolute(), count, importing), strict=True):
            row.extend(figures)
    show(headers, rows)
    if any(None in row for row in rows):
        sys.exit("The rows with no figures failed.")


if __name__ == "__main__":
    main()
