"""`netvlad calibrate`."""

import logging
from pathlib import Path
from typing import Any, Literal

from netvlad.cli import output
from netvlad.cli.config import Config
from netvlad.cli.data import read_places, readable
from netvlad.cli.options import LARGER_DISK, Options, ScratchOptions, Share, checked
from netvlad.errors import InputError
from netvlad.evaluation.measure import encode_split, evaluation_needs
from netvlad.evaluation.unknown import calibrate, check_threshold, few_queries
from netvlad.model import load
from netvlad.places.check import with_caveats
from netvlad.places.splitting import with_roles, with_splits

log = logging.getLogger(__name__)


class CalibrateOptions(Options):
    data: dict[str, Any]
    model: Path
    unknown_precision: Share
    split: Literal["train", "val", "test", "all"]
    output_dir: Path
    cache: ScratchOptions
    device: str
    skip_damaged: bool


def run(config: Config) -> None:
    options = checked(CalibrateOptions, config)
    model = load(options.model, options.device)
    places = (with_roles if options.split == "all" else with_splits)(read_places(options.data))
    split, scratch = places.split(options.split), options.cache.dir or options.model.parent
    evaluation_needs(model, split).check(model.device, scratch, less_disk=LARGER_DISK)
    (split,), _ = readable([split], options.skip_damaged, options.output_dir / output.SKIPPED)
    split = with_caveats(split)
    with encode_split(model, split, scratch) as descriptors:
        calibrate(model, split, descriptors, options.unknown_precision)
        if model.notes.threshold is None:
            raise InputError(f"No threshold reaches unknown_precision={options.unknown_precision} here. Ask for less.")
        model.save(options.model)
        found = check_threshold(model, split, descriptors)
    for note in [*split.caveats, *few_queries(split)]:
        log.warning("Note: %s", note)
    figures = "Threshold {threshold:.4f}: precision {precision:.1f}% at recall {recall:.1f}%".format(**found)
    print(f"{figures}, on the queries that set it")
