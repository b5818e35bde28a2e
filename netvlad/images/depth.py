"""From 16-bit, 32-bit and float samples to 8 bits, without losing a narrow range to rounding."""

import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image

# Values that may mean white, each with the share of its range that an image must span to be scaled by it. 1 is the
# convention for floats and 65535 for 16 bits. The others guess at a sensor of 8 to 14 bits, so they need more evidence.
WHITES = {1: 0.25, 255: 0.5, 1023: 0.5, 4095: 0.5, 16383: 0.5, 65535: 0.25}
OUTLIERS = 0.001  # the share of samples at each end that may be hot or dead pixels
NO_DATA_GAP = 15  # extremes this many times further apart than all other values are marks for "no data"
SAMPLED_PIXELS = 100_000


def grey_to_eight_bits(image: Image.Image) -> Image.Image:
    """An image of mode I, I;16 or F as mode L. Pillow's own conversion clips at 255."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.BitsPerSample) == (32,) and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow reads an unsigned TIFF as signed
    return Image.fromarray(_scale(values, *black_and_white(values)))


def has_deep_colour(image: Any) -> bool:
    """Whether this newly opened file has 16-bit colour, of which Pillow keeps 8 bits and OpenCV can read all."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        interleaved = image.tag_v2.get(ExifTags.Base.PlanarConfiguration, 1) == 1  # OpenCV misreads separate planes
        return interleaved and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PNG":
        return any(";16" in tile[3] for tile in image.tile)
    return image.format == "PPM" and any(tile[3][-1] == 65535 for tile in image.tile)


def stretch_deep_colour(image: Any) -> None:
    """If a newly opened 16-bit colour image has a narrow range, replace its pixels by stretched ones."""
    import cv2

    image.fp.seek(0)
    content = np.frombuffer(image.fp.read(), np.uint8)
    counts = np.reshape(image.histogram(), (-1, 256))[:3].sum(0)
    if np.count_nonzero(counts > OUTLIERS * counts.sum()) > 256 * WHITES[65535] + 2:  # 2 for black and white
        return  # the high bytes alone show a wide range, which spares decoding again
    values = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3 or values.shape[1::-1] != image.size:
        return
    values = values[..., 2::-1]  # from BGR or BGRA
    black, white = black_and_white(values)
    if (black, white) != (0, 65535):
        stretched = Image.fromarray(_scale(values, black, white))
        if image.mode == "RGBA":
            stretched.putalpha(image.getchannel("A"))
        image.paste(stretched)


def black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The values in an image (H, W) or (H, W, 3) that become 0 and 255. Channels share them, which keeps hues."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS))
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0, 1
    if sample.min() >= 0 and sample.max() <= 65535 and not (sample % 257).any():
        return 0, 65535  # an 8-bit image saved with 16 bits, however dark, stays that image
    low, high = _usual_range(sample)
    if low == high:  # a blank image has nothing to stretch
        return 0, 65535 if values.dtype.kind != "f" or high > 255 else 255 if high > 1 else 1
    for white, least_share in WHITES.items():
        if low >= 0 and high <= white and high - low > least_share * white:
            return 0, white
    return low, high


def _usual_range(sample: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, apart from hot pixels and areas with no data."""
    low, high = _trimmed_range(sample)
    least, most = float(sample.min()), float(sample.max())
    between = sample[(sample > least) & (sample < most)]
    if between.size > sample.size / 2:
        inner_low, inner_high = _trimmed_range(between)
        if 0 < NO_DATA_GAP * (inner_high - inner_low) < high - low:
            return inner_low, inner_high
    if low == high:  # the outliers are all that the image shows
        return least, most
    return low, high


def _trimmed_range(sample: np.ndarray) -> tuple[float, float]:
    ordered = np.sort(sample)
    cut = min(math.ceil(OUTLIERS * sample.size), (sample.size - 1) // 2)
    return float(ordered[cut]), float(ordered[-1 - cut])


def _scale(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Uint8 of the same shape. NaN becomes black."""
    scaled = values.astype(np.result_type(values.dtype, np.float32))  # float64 for 32-bit integers
    if values.dtype.kind == "f":
        np.nan_to_num(scaled, copy=False, nan=black)
    scaled.clip(black, white, out=scaled)
    scaled -= black
    scaled *= 255 / (white - black)
    return scaled.round(out=scaled).astype(np.uint8)
