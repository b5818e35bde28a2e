"""Quantising an exported CNN to int8, after two exact changes to its stem that suit the runtime's integer kernels."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime import quantization

QUANTISED_OPERATORS = ["Conv", "Relu", "Add", "MaxPool"]
MIN_FLOAT16_VALUES = 2**16  # smaller matrices take too little room to matter


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterator[np.ndarray]) -> None:
        self.feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantise(source: Path, target: Path, batches: Iterator[np.ndarray]) -> None:
    """Write the float32 file `source` with its backbone in int8, calibrated on `batches` of images (B, 3, H, W)."""
    model = onnx.load(source)
    rectify_before_pooling(model.graph)
    stem_by_space_to_depth(model.graph)
    logging.disable(logging.WARNING)  # advice to pre-process, which the exporter has done
    try:
        quantization.quantize_static(
            model,
            target,
            _Calibration(batches),
            op_types_to_quantize=QUANTISED_OPERATORS,
            nodes_to_quantize=[node.name for node in _backbone(model.graph) if node.op_type in QUANTISED_OPERATORS],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # Without VNNI, x86 sums products of 8-bit numbers in 16 bits, which can overflow.
            reduce_range=True,
        )
    finally:
        logging.disable(logging.NOTSET)
    model = onnx.load(target)
    _store_matrices_in_float16(model.graph)
    onnx.save(model, target)


def _backbone(graph: GraphProto) -> list[NodeProto]:
    """From the first convolution to the last, with the addition and the ReLU that end a residual block."""
    convolutions = [index for index, node in enumerate(graph.node) if node.op_type == "Conv"]
    return graph.node[convolutions[0] : convolutions[-1] + 3]


def _readers(graph: GraphProto, tensor: str) -> list[NodeProto]:
    return [node for node in graph.node if tensor in node.input]


def rectify_before_pooling(graph: GraphProto) -> None:
    """Swap each max pooling with the ReLU after it. The ReLU then merges into the convolution's output range.

    In the other order, the largest feature map of the network is pooled in float32.
    """
    for pool in [node for node in graph.node if node.op_type == "MaxPool"]:
        readers = _readers(graph, pool.output[0])
        if [node.op_type for node in readers] == ["Relu"]:
            relu = readers[0]
            pool.op_type, relu.op_type = relu.op_type, pool.op_type
            relu.attribute.extend(pool.attribute)
            pool.ClearField("attribute")
            graph.ClearField("value_info")  # the shape between the two has changed


def stem_by_space_to_depth(graph: GraphProto) -> None:
    """Run a first convolution of stride 2 on blocks of 2 x 2 pixels instead, with 12 channels and a stride of 1.

    The fast integer kernels take channels in fours. On ResNet's 7 x 7 stem, this one takes a third of the time.
    """
    index, stem = next((index, node) for index, node in enumerate(graph.node) if node.op_type == "Conv")
    stored = next((tensor for tensor in graph.initializer if tensor.name == stem.input[1]), None)
    if stored is None or len(stored.dims) != 4:
        return
    side, padding = stored.dims[2], stored.dims[2] // 2
    wanted = {"strides": [2, 2], "pads": [padding] * 4, "dilations": [1, 1], "group": 1}
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in stem.attribute}
    if stored.dims[1:] != [3, side, side] or side % 2 == 0 or any(given.get(key) != wanted[key] for key in wanted):
        return

    weight = _kernel_on_blocks(numpy_helper.to_array(stored), padding)
    stored.CopyFrom(numpy_helper.from_array(weight, stored.name))
    before = math.ceil(padding / 2)
    after = weight.shape[2] - 1 - before
    stem.ClearField("attribute")
    stem.attribute.append(helper.make_attribute("pads", [before, before, after, after]))

    # An odd side gains one row or column of zeros, which the convolution's own padding would have given.
    pixels, stem.input[0] = stem.input[0], "stem.blocks"
    nodes = [
        helper.make_node("Constant", [], ["stem.block_shape"], value_ints=[1, 1, 2, 2]),
        helper.make_node("Constant", [], ["stem.pads_before"], value_ints=[0, 0, 0, 0]),
        helper.make_node("Shape", [pixels], ["stem.shape"]),
        helper.make_node("Mod", ["stem.shape", "stem.block_shape"], ["stem.pads_after"]),
        helper.make_node("Concat", ["stem.pads_before", "stem.pads_after"], ["stem.pads"], axis=0),
        helper.make_node("Pad", [pixels, "stem.pads"], ["stem.even"]),
        helper.make_node("SpaceToDepth", ["stem.even"], ["stem.blocks"], blocksize=2),
    ]
    for node in reversed(nodes):
        graph.node.insert(index, node)
    graph.ClearField("value_info")  # it has the old kernel's shape


def _kernel_on_blocks(weight: np.ndarray, padding: int) -> np.ndarray:
    """(K, 3, side, side) with an odd side to (K, 12, (side + 1) / 2, (side + 1) / 2), in SpaceToDepth's order."""
    zero_taps = (1, 0) if padding % 2 else (0, 1)  # so that the kernel starts and ends with a whole block
    even = np.pad(weight, [(0, 0), (0, 0), zero_taps, zero_taps])
    blocks = even.shape[2] // 2
    by_block = even.reshape(len(weight), 3, blocks, 2, blocks, 2)
    return by_block.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), 12, blocks, blocks)


def _store_matrices_in_float16(graph: GraphProto) -> None:
    """The projection and the whitening would be four fifths of an int8 file. A runtime widens them as it loads."""
    for stored in graph.initializer:
        if stored.data_type == TensorProto.FLOAT and math.prod(stored.dims) >= MIN_FLOAT16_VALUES:
            name, values = stored.name, numpy_helper.to_array(stored)
            if np.abs(values).max() < np.finfo(np.float16).max:
                stored.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.float16"))
                graph.node.insert(0, helper.make_node("Cast", [stored.name], [name], to=TensorProto.FLOAT))
