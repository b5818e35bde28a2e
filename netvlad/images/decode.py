"""From a file as it really comes to upright 8-bit sRGB pixels."""

import io
import math
import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from netvlad.errors import InputError, import_extra
from netvlad.files import PathLike
from netvlad.images.depth import grey_to_eight_bits, has_deep_colour, stretch_deep_colour
from netvlad.images.extraction import frame_jpeg
from netvlad.images.find import printable
from netvlad.images.frames import as_frame
from netvlad.images.profiles import srgb_transform
from netvlad.images.sizing import MAX_PIXELS, Size, Sizing

# The path of a file or of a video's frame, a file's content, an open image, or uint8 pixels (H, W, 3) or (H, W).
Source = PathLike | bytes | Image.Image | np.ndarray

DRAFT_MARGIN = 1.5  # JPEG's own reduction filters crudely, so the last step is left to the resize
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, struct.error)
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")  # bytes 8 to 12 of the file
TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ON_ITS_SIDE = 5, 6, 7, 8
_LOADING = threading.Lock()  # a caller may pass one open image twice, and two threads must not both read its file


class UnreadableImage(InputError):
    """The message is the image's path and the reason."""


def regular_file(path: PathLike) -> PathLike:
    """`path`, or an OSError. Reading a pipe or a device might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116 (making a Path takes longer than the call)
        raise OSError("not a regular file")
    return path


def _open(source: PathLike | bytes) -> Image.Image:
    if frame := as_frame(source):
        source = frame_jpeg(frame)
    file = io.BytesIO(source) if isinstance(source, bytes) else regular_file(source)
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        if not _is_heic(source):
            raise
    if isinstance(file, io.BytesIO):
        file.seek(0)
    return import_extra("pillow_heif", "heic").HeifImageFile(file)  # registering it would change the caller's Pillow


def _is_heic(source: PathLike | bytes) -> bool:
    """By content: phones also export HEIC under names that end in .jpg."""
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        start = file.read(12)
    return start[4:8] == b"ftyp" and start[8:] in HEIC_BRANDS


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The image with only its header read. Decoding errors in the block become `UnreadableImage`."""
    with naming_damage(source):
        if isinstance(source, Image.Image):
            with _LOADING:
                source.load()
            yield source
            return
        with Image.fromarray(source) if isinstance(source, np.ndarray) else _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image


@contextmanager
def naming_damage(source: Source) -> Iterator[None]:
    """Turn the errors of reading an image into `UnreadableImage`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{_label(source)}: over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{_label(source)}: not an image") from error
    except DECODER_ERRORS as error:  # a missing extra's InputError too, which is a ValueError
        raise UnreadableImage(f"{_label(source)}: {getattr(error, 'strerror', None) or error}") from error


def _label(source: Source) -> str:
    if isinstance(source, Image.Image):
        return printable(getattr(source, "filename", "") or "an open image")
    return "image data" if isinstance(source, bytes | np.ndarray) else printable(source)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except LookupError:  # the tag is there, but empty
        return 1


def upright_size(image: Image.Image) -> Size:
    """Width and height once the EXIF orientation is applied."""
    return (image.height, image.width) if _orientation(image) in ON_ITS_SIDE else image.size


def decode(source: Source, sizing: Sizing, grey: bool = False) -> np.ndarray:
    """Upright sRGB pixels (H, W, 3), or with `grey` (H, W, 1), as uint8."""
    mode = "L" if grey else "RGB"
    with opened(source) as image:
        transform = srgb_transform(image)
        if transform is None:
            return np.atleast_3d(np.asarray(_resized(image, sizing, mode, own=image is not source)))
        # Colours are converted last, when the pixels are fewest.
        resized = _resized(image, sizing, transform.input_mode, own=image is not source)
    converted = transform.apply(resized if isinstance(resized, Image.Image) else _as_image(resized))
    return np.atleast_3d(np.asarray(converted.convert("L") if grey else converted))


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _resized(image: Image.Image, sizing: Sizing, mode: str, own: bool) -> Image.Image | np.ndarray:
    """Upright and in `mode`. An image of our `own` is not loaded yet, and may be changed; a caller's may not."""
    if own and has_deep_colour(image):
        stretch_deep_colour(image)
    size = sizing(upright_size(image))
    # Pillow's exif_transpose also writes the EXIF anew, and fails if any other tag is malformed.
    turn = TO_UPRIGHT.get(_orientation(image))
    if own:
        stored_size, full_width = size[::-1] if _orientation(image) in ON_ITS_SIDE else size, image.width
        image.draft(mode, (int(stored_size[0] * DRAFT_MARGIN), int(stored_size[1] * DRAFT_MARGIN)))
        is_plain_jpeg = isinstance(image, JpegImageFile) and image.mode == mode != "CMYK"
        if is_plain_jpeg and (pixels := _decode_jpeg(image, full_width, stored_size)) is not None:
            return pixels if turn is None else _as_image(pixels).transpose(turn)
    if turn is not None:
        image = image.transpose(turn)
    return _eight_bit(image, mode).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)


def _decode_jpeg(image: Any, full_width: int, size: Size) -> np.ndarray | None:
    """Pillow's pixels for a drafted image, to within rounding and not yet turned; or None for a damaged file.

    Pillow holds the GIL for so much of a small image that sixteen threads cannot feed a GPU. These calls free it.
    """
    import cv2
    import torch

    reductions = 0, cv2.IMREAD_REDUCED_GRAYSCALE_2, cv2.IMREAD_REDUCED_GRAYSCALE_4, cv2.IMREAD_REDUCED_GRAYSCALE_8
    colour = cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else cv2.IMREAD_GRAYSCALE
    halvings = round(math.log2(full_width / image.width))
    content = np.empty(image.fp.seek(0, os.SEEK_END), np.uint8)  # `read` would copy a large file twice
    image.fp.seek(0)
    image.fp.readinto(content)
    flags = reductions[halvings] | colour | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(content, flags)
    if pixels is None:
        return None
    if image.size == size:
        return np.atleast_3d(pixels)
    planes = torch.from_numpy(np.atleast_3d(pixels)[None]).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, size[::-1], mode="bilinear", antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _eight_bit(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = grey_to_eight_bits(image)
    elif image.mode == "LAB":  # Pillow converts it to RGB only
        image = image.convert("RGB")
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def picture(source: Source, pixels: int) -> Image.Image:
    """An upright RGB copy of at most `pixels` pixels, with no metadata."""
    return Image.fromarray(decode(source, Sizing(pixels, enlarge=False)))


def reduced_jpeg(source: Source, pixels: int, quality: int = 85) -> bytes:
    """`picture` as the content of a JPEG file."""
    buffer = io.BytesIO()
    picture(source, pixels).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()
