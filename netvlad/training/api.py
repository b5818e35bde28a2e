"""`netvlad.train`: training from Python, with the options and the files of `train.py`."""

import inspect
import os
import signal
from collections.abc import Sequence
from typing import Any

from netvlad import guard, signals
from netvlad.aggregation import AGGREGATORS, Aggregator
from netvlad.config import Config, as_list, dated_folder, with_defaults
from netvlad.errors import InputError
from netvlad.features.options import with_backbone_config
from netvlad.files import PathLike
from netvlad.idle_options import refuse_idle_options
from netvlad.model import Model
from netvlad.places.places import Places
from netvlad.training import run_folder
from netvlad.training.building import Objects
from netvlad.training.experiment import run_experiment

PLAIN_TYPES = (str, int, float, bool, type(None), os.PathLike)


def train(
    places: Places | Sequence[Places], output_dir: PathLike | None = None, epochs: int | None = None, **options: Any
) -> Model:
    """Train on `places`, as `train.py` does, and return the finished model. The run's files go to `output_dir`.

    With `recipe="places"`, a list of `Places` is mixed. The first of them gives validation and test.

    `options` are those of `configs/train.yaml`. A group takes a name or a dict: `backbone="dinov2"`,
    `recipe={"name": "paper", "clusters": 32}`, `trainer={"precision": "float32"}`, `seed=1`. These also take objects:

    - `val_data` and `test_data`: `Places`.
    - `model`: a `Model` to fine-tune. It is copied, and stays as it is.
    - `backbone`: a module from (B, 3, H, W) to a feature map.
    - `aggregator`: an `Aggregator`, or its class.
    - `loss`: a callable that takes `descriptors, positives, negatives`, as those of `netvlad.losses` do.
    - `callbacks`, `logger` and the values of `trainer`: Lightning's.

    To go on with a stopped run, make the same call with `resume=output_dir`.
    """
    sources = places if isinstance(places, Sequence) else [places]
    if not sources or not all(isinstance(source, Places) for source in sources):
        raise InputError('Give train the places to learn from, such as netvlad.read("folders", root=DIR).')
    objects, plain = _separate_objects(sources[0], options)
    objects.also = {str(number): source for number, source in enumerate(sources[1:], start=1)}
    if output_dir is not None:
        plain["output_dir"] = output_dir
    if epochs is not None:
        plain["recipe.epochs"] = epochs
    config, given = with_defaults("train", plain)
    config["data"] = {"name": run_folder.FROM_PYTHON}
    if config["resume"]:
        config = run_folder.resumed_config(config, given)
    is_distributed = config["trainer"]["devices"] != 1 or config["trainer"]["num_nodes"] != 1
    if is_distributed and config["output_dir"] is None:
        raise InputError("The processes of several devices must share a folder. Give output_dir.")
    config["output_dir"] = config["output_dir"] or str(dated_folder("train"))
    refuse_idle_options("train", config, given)
    try:
        with signals.handled(second_interrupt=signal.default_int_handler), guard.new_command():
            guard.protect([config["model"], config["backbone"].get("weights")])
            return run_experiment(config, objects).model
    except signals.Stopped as stop:
        if stop.signal == signal.SIGINT:
            raise KeyboardInterrupt(stop.way_on) from None
        raise SystemExit(f"Stopped by {stop.signal.name}. {stop.way_on}") from None


def _is_plain(value: Any) -> bool:
    """Whether a YAML config can hold this value."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN_TYPES)


def _separate_objects(places: Places, options: Config) -> tuple[Objects, Config]:
    """Split the options into Python objects and plain values. The latter name each object, for config.yaml."""
    options = with_backbone_config(options)
    objects = Objects(data=places)
    aggregator = options.get("aggregator")
    if inspect.isclass(aggregator) and issubclass(aggregator, Aggregator):
        options["aggregator"] = {"name": AGGREGATORS.name_of(aggregator)}
    for name in ("val_data", "test_data", "model", "aggregator", "loss"):
        if not _is_plain(options.get(name)):
            setattr(objects, name, options.pop(name))
    if objects.aggregator is not None:
        if not isinstance(objects.aggregator, Aggregator):
            raise InputError("An aggregator must subclass netvlad.Aggregator.")
        options["aggregator"] = {"name": AGGREGATORS.name_of(type(objects.aggregator))}
    if objects.loss is not None:
        options["loss"] = getattr(objects.loss, "__name__", type(objects.loss).__name__)
    if "loss" in options:
        options["recipe.loss"] = options.pop("loss")
    trainer = dict(options.pop("trainer", {}))
    for name in ("callbacks", "logger"):
        if not _is_plain(options.get(name)):
            trainer[name] = [*as_list(trainer.get(name)), *as_list(options.pop(name))]
    for name, value in trainer.items():
        if _is_plain(value):
            options[f"trainer.{name}"] = value
        else:
            objects.trainer[name] = value
    return objects, options
