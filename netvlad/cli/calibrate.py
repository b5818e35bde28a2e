"""`netvlad calibrate`."""

import logging
from pathlib import Path
from typing import Any, Literal

from netvlad import outputs
from netvlad.config import Config
from netvlad.evaluation.leakage import choose_split
from netvlad.evaluation.measure import SplitStorage, encode_split, evaluation_needs
from netvlad.evaluation.unknown import calibrate, check_enough_queries, few_queries
from netvlad.model import load
from netvlad.options import LARGER_DISK, Options, ScratchOptions, Share, checked
from netvlad.places.check import with_caveats
from netvlad.places.preparing import readable
from netvlad.places.readers import read_places
from netvlad.retrieval.confidence import known_threshold

log = logging.getLogger(__name__)


class CalibrateOptions(Options):
    data: dict[str, Any]
    model: Path
    unknown_precision: Share
    split: Literal["train", "val", "test", "all"] | None
    output_dir: Path
    cache: ScratchOptions
    device: str
    skip_damaged: bool


def run(config: Config) -> None:
    options = checked(CalibrateOptions, config)
    model = load(options.model, options.device)
    split = choose_split(read_places(options.data), options.split, {"model": model}, preferred=["val"])
    check_enough_queries(split)
    scratch = options.cache.dir or options.model.parent
    evaluation_needs(model, split).check(model.device, scratch, less_disk=LARGER_DISK)
    (split,), _ = readable([split], options.skip_damaged, options.output_dir / outputs.SKIPPED)
    split = with_caveats(split)
    with encode_split(model, SplitStorage(split, scratch, resumable=False)) as encoded:
        found = calibrate(model, encoded, options.unknown_precision)
    model.save(options.model)
    for note in [*split.caveats, *few_queries(split)]:
        log.warning("Note: %s", note)
    figures = "precision {precision:.1f}% at recall {recall:.1f}%".format(**found)
    print(f"Known from a confidence of {known_threshold(model.notes):.3f}: {figures}, on queries held out from the fit")
    print(f"Wrote this to {options.model}")
