"""Files that are written whole or not at all."""

import csv
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from netvlad.errors import InputError

PathLike = str | os.PathLike[str]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: PathLike, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
            for row in rows
        )


def write_arrays(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """A safetensors file whose metadata says what it is and holds `header` as JSON."""
    metadata = {"format": f"netvlad.{kind}", "version": str(version), "header": json.dumps(header)}
    with replacing(path) as scratch:
        try:
            save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def open_arrays(path: PathLike, kind: str, version: int) -> tuple[dict[str, Any], Any]:
    """The header of a `write_arrays` file, and a handle that reads its arrays on demand."""
    if not Path(path).is_file():
        inside = Path(path, f"{kind}.safetensors")
        advice = f"Did you mean {inside}?" if inside.is_file() else "Check the path."
        raise InputError(f"There is no {kind} file at {path}. {advice}")
    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut off, damaged or not a {kind} file ({error}). Copy it again or make it anew."
        ) from error
    metadata = file.metadata() or {}
    if metadata.get("format") != f"netvlad.{kind}":
        raise InputError(f"{path} is not a netvlad {kind} file. Check the path.")
    check_version(path, int(metadata["version"]), version)
    return json.loads(metadata["header"]), file


def check_version(path: PathLike, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{path} has format version {found}; this release reads {newest}. Upgrade netvlad.")
