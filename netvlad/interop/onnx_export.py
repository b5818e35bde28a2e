"""A model as one ONNX file, checked against PyTorch before it is kept."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from netvlad.errors import InputError, import_extra
from netvlad.features.backbone import Backbone
from netvlad.files import replacing
from netvlad.images.decode import decode
from netvlad.images.sizing import Size, Sizing
from netvlad.model import Model
from netvlad.work import progress, spread

MIN_COSINE = 0.9999  # rounding in float32 stays well above this, and a wrongly traced operation falls below
CALIBRATION_IMAGES = 64  # they only set each layer's range
CHECK_IMAGES = 128


class Exported(nn.Module):
    """A model with the input that the ONNX file has."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        """RGB from 0 to 1 (B, 3, H, W) to unit vectors (B, d)."""
        return self.model((images * 255).permute(0, 2, 3, 1))


def export_onnx(model: Model, path: Path, int8_images: Sequence[str] = ()) -> str:
    """Write a float32 CPU model, quantised if `int8_images` are given. Returns what the check found."""
    if not isinstance(model.features, Backbone) or model.is_sparse:
        raise InputError(f"A {model.method} model cannot be exported: only a dense descriptor on a backbone can.")
    import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    any_size = model.features.is_convolutional
    if int8_images and not any_size:
        raise InputError("--int8 is for CNNs. Export this transformer without it.")
    width, height = model.sizing((640, 480))
    sizes = f"in any shape of about {model.sizing.pixels:,} pixels" if any_size else f"{width} x {height}"
    lines = [f"Wrote {path}. Input: RGB from 0 to 1, (B, 3, H, W), {sizes}."]
    module = Exported(model).eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder, replacing(path, "ONNX") as scratch:
        float32_file = Path(folder, "float32.onnx") if int8_images else scratch
        _trace(module, (width, height), any_size, float32_file)
        lines.append(_check_float32(module, (width, height), any_size, float32_file))
        if int8_images:
            from netvlad.interop.int8 import quantise

            calibration, checked = _split(int8_images)
            quantise(float32_file, scratch, _inputs(calibration, model.sizing, "Calibrating"))
            lines.append(_check_int8(model, checked, scratch))
    return "\n".join(lines)


def _trace(module: Exported, size: Size, any_size: bool, path: Path) -> None:
    """Write the graph. Its batch size is free, and with `any_size` its height and width too."""
    width, height = size
    free = torch.export.Dim.DYNAMIC
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (_test_pattern(2, height, width),),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=[{0: free, 2: free, 3: free} if any_size else {0: free}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot export this {module.model.method} model: {reason}\nAn aggregator or a backbone of your "
            "own must take any batch and image size, use operations that ONNX has, and not branch on a tensor's values."
        ) from error
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with paths of the exporting machine
    sizing = json.dumps(asdict(module.model.sizing))
    program.model.metadata_props.update(fingerprint=module.model.fingerprint, sizing=sizing)
    program.save(path, external_data=False)


def _test_pattern(batch: int, height: int, width: int) -> Tensor:
    """Smooth noise, which reaches more clusters than white noise does."""
    coarse = torch.rand(batch, 3, height // 8 + 1, width // 8 + 1, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(coarse, (height, width), mode="bilinear")


def _run(path: Path, batches: Iterable[np.ndarray]) -> np.ndarray:
    """The file's embeddings (n, d) of all the images in `batches`, from ONNX Runtime."""
    from onnxruntime import InferenceSession

    session = InferenceSession(path)
    return np.concatenate([session.run(None, {"images": images})[0] for images in batches])


def _check_float32(module: Exported, size: Size, any_size: bool, path: Path) -> str:
    """Hold the file to PyTorch, on other shapes than it was traced with too."""
    width, height = size
    shapes = [(2, height, width), (1, width, height), (3, 96, 160)] if any_size else [(3, height, width)]
    batches = [_test_pattern(*shape) for shape in shapes]
    expected = torch.cat([module(images) for images in batches]).numpy()
    worst = np.vecdot(expected, _run(path, (images.numpy() for images in batches))).min()
    if not worst >= MIN_COSINE:  # NaN fails too
        raise InputError(f"ONNX Runtime disagrees with PyTorch (cosine {worst:.5f}), so nothing was written.")
    return f"In float32, ONNX Runtime agrees with PyTorch to a cosine of {worst:.6f}."


def _split(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The images to calibrate on, and those to check on. They differ where there are enough."""
    calibration = [paths[row] for row in spread(len(paths), CALIBRATION_IMAGES)]
    others = sorted(set(paths) - set(calibration))
    if len(others) < 2:
        others = list(paths)
    return calibration, [others[row] for row in spread(len(others), CHECK_IMAGES)]


def _inputs(paths: Sequence[str], sizing: Sizing, label: str) -> Iterator[np.ndarray]:
    """Each image as a batch (1, 3, H, W) for the file."""
    with progress(label, len(paths)) as bar:
        for path in paths:
            yield decode(path, sizing).transpose(2, 0, 1)[None].astype(np.float32) / 255
            bar.update()


def _check_int8(model: Model, paths: Sequence[str], path: Path) -> str:
    """How far the quantised file is from the model, on real images."""
    quantised = _run(path, _inputs(paths, model.sizing, "Checking"))
    exact = np.asarray(model.embed(paths))
    cosines = np.vecdot(quantised, exact)
    unchanged = np.mean(_nearest_other(quantised) == _nearest_other(exact))
    return (
        f"In int8, on {len(paths)} images: mean cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}; "
        f"{unchanged:.0%} keep their nearest neighbour."
    )


def _nearest_other(vectors: np.ndarray) -> np.ndarray:
    """(n,): each row's nearest neighbour among the other unit rows (n, d)."""
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return similarities.argmax(1)
