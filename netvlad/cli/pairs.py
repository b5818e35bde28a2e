"""`netvlad pairs`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from netvlad import guard
from netvlad.cli.arguments import (
    ClockOffset,
    Device,
    Every,
    ModelAndSources,
    Output,
    Overwrite,
    Root,
    SkipDamaged,
    Verify,
    check_room,
    gather,
    split_model,
)
from netvlad.errors import InputError, listing


def pairs(
    arguments: ModelAndSources,
    output: Output,
    k: Annotated[int, Option("-k", min=1, help="Partners for each image.")] = 20,
    verify: Verify = False,
    root: Root = None,
    frames: Annotated[
        Path | None, Option(help="The folder to write videos' frames to. Default: pairs-frames for pairs.txt.")
    ] = None,
    every: Every = None,
    clock_offset: ClockOffset = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Choose image pairs for COLMAP and hloc. With no MODEL, it fits one."""
    model_file, sources = split_model(arguments)
    guard.protect([model_file])
    earlier = guard.check_output(output, "pairs")
    images = gather(sources, root, skip_damaged, every, clock_offset)[0]
    names = list(images)
    if unusable := [name for name in names if len(name.split()) > 1 or name.startswith("#")]:
        raise InputError(f"COLMAP and hloc cannot read a name with a space or a leading #. Rename:{listing(unusable)}")
    if len(names) < 2:
        raise InputError("Pairs need at least two images.")
    if earlier and not overwrite and not set(output.read_bytes().split()) <= set(map(os.fsencode, names)):
        raise InputError(f"{output} exists and pairs other images. Name another file, or add --overwrite.")

    from netvlad.files import write_text
    from netvlad.fitting import fit_for
    from netvlad.model import load
    from netvlad.retrieval.neighbours import bytes_an_image
    from netvlad.retrieval.pairs import select_pairs

    model = load(model_file, device) if model_file else None
    paths = _with_frames_as_files(images, frames or output.with_name(f"{output.stem}-frames"))
    model = model or fit_for("pairs", paths, device)
    check_room(model, output.parent, images_on_disk=len(images), memory=len(images) * bytes_an_image(model))
    found = select_pairs(model, paths, k, verify, output.parent)
    write_text(output, "pairs", "".join(f"{names[first]} {names[second]}\n" for first, second in found.rows.tolist()))
    verified = f", {len(found.rows):,} verified" if verify else ""
    print(f"Pairs: {len(names) * (len(names) - 1) // 2:,} possible, {found.tried:,} tried{verified}. Wrote {output}")
    print(_describe_components(found.components))


def _with_frames_as_files(images: dict[str, str], folder: Path) -> list[str]:
    """The images' paths, once each frame of a video is a file under its name in `folder`. COLMAP reads only files."""
    from netvlad.images.frames import as_frame
    from netvlad.images.writing import write_frames

    files = {path: folder / name for name, path in images.items() if as_frame(path)}
    if files:
        write_frames(files)
        others = "" if len(files) == len(images) else " Copy the photos there too, under their names in the pairs."
        print(f"Wrote {len(files):,} frames to {folder}, which is the folder of images for COLMAP and hloc.{others}")
    return [str(files.get(path, path)) for path in images.values()]


def _describe_components(sizes: list[int]) -> str:
    noun = "component" if len(sizes) == 1 else "components"
    shown = [*sizes[:10], "..."] if len(sizes) > 10 else sizes
    return f"{len(sizes):,} connected {noun}, of {', '.join(map(str, shown))} images"
