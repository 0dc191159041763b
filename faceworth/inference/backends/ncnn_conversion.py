"""Writing a detector in ncnn's model format.

The source is OpenVINO's graph, which has static shapes, folded constants and one form of each operator for all opsets.
ncnn identifies a layer's parameters by number; its page "operators" lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MAGIC_NUMBER = 7767517
_FLOAT32_TAG = bytes(4)  # Precedes a convolution's weights
_BINARY_OPERATIONS = {"Add": 0, "Multiply": 2}
_POOLING_TYPES = {"MaxPool": 0, "AvgPool": 1}
_CHANNELS_LAST_ORDER = 3
_NEAREST_NEIGHBOUR = 1
_RELU_ACTIVATION = 1


class UnsupportedGraphError(RuntimeError):
    """The graph has an operator or an attribute that InsightFace's SCRFDs lack, and that is therefore not converted."""


@dataclass(frozen=True)
class NcnnModel:
    """The contents of ncnn's `.param` and `.bin` files, and the names of the input and the outputs."""

    description: str
    weights: bytes
    input_name: str
    output_names: list[str]


@dataclass
class _Layer:
    type_name: str
    parameters: dict[int, float] = field(default_factory=dict)
    weights: bytes = b""


def convert_to_ncnn(model: Any) -> NcnnModel:
    """Convert an OpenVINO model for a batch of one image. Raises UnsupportedGraphError."""
    writer = _ModelWriter()
    fused_names: set[str] = set()
    for node in model.get_ordered_ops():
        type_name = node.get_type_name()
        if type_name in ("Constant", "Result") or node.get_name() in fused_names:
            continue
        if type_name in ("Convolution", "GroupConvolution"):
            layer, fused_nodes = _convert_convolution(node)
        elif type_name in _CONVERTERS:
            layer = _CONVERTERS[type_name](node)
            fused_nodes = []
        else:
            raise UnsupportedGraphError(f"the operator {type_name}")
        fused_names.update(fused_node.get_name() for fused_node in fused_nodes)
        last_node = [node, *fused_nodes][-1]
        writer.add_layer(layer, _list_variable_inputs(node), last_node.output(0))
    return writer.create_model([result.input_value(0) for result in model.get_results()])


