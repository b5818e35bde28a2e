"""`netvlad classify`."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from tabulate import tabulate

from netvlad import outputs
from netvlad.classification import figures
from netvlad.classification.classifier import Classifier
from netvlad.classification.dataset import Labelled, draw_by_class, read_sets
from netvlad.classification.describer import Describer
from netvlad.classification.experiment import Experiment
from netvlad.classification.svm import mean_accuracy
from netvlad.config import Config
from netvlad.devices import pick_device
from netvlad.errors import InputError
from netvlad.features.dense_sift import DenseSift, Sampling
from netvlad.features.local import Extractor
from netvlad.features.options import BackboneOptions
from netvlad.files import write_csv, write_json
from netvlad.fitting import sizing_for
from netvlad.images.sizing import Size
from netvlad.images.survey import decoded_size, sound_images
from netvlad.model import Model, load, place_features
from netvlad.options import Options, Seed, checked

log = logging.getLogger(__name__)

CLASSIFIER = "classifier.safetensors"
RESULTS = {  # the files in output_dir, with their kinds
    outputs.METRICS: "metrics",
    CLASSIFIER: "classifier",
    "confusion.csv": "results",
    "curves.csv": "results",
    "confusion.png": "figure",
    "confusions.png": "figure",
    "curves.png": "figure",
}
DEFAULT_WORDS = {"bow": 250, "pyramid": 600, "vlad": 16}  # VLAD keeps a whole descriptor a word, so few serve
CONFUSIONS_SHOWN = 5


class ClassifyOptions(Options):
    """configs/classify.yaml says what each one does."""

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
    """Train a classifier, test it, and write it with its results."""
    options = checked(ClassifyOptions, config)
    folder = options.output_dir
    outputs.check_folder(folder, RESULTS | {outputs.SKIPPED: "skipped images"})
    classes, train, test = read_sets(options.train, options.test, options.holdout, options.seed)
    if options.per_class:
        train = _take_per_class(train, classes, options.per_class, options.seed)
    train, test, train_sizes = _readable(options, train, test, classes)

    experiment, model = _set_up(options, train, test, train_sizes)
    describer, svm = experiment.fit(model, options.mirror)
    outputs.set_aside(folder, RESULTS)
    Classifier(describer, svm, classes).save(folder / CLASSIFIER)

    if options.curves:  # they will need these features again
        experiment.cached_features(test.paths.tolist())
    (test_descriptors,) = experiment.describe(describer, test.paths)
    metrics = _report(folder, classes, test, svm.predict(test_descriptors)) | {
        "method": options.method,
        "train_images": len(train.paths),
        "test_images": len(test.paths),
        "penalty": svm.penalty,
        "mirror": describer.mirror,
        "cross_validated_accuracy": None if np.isnan(svm.validated) else svm.validated,
    }
    write_json(folder / outputs.METRICS, "metrics", metrics)
    if options.curves:
        _write_curves(options, experiment, describer)
    log.info("Results are in %s. Label new images with: netvlad label %s IMAGES", folder, folder / CLASSIFIER)


def _take_per_class(train: Labelled, classes: list[str], per_class: int, seed: int) -> Labelled:
    counts = np.bincount(train.labels)
    if counts.min() < per_class:
        raise InputError(
            f"per_class={per_class} is out of reach: {classes[counts.argmin()]} has {counts.min()} "
            "training images. Ask for no more than that."
        )
    return train.take(draw_by_class(train.labels, per_class, np.random.default_rng(seed)))


def _readable(
    options: ClassifyOptions, train: Labelled, test: Labelled, classes: list[str]
) -> tuple[Labelled, Labelled, list[Size]]:
    """Both sets without their damaged images, if those may be skipped, and the sizes of the training images."""
    paths, first_test = [*train.paths, *test.paths], len(train.paths)
    sizes = sound_images(decoded_size, paths, options.skip_damaged, options.output_dir / outputs.SKIPPED)
    rows = np.array(list(sizes))
    train, test = train.take(rows[rows < first_test]), test.take(rows[rows >= first_test] - first_test)
    if len(set(train.labels)) < len(classes) or not len(test.paths):
        raise InputError("Without the damaged images, a training class or the test set is empty.")
    return train, test, list(sizes.values())[: len(train.paths)]


def _set_up(options: ClassifyOptions, train: Labelled, test: Labelled, sizes: list[Size]) -> tuple[Experiment, Model]:
    """The experiment, and the user's model or a new one."""
    device = pick_device(options.device)
    model = load(options.model, device) if options.model else None
    if model and options.method == "pyramid" and not model.is_sparse:
        raise InputError(f"method=pyramid needs visual words, and {options.model} gives vectors. Use method=vlad.")
    if model:
        features, sizing = model.features, model.sizing
    else:
        features = _create_features(options)
        place_features(features, device)
        sizing = sizing_for(features, sizes, options.backbone.pixels)
    settings = options.model_dump(include={"levels", "power", "two_stage", "seed"})
    experiment = Experiment(options.method, features, sizing, device, train, test, **settings)
    return experiment, model or experiment.fit_model(options.words or DEFAULT_WORDS[options.method])


def _create_features(options: ClassifyOptions) -> Extractor:
    if options.method == "vlad":
        return options.backbone.create(for_places=False)
    return DenseSift(options.step, options.bin_size, options.sampling, options.samples)


def _report(folder: Path, classes: list[str], test: Labelled, predicted: np.ndarray) -> dict[str, Any]:
    """Print the accuracy, and write the confusion matrix and its pictures. Returns their part of metrics.json."""
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (test.labels, predicted), 1)
    sizes = counts.sum(1)
    by_class = {name: 100 * counts[label, label] / sizes[label] for label, name in enumerate(classes) if sizes[label]}
    accuracy = mean_accuracy(test.labels, predicted)
    print(tabulate(by_class.items(), ["class", "accuracy"], floatfmt=".1f", disable_numparse=[0]))
    print(f"\nMean per-class accuracy: {accuracy:.1f}% on {len(predicted):,} images")

    rows = [[name, *row] for name, row in zip(classes, counts.tolist(), strict=True)]
    write_csv(folder / "confusion.csv", "results", [["actual \\ predicted", *classes], *rows])
    figures.draw_confusion_matrix(counts, classes, folder / "confusion.png")

    mistakes = [(actual, guess) for actual, guess in np.argwhere(counts) if actual != guess]
    confusions = {}
    for actual, guess in sorted(mistakes, key=lambda pair: -counts[pair])[:CONFUSIONS_SHOWN]:
        title = f"{classes[actual]} as {classes[guess]}: {counts[actual, guess]}"
        confusions[title] = test.paths[(test.labels == actual) & (predicted == guess)].tolist()
    if confusions:
        print("Commonest confusions:", *confusions, sep="\n  ")
        figures.draw_confusions(confusions, folder / "confusions.png")
    return {"accuracy": accuracy, "per_class": by_class, "confusions": confusions}


def _write_curves(options: ClassifyOptions, experiment: Experiment, describer: Describer) -> None:
    word_counts = [] if options.model else options.curve_words  # a saved model's words are fixed
    points = list(experiment.curves(describer, word_counts, options.curve_per_class, options.repeats))
    rows = [[point.varied, point.value, accuracy] for point in points for accuracy in point.accuracies]
    write_csv(options.output_dir / "curves.csv", "results", [["varied", "value", "accuracy"], *rows])
    figures.draw_curves(points, options.output_dir / "curves.png")
