"""Files that are written whole or not at all, and checked when they are read."""

import csv
import errno
import json
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from netvlad.errors import InputError
from netvlad.guard import check_replaceable

PathLike = str | os.PathLike[str]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
UNFINISHED = ".netvlad-unfinished"
ABANDONED_SECONDS = 24 * 60 * 60  # when the writer ran on another machine, where it cannot be asked after
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TEXT: dict[str, Any] = {"errors": "surrogateescape"}  # a file name that is not UTF-8 keeps its own bytes


@contextmanager
def replacing(path: PathLike, kind: str) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds. `kind` is one of `guard.KINDS`."""
    path = Path(path)
    check_replaceable(path, kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent.absolute())
        # A folder of its own also holds the temporary files that a library makes beside its target.
        prefix = f"{UNFINISHED}@{_host()}@{os.getpid()}@"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            scratch = Path(folder, path.name)
            scratch.touch()
            mode = scratch.stat().st_mode
            yield scratch
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except OSError as error:
        if error.errno not in NO_ROOM and UNFINISHED not in str(error.filename):
            raise
        raise OSError(f"Cannot write {path}: {os.strerror(error.errno or errno.EIO)}.") from error


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


@cache
def _remove_abandoned(folder: Path) -> None:
    """Delete what writers that were killed have left in a folder."""
    for unfinished in folder.glob(f"{UNFINISHED}@*@*@*"):
        import psutil

        _, host, process, _ = unfinished.name.split("@")
        if host == _host():
            abandoned = not psutil.pid_exists(int(process))
        else:
            abandoned = unfinished.exists() and time.time() - unfinished.stat().st_mtime > ABANDONED_SECONDS
        if abandoned:
            shutil.rmtree(unfinished, ignore_errors=True)


def write_text(path: PathLike, kind: str, text: str) -> None:
    """Write UTF-8 text, whole or not at all. `kind` is as for `replacing`."""
    with replacing(path, kind) as scratch:
        scratch.write_text(text, encoding="utf-8", **TEXT)


def write_json(path: PathLike, kind: str, content: Any) -> None:
    """Write indented JSON, whole or not at all."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    write_text(path, kind, text.encode(errors="backslashreplace").decode() + "\n")  # JSON must be UTF-8


def write_csv(path: PathLike, kind: str, rows: Iterable[Sequence[object]]) -> None:
    """Write rows as CSV, whole or not at all. Text that a spreadsheet would run as a formula gets an apostrophe."""
    with replacing(path, kind) as scratch, scratch.open("w", newline="", encoding="utf-8-sig", **TEXT) as file:
        writer = csv.writer(file)
        for row in rows:
            writer.writerow(
                [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
            )


def write_figure(path: PathLike, figure: Any, dpi: int) -> None:
    """Write a Matplotlib figure as PNG, whole or not at all."""
    with replacing(path, "figure") as scratch:
        figure.savefig(scratch, dpi=dpi)


def checksum(array: np.ndarray) -> int:
    """The CRC-32 of an array's bytes."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def write_arrays(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write a safetensors file whose metadata has its kind and version, `header` as JSON, and checksums of it all."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    checksums = {name: checksum(array) for name, array in arrays.items()}
    checksums[""] = zlib.crc32(text.encode())  # the header's
    metadata = {
        "format": f"netvlad.{kind}",
        "version": str(version),
        "header": text,
        "checksums": json.dumps(checksums),
    }
    with replacing(path, kind) as scratch:
        try:
            save_file(arrays, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


class Arrays:
    """A `write_arrays` file. Its arrays are read, and checked, on demand."""

    def __init__(self, path: PathLike, kind: str, version: int) -> None:
        if not Path(path).is_file():
            inside = Path(path, f"{kind}.safetensors")
            advice = f"Did you mean {inside}?" if inside.is_file() else "Check the path."
            raise InputError(f"There is no {kind} file at {path}. {advice}")
        self.path = path
        try:
            self.file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(
                f"{path} is cut off, damaged or not a {kind} file ({error}). Copy it again or make it anew."
            ) from error
        metadata = self.file.metadata() or {}
        if metadata.get("format") != f"netvlad.{kind}":
            raise InputError(f"{path} is not a netvlad {kind} file. Check the path.")
        try:
            found, text = int(metadata["version"]), metadata["header"]
            self.header: dict[str, Any] = json.loads(text)
            # Of 0.2.0's files, only a map's segments have checksums, and those are in the header.
            self.checksums = json.loads(metadata.get("checksums", "{}")) or self.header.get("checksums", {})
        except (KeyError, ValueError) as error:
            raise self.damaged("its header") from error
        check_version(path, found, version)
        self._check("", zlib.crc32(text.encode()))
        self.names = set(self.file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise self.damaged(f"{name} is missing")
        array = self.file.get_tensor(name)
        if name in self.checksums:
            self._check(name, checksum(array))
        return array

    def _check(self, name: str, found: int) -> None:
        if self.checksums.get(name, found) != found:
            raise self.damaged(f"{name or 'its header'} has changed since it was written")

    def damaged(self, detail: str) -> InputError:
        """The error to raise for this file, with `detail` as the cause."""
        return InputError(f"{self.path} is damaged ({detail}). Copy it again or make it anew.")


def check_version(path: PathLike, found: int, newest: int) -> None:
    """Refuse a file whose format version `found` is later than the `newest` that this release reads."""
    if found > newest:
        raise InputError(f"{path} has format version {found}; this release reads {newest}. Upgrade netvlad.")
