"""Embedded ICC colour profiles, as conversions to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SRGB_TOLERANCE = 1  # of 255: the many profiles called sRGB differ by rounding


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """From the image's colours, in the transform's `input_mode`, to sRGB.

    None if they are to be taken as they are: the profile is absent, sRGB, broken, or for another colour space.
    """
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    if image.mode == "CMYK":
        return _transform(profile, "CMYK")
    if image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"):
        return _transform(profile, "L")
    return _transform(profile, "RGB")


@lru_cache(maxsize=64)  # building one takes longer than decoding a small image, and a set has few cameras
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        # Threads share the transform, so it must not remember its last pixel.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    if mode != "CMYK" and _changes_nothing(transform):
        return None
    return transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Tried on a grid of colours, because a profile's name says little."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    before = Image.fromarray(grid).convert(transform.input_mode)
    change = np.asarray(transform.apply(before), int) - np.asarray(before.convert("RGB"))
    return np.abs(change).max() <= SRGB_TOLERANCE
