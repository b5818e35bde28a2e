"""What a map keeps of an image's content: its descriptor, a reduced photo, and its local features."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from netvlad.aggregation import Bag, BagOfWords
from netvlad.errors import InputError
from netvlad.features.sift import SIFT_PIXELS
from netvlad.images.decode import Source, reduced_jpeg
from netvlad.model import Encoded, Model
from netvlad.retrieval.local_records import Window, stream_with_records
from netvlad.retrieval.shards import Chunk, ShardStore, compute_missing, store_name
from netvlad.work import in_threads

log = logging.getLogger(__name__)


class Described(NamedTuple):
    """For each of some images. A photo that is not kept is empty."""

    descriptors: Encoded
    photos: list[bytes]
    local_records: list[bytes]


def describe(images: Sequence[Source], window: Window, photos: bool) -> Described:
    """Complete what `stream_with_records` gave for these images."""
    descriptors, records = window
    if not photos:
        return Described(descriptors, [b""] * len(images), records)
    return Described(descriptors, list(in_threads(lambda image: reduced_jpeg(image, SIFT_PIXELS), images)), records)


@contextmanager
def describe_into(
    folder: Path, model: Model, images: Sequence[Source], contents: np.ndarray, photos: bool
) -> Iterator[Callable[[slice], Described]]:
    """Describe the images through the shard store in `folder`, which shares them out among joined processes and keeps
    what a killed job had done. Yields a function with which the first process reads the results.
    """

    def encoder(rows: np.ndarray) -> Iterator[list[Chunk]]:
        own, start = [images[row] for row in rows], 0
        for window in stream_with_records(model, own):
            end = start + len(window[1])
            yield [Chunk(column) for column in describe(own[start:end], window, photos)]
            start = end

    def read(rows: slice) -> Described:
        copies, local = ([record.tobytes() for record in store.records(rows)] for store in stores[1:])
        return Described(stores[0][rows], copies, local)

    with ExitStack() as stack:
        stores = [stack.enter_context(ShardStore.for_model(folder, [model], contents))]
        for name in ("photos" if photos else "no-photos", f"{store_name([model])}-local"):
            stores.append(stack.enter_context(ShardStore(folder, name, contents)))
        if done := int((~stores[0].is_missing).sum()):
            log.info("Resuming with %d images that were already embedded", done)
        compute_missing(stores, [encoder])
        yield read


def checked_descriptors(model: Model, given: Any) -> Encoded:
    """A caller's descriptors as an index takes them: float32 unit rows (n, d), or a list of bags of words."""
    if isinstance(model.aggregation, BagOfWords):
        bags = [given] if isinstance(given, Bag) else given
        signed = model.aggregation.projection is not None
        if not (isinstance(bags, list | tuple) and all(_is_bag(bag, model.dim, signed) for bag in bags)):
            raise InputError("A bag-of-words map takes the bags that its model.encode(images) gives.")
        return list(bags)
    try:
        vectors = np.array(
            given.detach().float().cpu().numpy() if torch.is_tensor(given) else given, np.float32, ndmin=2
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"Give vectors as an array of shape (n, {model.dim}), as model.embed does.") from error
    if vectors.shape[1:] != (model.dim,):
        raise InputError(f"The map's model makes vectors of shape (n, {model.dim}), and these have {vectors.shape}.")
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    if not np.isfinite(lengths).all():
        raise InputError(f"Vector {np.isfinite(lengths).argmin()} has values that are not finite. Leave it out.")
    vectors /= np.maximum(lengths, 1e-12)[:, None]
    return vectors


def _is_bag(bag: Any, words: int, signed: bool) -> bool:
    return isinstance(bag, Bag) and (bag.signatures is not None) == signed and bool((bag.words < words).all())
