"""Models that need no labels: VLAD and bag of words on SIFT or on a pretrained backbone."""

import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from netvlad.aggregation import VLAD, BagOfWords
from netvlad.devices import pick_device
from netvlad.errors import InputError, check_choice
from netvlad.features.backbone import Backbone
from netvlad.features.dense_sift import DenseSift
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.features.pretrained import PRESETS, create_backbone
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import Source
from netvlad.images.sizing import Size, Sizing
from netvlad.images.survey import header_size, read_all
from netvlad.model import Images, Model, as_list, place_features
from netvlad.vocabulary import check_words
from netvlad.whitening import Whitening, spread

FEATURES = ("sift", "dense-sift", *PRESETS)
KINDS = [f"{features}-{aggregation}" for features in FEATURES for aggregation in ("vlad", "bow")]

MIN_PIXELS, MAX_PIXELS = 128 * 96, 640 * 480
SAMPLE_VALUES = 2**28  # numbers in the descriptors that a vocabulary is learned from, by default
VLAD_WORDS = 128
FEATURES_A_WORD = 8
WORDS_REACHED = 0.99  # a tree shares its words out among branches, and rounds
MIN_WHITENED = 100  # images


def sizing_for(features: Extractor, sizes: Sequence[Size], pixels: int | None = None) -> Sizing:
    """By default a backbone sees every image at the size of the median one, up to 640 x 480."""
    if not isinstance(features, Backbone):
        return Sizing(pixels or SIFT_PIXELS, enlarge=False)
    median = statistics.median_low(width * height for width, height in sizes)
    return Sizing(pixels or min(max(median, MIN_PIXELS), MAX_PIXELS), features.stride)


def sample_rows(images: int, features: Extractor, sizing: Sizing, words: int | None = None) -> list[int]:
    """The images to learn a vocabulary from: as many as fit in memory, or as `words` needs."""
    each = features.expected_count(sizing.pixels)
    return spread(images, max(SAMPLE_VALUES // features.dim, FEATURES_A_WORD * (words or 0)) // each + 1)


def bow_descriptors(words: int | None) -> int:
    """How many descriptors a bag of words is learned from, where the images have them."""
    return max(10**6, FEATURES_A_WORD * (words or 0))


def bow_options(features: Extractor) -> dict[str, Any]:
    """The arguments of `BagOfWords` that suit these features."""
    learned = isinstance(features, Backbone)
    return {"signatures": not learned, "query_words": 3 if learned else 5}


def extract(
    features: Extractor, sizing: Sizing, images: Sequence[Source], device: torch.device, enough: float = math.inf
) -> list[ImageFeatures]:
    """The features of each image, or of the first that have `enough` descriptors between them."""
    extracted = []
    for image in features.each(images, sizing, device):
        extracted.append(image.to("cpu"))
        if (enough := enough - len(image.descriptors)) <= 0:
            break
    return extracted


def draw_descriptors(sample: Sequence[ImageFeatures], most: int, seed: int = 0) -> torch.Tensor:
    """About `most` descriptors (N, D), evenly from all images. Flat patches, which have none, are left out."""
    share = most / max(sum(len(image.descriptors) for image in sample), 1)
    generator = torch.Generator().manual_seed(seed)
    masks = [(torch.rand(len(x), generator=generator) < share) & x.any(1) for x, _ in sample]
    counts = [int(mask.sum()) for mask in masks]
    if sum(counts) < 2:
        raise InputError("The images have no local features. Give photos with some detail in them.")
    drawn = torch.empty(sum(counts), sample[0].descriptors.shape[1])  # joining pieces would hold it twice
    for part, image, mask in zip(drawn.split(counts), sample, masks, strict=True):
        part.copy_(image.descriptors[mask])
    return drawn


def fit_on_features(
    aggregation: str,
    features: Extractor,
    sizing: Sizing,
    sample: Sequence[ImageFeatures],
    device: torch.device,
    words: int | None = None,
    seed: int = 0,
) -> Model:
    """A `vlad` or `bow` model from the local features of some images."""
    if aggregation == "bow":
        descriptors = draw_descriptors(sample, bow_descriptors(words), seed)
        words = words or max(len(descriptors) // FEATURES_A_WORD, 1)
        return Model(sizing, features, BagOfWords.fit(descriptors, words, seed, **bow_options(features))).to(device)
    descriptors = draw_descriptors(sample, max(50_000, 100 * (words or 0)), seed)
    words = words or min(VLAD_WORDS, len(descriptors) // FEATURES_A_WORD + 1)
    model = Model(sizing, features, VLAD.fit(descriptors, words, seed)).to(device)
    if len(sample) >= MIN_WHITENED:
        images = [sample[row] for row in spread(len(sample), 2000)]
        model.whitening = Whitening.fit(torch.stack([model.aggregate_one(image) for image in images]))
    return model


def create_features(name: str, weights: str | None = None, **options: Any) -> Extractor:
    check_choice("features", name, FEATURES)
    if name in PRESETS:
        return create_backbone(*PRESETS[name], weights)
    return DenseSift(**options) if name == "dense-sift" else Sift(**options)


def fit(
    kind: str,
    images: Images,
    words: int | None = None,
    pixels: int | None = None,
    weights: str | None = None,
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> Model:
    """A model such as `sift-bow` or `resnet18-vlad`, from unlabelled images.

    `words` is the vocabulary's size, which by default follows the amount of data. `pixels` is the image
    size, `weights` a backbone's weights file, and `options` go to `Sift` or `DenseSift`.
    """
    check_choice("kind of model", kind, KINDS)
    if words is not None:
        check_words(words)
    name, _, aggregation = kind.rpartition("-")
    images, target = as_list(images), pick_device(device)
    if not images:
        raise InputError("Give at least one image to fit on.")
    sizes = read_all(header_size, images)
    features = create_features(name, weights, **options)
    place_features(features, target)
    sizing = sizing_for(features, sizes, pixels)
    chosen = [images[row] for row in sample_rows(len(images), features, sizing, words)]
    enough = math.inf
    if aggregation == "bow":  # it stops early, so the images come in no order
        random.Random(seed).shuffle(chosen)
        enough = bow_descriptors(words)
    sample = extract(features, sizing, chosen, target, enough)
    model = fit_on_features(aggregation, features, sizing, sample, target, words, seed)
    if words and model.is_sparse and model.dim < WORDS_REACHED * words:
        raise InputError(f"The images give only {model.dim:,} of {words:,} words. Give more images, or ask for fewer.")
    return model
