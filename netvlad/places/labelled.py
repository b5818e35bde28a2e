"""`data=places`: a folder a place."""

import os
from pathlib import Path

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.find import absolute, images_in
from netvlad.places.folders import IS_QUERY_WORDS, SPLIT_WORDS
from netvlad.places.places import Places

LAYOUT = "data=places expects ROOT/PLACE/*.jpg, with optional levels: ROOT/{train,val,test}/{database,queries}/PLACE/."


def read_place_folders(root: PathLike) -> Places:
    """Read labelled places from `root/[split/][role/]PLACE/`, or from `root/[split/]PLACE/role/`.

    Images may lie at any depth in a place's folder. Those that lie loose in a database folder show none of the places.
    """
    paths, base = images_in(root), absolute(root).rstrip(os.sep)
    if not paths:
        raise InputError(f"There are no images in {root}. {LAYOUT}")
    folders = [path[len(base) + 1 :].split(os.sep)[:-1] for path in paths]  # noqa: PTH206
    splits = _take_level(folders, 0, SPLIT_WORDS, paths)
    is_query = _take_level(folders, 0, IS_QUERY_WORDS, paths) or _take_level(folders, 1, IS_QUERY_WORDS, paths)
    roles = is_query or [True] * len(paths)
    loose = [path for path, own, needs_place in zip(paths, folders, roles, strict=True) if needs_place and not own]
    if loose:
        raise InputError(f"{len(loose):,} images are in no place's folder. {LAYOUT} Move these:{listing(loose)}")
    return Places(paths, labels=[own[0] if own else "" for own in folders], splits=splits, is_query=is_query)


def _take_level(folders: list[list[str]], level: int, words: dict, paths: list[str]) -> list | None:
    """What each image's folder at `level` stands for, if those folders are named by `words`. They are taken out."""
    names = [own[level].lower() if level < len(own) else "" for own in folders]
    distinct = set(names)
    meanings = {words[name] for name in distinct if name in words}
    if len(meanings) < 2 and not distinct <= set(words):
        return None  # at most a place that happens to be called "test" or "gallery"
    others = sorted({str(Path(path).parent) for path, name in zip(paths, names, strict=True) if name not in words})
    if others:
        raise InputError(f"These folders lie outside the splits or roles that the rest have. {LAYOUT}{listing(others)}")
    for own in folders:
        del own[level]
    return [words[name] for name in names]
