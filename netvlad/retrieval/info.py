"""What a model file or a map holds."""

from pathlib import Path
from typing import Any

import numpy as np

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.model import Model, load
from netvlad.retrieval.confidence import known_threshold
from netvlad.retrieval.map import Map
from netvlad.retrieval.map_index import memory_bytes


def info(path: PathLike) -> dict[str, Any]:
    """Facts about a model file or a map's folder, as plain values."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"There is no model or map at {path}. Check the path.")
    if path.is_file():
        return {"kind": "model", **_model_facts(load(path, "cpu")), "disk_bytes": path.stat().st_size}
    stored = Map(path, device="cpu")
    return {"kind": "map", **stored.catalogue.consistently(lambda: _map_facts(stored))}


def _model_facts(model: Model) -> dict[str, Any]:
    return {
        "method": model.method,
        "dim": model.dim,
        "sparse": model.is_sparse,
        "pixels": model.sizing.pixels,
        "whitened": model.whitening is not None,
        "training_images": len(model.notes.trained_on),
        "threshold": known_threshold(model.notes),
        "calibrated": model.notes.calibration is not None,
        "fingerprint": model.fingerprint,
    }


def _map_facts(stored: Map) -> dict[str, Any]:
    catalogue, store = stored.catalogue, stored.store
    photos = located = 0
    for segment in catalogue.segments:
        if "photos" in segment.file:
            photos += int(np.count_nonzero(np.diff(segment.file["photos_offsets"])))
        is_corrected = np.isin(segment.rows, catalogue.corrections.rows)
        located += int(np.count_nonzero(np.isfinite(segment.positions).any(1) | is_corrected))
    others = [path for path in (store.manifest, store.model, store.codec, store.corrections) if path.exists()]
    segment_bytes = sum(segment.file.bytes for segment in catalogue.segments)
    return {
        "images": len(catalogue),
        "with_positions": located,
        "with_photos": photos,
        "segments": len(catalogue.segments),
        "disk_bytes": segment_bytes + sum(path.stat().st_size for path in others),
        "memory_bytes": memory_bytes(catalogue),
        "exact_scores": not stored.old_codec,
        "format": catalogue.manifest.version,
        **_model_facts(stored.model),
    }
