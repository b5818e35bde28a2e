"""From a file as it really comes to upright 8-bit pixels."""

import io
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from netvlad.errors import InputError, import_extra
from netvlad.files import PathLike
from netvlad.images.sizing import Size, Sizing

Source = PathLike | bytes | Image.Image  # a path, a file's content, or an open image

MAX_PIXELS = 120_000_000
DRAFT_MARGIN = 1.5  # JPEG's own reduction filters crudely, so the last step is left to the resize
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)
_LOADING = threading.Lock()  # a caller may pass one open image twice, and two threads must not both read its file


class UnreadableImage(InputError):
    """The message is the image's path and the reason."""


@cache
def _enable_heic() -> None:
    import_extra("pillow_heif", "heic").register_heif_opener()


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The image with only its header read. Decoding errors in the block become `UnreadableImage`."""
    if isinstance(source, Image.Image):
        with _LOADING:
            source.load()
        yield source
        return
    label = "image data" if isinstance(source, bytes) else str(source)
    if label.lower().endswith((".heic", ".heif")):
        _enable_heic()
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{label}: over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{label}: not an image") from error
    except DECODER_ERRORS as error:
        raise UnreadableImage(f"{label}: {getattr(error, 'strerror', None) or error}") from error


def upright_size(image: Image.Image) -> Size:
    # Pillow's TIFF reader reports the turned size itself.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def decode(source: Source, sizing: Sizing, grey: bool = False) -> np.ndarray:
    """Pixels (H, W, 3) or (H, W, 1) as uint8."""
    mode = "L" if grey else "RGB"
    with opened(source) as image:
        original = upright_size(image)
        size = sizing(original)
        if image is not source:
            stored = size if original == image.size else size[::-1]
            image.draft(mode, (int(stored[0] * DRAFT_MARGIN), int(stored[1] * DRAFT_MARGIN)))
            bare = image.format == "JPEG" and image.mode == mode and not image.getexif()
            if bare and (pixels := _decode_bare_jpeg(image, original, size)) is not None:
                return pixels
        if ExifTags.Base.Orientation in image.getexif():
            image = ImageOps.exif_transpose(image)
        resized = _eight_bit(image, mode).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    return np.atleast_3d(np.asarray(resized))


def _decode_bare_jpeg(image: Any, original: Size, size: Size) -> np.ndarray | None:
    """Pillow's pixels, to within rounding, or None for a damaged file.

    Pillow holds the GIL for so much of a small image that sixteen threads cannot feed a GPU. These calls free it.
    """
    import cv2
    import torch

    reductions = 0, cv2.IMREAD_REDUCED_GRAYSCALE_2, cv2.IMREAD_REDUCED_GRAYSCALE_4, cv2.IMREAD_REDUCED_GRAYSCALE_8
    colour = cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else cv2.IMREAD_GRAYSCALE
    halvings = round(math.log2(original[0] / image.width))
    image.fp.seek(0)
    pixels = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), reductions[halvings] | colour)
    if pixels is None:
        return None
    if image.size == size:
        return np.atleast_3d(pixels)
    planes = torch.from_numpy(np.atleast_3d(pixels)[None]).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, size[::-1], mode="bilinear", antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _eight_bit(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(values.max(), 255)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def picture(source: Source, pixels: int) -> Image.Image:
    """An upright RGB copy of at most `pixels` pixels, with no metadata."""
    return Image.fromarray(decode(source, Sizing(pixels, enlarge=False)))


def reduced_jpeg(source: Source, pixels: int, quality: int = 85) -> bytes:
    buffer = io.BytesIO()
    picture(source, pixels).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()
