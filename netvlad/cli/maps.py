"""`netvlad info` and `netvlad remove`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from netvlad.cli.arguments import MapFolder

if TYPE_CHECKING:
    pass


def info(
    path: Annotated[Path, Argument(metavar="MODEL|MAP", help="A model file, or a map.")],
    names: Annotated[bool, Option("--names", help="List a map's images instead.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON: one object, or a line for each image.")] = False,
) -> None:
    """Describe a model or a map."""
    import netvlad

    if names:
        for image in netvlad.Map(path, device="cpu"):
            print(json.dumps(asdict(image)) if as_json else image.name)
    elif as_json:
        print(json.dumps(netvlad.info(path)))
    else:
        for key, value in netvlad.info(path).items():
            print(f"{key.removesuffix('_bytes').replace('_', ' '):<16} {_fact_text(key, value)}")


def _fact_text(key: str, value: object) -> str:
    from netvlad.resources import amount

    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return amount(value) if key.endswith("_bytes") else f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4f}"
    return "none" if value is None else str(value)


def remove(
    map_folder: MapFolder,
    names: Annotated[list[str], Argument(metavar="NAME...", help="As search and info --names print them.")],
) -> None:
    """Erase images from a map, with their photos and vectors."""
    from netvlad.retrieval.map import Map

    stored = Map(map_folder, device="cpu")
    removed = stored.remove(names)
    print(f"Removed {removed:,} {'image' if removed == 1 else 'images'}. {map_folder} holds {len(stored):,}.")
