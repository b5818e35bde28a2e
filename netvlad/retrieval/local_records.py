"""An image's local features as the bytes that a search matches. They come from the same pass as its descriptor.

A record holds a backbone's codes or a SIFT model's keypoints. It is `BLANK` for a frame that shows nothing, and empty
where no features are kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netvlad.devices import prefetched
from netvlad.features.backbone import Backbone
from netvlad.features.local import ImageFeatures, LocalFeatures
from netvlad.features.sift import Sift
from netvlad.images.batches import map_batches
from netvlad.images.blank import is_blank
from netvlad.images.decode import Source, decode
from netvlad.images.sizing import Sizing
from netvlad.model import Encoded, Model
from netvlad.retrieval import local_codes
from netvlad.work import in_threads

BLANK = b"\0"
SIFT_SCALE = 512  # RootSIFT values seldom pass a half, so they fit a byte at this scale
KEYPOINT_BYTES = 136  # a SIFT descriptor, then x and y as float32
THUMBNAIL = Sizing(160 * 120)  # enough to tell a blank frame

Window = tuple[Encoded, list[bytes]]  # the descriptors of some images, and their records
OnDevice = tuple[Tensor, Tensor]  # one image's codes (bytes,), and whether it is blank ()


def record_bytes(model: Model) -> int:
    """About the most that one image's record takes."""
    if isinstance(model.features, Sift):
        return KEYPOINT_BYTES * model.features.expected_count(model.sizing.pixels)
    return local_codes.packed_bytes(model) if isinstance(model.features, Backbone) else len(BLANK)


def stream_with_records(model: Model, images: Sequence[Source], query: bool = False) -> Iterator[Window]:
    """`model.stream`, with each image's record."""
    if isinstance(model.features, Sift):
        return _stream_with_keypoints(model, images, query)

    def describe(pixels: Tensor) -> Iterator[tuple[Any, OnDevice]]:
        features = model.features(pixels)
        return zip(model.aggregate(features, query), begin_records(model, pixels, features), strict=True)

    def finish(window: list[tuple[Any, OnDevice]]) -> Window:
        aggregated, begun = zip(*window, strict=True)
        return model.finish(aggregated), finish_records(begun)

    windows = map_batches(describe, images, model.sizing, model.device, model.features.grey)
    return prefetched(model.device, finish, windows)


def encode_with_records(model: Model, images: Sequence[Source], query: bool = False) -> Window:
    """`model.encode`, with each image's record. There must be at least one image."""
    descriptors: list[Any] = []
    records: list[bytes] = []
    for window, window_records in stream_with_records(model, images, query):
        descriptors += list(window)
        records += window_records
    return descriptors if model.is_sparse else np.stack(descriptors), records


def begin_records(model: Model, pixels: Tensor, features: LocalFeatures) -> list[OnDevice]:
    """The device's part of making a batch's records. The host does not wait for it."""
    has_codes = isinstance(model.features, Backbone)
    codes = local_codes.pack(features) if has_codes else [pixels.new_empty(0)] * len(pixels)
    return list(zip(codes, is_blank(pixels), strict=True))


def finish_records(begun: Sequence[OnDevice]) -> list[bytes]:
    """The records of many batches, fetched from the device together."""
    codes, are_blank = zip(*begun, strict=True)
    fetched = torch.cat(codes).cpu().split([len(image) for image in codes])
    pairs = zip(fetched, torch.stack(are_blank).tolist(), strict=True)
    return [BLANK if blank else image.numpy().tobytes() for image, blank in pairs]


def unpack_record(model: Model, record: bytes) -> ImageFeatures:
    """The features in a record. A blank or empty one has none."""
    unpack = _unpack_keypoints if isinstance(model.features, Sift) else local_codes.unpack
    return unpack(b"" if record == BLANK else record)


def _stream_with_keypoints(model: Model, images: Sequence[Source], query: bool) -> Iterator[Window]:
    def describe(features: LocalFeatures) -> Iterator[tuple[Any, bytes]]:
        return zip(model.aggregate(features, query), map(_pack_keypoints, features.split()), strict=True)

    start = 0
    for window in model.map_features(describe, images):
        aggregated, keypoints = zip(*window, strict=True)
        are_blank = in_threads(_is_blank_image, images[start : start + len(window)])
        records = [BLANK if blank or not packed else packed for packed, blank in zip(keypoints, are_blank, strict=True)]
        yield model.finish(aggregated), records
        start += len(window)


def _is_blank_image(image: Source) -> bool:
    return bool(is_blank(torch.tensor(decode(image, THUMBNAIL, grey=True))[None]))


def _pack_keypoints(image: ImageFeatures) -> bytes:
    descriptors = (image.descriptors * SIFT_SCALE).round().clamp(0, 255).byte().cpu().numpy()
    return np.hstack([descriptors, image.positions.cpu().contiguous().numpy().view(np.uint8)]).tobytes()


def _unpack_keypoints(content: bytes) -> ImageFeatures:
    packed = np.frombuffer(content, np.uint8).reshape(-1, KEYPOINT_BYTES)
    positions = torch.from_numpy(packed[:, -8:].copy().view(np.float32))
    return ImageFeatures(torch.from_numpy(packed[:, :-8].copy()) / SIFT_SCALE, positions)
