"""Models that need no labels: VLAD and bag of words on SIFT or on a pretrained backbone.

Shapes: N local descriptors of D channels.
"""

import logging
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any, Literal

import torch

from netvlad.aggregation import VLAD, BagOfWords
from netvlad.aggregation.sums import centre_on_image
from netvlad.aggregation.vlad import clusters_for
from netvlad.devices import pick_device
from netvlad.errors import DownloadError, InputError, check_choice
from netvlad.features.backbone import Backbone
from netvlad.features.dense_sift import DenseSift
from netvlad.features.local import Extractor, ImageFeatures
from netvlad.features.options import backbone_options
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.decode import Source
from netvlad.images.sizing import Size, Sizing
from netvlad.images.survey import header_size, read_all
from netvlad.model import Images, Model, as_list, place_features
from netvlad.vocabulary import check_words
from netvlad.whitening import COMPACT_RANK, Whitening
from netvlad.work import spread

log = logging.getLogger(__name__)

# SIFT tells one building from another of its style, whichever way up the camera was. DINOv2 knows a place by night.
KIND_FOR = {"map": "dinov2-vlad", "pairs": "sift-bow"}
DINOV2_PAGE = "https://huggingface.co/timm/vit_small_patch14_dinov2.lvd142m"
MIN_PIXELS, MAX_PIXELS = 128 * 96, 640 * 480  # a grid of 8 x 6 cells; the size of the usual benchmarks' images
SIZED_IMAGES = 10_000  # whose headers are read for the median size
SAMPLE_VALUES = 2**28  # numbers in the descriptors that a vocabulary is learned from, by default: 1 GB
FEATURES_A_WORD = 8  # the fewest that a word is learned from, on average
BOW_DESCRIPTORS = 10**6  # which give 125,000 words
WORDS_REACHED = 0.99  # a tree shares its words out among branches, and rounds
VLAD_WORDS = 128
VLAD_DESCRIPTORS, VLAD_FEATURES_A_WORD = 50_000, 100  # the sample: as in the NetVLAD paper, or more for many words
MIN_WHITENED, MAX_WHITENED = 100, 2000  # images: fewer show no covariance, and the time for more grows with the cube

# Centred VLAD. Two sides of 64 words of 64 channels make 8,192 dimensions; 32 or 128 words did a point worse.
CENTRED_WORDS, CENTRED_CHANNELS = 64, 64
CENTRED_IMAGES = 100  # the sample, which the backbone must run on once more
CENTRED_MIN_PIXELS = 320 * 240  # 390 patches, so three for each sum. Smaller images are enlarged.


def sizing_for(
    features: Extractor, sizes: Sequence[Size], pixels: int | None = None, least: int = MIN_PIXELS
) -> Sizing:
    """By default a backbone sees every image at the size of the median one, from `least` pixels to 640 x 480."""
    if not isinstance(features, Backbone):
        return Sizing(pixels or SIFT_PIXELS, enlarge=False)
    if features.fixed_size and pixels not in (None, math.prod(features.fixed_size)):
        width, height = features.fixed_size
        raise InputError(f"This backbone takes only images of {width} x {height}, so leave out the option pixels.")
    median = statistics.median_low(width * height for width, height in sizes)
    return features.sizing(pixels or min(max(median, least), MAX_PIXELS))


