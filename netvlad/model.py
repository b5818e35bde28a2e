"""Sizing, local features, aggregation and whitening as one object that embeds, saves and loads."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netvlad.aggregation import AGGREGATORS, Aggregator, Bag, BagOfWords
from netvlad.devices import pick_device, pick_dtype, prefetched, prime_allocator
from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.features.dense_sift import DenseSift
from netvlad.features.local import Extractor, ImageFeatures, LocalFeatures
from netvlad.features.sift import Sift
from netvlad.files import Arrays, PathLike, write_arrays
from netvlad.images.decode import Source
from netvlad.images.sizing import Sizing
from netvlad.images.survey import DIGEST
from netvlad.places.inputs import Images, as_list
from netvlad.registry import Registry
from netvlad.whitening import Whitening

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Encoded = np.ndarray | list[Bag]  # unit vectors (n, d), or one bag of words an image

FORMAT_VERSION = 3  # may have a projection, GeM, any timm network, and parts from the user's modules
OLD_DEFAULT_PRECISION = 0.8  # up to release 0.2.0. Any other was the user's choice, and is kept.
GLANCED = 16  # values of each tensor
EXTRACTORS = Registry("extractor", {"backbone": Backbone, "sift": Sift, "dense-sift": DenseSift})


class Calibration(NamedTuple):
    """A change to the default confidence, fitted on a user's data: its logit is scaled, then shifted."""

    scale: float
    shift: float
    threshold: float  # the confidence at which the accepted matches reached the precision that was asked for


@dataclass
class Notes:
    """What a model knows besides how to embed. None of it enters the fingerprint."""

    precision: float | None = None  # the share of `known` matches that should be right; None: the default
    calibration: Calibration | None = None
    float32: bool = False  # "auto" precision means float32, to match vectors from the tool it came from
    trained_on: np.ndarray = field(default_factory=lambda: np.zeros(0, DIGEST))  # digests of the images


