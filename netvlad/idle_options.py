"""Options that would have no effect are refused, so that nobody reports a setting that was never used."""

from collections.abc import Iterator
from typing import Any

from netvlad.config import Config, as_list
from netvlad.errors import InputError

Idle = tuple[list[str], str]  # options, or groups of them as "name.", and why they do nothing


def refuse_idle_options(command: str, config: Config, given: list[str]) -> None:
    """Raise `InputError` if one of the `given` keys, the user's overrides, has no effect in `config`."""
    rules = {"train": _train, "eval": _eval, "classify": _classify}.get(command)
    if rules is None:
        return
    for options, reason in rules(config):
        for key in given:
            if any(key == option or (option.endswith(".") and key.startswith(option)) for option in options):
                raise InputError(f"{key} has no effect {reason}. Leave it out.")


def _train(config: Config) -> Iterator[Idle]:
    config = {"aggregator": {"name": "netvlad"}} | config
    recipe = config["recipe"]
    if "logger" in config["trainer"]:
        yield ["logger", "logger."], "beside trainer.logger"
    if config["aggregator"].get("name") != "netvlad" or "_target_" in config["aggregator"]:
        layer = ["recipe.clusters", "recipe.sides", "recipe.max_dim", "recipe.init", "recipe.init_ratio"]
        yield layer, "without aggregator=netvlad"
    if config["trainer"]["max_epochs"] != recipe["epochs"]:
        yield ["recipe.epochs"], "beside trainer.max_epochs"
    if recipe["loss"] != "softmax":
        yield ["recipe.temperature"], f"with recipe.loss={recipe['loss']}"
    if recipe["loss"] != "multi_similarity":
        yield ["recipe.multi_similarity."], f"with recipe.loss={recipe['loss']}"
    if recipe.get("batches") == "places":
        mining = ["batch_queries", "negatives", "candidates", "share_batch", "reuse_descriptors"]
        positives = ["positive_radius", "min_positive_distance", "max_heading_gap"]
        yield [f"recipe.{name}" for name in mining + positives], "with batches by place"
    else:
        yield ["recipe.batch_places", "recipe.place_images", "recipe.look_alikes"], "without recipe=places"
    if not config.get("augment", {}).get("enabled"):
        kinds = ("crop", "perspective", "colour", "night", "views")
        yield [f"augment.{name}" for name in kinds], "without augment.enabled=true"
    if recipe["learning_rate"] != config["backbone"]["learning_rate"]:
        yield ["backbone.learning_rate"], f"beside recipe.learning_rate={recipe['learning_rate']}"
    if config["backbone"]["train_from"] in (None, "none"):
        yield ["backbone.learning_rate"], "with backbone.train_from=none"
    if not config["whitening"]["enabled"]:
        options = ["whitening.dim", "whitening.rank", "whitening.shrinkage", "whitening.database_only"]
        yield options, "with whitening.enabled=false"
    if config["whitening"]["dim"] or config["whitening"].get("project"):
        yield ["whitening.rank"], "on a whitening that projects"
    if config["model"] and not config["resume"]:
        yield from _beside_a_model(config)


def _eval(config: Config) -> Iterator[Idle]:
    models = [path for path in as_list(config["model"]) if not path.lower().endswith((".npz", ".h5", ".hdf5"))]
    config = config | {"model": models[0] if models else None}  # the baselines share the first model's backbone
    header = _header(config["model"]) if models else None
    if header and header["features"]["kind"] == "backbone":
        yield ["backbone"], "beside a model, whose own backbone the baselines share"
        if config["backbone"]["pixels"] != header["sizing"]["pixels"]:
            yield ["backbone.pixels"], f"beside a model, which sees images at {header['sizing']['pixels']:,} pixels"
        yield from _beside_a_model(config)
    elif not {"vlad", "bow"} & set(config["baselines"]):
        yield (
            ["backbone", "backbone.name", "backbone._target_", "backbone.pixels"],
            "without the baselines vlad and bow",
        )


def _classify(config: Config) -> Iterator[Idle]:
    dense_sift = ["step", "bin_size", "sampling", "samples"]
    if config["model"]:
        yield ["words", "two_stage", "curve_words", "backbone", "backbone.", *dense_sift], "beside a model"
    elif config["method"] == "vlad":
        yield [*dense_sift, "power", "mirror"], "with method=vlad"
    else:
        network = ["backbone", "backbone.name", "backbone._target_", "backbone.weights", "backbone.output_layer"]
        yield network, "without method=vlad"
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
    yield ["backbone.name", "backbone._target_"], reason
    if config["backbone"]["weights"] != "random":
        yield ["backbone.weights"], reason
    if header["features"]["kind"] != "backbone":
        return
    last = header["features"]["args"]["stages"][-1]["name"]
    asked = config["backbone"]["output_layer"]
    if asked != "auto" and not f"{last}.".startswith(f"{asked}."):
        yield ["backbone.output_layer"], f"{reason}: {last}"
    if recipe := config.get("recipe"):
        layer = header["aggregation"]["args"]
        yield ["recipe.init", "recipe.init_ratio", "recipe.max_dim", "aggregator."], reason
        if config["aggregator"].get("name") != header["aggregation"]["kind"]:
            yield ["aggregator"], f"{reason}: {header['aggregation']['kind']}"
        for option, own in (("clusters", layer.get("num_clusters")), ("sides", layer.get("sides", False))):
            if recipe[option] != own:
                yield [f"recipe.{option}"], f"{reason}: {own}"


def _header(model: str) -> dict[str, Any]:
    from netvlad.model import read_header

    return read_header(model)
