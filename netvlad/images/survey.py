"""Learn about many images at once: which are damaged, how large they are, and which are the same."""

import errno
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from netvlad.errors import InputError, listing
from netvlad.files import write_text
from netvlad.images.decode import Source, UnreadableImage, naming_damage, opened, regular_file, upright_size
from netvlad.images.extraction import expect_frames
from netvlad.images.frames import as_frame
from netvlad.images.sizing import Size
from netvlad.work import in_threads, progress

log = logging.getLogger(__name__)

MOST_NAMED = 1000
DIGEST = np.dtype("V12")
GROUP = 32  # images a task: reading one header costs less than handing it to a thread


class DamagedImages(InputError):
    """Names each image that cannot be read, with the reason. `are_all` says that no image could be."""

    def __init__(self, reasons: Sequence[str], are_all: bool = False) -> None:
        if are_all and all(reason.endswith(os.strerror(errno.ENOENT)) for reason in reasons):
            advice = "None of them is there. Check the paths, and for a table the folder data.root that they start from"
            named = listing(reasons, 3)
        else:
            advice = "Repair or remove them, or leave them out with --skip-damaged (skip_damaged=true among overrides)"
            named = listing(reasons, MOST_NAMED)
        super().__init__(f"Cannot read {len(reasons)} of the images. {advice}:{named}")


def survey[Fact](read: Callable[[Source], Fact], images: Sequence[Source]) -> tuple[dict[int, Fact], dict[int, str]]:
    """By index: what `read` gives for the sound images, and what is wrong with the others."""
    facts: dict[int, Fact] = {}
    damage: dict[int, str] = {}
    expect_frames(images)

    def read_group(start: int) -> int:
        group = images[start : start + GROUP]
        for index, image in enumerate(group, start):
            try:
                facts[index] = read(image)
            except UnreadableImage as error:
                damage[index] = str(error)
        return len(group)

    with progress("Checking", len(images)) as bar:
        for count in in_threads(read_group, range(0, len(images), GROUP)):
            bar.update(count)
    return dict(sorted(facts.items())), dict(sorted(damage.items()))


def sound_images[Fact](
    read: Callable[[Source], Fact], images: Sequence[Source], skip: bool = False, record: Path | None = None
) -> dict[int, Fact]:
    """By index, what `read` gives. Damaged images are all named: in an error, or with `skip` in a warning.

    Skipped ones are also added to the file `record`.
    """
    facts, damage = survey(read, images)
    if damage and read is not decoded_size:
        damage = survey(decoded_size, images)[1] | damage
    reasons = [damage[index] for index in sorted(damage)]
    if damage and not (skip and facts):
        raise DamagedImages(reasons, are_all=not facts)
    if damage:
        log.warning("Skipping %d damaged images:%s", len(reasons), listing(reasons, MOST_NAMED))
        if record:
            earlier = record.read_text(encoding="utf-8").splitlines() if record.exists() else []
            write_text(record, "skipped images", "".join(f"{line}\n" for line in dict.fromkeys(earlier + reasons)))
    return {index: fact for index, fact in facts.items() if index not in damage}


def read_all[Fact](read: Callable[[Source], Fact], images: Sequence[Source]) -> list[Fact]:
    """What `read` gives for each image, or an error that names all the damaged ones."""
    return list(sound_images(read, images).values())


def header_size(source: Source) -> Size:
    """Width and height when upright, with nothing decoded."""
    if frame := as_frame(source):
        with naming_damage(source):
            return frame.video().size
    with opened(source) as image:
        return upright_size(image)


def decoded_size(source: Source) -> Size:
    """The size, after the cheapest decode that still notices a cut-off file."""
    with opened(source) as image:
        size = upright_size(image)
        if image is not source:
            image.draft("L", (1, 1))
            image.load()
        return size


def digest(source: Source) -> bytes:
    """An image's identity: a hash of its file, or of its pixels if it has none."""
    if isinstance(source, Image.Image | np.ndarray):
        content = source.tobytes()
    elif isinstance(source, bytes):
        content = source
    else:
        frame = as_frame(source)
        with naming_damage(source):
            content = frame.digest() if frame else Path(regular_file(source)).read_bytes()
    return hashlib.sha256(content).digest()[: DIGEST.itemsize]


def digests(images: Sequence[Source]) -> np.ndarray:
    """(n,) of `DIGEST`."""
    return np.array(read_all(digest, images), DIGEST)
