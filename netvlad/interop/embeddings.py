"""Embeddings as NumPy's .npz or hloc's .h5, written in flat memory and resumed after a kill."""

import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from netvlad import launcher
from netvlad.errors import InputError
from netvlad.files import replacing
from netvlad.guard import check_output
from netvlad.images.frames import file_of
from netvlad.images.sizing import Size
from netvlad.model import Model, histograms
from netvlad.retrieval.descriptors import Descriptors, bag_bytes
from netvlad.retrieval.shards import embed_into

WRITTEN_AT_ONCE = 2**24  # bytes


def check_target(path: Path, model: Model, images: Mapping[str, str], overwrite: bool) -> None:
    """A file is replaced unasked only by one that holds all it held. `images` maps names to paths."""
    if path.suffix.lower() not in (".npz", ".h5"):
        raise InputError(f"Cannot tell the format of {path}. End its name in .npz, or in .h5 for hloc.")
    if model.is_sparse and path.suffix.lower() == ".h5":
        raise InputError("hloc reads dense descriptors only. Write a bag-of-words model's histograms to .npz.")
    if not check_output(path, "embeddings") or overwrite:
        return
    fingerprint, held = _read_sources(path)
    if fingerprint != model.fingerprint:
        what = "another model's embeddings"
    elif held is None:
        what = "embeddings with no record of their files"
    elif not np.isin(held, _sources(images)).all():
        what = "other images, or ones that have changed or moved since"
    else:
        return
    raise InputError(f"{path} exists and holds {what}. Name another file, or add --overwrite.")


def _sources(images: Mapping[str, str]) -> np.ndarray:
    """For each image, 8 bytes that change with its name, or with its file's path, size or time."""
    hashes = bytearray()
    for name, path in images.items():
        status = Path(file_of(path)).stat()
        hashes += hashlib.sha256(ascii((name, path, status.st_size, status.st_mtime_ns)).encode()).digest()[:8]
    return np.frombuffer(hashes, np.uint64)


def write_embeddings(
    path: Path, models: Sequence[Model], images: Mapping[str, str], sizes: Sequence[Size], skipped: Sequence[str] = ()
) -> None:
    """`models` are copies of one model, each on its own device. `images` maps names to paths.

    The descriptors wait in `waiting_folder(path)` until all are done. Of several processes, the first writes `path`.
    """
    with embed_into(waiting_folder(path), models, list(images.values())) as descriptors:
        if not launcher.is_first():
            return
        facts = {"fingerprint": models[0].fingerprint, "skipped": np.array(skipped, str), "sources": _sources(images)}
        with replacing(path, "embeddings") as scratch:
            if path.suffix.lower() == ".h5":
                _write_h5(scratch, list(images), sizes, facts | {"skipped": json.dumps(list(skipped))}, descriptors)
            else:
                _write_npz(scratch, {"names": list(images), **facts}, descriptors)
    shutil.rmtree(waiting_folder(path), ignore_errors=True)


def waiting_folder(path: Path) -> Path:
    """The shard store of an unfinished `path`."""
    return path.with_name(f".{path.name}.parts")


def _write_npz(path: Path, arrays: dict[str, Any], descriptors: Descriptors) -> None:
    """The small `arrays`, then the descriptors, which need not fit in memory."""
    shape = len(descriptors), descriptors.dim
    if descriptors.is_sparse:  # scipy.sparse.load_npz reads these
        offsets = np.cumsum([0, *descriptors.sizes // bag_bytes(1, descriptors.has_signatures)])
        arrays |= {"format": b"csr", "shape": shape, "_is_array": True, "indptr": offsets}
    with path.open("wb") as file:
        np.savez(file, **arrays)
    if descriptors.is_sparse:
        for name, dtype in ("data", "<f4"), ("indices", "<i4"):
            blocks = (histograms(list(bags), descriptors.dim) for bags in descriptors.shards(WRITTEN_AT_ONCE))
            _append_array(path, name, dtype, (int(offsets[-1]),), (getattr(block, name) for block in blocks))
    else:
        _append_array(path, "embeddings", "<f4", shape, descriptors.shards(WRITTEN_AT_ONCE))


def _append_array(path: Path, name: str, dtype: str, shape: tuple[int, ...], parts: Iterable[Any]) -> None:
    """Add an array to a .npz file, holding one part of it at a time."""
    with zipfile.ZipFile(path, "a") as archive, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        for part in parts:
            member.write(np.asarray(part, dtype).data)


def _write_h5(
    path: Path, names: list[str], sizes: Sequence[Size], facts: dict[str, Any], descriptors: Descriptors
) -> None:
    import h5py

    vectors = chain.from_iterable(descriptors.shards(WRITTEN_AT_ONCE))
    with h5py.File(path, "w", libver="latest") as file:
        # hloc takes the parent of any dataset for an image, so the rest goes in attributes.
        file.attrs.update(facts)
        for name, size, vector in zip(names, sizes, vectors, strict=True):
            group = file.create_group(name if name.isprintable() else os.fsencode(name))  # bytes that are not UTF-8
            group["global_descriptor"], group["image_size"] = vector, np.array(size)


def _read_sources(path: Path) -> tuple[str, np.ndarray | None]:
    """The fingerprint of an earlier output, and its `_sources` unless 0.2.0 wrote it."""
    if zipfile.is_zipfile(path):
        with np.load(path) as arrays:
            return str(arrays["fingerprint"]), arrays.get("sources")
    import h5py

    with h5py.File(path) as file:
        return file.attrs["fingerprint"], file.attrs.get("sources")