class Model(nn.Module):
    """Images to descriptors: sizing, local features, aggregation and whitening. `train`, `fit` and `load` give one."""

    def __init__(
        self,
        sizing: Sizing,
        features: Extractor,
        aggregation: Aggregator | BagOfWords,
        whitening: Whitening | None = None,
    ) -> None:
        super().__init__()
        self.sizing, self.features, self.aggregation, self.whitening = (sizing, features, aggregation, whitening)
        self.notes = Notes()

    def place(self, device: str | torch.device = "auto", precision: str = "auto") -> "Model":
        """Move to a device, and choose the backbone's precision. Dropout and the like are off from then on."""
        self.to(pick_device(device)).eval()
        exact = self.notes.float32 and precision == "auto"
        place_features(self.features, self.device, "float32" if exact else precision)
        return self

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def dim(self) -> int:
        """The length of a descriptor, or the number of words."""
        return (self.whitening or self.aggregation).output_dim

    @property
    def is_sparse(self) -> bool:
        """Whether it gives bags of words, not dense vectors."""
        return isinstance(self.aggregation, BagOfWords)

    @property
    def method(self) -> str:
        """Its name in results: netvlad, vlad, bow, sift-vlad and so on."""
        features, aggregation = EXTRACTORS.name_of(type(self.features)), AGGREGATORS.name_of(type(self.aggregation))
        return aggregation if isinstance(self.features, Backbone) else f"{features}-{aggregation}"

    def embed(self, images: Images) -> "np.ndarray | csr_array":
        """Images to float32 unit rows (n, d). A bag-of-words model gives a sparse array.

        Give a folder, or one or many of: paths, files' contents, PIL images, arrays (H, W, 3) and tensors (3, H, W).
        Arrays and tensors may be batches. They are RGB, as uint8 or as floats from 0 to 1, and not normalised.
        """
        encoded = self.encode(images)
        return encoded if isinstance(encoded, np.ndarray) else histograms(encoded, self.dim)

    def encode(self, images: Images, query: bool = False) -> Encoded:
        """What an index stores for the images, or with `query` what it is asked with."""
        images = as_list(images)
        if self.is_sparse:
            return [bag for window in self.stream(images, query) for bag in window]
        vectors, start = np.empty((len(images), self.dim), np.float32), 0
        for window in self.stream(images):
            vectors[start : start + len(window)] = window
            start += len(window)
        return vectors

    def stream(self, images: Sequence[Source], query: bool = False) -> Iterator[Encoded]:
        """`encode`, a few hundred images at a time."""
        windows = self.map_features(lambda features: self.aggregate(features, query), images)
        return prefetched(self.device, self.finish, windows)

    def map_features[Result](
        self, function: Callable[[LocalFeatures], Iterable[Result]], images: Sequence[Source]
    ) -> Iterator[list[Result]]:
        """Apply `function` to each batch's local features. Yields its results for a few hundred images at a time."""
        return self.features.map(function, images, self.sizing, self.device)

    def aggregate(self, features: LocalFeatures, query: bool = False) -> Iterable[Any]:
        """A batch's local features (B, N, D) to B vectors that are not yet whitened, or B bags of words."""
        if isinstance(self.aggregation, BagOfWords):
            return self.aggregation.aggregate(features, query)
        return self.aggregation.aggregate(features)

    def aggregate_one(self, image: ImageFeatures, query: bool = False) -> Any:
        """`aggregate` for one image's features (N, D)."""
        descriptors, positions = image.to(self.device)
        return next(iter(self.aggregate(LocalFeatures(descriptors[None], positions[None]), query)))

    @torch.no_grad()
    def finish(self, aggregated: Sequence[Any]) -> Encoded:
        """Whiten what `aggregate` gave. Many images at once cost little more than one."""
        if self.is_sparse:
            return list(aggregated)
        vectors = torch.stack(list(aggregated))
        vectors = (self.whitening(vectors) if self.whitening else vectors).cpu()
        if not vectors.sum().isfinite():
            raise InputError("The model gave values that are not finite. Fit it first, or use precision float32.")
        return vectors.numpy()

    def forward(self, pixels: Tensor) -> Tensor:
        """Uint8 pixels (B, H, W, C), already sized, to unit vectors (B, d). For dense models."""
        assert isinstance(self.aggregation, Aggregator)
        vectors = self.aggregation.aggregate(self.features(pixels))
        return self.whitening(vectors) if self.whitening else vectors

    @property
    def fingerprint(self) -> str:
        """Equal for two models exactly when their embeddings can be compared. It hashes the weights as they are now."""
        return _fingerprint(self._config(), self._arrays())

    def glance(self) -> tuple[Any, ...]:
        """Far cheaper than the fingerprint, and different after any change but one to a few values through `.data`."""
        tensors = [tensor for tensor in self.state_dict(keep_vars=True).values() if tensor.numel() >= GLANCED]
        spaced = (tensor.detach().as_strided([GLANCED], [tensor.numel() // GLANCED]) for tensor in tensors)
        values = torch.cat([sample.float() for sample in spaced]).tolist() if tensors else []
        return self.sizing, [(id(tensor), tensor._version) for tensor in tensors], values

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load` opens with no download."""
        write_arrays(path, "model", FORMAT_VERSION, *self.pack())

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The header and the arrays of a model file."""
        config, arrays = self._config(), self._arrays()
        notes = {name: value for name, value in vars(self.notes).items() if name != "trained_on"}
        header = config | {"fingerprint": _fingerprint(config, arrays), "notes": notes}
        header["modules"] = {"aggregation": type(self.aggregation).__module__}  # to say what to import
        return header, arrays | {"trained_on": self.notes.trained_on.view(np.uint8)}

    def _config(self) -> dict[str, Any]:
        return {
            "sizing": asdict(self.sizing),
            "features": {"kind": EXTRACTORS.name_of(type(self.features)), "args": self.features.config},
            "aggregation": {"kind": AGGREGATORS.name_of(type(self.aggregation)), "args": self.aggregation.config},
            "whitening": self.whitening.config if self.whitening else None,
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().contiguous().numpy() for name, tensor in self.state_dict().items()}


def load(path: PathLike, device: str | torch.device = "auto", precision: str = "auto") -> Model:
    """Open a model file, on CUDA if there is one. `precision="float32"` turns 16-bit arithmetic off."""
    file = Arrays(path, "model", FORMAT_VERSION)
    return unpack(file.header, file).place(device, precision)


def read_header(path: PathLike) -> dict[str, Any]:
    """What a model file says of itself, without its weights."""
    return Arrays(path, "model", FORMAT_VERSION).header


@torch.random.fork_rng([])  # constructors draw weights, and the caller's random numbers must not move
def unpack(header: dict[str, Any], file: Arrays) -> Model:
    """The inverse of `Model.pack`."""
    try:
        features, aggregation = header["features"], header["aggregation"]
        model = Model(
            Sizing(**header["sizing"]),
            EXTRACTORS.find(features["kind"])(**features["args"]),
            AGGREGATORS.find(aggregation["kind"], header.get("modules", {}).get("aggregation"))(**aggregation["args"]),
            header["whitening"] and Whitening(**header["whitening"]),
        )
        model.load_state_dict({name: torch.from_numpy(file[name]) for name in model.state_dict()}, assign=True)
        model.notes = _read_notes(header["notes"], file["trained_on"].view(DIGEST))
        # A file from before checksums is held to its fingerprint.
        whole = bool(file.checksums) or model.fingerprint == header["fingerprint"]
    except InputError:
        raise
    except Exception as error:  # any field of a damaged header can be wrong
        raise file.damaged(repr(error)) from error
    if not whole:
        raise file.damaged("its weights have changed since it was written")
    return model.eval()


def _read_notes(stored: dict[str, Any], trained_on: np.ndarray) -> Notes:
    precision, calibration = stored["precision"], stored.get("calibration")
    if "threshold" in stored and precision == OLD_DEFAULT_PRECISION:  # a threshold on the raw score, no longer used
        precision = None
    return Notes(precision, calibration and Calibration(*calibration), stored.get("float32", False), trained_on)


def place_features(features: Extractor, device: torch.device, precision: str = "auto") -> None:
    """Move an extractor to a device, and choose its precision if it is a backbone."""
    features.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    dtype = pick_dtype(device, precision)
    prime_allocator()
    if isinstance(features, Backbone):
        features.compute_dtype = dtype


def histograms(bags: Sequence[Bag], words: int) -> "csr_array":
    """Word counts (n, words) as unit rows, with no idf."""
    from scipy.sparse import csr_array

    weights = [np.zeros(0, np.float32), *(bag.counts / np.linalg.norm(bag.counts) for bag in bags)]
    columns = [np.zeros(0, np.int32), *(bag.words for bag in bags)]
    offsets = np.cumsum([len(row) for row in columns])
    return csr_array((np.concatenate(weights), np.concatenate(columns), offsets), shape=(len(bags), words))


def _fingerprint(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    """The pretrained copy of the top, where it starts, and where the user's code lives change no embedding."""
    args = {key: value for key, value in config["features"]["args"].items() if key not in ("first_trained", "origins")}
    digest = hashlib.sha256(json.dumps(config | {"features": args}, sort_keys=True).encode())
    for name in sorted(arrays):
        if not name.startswith("features.pretrained."):
            digest.update(arrays[name].data)
    return digest.hexdigest()[:16]
