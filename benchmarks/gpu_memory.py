"""Peak GPU memory at Pitts250k's counts and 480 x 640, and at a tenth of them: `gpu_memory.py [OVERRIDES]...`.

Each argument is one variant, such as "backbone=vgg16 recipe=paper". It runs on the simulated card, with tensors that
hold no data. Training and every search run at the full counts. The loops that only repeat one batch are cut short:
caching, the steps of a round, and evaluation's pass over the images once the baselines' sample is full.
"""

import gc
import logging
import os
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ.setdefault("SIMULATED_CUDA_GB", "80")  # on a smaller card, batches shrink
import simulation

simulation.install()

import numpy as np
import torch
import torch.fx.experimental._config
from common import DEVICE, SCRATCH, show
from jobs import create_job, run_job
from simulation.memory import card

from netvlad.devices import PRECISIONS
from netvlad.evaluation import compare, measure
from netvlad.evaluation.options import eval_options
from netvlad.features.local import ImageFeatures
from netvlad.features.sift import Sift
from netvlad.model import Model
from netvlad.places.places import Places, Split
from netvlad.retrieval.descriptors import Descriptors
from netvlad.scratch import ScratchFile
from netvlad.training import cache, mining, module, run
from netvlad.training.trainer import create_trainer
from netvlad.training.validation import Validation
from netvlad.vocabulary import Vocabulary

VARIANTS = [
    *(f"backbone={name}" for name in ("resnet18", "resnet50", "vgg16", "dinov2")),
    "backbone=vgg16 recipe=paper trainer.precision=float32",
]
COUNTS = {"train": (91_464, 7_824), "val": (78_648, 7_608), "test": (83_952, 8_280)}  # database images, queries
SIZE = (640, 480)
RANDOM = np.random.default_rng(0)


def pittsburgh(name, database, queries):
    """Panoramas of 24 views, the database's 8 m apart."""

    def views(count):
        east = np.arange(count) // 24 * 8 * database / count
        return Places(
            np.full(count, "blank.jpg", object), np.column_stack([east, np.full((count, 2), 2 * (count == queries))])
        )

    return Split(name, views(database), views(queries))


def blank(path, sizing, grey=False):
    return np.zeros((*sizing(SIZE)[::-1], 3), np.uint8)


def distinct_tuples(miner, *arguments, mine=mining.Miner.mine):
    """With no data all tuples would share their images, where a real batch is at its largest."""
    return RANDOM.integers(miner.first_query, size=mine(miner, *arguments).shape)


def first_windows(function, paths, *rest, map_batches=cache.map_batches, **options):
    return map_batches(function, paths[:256], *rest, **options)


def uploaded(trunk_cache, rows):
    return torch.empty(len(rows), *trunk_cache.shapes[trunk_cache.sizes[0]], dtype=trunk_cache.dtype, device=DEVICE)


def downloaded(image, device):
    """K-means needs descriptors that differ."""
    return (
        ImageFeatures(torch.rand(image.descriptors.shape), image.positions.cpu())
        if device == "cpu"
        else move(image, device)
    )


move = ImageFeatures.to
STAND_INS = [
    mock.patch("netvlad.images.batches.decode", blank),
    mock.patch("netvlad.training.cache.decode", blank),
    mock.patch("netvlad.features.sift.decode", blank),
    mock.patch.object(Sift, "detect", lambda *arguments: (np.ones((1500, 128), "f"), np.ones((1500, 2), "f"))),
    mock.patch("netvlad.vocabulary.kmeans", lambda points, count, *rest, **options: points[:count].clone()),
    mock.patch("netvlad.aggregation.vlad.kmeans", lambda points, count, *rest, **options: points[:count].clone()),
    mock.patch.object(Vocabulary, "assign", lambda self, x, count: x.new_empty(len(x), count, dtype=torch.int64)),
    mock.patch.object(ImageFeatures, "to", downloaded),
    mock.patch.object(ScratchFile, "write", lambda *arguments: None),
    mock.patch.object(ScratchFile, "read_into", lambda *arguments: None),
    mock.patch.object(compare, "check_known", lambda *arguments: None),  # it repeats the search on half of the map
    mock.patch.object(Model, "save", lambda *arguments: None),
    mock.patch.object(mining.Miner, "mine", distinct_tuples),
    mock.patch.object(cache, "map_batches", first_windows),
    mock.patch.object(cache, "free_disk", lambda folder: 10**15),
]


