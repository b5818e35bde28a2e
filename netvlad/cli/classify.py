"""`netvlad classify`."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from tabulate import tabulate

from netvlad.classification import figures
from netvlad.classification.classifier import Classifier, Describer
from netvlad.classification.dataset import Labelled, draw_each, read_sets
from netvlad.classification.experiment import Experiment
from netvlad.classification.svm import mean_accuracy
from netvlad.cli import output
from netvlad.cli.config import Config
from netvlad.cli.options import BackboneOptions, Options, Seed, checked
from netvlad.devices import pick_device
from netvlad.errors import InputError
from netvlad.features.dense_sift import DenseSift, Sampling
from netvlad.features.local import Extractor
from netvlad.files import write_csv, write_json
from netvlad.fitting import sizing_for
from netvlad.images.survey import decoded_size, sound_images
from netvlad.model import load, place_features

log = logging.getLogger(__name__)

CLASSIFIER, MATRIX, EXAMPLES, CURVES = "classifier.safetensors", "confusion", "confusions.png", "curves"
RESULTS = {output.METRICS: "metrics", CLASSIFIER: "classifier", f"{MATRIX}.csv": "results", f"{CURVES}.csv": "results"}
RESULTS |= dict.fromkeys([f"{MATRIX}.png", EXAMPLES, f"{CURVES}.png"], "figure")
DEFAULT_WORDS = {"bow": 250, "pyramid": 600, "vlad": 16}
CONFUSIONS_SHOWN = 5


class ClassifyOptions(Options):
    train: Path
    test: Path | None
    holdout: Annotated[float, Field(gt=0, lt=1)]
    per_class: PositiveInt | None
    method: Literal["bow", "pyramid", "vlad"]
    model: Path | None
    backbone: BackboneOptions
    words: PositiveInt | None
    two_stage: bool
    step: PositiveInt
    bin_size: PositiveInt
    sampling: Sampling
    samples: PositiveInt
    levels: Annotated[int, Field(ge=0, le=4)]
    power: PositiveFloat
    mirror: bool | None
    curves: bool
    curve_words: list[PositiveInt]
    curve_per_class: list[PositiveInt]
    repeats: PositiveInt
    output_dir: Path
    device: str
    seed: Seed
    skip_damaged: bool


def run(config: Config) -> None:
    options = checked(ClassifyOptions, config)
    folder = options.output_dir
    output.check_folder(folder, RESULTS | {output.SKIPPED: "skipped images"})
    classes, train, test = read_sets(options.train, options.test, options.holdout, options.seed)
    if options.per_class:
        counts = np.bincount(train.labels)
        if counts.min() < options.per_class:
            raise InputError(
                f"per_class={options.per_class} is out of reach: {classes[counts.argmin()]} has {counts.min()} "
                "training images. Ask for no more than that."
            )
        train = train.take(draw_each(train.labels, options.per_class, np.random.default_rng(options.seed)))
    experiment, describer = _set_up(options, train, test, len(classes))
    train, test = experiment.train, experiment.test
    describer, svm = experiment.fit(describer, options.mirror)
    output.set_aside(folder, RESULTS)
    Classifier(describer, svm, classes).save(folder / CLASSIFIER)
    if options.curves:
        experiment.hold(test.paths.tolist())
    metrics = _report(folder, classes, test, svm.predict(experiment.describe(describer, test.paths)))
    metrics |= {"method": options.method, "train_images": len(train.paths), "test_images": len(test.paths)}
    metrics |= {
        "penalty": svm.penalty,
        "mirror": describer.mirror,
        "cross_validated_accuracy": None if np.isnan(svm.validated) else svm.validated,
    }
    write_json(folder / output.METRICS, "metrics", metrics)
    if options.curves:
        word_counts = [] if options.model else options.curve_words
        points = list(experiment.curves(describer, word_counts, options.curve_per_class, options.repeats))
        rows = [[point.varied, point.value, accuracy] for point in points for accuracy in point.accuracies]
        write_csv(folder / f"{CURVES}.csv", "results", [["varied", "value", "accuracy"], *rows])
        figures.draw_curves(points, folder / f"{CURVES}.png")
    log.info("Results are in %s. Label new images with: netvlad label %s IMAGES", folder, folder / CLASSIFIER)


def _set_up(options: ClassifyOptions, train: Labelled, test: Labelled, classes: int) -> tuple[Experiment, Describer]:
    device, first_test = pick_device(options.device), len(train.paths)
    sizes = sound_images(
        decoded_size, [*train.paths, *test.paths], options.skip_damaged, options.output_dir / output.SKIPPED
    )
    rows = np.array(list(sizes))
    train, test = train.take(rows[rows < first_test]), test.take(rows[rows >= first_test] - first_test)
    if len(set(train.labels)) < classes or not len(test.paths):
        raise InputError("Without the damaged images, a training class or the test set is empty.")
    model = load(options.model, device) if options.model else None
    features: Extractor
    if model:
        features, sizing = model.features, model.sizing
    else:
        dense = DenseSift(options.step, options.bin_size, options.sampling, options.samples)
        features = options.backbone.create() if options.method == "vlad" else dense
        place_features(features, device)
        sizing = sizing_for(features, list(sizes.values())[: len(train.paths)], options.backbone.pixels)
    if model and options.method == "pyramid" and not model.is_sparse:
        raise InputError(f"method=pyramid needs visual words, and {options.model} gives vectors. Use method=vlad.")
    settings = options.levels, options.power, options.two_stage, options.seed
    experiment = Experiment(options.method, features, sizing, device, train, test, *settings)
    words = options.words or DEFAULT_WORDS[options.method]
    return experiment, experiment.describer_of(model) if model else experiment.fit_describer(words)


def _report(folder: Path, classes: list[str], test: Labelled, predicted: np.ndarray) -> dict[str, Any]:
    counts = np.zeros((len(classes),) * 2, int)
    np.add.at(counts, (test.labels, predicted), 1)
    by_class = {
        name: 100 * row[label] / row.sum()
        for label, (name, row) in enumerate(zip(classes, counts, strict=True))
        if row.any()
    }
    mistakes = sorted(((a, p) for a, p in np.argwhere(counts) if a != p), key=lambda pair: -counts[pair])
    confusions = {
        f"{classes[a]} as {classes[p]}: {counts[a, p]}": test.paths[(test.labels == a) & (predicted == p)].tolist()
        for a, p in mistakes[:CONFUSIONS_SHOWN]
    }
    accuracy = mean_accuracy(test.labels, predicted)
    print(tabulate(by_class.items(), ["class", "accuracy"], floatfmt=".1f", disable_numparse=[0]))
    print(f"\nMean per-class accuracy: {accuracy:.1f}% on {len(predicted):,} images")
    rows = [[name, *row] for name, row in zip(classes, counts.tolist(), strict=True)]
    write_csv(folder / f"{MATRIX}.csv", "results", [["actual \\ predicted", *classes], *rows])
    figures.draw_confusion_matrix(counts, classes, folder / f"{MATRIX}.png")
    if confusions:
        print("Commonest confusions:", *confusions, sep="\n  ")
        figures.draw_confusions(confusions, folder / EXAMPLES)
    return {"accuracy": accuracy, "per_class": by_class, "confusions": confusions}