class _ModelWriter:
    """Collects layers. ncnn frees a tensor when a layer has read it, so each further reader gets a shared copy."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._weights: list[bytes] = []
        self._unread_names: dict[Any, list[str]] = {}
        self._tensor_count = 0

    def add_layer(self, layer: _Layer, inputs: list[Any], output: Any) -> None:
        input_names = [self._unread_names[tensor].pop() for tensor in inputs]
        output_names = self._write_layer(layer, input_names, 1)
        reader_count = len(output.get_target_inputs())
        if reader_count > 1:
            output_names = self._write_layer(_Layer("Split"), output_names, reader_count)
        self._unread_names[output] = output_names

    def create_model(self, outputs: list[Any]) -> NcnnModel:
        header = f"{_MAGIC_NUMBER}\n{len(self._lines)} {self._tensor_count}\n"
        output_names = [self._unread_names[tensor].pop() for tensor in outputs]
        return NcnnModel(header + "".join(self._lines), b"".join(self._weights), "tensor0", output_names)

    def _write_layer(self, layer: _Layer, input_names: list[str], output_count: int) -> list[str]:
        output_names = [f"tensor{self._tensor_count + index}" for index in range(output_count)]
        parameters = [f"{number}={_format_value(value)}" for number, value in layer.parameters.items()]
        header = f"{layer.type_name} layer{len(self._lines)} {len(input_names)} {output_count}"
        self._lines.append(" ".join([header, *input_names, *output_names, *parameters]) + "\n")
        self._weights.append(layer.weights)
        self._tensor_count += output_count
        return output_names


def _format_value(value: float) -> str:
    """ncnn reads at most 15 characters, and takes a number without a point for an integer."""
    return f"{value:.8e}" if isinstance(value, float) else str(value)


def _convert_convolution(node: Any) -> tuple[_Layer, list[Any]]:
    """Return the layer, and the nodes of the bias and the ReLU that it includes."""
    kernel = _get_constant(node, 1)
    attributes = node.get_attributes()
    channel_count = node.output(0).shape[1]
    layer = _Layer("Convolution", {0: channel_count, 5: 1, 6: kernel.size})
    if node.get_type_name() == "GroupConvolution":
        layer.type_name = "ConvolutionDepthWise"
        layer.parameters[7] = len(kernel)
    geometry = {
        (11, 1): kernel.shape[-2:],
        (12, 2): attributes["dilations"],
        (13, 3): attributes["strides"],
        (14, 4): attributes["pads_begin"],
        (16, 15): attributes["pads_end"],
    }
    for numbers, height_and_width in geometry.items():
        layer.parameters.update(zip(numbers, height_and_width, strict=True))

    fused_nodes = []
    bias = np.zeros(channel_count, np.float32)
    reader = _find_only_reader(node, "Add")
    if reader and len(_list_variable_inputs(reader)) == 1:
        bias += _get_constant(reader, 1).ravel()
        fused_nodes.append(reader)
    reader = _find_only_reader([node, *fused_nodes][-1], "Relu")
    if reader:
        layer.parameters[9] = _RELU_ACTIVATION
        fused_nodes.append(reader)
    layer.weights = _FLOAT32_TAG + kernel.tobytes() + bias.tobytes()
    return layer, fused_nodes


def _convert_binary_operation(node: Any) -> _Layer:
    layer = _Layer("BinaryOp", {0: _BINARY_OPERATIONS[node.get_type_name()]})
    if len(_list_variable_inputs(node)) == 1:
        constant = _get_constant(node, 1)
        if constant.size != 1:
            raise UnsupportedGraphError(f"{node.get_type_name()} with a constant of shape {constant.shape}")
        layer.parameters |= {1: 1, 2: float(constant.item())}
    return layer


def _convert_pooling(node: Any) -> _Layer:
    attributes = node.get_attributes()
    pooling_type = _POOLING_TYPES[node.get_type_name()]
    return _Layer("Pooling", {0: pooling_type, 1: attributes["kernel"][0], 2: attributes["strides"][0]})


def _convert_upsampling(node: Any) -> _Layer:
    _, _, height, width = node.output(0).shape
    return _Layer("Interp", {0: _NEAREST_NEIGHBOUR, 3: height, 4: width})


def _find_only_reader(node: Any, type_name: str) -> Any:
    """Return the node of `type_name` that alone reads the output of `node`, or None."""
    readers = [port.get_node() for port in node.output(0).get_target_inputs()]
    return readers[0] if len(readers) == 1 and readers[0].get_type_name() == type_name else None


def _list_variable_inputs(node: Any) -> list[Any]:
    return [tensor for tensor in node.input_values() if tensor.get_node().get_type_name() != "Constant"]


def _get_constant(node: Any, index: int) -> np.ndarray:
    source = node.input_value(index).get_node()
    if source.get_type_name() != "Constant":
        raise UnsupportedGraphError(f"{node.get_type_name()} whose input {index} is not constant")
    return np.asarray(source.data, np.float32)


# Each assumes the attributes that SCRFD uses. The comparison with onnxruntime rejects a model that has others.
_CONVERTERS: dict[str, Callable[[Any], _Layer]] = {
    "Parameter": lambda _: _Layer("Input"),
    "Relu": lambda _: _Layer("ReLU"),
    "Sigmoid": lambda _: _Layer("Sigmoid"),
    "Transpose": lambda _: _Layer("Permute", {0: _CHANNELS_LAST_ORDER}),
    "Reshape": lambda _: _Layer("Flatten"),
    "Interpolate": _convert_upsampling,
    **dict.fromkeys(_BINARY_OPERATIONS, _convert_binary_operation),
    **dict.fromkeys(_POOLING_TYPES, _convert_pooling),
}
