"""Options that would have no effect are refused, so that nobody reports a setting that was never used."""

from collections.abc import Iterator
from typing import Any

from netvlad.errors import InputError

Config = dict[str, Any]
Idle = tuple[list[str], str]  # options, or groups of them as "name.", and why they do nothing

SET_BY_NETVLAD = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "default_root_dir"]


def refuse_idle_options(command: str, config: Config, given: list[str]) -> None:
    """`given` are the keys of the user's overrides."""
    rules = {"train": _train, "eval": _eval, "classify": _classify}.get(command)
    for options, reason in rules(config) if rules else []:
        for key in given:
            if any(key == option or (option.endswith(".") and key.startswith(option)) for option in options):
                raise InputError(f"{key} has no effect {reason}. Leave it out.")


def _train(config: Config) -> Iterator[Idle]:
    recipe = config["recipe"]
    yield [f"trainer.{name}" for name in SET_BY_NETVLAD], "here, where netvlad sets it"
    if config["trainer"]["max_epochs"] != recipe["epochs"]:
        yield ["recipe.epochs"], "beside trainer.max_epochs"
    if recipe["loss"] != "softmax":
        yield ["recipe.temperature"], f"with recipe.loss={recipe['loss']}"
    if recipe["learning_rate"] != config["backbone"]["learning_rate"]:
        yield ["backbone.learning_rate"], f"beside recipe.learning_rate={recipe['learning_rate']}"
    if config["backbone"]["train_from"] in (None, "none"):
        yield ["backbone.learning_rate"], "with backbone.train_from=none"
    if not config["whitening"]["enabled"]:
        yield ["whitening.dim", "whitening.shrinkage", "whitening.database_only"], "with whitening.enabled=false"
    if config["model"] and not config["resume"]:
        yield from _beside_a_model(config)


def _eval(config: Config) -> Iterator[Idle]:
    header = _header(config["model"]) if config["model"] else None
    if header and header["features"]["kind"] == "backbone":
        yield ["backbone"], "beside a model, whose own backbone the baselines share"
        if config["backbone"]["pixels"] != header["sizing"]["pixels"]:
            yield ["backbone.pixels"], f"beside a model, which sees images at {header['sizing']['pixels']:,} pixels"
        yield from _beside_a_model(config)
    elif not {"vlad", "bow"} & set(config["baselines"]):
        yield ["backbone", "backbone.name", "backbone.pixels"], "without the baselines vlad and bow"


def _classify(config: Config) -> Iterator[Idle]:
    dense_sift = ["step", "bin_size", "sampling", "samples"]
    if config["model"]:
        yield ["words", "two_stage", "curve_words", "backbone", "backbone.", *dense_sift], "beside a model"
    elif config["method"] == "vlad":
        yield [*dense_sift, "power", "mirror"], "with method=vlad"
    else:
        yield ["backbone", "backbone.name", "backbone.weights", "backbone.output_layer"], "without method=vlad"
    if config["method"] != "pyramid":
        yield ["levels"], "without method=pyramid"
    if config["sampling"] == "grid":
        yield ["samples"], "with sampling=grid"
    if config["test"]:
        yield ["holdout"], "beside a test folder"
    if not config["curves"]:
        yield ["curve_words", "curve_per_class", "repeats"], "without curves=true"


def _beside_a_model(config: Config) -> Iterator[Idle]:
    """A saved model has its own network and layer. An option that only repeats them does no harm."""
    header, reason = _header(config["model"]), "beside a model, which has its own"
    yield ["backbone.name"], reason
    if config["backbone"]["weights"] != "random":
        yield ["backbone.weights"], reason
    if header["features"]["kind"] != "backbone":
        return
    last = header["features"]["args"]["stages"][-1]["name"]
    if config["backbone"]["output_layer"] not in (last, last.split(".")[0]):
        yield ["backbone.output_layer"], f"{reason}: {last}"
    if recipe := config.get("recipe"):
        layer = header["aggregation"]["args"]
        yield ["recipe.init", "recipe.init_ratio"], reason
        for option, own in (("clusters", layer.get("num_clusters")), ("sides", layer.get("sides", False))):
            if recipe[option] != own:
                yield [f"recipe.{option}"], f"{reason}: {own}"


def _header(model: str) -> dict[str, Any]:
    from netvlad.model import read_header

    return read_header(model)
