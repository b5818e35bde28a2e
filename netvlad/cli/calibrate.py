"""`netvlad calibrate`."""

from pathlib import Path
from typing import Any, Literal

from netvlad.cli import output
from netvlad.cli.config import Config
from netvlad.cli.data import read_places, readable
from netvlad.cli.options import Options, Share, checked
from netvlad.errors import InputError
from netvlad.evaluation.compare import encode_split
from netvlad.evaluation.unknown import calibrate, check_threshold
from netvlad.model import load
from netvlad.places.splitting import with_roles, with_splits


class CalibrateOptions(Options):
    data: dict[str, Any]
    model: Path
    unknown_precision: Share
    split: Literal["train", "val", "test", "all"]
    output_dir: Path
    device: str
    skip_damaged: bool


def run(config: Config) -> None:
    options = checked(CalibrateOptions, config)
    model = load(options.model, options.device)
    places = (with_roles if options.split == "all" else with_splits)(read_places(options.data))
    (split,), _ = readable([places.split(options.split)], options.skip_damaged, options.output_dir / output.SKIPPED)
    encoded = encode_split(model, split)
    calibrate(model, split, encoded, options.unknown_precision)
    if model.notes.threshold is None:
        raise InputError(f"No threshold reaches unknown_precision={options.unknown_precision} here. Ask for less.")
    model.save(options.model)
    print(
        "Threshold {threshold:.4f}: precision {precision:.1f}% at recall {recall:.1f}%".format(
            **check_threshold(model, split, encoded)
        )
    )
