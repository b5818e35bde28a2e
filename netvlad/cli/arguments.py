"""The arguments that several commands take, and their checks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from netvlad import guard
from netvlad.errors import InputError

if TYPE_CHECKING:
    from netvlad.images.sizing import Size
    from netvlad.model import Model
    from netvlad.places.footage import Footage


ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
MapFolder = Annotated[Path, Argument(metavar="MAP", help="A map made by netvlad index.")]
Sources = Annotated[list[Path], Argument(metavar="IMAGES...", help="Any mix of images, videos and folders.")]
ModelAndSources = Annotated[
    list[Path], Argument(metavar="[MODEL] IMAGES...", help="A model file, if any; then images, videos and folders.")
]
Output = Annotated[Path, Option("-o", "--output", help="Where to write.")]
Root = Annotated[Path | None, Option(help="Names are paths from here. Default: the folder common to IMAGES.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
SkipDamaged = Annotated[bool, Option("--skip-damaged", help="Leave out unreadable images, and name them.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of this command.")]
Verify = Annotated[bool, Option("--verify", help="Check the geometry with SIFT and RANSAC.")]
AsJson = Annotated[bool, Option("--json", help="Print a line of JSON for each image.")]
Every = Annotated[
    str | None, Option(help="A video's frames, such as 2s or 10m. Default: 5m along its track if it has one, else 1s.")
]
ClockOffset = Annotated[float | None, Option(help="Seconds to add to the camera's clock to get the track's.")]
RESUMES = "Run the same command again, and it goes on from here."


def split_model(arguments: list[Path]) -> tuple[Path | None, list[Path]]:
    """The model, if the first argument is meant as one, and the images.

    Whatever is no image, video or folder of them is meant as a model, so that loading it says what is wrong.
    """
    from netvlad.images.find import EXTENSIONS, VIDEO_EXTENSIONS

    first, *rest = arguments
    if first.is_dir():
        is_model = (first / "model.safetensors").exists()  # a run's folder, or a map
    elif first.name.lower().endswith(EXTENSIONS + VIDEO_EXTENSIONS):
        is_model = False
    elif first.exists() or first.suffix == ".safetensors":
        is_model = bool(rest) or first.suffix == ".safetensors"
    else:
        raise InputError(f"There is no file or folder {first}. Check the path.")
    if is_model and not rest:
        raise InputError(f"{first} is taken for the model, so there are no images. Give them after it.")
    return (first, rest) if is_model else (None, arguments)


def gather(
    sources: list[Path],
    root: Path | None,
    skip_damaged: bool,
    every: str | None = None,
    clock_offset: float | None = None,
    footage: "Footage | None" = None,
) -> tuple[dict[str, str], list["Size"], list[str]]:
    """Name to path and the size of each usable image, and the names of the others.

    A video gives its frames, by `every` and `clock_offset`, or as `footage` chooses them.
    """
    from netvlad.images.find import find_images, is_video
    from netvlad.images.survey import decoded_size, header_size, sound_images

    for source in sources:
        if source.suffix == ".safetensors" or (source / "segments").is_dir():
            raise InputError(f"{source} is among the images. A model or a map goes before them.")
    images, skipped_videos = find_images(sources, root), list[str]()
    if any(map(is_video, images)):
        from netvlad.places.footage import Footage

        footage = footage or Footage(None, every, clock_offset)
        images, skipped_videos = footage.expand(images, skip_damaged)
    elif every:
        raise InputError("--every chooses the frames of videos, and there are none among the images. Leave it out.")
    names, paths = list(images), list(images.values())
    sizes = sound_images(decoded_size if skip_damaged else header_size, paths, skip_damaged)
    skipped = [name for row, name in enumerate(names) if row not in sizes]
    return {names[row]: paths[row] for row in sizes}, list(sizes.values()), skipped + skipped_videos


def check_room(model: "Model", folder: Path, images_on_disk: float = 0, memory: int = 0, other_disk: int = 0) -> None:
    """Say what that many descriptors and further bytes take, where it is much, and refuse what cannot fit."""
    from netvlad.resources import GB, Needs
    from netvlad.retrieval.descriptors import descriptor_bytes

    needs = Needs(memory=memory, disk=images_on_disk * descriptor_bytes(model) + other_disk)
    advice = "Take fewer images at a time, or a model with smaller descriptors."
    needs.check(model.device, folder, advice, f"Free some, or write to a larger disk. {advice}", quiet_below=GB)


def check_new_model(output: Path, overwrite: bool) -> None:
    """Refuse to write a model over anything but an earlier one, and that only with `overwrite`."""
    if guard.check_output(output, "model") and not overwrite:
        raise InputError(f"{output} exists. Name another file, or add --overwrite.")