def sample_rows(images: int, features: Extractor, sizing: Sizing, words: int | None = None) -> list[int]:
    """The images to learn a vocabulary from: as many as fit in memory, or as `words` needs."""
    descriptors = max(SAMPLE_VALUES // features.dim, FEATURES_A_WORD * (words or 0))
    return spread(images, descriptors // features.expected_count(sizing.pixels) + 1)


def bow_descriptors(words: int | None) -> int:
    """How many descriptors a bag of words is learned from, where the images have them."""
    return max(BOW_DESCRIPTORS, FEATURES_A_WORD * (words or 0))


def bow_options(features: Extractor) -> dict[str, Any]:
    """The arguments of `BagOfWords` that suit these features."""
    if isinstance(features, Backbone):
        return {"signatures": False, "query_words": 3}
    return {"signatures": True, "query_words": 5}  # the signatures weed out the false matches that more words bring


def extract(
    features: Extractor, sizing: Sizing, images: Sequence[Source], device: torch.device, enough: float = math.inf
) -> list[ImageFeatures]:
    """The features of each image, or of the first that have `enough` descriptors between them."""
    extracted = []
    for image in features.each(images, sizing, device):
        extracted.append(image.to("cpu"))
        enough -= len(image.descriptors)
        if enough <= 0:
            break
    return extracted


def draw_descriptors(sample: Sequence[ImageFeatures], most: int, seed: int = 0) -> torch.Tensor:
    """About `most` descriptors (N, D), evenly from all images. Flat patches, which have none, are left out."""
    share = most / max(sum(len(image.descriptors) for image in sample), 1)
    generator = torch.Generator().manual_seed(seed)
    masks = []
    for descriptors, _ in sample:
        is_drawn = torch.rand(len(descriptors), generator=generator) < share
        masks.append(is_drawn & descriptors.any(1))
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
    dim: int | None = None,
) -> Model:
    """A plain `vlad` or `bow` model from the local features of some images. VLAD has at most `dim` dimensions."""
    if aggregation == "bow":
        descriptors = draw_descriptors(sample, bow_descriptors(words), seed)
        words = words or max(len(descriptors) // FEATURES_A_WORD, 1)
        return Model(sizing, features, BagOfWords.fit(descriptors, words, seed, **bow_options(features))).to(device)
    usual_words = min(clusters_for(dim, sides=False), VLAD_WORDS) if dim else VLAD_WORDS
    descriptors, words = _vlad_sample(sample, words, usual_words, seed)
    output_dim = min(dim, words * features.dim) if dim else None
    model = Model(sizing, features, VLAD.fit(descriptors, words, seed, output_dim)).to(device)
    if len(sample) >= MIN_WHITENED:
        images = [sample[row] for row in spread(len(sample), MAX_WHITENED)]
        vectors = torch.stack([model.aggregate_one(image) for image in images])
        model.whitening = Whitening.fit(vectors, rank=COMPACT_RANK if dim else None)
    return model


def fit_centred_vlad(sample: Sequence[ImageFeatures], words: int | None = None, seed: int = 0) -> VLAD:
    """`VLAD.fit_centred` from the local features of some images. Whitening its descriptors as well gains nothing."""
    centred = [ImageFeatures(centre_on_image(descriptors.float()), positions) for descriptors, positions in sample]
    descriptors, words = _vlad_sample(centred, words, CENTRED_WORDS, seed)
    channels = min(CENTRED_CHANNELS, descriptors.shape[1])
    return VLAD.fit_centred(descriptors, words, seed, output_dim=2 * words * channels)


def centred_vlad_model(
    features: Extractor,
    sizing: Sizing,
    images: Sequence[Source],
    device: torch.device,
    words: int | None = None,
    seed: int = 0,
) -> Model:
    """A model with `fit_centred_vlad`, from a sample that is spread over `images`."""
    chosen = [images[row] for row in spread(len(images), max(CENTRED_IMAGES, words or 0))]
    layer = fit_centred_vlad(extract(features, sizing, chosen, device), words, seed)
    return Model(sizing, features, layer).to(device)


def _vlad_sample(
    sample: Sequence[ImageFeatures], words: int | None, usual_words: int, seed: int
) -> tuple[torch.Tensor, int]:
    """Descriptors (N, D) for k-means, and the number of words: as asked, or the usual if there are enough for that."""
    descriptors = draw_descriptors(sample, max(VLAD_DESCRIPTORS, VLAD_FEATURES_A_WORD * (words or 0)), seed)
    return descriptors, words or min(usual_words, len(descriptors) // FEATURES_A_WORD + 1)


def create_features(name: str, weights: str | None = None, seed: int = 0, **options: Any) -> Extractor:
    """The extractor `sift`, `dense-sift` or a backbone of that name, with its `options`."""
    if name == "sift":
        return Sift(**options)
    if name == "dense-sift":
        return DenseSift(**options)
    with torch.random.fork_rng([]):  # building a network draws random weights
        torch.default_generator.manual_seed(seed)
        return backbone_options({"name": name, "weights": weights, **options}).create()


def _is_dinov2(features: Extractor) -> bool:
    """Centred VLAD was tuned for this family. On other features, `-vlad` is plain VLAD."""
    return isinstance(features, Backbone) and features.config["stages"][0]["kind"] == "patch"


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
    """A model such as `sift-bow`, `resnet18-vlad` or `convnext_tiny.fb_in1k-vlad`, from unlabelled images.

    On DINOv2, `-vlad` is `VLAD.fit_centred`, the best model that needs no training. Elsewhere it is plain VLAD.
    `words` is the vocabulary's size, which by default follows the amount of data. `pixels` is the image
    size, `weights` a backbone's weights file, and `options` go to `Sift`, `DenseSift` or the backbone.
    """
    name, _, aggregation = kind.rpartition("-")
    if not name or aggregation not in ("vlad", "bow"):
        raise InputError(
            f"Unknown kind of model '{kind}'. Give sift, dense-sift or a backbone, then -vlad or -bow: "
            "sift-bow, resnet18-vlad, dinov2-vlad, convnext_tiny.fb_in1k-vlad and so on."
        )
    if words is not None:
        check_words(words)
    images, target = as_list(images), pick_device(device)
    if not images:
        raise InputError("Give at least one image to fit on.")
    sizes = read_all(header_size, [images[row] for row in spread(len(images), SIZED_IMAGES)])
    features = create_features(name, weights, seed, **options)
    place_features(features, target)
    if aggregation == "vlad" and _is_dinov2(features):
        sizing = sizing_for(features, sizes, pixels, CENTRED_MIN_PIXELS)
        return centred_vlad_model(features, sizing, images, target, words, seed)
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


def fit_for(job: Literal["map", "pairs"], images: Images, device: str = "auto") -> Model:
    """The untrained model that suits a job, fitted on a bounded sample of the job's own images.

    A `map` is searched for places, and `pairs` are the images that overlap, for 3D reconstruction.
    """
    check_choice("job", job, KIND_FOR)
    kind = KIND_FOR[job]
    log.info("No model was given, so fitting %s. To make the same: netvlad fit %s IMAGES -o MODEL", kind, kind)
    try:
        return fit(kind, images, device=device)
    except DownloadError as error:
        raise InputError(
            "With no model, a map needs DINOv2's weights (88 MB). They are not on this machine, and the download "
            "failed. Connect to the internet once, or make a model in one of these ways and run: "
            "netvlad index MODEL IMAGES -o MAP\n"
            f"  netvlad fit {kind} IMAGES -o MODEL --weights FILE, with model.safetensors from {DINOV2_PAGE}\n"
            "  netvlad fit sift-bow IMAGES -o MODEL, which needs no weights but recognises fewer places"
        ) from error
