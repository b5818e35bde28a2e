"""The models and descriptor files of a comparison, each with a name for its row."""

import copy
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from netvlad.errors import InputError
from netvlad.evaluation.external import SUFFIXES, DescriptorFile
from netvlad.files import PathLike
from netvlad.images.find import absolute, printable
from netvlad.model import Model, load

Source = Model | PathLike
Sources = Source | Sequence[Source] | Mapping[str, Source] | None
Method = Model | DescriptorFile


def open_methods(sources: Sources, baselines: Collection[str], device: str, precision: str) -> dict[str, Method]:
    """Each source, opened, under a name that no other row has. A dict gives its own names."""
    if isinstance(sources, Mapping):
        if taken := [name for name in sources if name in baselines]:
            raise InputError(f"'{taken[0]}' is the name of a baseline. Give that model another.")
        return {str(name): _open(source, device, precision) for name, source in sources.items()}
    if sources is None:
        return {}
    listed = list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    methods = [_open(source, device, precision) for source in listed]
    if len(methods) == 1 and isinstance(methods[0], Model):
        return {methods[0].method: methods[0]}
    return dict(zip(row_names(listed, baselines), methods, strict=True))


def _open(source: Source, device: str, precision: str) -> Method:
    if isinstance(source, Model):  # the caller's own stays where it is
        return source if device == precision == "auto" else copy.deepcopy(source).place(device, precision)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A model must be a netvlad.Model or a path, and this is a {type(source).__name__}.")
    path = Path(source).expanduser()
    return DescriptorFile(path) if path.suffix.lower() in SUFFIXES else load(path, device, precision)


def row_names(sources: Sequence[Source], taken: Collection[str] = ()) -> list[str]:
    """The shortest names that tell the sources apart: `a` for a.npz, and `run1` for run1/model.safetensors."""
    choices = [_possible_names(source) for source in sources]
    while True:  # each source whose shortest name is not its alone moves on to the next longer one
        uses = Counter([*taken, *(names[0] for names in choices)])
        clashing = [names for names in choices if uses[names[0]] > 1 and len(names) > 1 and choices.count(names) == 1]
        if not clashing:
            break
        for names in clashing:
            del names[0]
    used = Counter(taken)  # those that still clash are numbered
    chosen = []
    for name, *_ in choices:
        used[name] += 1
        chosen.append(name if used[name] == 1 else f"{name} ({used[name]})")
    return chosen


def _possible_names(source: Source) -> list[str]:
    """From the shortest to the longest."""
    if isinstance(source, Model):
        return [source.method]
    path = Path(printable(absolute(source)))
    folders = path.parts[1:-1]
    endings = ["/".join(folders[-count:]) for count in range(1, len(folders) + 1)]
    if path.name == "model.safetensors":  # as every run calls it
        return [*endings, str(path)]
    return [path.stem, path.name, *(f"{ending}/{path.stem}" for ending in endings), str(path)]
