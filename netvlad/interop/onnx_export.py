"""A model as one ONNX file, checked against PyTorch before it is kept."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netvlad.errors import InputError, import_extra
from netvlad.features.backbone import Backbone
from netvlad.files import replacing
from netvlad.images.decode import decode
from netvlad.images.sizing import Size, Sizing
from netvlad.model import Model
from netvlad.whitening import spread
from netvlad.work import progress

MIN_COSINE = 0.9999
CALIBRATION_IMAGES, CHECK_IMAGES = 64, 128


class Exported(nn.Module):
    """RGB from 0 to 1 (B, 3, H, W) to unit vectors (B, d)."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images * 255).permute(0, 2, 3, 1))


def export_onnx(model: Model, path: Path, int8_images: Sequence[str] = ()) -> str:
    """Write a float32 CPU model, quantised if `int8_images` are given. Returns what the check found."""
    if not isinstance(model.features, Backbone) or model.is_sparse:
        raise InputError(f"A {model.method} model cannot be exported: only VLAD or NetVLAD on a backbone can.")
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    any_size = model.features.config["stages"][0]["kind"] == "conv"
    if int8_images and not any_size:
        raise InputError("--int8 is for CNNs. Export this transformer without it.")
    width, height = model.sizing((640, 480))
    module = Exported(model).eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder, replacing(path, "ONNX") as scratch:
        exact = Path(folder, "float32.onnx") if int8_images else scratch
        _trace(module, (width, height), any_size, exact)
        session = runtime.InferenceSession(exact)
        shapes = [(2, height, width), (1, width, height), (3, 96, 160)] if any_size else [(3, height, width)]
        worst = min(_cosine(module, session, _test_pattern(*shape)) for shape in shapes)
        if not worst >= MIN_COSINE:
            raise InputError(f"ONNX Runtime disagrees with PyTorch (cosine {worst:.5f}), so nothing was written.")
        sizes = f"in any shape of about {model.sizing.pixels:,} pixels" if any_size else f"{width} x {height}"
        lines = [f"Wrote {path}. Input: RGB from 0 to 1, (B, 3, H, W), {sizes}."]
        lines.append(f"In float32, ONNX Runtime agrees with PyTorch to a cosine of {worst:.6f}.")
        if int8_images:
            lines.append(_quantise(model, exact, scratch, int8_images))
    return "\n".join(lines)


def _trace(module: Exported, size: Size, any_size: bool, path: Path) -> None:
    free = torch.export.Dim.DYNAMIC
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (_test_pattern(2, size[1], size[0]),),
            input_names=["images"],
            output_names=["embeddings"],
            dynamic_shapes=[{0: free, 2: free, 3: free} if any_size else {0: free}],
            verbose=False,
        )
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


def _run(session: Any, images: np.ndarray) -> np.ndarray:
    return session.run(None, {"images": images})[0]


def _cosine(module: Exported, session: Any, images: Tensor) -> float:
    return float((module(images).numpy() * _run(session, images.numpy())).sum(1).min())


def _inputs(paths: Sequence[str], sizing: Sizing, label: str) -> Iterator[np.ndarray]:
    with progress(label, len(paths)) as bar:
        for path in paths:
            yield decode(path, sizing).transpose(2, 0, 1)[None].astype(np.float32) / 255
            bar.update()


def _quantise(model: Model, exact: Path, target: Path, paths: Sequence[str]) -> str:
    """Only the backbone goes to int8. The check uses other images than the calibration, where there are enough."""
    import onnx
    from onnxruntime import InferenceSession, quantization

    calibration = [paths[row] for row in spread(len(paths), CALIBRATION_IMAGES)]
    others = sorted(set(paths) - set(calibration))
    others = others if len(others) > 1 else list(paths)
    checked = [others[row] for row in spread(len(others), CHECK_IMAGES)]
    feeds = ({"images": images} for images in _inputs(calibration, model.sizing, "Calibrating"))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    nodes = list(onnx.load(exact).graph.node)
    convs = [place for place, node in enumerate(nodes) if node.op_type == "Conv"]
    kinds = ("Conv", "Relu", "Add", "MaxPool")
    logging.disable(logging.WARNING)  # advice to pre-process, which the exporter has done
    try:
        quantization.quantize_static(
            exact,
            target,
            Reader(),
            op_types_to_quantize=list(kinds),
            nodes_to_quantize=[node.name for node in nodes[convs[0] : convs[-1] + 3] if node.op_type in kinds],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # Without VNNI, x86 sums products of 8-bit numbers in 16 bits, which can overflow.
            reduce_range=True,
        )
    finally:
        logging.disable(logging.NOTSET)
    session = InferenceSession(target)
    rough = np.concatenate([_run(session, images) for images in _inputs(checked, model.sizing, "Checking")])
    right = np.asarray(model.embed(checked))
    cosines = (rough * right).sum(1)
    nearest = [(x @ x.T - 2 * np.eye(len(x))).argmax(1) for x in (rough, right)]
    return (
        f"In int8, on {len(checked)} images: mean cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}; "
        f"{np.mean(nearest[0] == nearest[1]):.0%} keep their nearest neighbour."
    )
