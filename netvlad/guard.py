"""The one check that every writer passes: a file gives way only to another of its kind, and an input never does."""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from netvlad.errors import InputError

SEARCHED_BYTES = 2**20
PICTURE_MARK = "Drawn by netvlad"  # in the metadata of a picture of matches
BOM = b"\xef\xbb\xbf"

_inputs: list[Path] = []


def _head(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.search(pattern, file.read(SEARCHED_BYTES), re.DOTALL) is not None

    return matches


def _arrays(kind: str) -> Callable[[Path], bool]:
    return _head(rb'\A.{8}\{"__metadata__":.*"format":"netvlad\.%s"' % kind.encode())


def _is_embeddings(path: Path) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return {"names.npy", "fingerprint.npy", "skipped.npy"} <= set(archive.namelist())
    import h5py

    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return {"fingerprint", "skipped"} <= set(file.attrs)


def _is_onnx(path: Path) -> bool:
    """ONNX stores its metadata last."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        return re.search(rb"\x0bfingerprint.*\x06sizing", file.read(), re.DOTALL) is not None


# How each kind of output is told by its content. The names serve in messages.
KINDS: dict[str, Callable[[Path], bool]] = {
    **{kind: _arrays(kind) for kind in ("model", "classifier", "map segment", "map codec", "map positions")},
    "map manifest": _head(rb'\A\{\s*"format": "netvlad\.map"'),
    "embeddings": _is_embeddings,
    "ONNX": _is_onnx,
    "pairs": _head(rb"\A(?>\S+\.\w+ \S+\.\w+\r?\n)+[^\n]*\Z"),
    "picture": _head(rb"\A(\x89PNG|\xff\xd8).{0,200}%s" % PICTURE_MARK.encode()),
    "figure": _head(rb"\A\x89PNG.{0,200}Matplotlib"),  # these are only ever moved aside
    "checkpoint": _head(rb"\APK.*data\.pkl.*version.*remembered"),
    "config": _head(rb"(?m)\A(?=.*^output_dir: )(?=.*^unknown_precision: )(?=.*^recipe:)"),
    "metrics": _head(rb'\A\{\s*"(protocol": \{\s*"split"|accuracy": [^,]*,\s*"per_class")'),
    "report": _head(rb"\A\s*<!doctype html>.*<title>Place recognition: "),
    "split": _head(
        rb"\A%spath,(x,y,z|latitude,longitude|place|source)(,split)?(,role)?(,session)?(,heading)?\r\n" % BOM
    ),
    "results": _head(
        rb"\A%s(method,query,positives|method,data,split|varied,value,accuracy|actual \\ predicted)" % BOM
    ),
    "drive": _head(rb'\A(<\?xml[^>]*>\s*<gpx [^>]*creator="netvlad"|\{[^[]*"generator": "netvlad")'),
    "skipped images": _head(rb"\A(?>[^\n]+: [^\n]+\n)+[^\n]*\Z"),
}


@contextmanager
def new_command() -> Iterator[None]:
    """The inputs that are named in this block are protected until it ends."""
    try:
        yield
    finally:
        _inputs.clear()


def protect(inputs: Iterable[str | Path | None]) -> None:
    """Name files that the command reads. Photos need no naming, since no output is of their kind."""
    _inputs.extend(Path(path) for path in inputs if path)


def check_replaceable(path: Path, kind: str) -> bool:
    """Whether `path` holds an earlier output of `kind`. It raises if it holds anything else, or is an input."""
    if not path.exists():
        return False
    if path.is_file() and not path.stat().st_size:
        return False  # an empty file has nothing to lose
    if any(source.exists() and source.samefile(path) for source in _inputs):
        raise InputError(f"{path} is an input of this command, so it cannot be its output too. Write elsewhere.")
    if not (path.is_file() and KINDS[kind](path)):
        raise InputError(f"{path} exists and is no {kind} file that netvlad wrote. Write elsewhere, or move it away.")
    return True


def check_output(path: Path, kind: str) -> bool:
    """`check_replaceable`, for a path that the user chose. A command calls it before its work."""
    if kind == "model" and path.name == "model.safetensors" and path.with_name("segments").is_dir():
        raise InputError(f"{path} is part of the map {path.parent}. Write elsewhere.")
    if blocking := [parent for parent in path.parents if parent.exists() and not parent.is_dir()]:
        raise InputError(f"{blocking[0]} is a file, so nothing can be written into it. Name a folder.")
    return check_replaceable(path, kind)