class Peaks(dict):
    """By stage. Nothing goes uncounted: what lies between the watched calls counts for the stage around them."""

    stage = None

    def _note(self):
        if self.stage:
            self[self.stage] = max(self.get(self.stage, 0), card.peak / 1e9)
        torch.cuda.reset_peak_memory_stats()

    @contextmanager
    def of(self, stage):
        self._note()
        outer, self.stage = self.stage, stage
        yield
        self._note()
        self.stage = outer

    def watch(self, stage, owner, name):
        return mock.patch.object(owner, name, self.of(stage)(getattr(owner, name)))


def train(overrides, splits, peaks, stages):
    """The cache is on disk, so the card holds none of it."""
    short = ["backbone.weights=random", "trainer.max_epochs=1", "+trainer.limit_train_batches=3"]
    on_disk = ["cache.device_share=0", "cache.memory_gb=0", "cache.disk_gb=1e6"]
    job, config = create_job([*short, *on_disk, *overrides], *splits, [SIZE] * sum(len(s.paths) for s in splits))
    precision = create_trainer(config["trainer"], job.folder)[1]
    peaks["stated"] = job.needs(PRECISIONS[precision]).compute / 1e9
    with (
        peaks.watch(stages[0], cache.TrunkCache, "fill"),
        peaks.watch(stages[1], module.Training, "_mine"),
        peaks.watch(stages[2], run, "_fit"),
        peaks.watch(stages[3], Validation, "_validate"),
        peaks.of(stages[4]),
    ):
        run_job(job, config)
    return job.model


def evaluate(model, split, peaks):
    """The search gets each dense method's descriptors at the split's full count. Bags are searched on the CPU."""
    few = replace(split, database=split.database[np.arange(1400)], queries=split.queries[np.arange(64)])

    def search_all(method, few, descriptors, *rest):
        if not descriptors.is_sparse:
            with Descriptors(len(split.paths), method.dim, SCRATCH) as whole, peaks.of("eval: searching"):
                whole.sizes[:] = 4 * method.dim
                measure.search_and_score(method, split, whole)
        return mock.Mock()

    with mock.patch.object(compare, "search_and_score", search_all), peaks.of("eval: embedding"):
        backbone = eval_options({}).backbone  # idle beside a model
        compare.Comparison(model, compare.BASELINES, backbone=backbone, device=DEVICE, scratch=SCRATCH).run(few, [SIZE])


def measure_variant(variant, share):
    splits = [pittsburgh(name, *(round(share * count) for count in counts)) for name, counts in COUNTS.items()]
    gc.collect()  # the last variant's model
    peaks, small = Peaks(), [pittsburgh(name, 1200, 96) for name in ("train", "val")]
    train([*variant.split(), "cache.enabled=false", "whitening.enabled=false"], small, peaks, ["no cache"] * 5)
    gc.collect()
    with mock.patch.object(cache.TrunkCache, "read", uploaded):
        model = train(variant.split(), splits[:2], peaks, ["caching", "mining", "steps", "validation", "whitening"])
    gc.collect()
    evaluate(model, splits[2], peaks)
    return peaks


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    card.backing = torch.device("meta")
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    for stand_in in STAND_INS:
        stand_in.start()
    stages = ["caching", "mining", "steps", "validation", "whitening", "no cache", "eval: embedding", "eval: searching"]
    rows = []
    for variant in sys.argv[1:] or VARIANTS:
        for share in (1, 0.1):
            peaks = measure_variant(variant, share)
            measured = [peaks[stage] for stage in stages]
            rows.append([variant, share, peaks["stated"], *measured, max(measured)])
            print(rows[-1], file=sys.stderr, flush=True)
    show(["GB", "share of the images", "stated need", *stages, "peak"], rows)
