"""Rewriting the ONNX files of different exporters into one form: float32, channels first, constants as initialisers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MIN_OPSET = 9
_FOLDED_OPERATORS = (
    *("Constant", "Identity", "Cast", "DequantizeLinear", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
    *("Add", "Sub", "Mul", "Div"),
)


def canonicalize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    if get_opset(model) < _MIN_OPSET:
        model = _upgrade_opset(model)
    _convert_to_float32(model.graph)
    _remove_dynamic_quantization(model.graph)
    _fold_constants(model)
    return model


def get_opset(model: onnx.ModelProto) -> int:
    return next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def get_input_shape(model: onnx.ModelProto) -> list[int]:
    """Return 0 for a free dimension."""
    return [max(dimension.dim_value, 0) for dimension in model.graph.input[0].type.tensor_type.shape.dim]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def evaluate_node(node: onnx.NodeProto, operands: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    """Return the outputs of `node`, computed by ONNX's reference implementation."""
    if node.op_type == "DequantizeLinear":
        opset = max(opset, 19)  # Earlier versions are not implemented.
    graph = helper.make_graph([node], "node", [], list(map(helper.make_empty_tensor_value_info, node.output)))
    return [np.asarray(value) for value in ReferenceEvaluator(graph, opsets={"": opset}).run(None, operands)]


def add_constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def prepend_node(
    graph: onnx.GraphProto, operator: str, constants: Iterable[np.ndarray] = (), **attributes: Any
) -> None:
    """Apply `operator` to a new input, and give the result to the old input's consumers."""
    old_name = graph.input[0].name
    graph.input[0].name = name = f"{old_name}:before_{operator}"
    operands = [add_constant(graph, f"{name}:{index}", value) for index, value in enumerate(constants)]
    graph.node.insert(0, helper.make_node(operator, [name, *operands], [old_name], **attributes))


def set_only_output(graph: onnx.GraphProto, name: str) -> None:
    """Make the tensor `name` the output, and delete all that it does not depend on."""
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    if any(attribute.type == onnx.AttributeProto.GRAPH for node in graph.node for attribute in node.attribute):
        return  # A subgraph may read any tensor.
    used = {name}
    for node in reversed(graph.node):
        used.update(() if used.isdisjoint(node.output) else node.input)
    filter_in_place(graph.node, lambda node: not used.isdisjoint(node.output))
    filter_in_place(graph.initializer, lambda tensor: tensor.name in used)


def filter_in_place(values: Any, predicate: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(values))):
        if not predicate(values[index]):
            del values[index]


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """MXNet's exporter writes slopes that do not broadcast over channels, and a wrong `spatial` attribute."""
    model.ir_version = max(model.ir_version, 4)  # Before that, each initialiser had to be an input.
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            filter_in_place(node.attribute, lambda attribute: attribute.name != "spatial")
        if node.op_type == "PRelu" and node.input[1] in constants and len(constants[node.input[1]].dims) == 1:
            constants[node.input[1]].dims.extend([1, 1])
    return version_converter.convert_version(model, 11)


def _convert_to_float32(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _HALF_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _HALF_TYPES:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _HALF_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _remove_dynamic_quantization(graph: onnx.GraphProto) -> None:
    """It scales by the range of a whole batch, which would make an embedding depend on the other images."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    sources = {node.output[0]: node for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    for node in graph.node:
        if node.op_type in ("MatMulInteger", "ConvInteger") and node.input[0] in sources and node.input[1] in constants:
            weight, *zero_points = (numpy_helper.to_array(constants[name]) for name in node.input[1::2])
            name = add_constant(graph, f"{node.output[0]}:weight", weight.astype(np.float32) - sum(zero_points))
            node.op_type, node.input[:] = node.op_type.removesuffix("Integer"), [sources[node.input[0]].input[0], name]
    used = {name for node in graph.node for name in node.input}
    for node in (node for name, node in sources.items() if name not in used):
        node.CopyFrom(
            helper.make_node("Constant", [], node.output[1:2], value=numpy_helper.from_array(np.ones((), np.float32)))
        )


def _fold_constants(model: onnx.ModelProto) -> None:
    graph, folded = model.graph, set()
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in _FOLDED_OPERATORS and all(name in constants for name in node.input):
            operands = {name: numpy_helper.to_array(constants[name]) for name in node.input}
            (value,) = evaluate_node(node, operands, get_opset(model))
            folded.add(add_constant(graph, node.output[0], value))
            constants[node.output[0]] = graph.initializer[-1]
    filter_in_place(graph.node, lambda node: node.output[0] not in folded)
