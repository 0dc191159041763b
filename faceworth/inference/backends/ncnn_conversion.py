"""Writing a detector in ncnn's model format.

The source is OpenVINO's graph, which has static shapes, folded constants and one form of each operator for all opsets.
ncnn identifies a layer's parameters by number; its page "operators" lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MAGIC_NUMBER = 7767517  # The first line of a `.param` file
_FLOAT32_TAG = bytes(4)  # Precedes a convolution's weights
# Values of ncnn's parameters
_BINARY_OPERATIONS = {"Add": 0, "Multiply": 2}
_POOLING_TYPES = {"MaxPool": 0, "AvgPool": 1}
_CHANNELS_LAST_ORDER = 3
_NEAREST_NEIGHBOUR = 1
_RELU_ACTIVATION = 1


class _Parameter:
    """ncnn's numbers of the parameters that are used, by layer type. A pair is for the height and the width."""

    CONVOLUTION_CHANNEL_COUNT = 0
    CONVOLUTION_HAS_BIAS = 5
    CONVOLUTION_WEIGHT_COUNT = 6
    CONVOLUTION_GROUP_COUNT = 7
    CONVOLUTION_ACTIVATION = 9
    CONVOLUTION_KERNEL = (11, 1)
    CONVOLUTION_DILATION = (12, 2)
    CONVOLUTION_STRIDE = (13, 3)
    CONVOLUTION_PADDING_BEFORE = (14, 4)
    CONVOLUTION_PADDING_AFTER = (16, 15)
    BINARY_OPERATION = 0
    BINARY_HAS_SCALAR = 1
    BINARY_SCALAR = 2
    POOLING_TYPE = 0
    POOLING_KERNEL = 1
    POOLING_STRIDE = 2
    INTERPOLATION_TYPE = 0
    INTERPOLATION_HEIGHT = 3
    INTERPOLATION_WIDTH = 4
    PERMUTATION_ORDER = 0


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
        last_node = fused_nodes[-1] if fused_nodes else node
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
        """Append `layer`, which reads OpenVINO's tensors `inputs` and produces `output`."""
        input_names = [self._unread_names[tensor].pop() for tensor in inputs]
        output_names = self._write_layer(layer, input_names, 1)
        reader_count = len(output.get_target_inputs())
        if reader_count > 1:
            output_names = self._write_layer(_Layer("Split"), output_names, reader_count)
        self._unread_names[output] = output_names

    def create_model(self, outputs: list[Any]) -> NcnnModel:
        """Return the model of all layers so far, whose results are OpenVINO's tensors `outputs`."""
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
    """Return `value` in at most 15 characters, with a point unless it is an integer, as ncnn requires."""
    return f"{value:.8e}" if isinstance(value, float) else str(value)


def _convert_convolution(node: Any) -> tuple[_Layer, list[Any]]:
    """Return the layer, and the nodes of the bias and the ReLU that it includes."""
    kernel = _get_constant(node, 1)
    attributes = node.get_attributes()
    channel_count = node.output(0).shape[1]
    layer = _Layer("Convolution")
    layer.parameters[_Parameter.CONVOLUTION_CHANNEL_COUNT] = channel_count
    layer.parameters[_Parameter.CONVOLUTION_HAS_BIAS] = 1
    layer.parameters[_Parameter.CONVOLUTION_WEIGHT_COUNT] = kernel.size
    if node.get_type_name() == "GroupConvolution":
        layer.type_name = "ConvolutionDepthWise"
        layer.parameters[_Parameter.CONVOLUTION_GROUP_COUNT] = len(kernel)
    geometry = {
        _Parameter.CONVOLUTION_KERNEL: kernel.shape[-2:],
        _Parameter.CONVOLUTION_DILATION: attributes["dilations"],
        _Parameter.CONVOLUTION_STRIDE: attributes["strides"],
        _Parameter.CONVOLUTION_PADDING_BEFORE: attributes["pads_begin"],
        _Parameter.CONVOLUTION_PADDING_AFTER: attributes["pads_end"],
    }
    for numbers, height_and_width in geometry.items():
        layer.parameters.update(zip(numbers, height_and_width, strict=True))

    fused_nodes = []
    last_node = node
    bias = np.zeros(channel_count, np.float32)
    reader = _find_only_reader(node, "Add")
    if reader and len(_list_variable_inputs(reader)) == 1:
        bias += _get_constant(reader, 1).ravel()
        fused_nodes.append(reader)
        last_node = reader
    reader = _find_only_reader(last_node, "Relu")
    if reader:
        layer.parameters[_Parameter.CONVOLUTION_ACTIVATION] = _RELU_ACTIVATION
        fused_nodes.append(reader)
    layer.weights = _FLOAT32_TAG + kernel.tobytes() + bias.tobytes()
    return layer, fused_nodes


def _convert_binary_operation(node: Any) -> _Layer:
    layer = _Layer("BinaryOp", {_Parameter.BINARY_OPERATION: _BINARY_OPERATIONS[node.get_type_name()]})
    if len(_list_variable_inputs(node)) == 1:
        constant = _get_constant(node, 1)
        if constant.size != 1:
            raise UnsupportedGraphError(f"{node.get_type_name()} with a constant of shape {constant.shape}")
        layer.parameters[_Parameter.BINARY_HAS_SCALAR] = 1
        layer.parameters[_Parameter.BINARY_SCALAR] = float(constant.item())
    return layer


def _convert_pooling(node: Any) -> _Layer:
    attributes = node.get_attributes()
    parameters = {
        _Parameter.POOLING_TYPE: _POOLING_TYPES[node.get_type_name()],
        _Parameter.POOLING_KERNEL: attributes["kernel"][0],
        _Parameter.POOLING_STRIDE: attributes["strides"][0],
    }
    return _Layer("Pooling", parameters)


def _convert_upsampling(node: Any) -> _Layer:
    _, _, height, width = node.output(0).shape
    parameters = {
        _Parameter.INTERPOLATION_TYPE: _NEAREST_NEIGHBOUR,
        _Parameter.INTERPOLATION_HEIGHT: height,
        _Parameter.INTERPOLATION_WIDTH: width,
    }
    return _Layer("Interp", parameters)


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
    "Transpose": lambda _: _Layer("Permute", {_Parameter.PERMUTATION_ORDER: _CHANNELS_LAST_ORDER}),
    "Reshape": lambda _: _Layer("Flatten"),
    "Interpolate": _convert_upsampling,
    **dict.fromkeys(_BINARY_OPERATIONS, _convert_binary_operation),
    **dict.fromkeys(_POOLING_TYPES, _convert_pooling),
}
