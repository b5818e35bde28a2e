"""`netvlad index`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from netvlad import guard, launcher
from netvlad.cli.arguments import (
    RESUMES,
    ClockOffset,
    Device,
    Every,
    ModelAndSources,
    Output,
    Root,
    SkipDamaged,
    check_room,
    gather,
    split_model,
)
from netvlad.errors import InputError
from netvlad.signals import on_a_signal_say

if TYPE_CHECKING:
    from netvlad.places.locate import Position
    from netvlad.retrieval.map import Map

PHOTO_BYTES = 50_000  # a reduced copy of a street scene, at most about


def index(
    arguments: ModelAndSources,
    output: Output,
    root: Root = None,
    positions: Annotated[
        Path | None,
        Option(help="A table of positions, or a track. Default: @ names, EXIF or XMP, or a track beside a video."),
    ] = None,
    every: Every = None,
    clock_offset: ClockOffset = None,
    photos: Annotated[bool, Option(help="Keep reduced copies, to verify and draw with.")] = True,
    compress: Annotated[bool, Option("--compress", help="As --no-photos: every dense map is compact.")] = False,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
) -> None:
    """Store images in a map, adding to it if it exists. With no MODEL, it uses the map's own, or fits one."""
    model_file, sources = split_model(arguments)
    guard.protect([model_file, positions])

    def find() -> tuple[dict[str, str], "list[Position | None] | None"]:
        from netvlad.places.footage import Footage
        from netvlad.places.geotagging import given_positions

        footage = Footage(positions, every, clock_offset, needs_positions=True)
        images = gather(sources, root, skip_damaged, every, footage=footage)[0]
        given = given_positions(footage, list(images.values()))
        if clock_offset is not None and given is None:
            raise InputError("--clock-offset sets the camera's clock against a track's. Give a track with --positions.")
        return images, given

    with launcher.joined():
        launcher.check_same((arguments, root, output), "their images or their output")
        images, given = launcher.on_first(find)

        from netvlad.model import load
        from netvlad.retrieval.catalogue import Refitted
        from netvlad.retrieval.map import Map
        from netvlad.retrieval.own_model import fit_own_model

        paths, device, keeps_photos = list(images.values()), launcher.own_device(device), photos and not compress
        if model_file is None:
            launcher.on_first(lambda: fit_own_model(output, paths, device))
        added = None
        while added is None:
            stored = Map(output, load(model_file, device) if model_file else None, device)
            if launcher.is_first() and not stored.old_codec:
                _check_room(stored, len(images), keeps_photos)
            try:
                with on_a_signal_say(RESUMES):
                    added = stored.add(paths, list(images), given, photos, compress)
            except Refitted:  # by another job: go on with the new words
                if launcher.is_joined():  # only the first process has noticed
                    raise
        if launcher.is_first():
            others = "; it had the others" if added < len(images) else ""
            print(f"Added {added:,} of {len(images):,} images{others}. {output} holds {len(stored):,}.")


def _check_room(stored: "Map", images: int, keeps_photos: bool) -> None:
    from netvlad.retrieval.local_records import record_bytes

    new = max(images - len(stored), 0)  # the map may have some of the images already
    descriptors = new if stored.model.is_sparse else new / 2  # in 16 bits
    others = new * (record_bytes(stored.model) + (PHOTO_BYTES if keeps_photos else 0))
    check_room(stored.model, stored.store.folder, images_on_disk=descriptors, other_disk=others)
