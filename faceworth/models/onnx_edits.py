"""Rewriting the ONNX files of different exporters into one form: float32, with every constant as an initialiser."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MIN_OPSET = 9  # The oldest that the backends implement
_UPGRADED_OPSET = 11
_MIN_IR_VERSION = 4  # Before it, each initialiser had to be an input.
_MIN_DEQUANTIZE_OPSET = 19  # The reference evaluator has no earlier DequantizeLinear.
_INTEGER_OPERATORS = ("MatMulInteger", "ConvInteger")
_FOLDED_OPERATORS = frozenset(
    {"Constant", "Identity", "Cast", "DequantizeLinear", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}
    | {"Add", "Sub", "Mul", "Div"}
)


def canonicalize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` in the form that the analysis and the backends expect. It may be changed in place."""
    if get_opset(model) < _MIN_OPSET:
        model = _upgrade_opset(model)
    _convert_to_float32(model.graph)
    _remove_dynamic_quantization(model.graph)
    _fold_constants(model)
    return model


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators that `model` uses."""
    return next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def get_input_shape(model: onnx.ModelProto) -> list[int]:
    """Return the shape of the first input, with 0 for a free dimension."""
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    return [max(dimension.dim_value, 0) for dimension in dimensions]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` as Python values."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_constants(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """Return the initialisers of `graph` by name."""
    return {tensor.name: tensor for tensor in graph.initializer}


def evaluate_node(node: onnx.NodeProto, operands: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    """Return the outputs of `node`, computed by ONNX's reference implementation."""
    if node.op_type == "DequantizeLinear":
        opset = max(opset, _MIN_DEQUANTIZE_OPSET)
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "node", [], outputs)
    evaluator = ReferenceEvaluator(graph, opsets={"": opset})
    return [np.asarray(value) for value in evaluator.run(None, operands)]


def add_constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    """Add `value` to `graph` as the initialiser `name`, and return that name."""
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def remove_attribute(node: onnx.NodeProto, name: str) -> None:
    """Delete the attribute `name` of `node`, if it has one."""
    filter_in_place(node.attribute, lambda attribute: attribute.name != name)


def prepend_node(
    graph: onnx.GraphProto, operator: str, constants: Iterable[np.ndarray] = (), **attributes: Any
) -> None:
    """Apply `operator` to a new input, and give the result to the old input's consumers."""
    old_name = graph.input[0].name
    new_name = f"{old_name}:before_{operator}"
    graph.input[0].name = new_name
    input_names = [new_name]
    for index, value in enumerate(constants):
        input_names.append(add_constant(graph, f"{new_name}:{index}", value))
    graph.node.insert(0, helper.make_node(operator, input_names, [old_name], **attributes))


def set_only_output(graph: onnx.GraphProto, name: str) -> None:
    """Make the tensor `name` the output, and delete all that it does not depend on."""
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    if any(attribute.type == onnx.AttributeProto.GRAPH for attribute in _list_attributes(graph)):
        return  # A subgraph may read any tensor.
    used_names = {name}
    for node in reversed(graph.node):
        if not used_names.isdisjoint(node.output):
            used_names.update(node.input)
    filter_in_place(graph.node, lambda node: not used_names.isdisjoint(node.output))
    filter_in_place(graph.initializer, lambda tensor: tensor.name in used_names)


def filter_in_place(values: Any, predicate: Callable[[Any], bool]) -> None:
    """Delete the elements of the repeated protobuf field `values` for which `predicate` is false."""
    for index in reversed(range(len(values))):
        if not predicate(values[index]):
            del values[index]


def _list_attributes(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    return [attribute for node in graph.node for attribute in node.attribute]


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert `model` to a newer opset, after repairing two faults of MXNet's exporter.

    That exporter writes slopes that do not broadcast over channels, and a wrong `spatial` attribute.
    """
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    constants = get_constants(model.graph)
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            remove_attribute(node, "spatial")
        if node.op_type == "PRelu" and node.input[1] in constants:
            slopes = constants[node.input[1]]
            if len(slopes.dims) == 1:
                slopes.dims.extend([1, 1])
    return version_converter.convert_version(model, _UPGRADED_OPSET)


def _convert_to_float32(graph: onnx.GraphProto) -> None:
    attributes = _list_attributes(graph)
    attribute_tensors = [attribute.t for attribute in attributes]
    for tensor in (*graph.initializer, *attribute_tensors):
        if tensor.data_type in _HALF_TYPES:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _HALF_TYPES:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _HALF_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _remove_dynamic_quantization(graph: onnx.GraphProto) -> None:
    """Multiply the unquantised activations by the integer weights, in float32.

    Dynamic quantisation scales by the range of a whole batch, so an embedding would depend on the other images.
    """
    constants = get_constants(graph)
    quantizers = {node.output[0]: node for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    for node in graph.node:
        if node.op_type not in _INTEGER_OPERATORS or node.input[0] not in quantizers or node.input[1] not in constants:
            continue
        # The inputs are the activations, the weights, and optionally the zero point of each.
        weight = numpy_helper.to_array(constants[node.input[1]]).astype(np.float32)
        if len(node.input) > 3:
            weight = weight - numpy_helper.to_array(constants[node.input[3]])
        weight_name = add_constant(graph, f"{node.output[0]}:weight", weight)
        activations_name = quantizers[node.input[0]].input[0]
        node.op_type = node.op_type.removesuffix("Integer")
        node.input[:] = [activations_name, weight_name]

    used_names = {name for node in graph.node for name in node.input}
    unit_scale = numpy_helper.from_array(np.ones((), np.float32))
    for quantized_name, quantizer in quantizers.items():
        if quantized_name not in used_names:
            scale_name = quantizer.output[1]
            quantizer.CopyFrom(helper.make_node("Constant", [], [scale_name], value=unit_scale))


def _fold_constants(model: onnx.ModelProto) -> None:
    """Replace each of _FOLDED_OPERATORS whose inputs are all constant with an initialiser."""
    graph = model.graph
    constants = get_constants(graph)
    folded_names = set()
    for node in graph.node:
        if node.op_type in _FOLDED_OPERATORS and all(name in constants for name in node.input):
            operands = {name: numpy_helper.to_array(constants[name]) for name in node.input}
            (value,) = evaluate_node(node, operands, get_opset(model))
            output_name = add_constant(graph, node.output[0], value)
            constants[output_name] = graph.initializer[-1]
            folded_names.add(output_name)
    filter_in_place(graph.node, lambda node: node.output[0] not in folded_names)
