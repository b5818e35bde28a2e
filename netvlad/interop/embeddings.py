"""Embeddings as NumPy's .npz or hloc's .h5, written in flat memory and resumed after a kill."""

import hashlib
import json
import logging
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError
from netvlad.files import open_arrays, replacing, write_arrays
from netvlad.images.sizing import Size
from netvlad.model import Model, histograms
from netvlad.work import in_threads

log = logging.getLogger(__name__)

PART_VERSION = 1


def check_target(path: Path, model: Model, names: Iterable[str], overwrite: bool) -> None:
    """A file is replaced unasked only by one that holds all it held."""
    if path.suffix.lower() not in (".npz", ".h5"):
        raise InputError(f"Cannot tell the format of {path}. End its name in .npz, or in .h5 for hloc.")
    if model.is_sparse and path.suffix.lower() == ".h5":
        raise InputError("hloc reads dense descriptors only. Write a bag-of-words model's histograms to .npz.")
    if overwrite or not path.exists():
        return
    try:
        fingerprint, held = _read_npz(path) if path.suffix.lower() == ".npz" else _read_h5(path)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        fingerprint, held = None, []
    if fingerprint != model.fingerprint or not set(held) <= set(names):
        what = "other images" if fingerprint == model.fingerprint else "something other than this model's embeddings"
        raise InputError(f"{path} exists and holds {what}. Name another file, or add --overwrite.")


def write_embeddings(
    path: Path, models: Sequence[Model], images: Mapping[str, str], sizes: Sequence[Size], skipped: Sequence[str] = ()
) -> None:
    """`models` are copies of one model, each on its own device. `images` maps names to paths.

    Finished parts wait in a hidden folder beside `path` until all are done.
    """
    folder, model, paths = _parts_folder(path), models[0], list(images.values())
    bounds = [len(paths) * worker // len(models) for worker in range(len(models) + 1)]

    def embed_share(worker: int) -> list[Path]:
        return _embed_parts(folder / str(worker), models[worker], paths[bounds[worker] : bounds[worker + 1]])

    workers = range(len(models))
    shares = list(
        in_threads(embed_share, workers, len(models), len(models)) if models[1:] else map(embed_share, workers)
    )
    parts = (_read_part(file) for files in shares for file in files)
    with replacing(path) as scratch:
        if path.suffix.lower() == ".h5":
            _write_h5(scratch, model, list(images), sizes, skipped, parts)
        else:
            _write_npz(scratch, model, list(images), skipped, parts)
    shutil.rmtree(folder)


def finished_images(path: Path) -> int:
    """How many images an earlier, stopped run for `path` has left on disk."""
    files = _parts_folder(path).glob("*/[0-9]*.safetensors")
    return sum(open_arrays(file, "part", PART_VERSION)[0]["images"] for file in files)


def _parts_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.parts")


def _stamp(model: Model, paths: Sequence[str]) -> str:
    """Changes with the model, or with any of the files."""
    files = [(path, (status := Path(path).stat()).st_size, status.st_mtime_ns) for path in paths]
    return hashlib.sha256(json.dumps([model.fingerprint, files]).encode()).hexdigest()


def _embed_parts(folder: Path, model: Model, paths: list[str]) -> list[Path]:
    files: list[Path] = []
    done = 0
    for number in count():
        file = folder / f"{number}.safetensors"
        header = open_arrays(file, "part", PART_VERSION)[0] if file.exists() else None
        if not header or header["stamp"] != _stamp(model, paths[done : done + header["images"]]):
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
        header = {"images": len(encoded), "stamp": _stamp(model, paths[done : done + len(encoded)])}
        write_arrays(files[-1], "part", PART_VERSION, header, arrays)
        done += len(encoded)
    return files


def _read_part(file: Path) -> dict[str, np.ndarray]:
    arrays = open_arrays(file, "part", PART_VERSION)[1]
    return {name: arrays.get_tensor(name) for name in arrays.keys()}  # noqa: SIM118


def _write_npz(
    path: Path, model: Model, names: list[str], skipped: Sequence[str], parts: Iterator[dict[str, np.ndarray]]
) -> None:
    arrays: dict[str, Any] = {"names": names, "fingerprint": model.fingerprint, "skipped": np.array(skipped, str)}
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
    path: Path,
    model: Model,
    names: list[str],
    sizes: Sequence[Size],
    skipped: Sequence[str],
    parts: Iterator[dict[str, np.ndarray]],
) -> None:
    import h5py

    vectors = (vector for part in parts for vector in part["vectors"])
    with h5py.File(path, "w", libver="latest") as file:
        # hloc takes the parent of any dataset for an image, so the rest goes in attributes.
        file.attrs.update(fingerprint=model.fingerprint, skipped=json.dumps(list(skipped)))
        for name, size, vector in zip(names, sizes, vectors, strict=True):
            group = file.create_group(name)
            group["global_descriptor"], group["image_size"] = vector, np.array(size)


def _read_npz(path: Path) -> tuple[str | None, list[str]]:
    with np.load(path) as file:
        return str(file["fingerprint"]), file["names"].tolist()


def _read_h5(path: Path) -> tuple[str | None, list[str]]:
    import h5py

    entries: list[str] = []
    with h5py.File(path) as file:
        file.visit(entries.append)
        return file.attrs["fingerprint"], [
            entry.rpartition("/")[0] for entry in entries if entry.endswith("/image_size")
        ]
