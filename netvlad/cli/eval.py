"""`python eval.py` and `netvlad eval`."""

import logging
from pathlib import Path
from typing import Any

from netvlad import launcher
from netvlad.config import Config, is_dated
from netvlad.devices import pick_device
from netvlad.evaluation.evaluate import evaluate
from netvlad.evaluation.options import eval_options
from netvlad.outputs import REPORT
from netvlad.places.readers import read_also, read_places

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    options = {key: value for key, value in config.items() if key not in ("model", "data", "also")}
    if is_dated(folder := Path(config["output_dir"])) and not config["cache"]["dir"]:
        options["cache"] = {"dir": folder.parent, "keep": False}  # the same command, run again, has another date
    # A mistake shows before the data is read.
    eval_options(options).check_methods(has_any=bool(config["model"]), has_model=bool(config["model"]))
    with launcher.joined():
        pick_device(launcher.own_device(config["device"]))
        launcher.check_same(config, "their options")
        places = launcher.on_first(lambda: _read_data(config))
        results = evaluate(config["model"], places, settings=config, **options)
        if launcher.is_first():
            print(results)
        where = " in a data set's folder" if isinstance(places, dict) else ""
        log.info("Results are in %s; open %s%s to see the matches.", config["output_dir"], REPORT, where)


def _read_data(config: Config) -> Any:
    others = read_also(config.get("also"))
    places: Any = read_places(config["data"])
    if others:
        places = {_name(config["data"], others): places} | others
    return places


def _name(data: Config, taken: Config) -> str:
    """The first data set has no name of its own, so it takes that of its folder or table."""
    source = data.get("path") or data.get("root") or data.get("queries") or ""
    name = Path(source).stem.lstrip(".")
    while not name or name in taken:
        name = f"{name}_data".lstrip("_")
    return name
