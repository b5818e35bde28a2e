"""Embeddings as NumPy's .npz or hloc's .h5, written in flat memory and resumed after a kill."""

import hashlib
import json
import logging
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError
from netvlad.files import Arrays, replacing, write_arrays
from netvlad.guard import check_output
from netvlad.images.sizing import Size
from netvlad.model import Model, histograms
from netvlad.work import in_threads

log = logging.getLogger(__name__)

PART_VERSION = 1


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
    files = ((name, path, (status := Path(path).stat()).st_size, status.st_mtime_ns) for name, path in images.items())
    return np.frombuffer(b"".join(hashlib.sha256(ascii(file).encode()).digest()[:8] for file in files), np.uint64)


def write_embeddings(
    path: Path, models: Sequence[Model], images: Mapping[str, str], sizes: Sequence[Size], skipped: Sequence[str] = ()
) -> None:
    """`models` are copies of one model, each on its own device. `images` maps names to paths.

    Finished parts wait in a hidden folder beside `path` until all are done.
    """
    folder, model, paths, sources = _parts_folder(path), models[0], list(images.values()), _sources(images)
    fingerprint = model.fingerprint
    bounds = [len(paths) * worker // len(models) for worker in range(len(models) + 1)]

    def embed_share(worker: int) -> list[Path]:
        share = slice(bounds[worker], bounds[worker + 1])
        return _embed_parts(folder / str(worker), models[worker], fingerprint, paths[share], sources[share])

    workers = range(len(models))
    shares = list(
        in_threads(embed_share, workers, len(models), len(models)) if models[1:] else map(embed_share, workers)
    )
    parts = (_read_part(file) for files in shares for file in files)
    facts = {"fingerprint": fingerprint, "skipped": np.array(skipped, str), "sources": sources}
    with replacing(path, "embeddings") as scratch:
        if path.suffix.lower() == ".h5":
            _write_h5(scratch, list(images), sizes, facts | {"skipped": json.dumps(list(skipped))}, parts)
        else:
            _write_npz(scratch, model, list(images), facts, parts)
    shutil.rmtree(folder)


def finished_images(path: Path) -> int:
    """How many images an earlier, stopped run for `path` has left on disk."""
    images = 0
    for file in _parts_folder(path).glob("*/[0-9]*.safetensors"):
        with suppress(InputError):
            images += Arrays(file, "part", PART_VERSION).header["images"]
    return images


def _parts_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.parts")


def _stamp(fingerprint: str, sources: np.ndarray) -> str:
    """Changes with the model, or with any of the files."""
    return hashlib.sha256(fingerprint.encode() + sources.tobytes()).hexdigest()


def _embed_parts(folder: Path, model: Model, fingerprint: str, paths: list[str], sources: np.ndarray) -> list[Path]:
    files: list[Path] = []
    done = 0
    for number in count():
        file = folder / f"{number}.safetensors"
        try:
            header = Arrays(file, "part", PART_VERSION).header
            _read_part(file)
        except InputError:  # it is missing, or damaged
            file.unlink(missing_ok=True)
            break
        if header["stamp"] != _stamp(fingerprint, sources[done : done + header["images"]]):
            break
        files.append(file)
        done += header["images"]
    if done:
        log.info("Resuming after %d of %d images", done, len(paths))
    for encoded in model.stream(paths[done:]):
        if isinstance(encoded, np.ndarray):
            arrays = {"vectors": encoded}
        else:
            rows = histograms(encoded, model.dim)
            arrays = {"data": rows.data, "indices": rows.indices.astype(np.int32), "lengths": np.diff(rows.indptr)}
        files.append(folder / f"{len(files)}.safetensors")
        header = {"images": len(encoded), "stamp": _stamp(fingerprint, sources[done : done + len(encoded)])}
        write_arrays(files[-1], "part", PART_VERSION, header, arrays)
        done += len(encoded)
    return files


def _read_part(file: Path) -> dict[str, np.ndarray]:
    arrays = Arrays(file, "part", PART_VERSION)
    return {name: arrays[name] for name in arrays.names}


def _write_npz(
    path: Path, model: Model, names: list[str], facts: dict[str, Any], parts: Iterator[dict[str, np.ndarray]]
) -> None:
    arrays: dict[str, Any] = {"names": names, **facts}
    if model.is_sparse:  # scipy.sparse.load_npz reads these
        data, indices, lengths = zip(*((p["data"], p["indices"], p["lengths"]) for p in parts), strict=True)
        arrays |= {"format": b"csr", "shape": (len(names), model.dim), "_is_array": True}
        offsets = np.cumsum(np.concatenate([[0], *lengths]))
        arrays |= {"data": np.concatenate(data), "indices": np.concatenate(indices), "indptr": offsets}
    with path.open("wb") as file:
        np.savez(file, **arrays)
    if model.is_sparse:
        return
    with zipfile.ZipFile(path, "a") as archive, archive.open("embeddings.npy", "w", force_zip64=True) as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(names), model.dim)}
        np.lib.format.write_array_header_1_0(member, header)
        for part in parts:
            member.write(part["vectors"].data)


def _write_h5(
    path: Path, names: list[str], sizes: Sequence[Size], facts: dict[str, Any], parts: Iterator[dict[str, np.ndarray]]
) -> None:
    import h5py

    vectors = (vector for part in parts for vector in part["vectors"])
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
