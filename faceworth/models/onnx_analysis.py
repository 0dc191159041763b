"""Reading from a comparator's arithmetic how it normalises its input, and which linear layer ends it."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from faceworth.models.network import LinearLayer
from faceworth.models.onnx_edits import get_attributes, get_constants
from faceworth.schemas.preprocessing import RAW_PIXELS, UNIT_RANGE, Preprocessing

_AFFINE_OPERATORS = frozenset({"Add", "Sub", "Mul", "Div", "BatchNormalization"})
_LINEAR_OPERATORS = frozenset({"Gemm", "MatMul", "Conv"})
# These change the type, the layout or only the rounding of their first input.
_COPY_OPERATORS = frozenset(
    {"Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"}
    | {"QuantizeLinear", "DequantizeLinear"}
)
# Exporters compute a vector's length with one reduction and any of the other operators.
_REDUCTIONS = frozenset({"ReduceL2", "ReduceSum", "ReduceSumSquare"})
_NORM_OPERATORS = (
    _REDUCTIONS
    | _COPY_OPERATORS
    | {"Pow", "Mul", "Abs", "Sqrt", "Reciprocal", "Add", "Div", "Clip", "Max", "Expand", "Shape", "Tile"}
)
_MAX_NORM_NODES = 32  # Bounds the search. A norm needs about ten.
_DEFAULT_BATCH_NORM_EPSILON = 1e-5  # From the ONNX specification

# A graph that divides by 20 or subtracts 50 takes pixels in [0, 255].
_MAX_RAW_PIXEL_SCALE = 0.05
_MAX_RAW_PIXEL_SHIFT = -50
# One that subtracts a mean near 0.5 and then stretches the result takes pixels in [0, 1].
_MIN_UNIT_RANGE_MEAN = 0.3
_MIN_UNIT_RANGE_SCALE = 1.5


class _AffineStep(NamedTuple):
    """The function `scale * x + shift`."""

    scale: np.ndarray
    shift: np.ndarray


_IDENTITY = _AffineStep(np.ones(1), np.zeros(1))


class GraphAnalysis:
    """Queries on a graph that `canonicalize_graph` returned. A variable is a tensor that is not an initialiser."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = get_constants(graph)
        self._producers = {name: node for node in graph.node for name in node.output}

    def infer_preprocessing(self) -> Preprocessing:
        """Return the convention that the scaling at the start of the graph implies, or else InsightFace's."""
        name = self._graph.input[0].name
        scale = 1.0
        shift = 0.0
        while True:
            consumers = [node for node in self._graph.node if name in node.input and node.op_type != "Shape"]
            if len(consumers) != 1:
                break
            step = self._get_affine_step(consumers[0])
            if step is None:
                break
            step_scale = float(np.mean(step.scale))
            scale = scale * step_scale
            shift = shift * step_scale + float(np.mean(step.shift))
            if abs(scale) < _MAX_RAW_PIXEL_SCALE or shift < _MAX_RAW_PIXEL_SHIFT:
                return RAW_PIXELS
            name = consumers[0].output[0]
        centres_unit_range = scale > _MIN_UNIT_RANGE_SCALE and shift < -_MIN_UNIT_RANGE_MEAN * scale
        return UNIT_RANGE if centres_unit_range else Preprocessing()

    def skip_normalization(self, name: str) -> str:
        """Return the tensor of which `name` is the L2 normalisation, or `name`."""
        node = self._producers.get(name)
        while node is not None and node.op_type in _COPY_OPERATORS:
            node = self._producers.get(node.input[0])
        if node is None:
            return name
        if node.op_type == "LpNormalization":
            return node.input[0]
        if node.op_type in ("Div", "Mul") and len(self._list_variables(node)) == 2:
            first, second = node.input
            if self._is_function_of_norm(second, vector=first):
                return first
            if self._is_function_of_norm(first, vector=second):
                return second
        return name

    def find_last_layer(self, name: str) -> tuple[str, LinearLayer] | None:
        """Return the input and the weights of the linear layer that, with constant scales and shifts, gives `name`."""
        node, tail = self._fold_affine_steps(name)
        if node is None or node.op_type not in _LINEAR_OPERATORS or len(self._list_variables(node)) != 1:
            return None
        (hidden_name,) = self._list_variables(node)
        is_weight_first = node.input[0] != hidden_name
        attributes = get_attributes(node)
        weight, *biases = self._list_constant_inputs(node)
        if node.op_type == "Conv":  # Linear if its kernel covers its whole input
            weight = weight.reshape(len(weight), -1).T
        else:
            is_transposed = bool(attributes.get("transA" if is_weight_first else "transB"))
            if is_weight_first != is_transposed:
                weight = weight.T
        producer = self._producers.get(hidden_name)
        if is_weight_first and producer is not None and producer.op_type == "Transpose":
            hidden_name = producer.input[0]
        if weight.ndim != 2 or attributes.get("group", 1) != 1 or tail.scale.size not in (1, weight.shape[1]):
            return None

        bias = np.zeros(weight.shape[1])
        for values in biases:
            bias = bias + values.ravel()
        bias = attributes.get("beta", 1) * bias * tail.scale + tail.shift
        weight = attributes.get("alpha", 1) * weight * tail.scale.astype(np.float32)
        return hidden_name, LinearLayer(np.ascontiguousarray(weight, np.float32), bias.astype(np.float32))

    def _fold_affine_steps(self, name: str) -> tuple[onnx.NodeProto | None, _AffineStep]:
        """Return the node before the affine steps that compute `name`, and those steps as one.

        The node is None if there is none, or if a step's constant is not a vector.
        """
        total = _IDENTITY
        node = self._producers.get(name)
        while node is not None:
            step = self._get_affine_step(node)
            if step is None:
                break
            if not _is_vector(step.scale, total.scale.size) or not _is_vector(step.shift, total.scale.size):
                return None, total
            total = _AffineStep(total.scale * step.scale.ravel(), total.shift + total.scale * step.shift.ravel())
            node = self._producers.get(self._list_variables(node)[0])
        return node, total

    def _get_affine_step(self, node: onnx.NodeProto) -> _AffineStep | None:
        """Return the scale and the shift that `node` applies to its one variable input, if it does no more."""
        if node.op_type in _COPY_OPERATORS:
            return _IDENTITY
        variables = self._list_variables(node)
        if len(variables) != 1 or node.op_type not in _AFFINE_OPERATORS:
            return None
        constants = self._list_constant_inputs(node)
        if node.op_type == "BatchNormalization":
            gain, shift, mean, variance = constants
            epsilon = get_attributes(node).get("epsilon", _DEFAULT_BATCH_NORM_EPSILON)
            scale = gain / np.sqrt(variance + epsilon)
            return _AffineStep(scale, shift - mean * scale)
        (value,) = constants
        one, zero = _IDENTITY
        is_variable_first = node.input[0] == variables[0]
        if node.op_type == "Add":
            return _AffineStep(one, value)
        if node.op_type == "Mul":
            return _AffineStep(value, zero)
        if node.op_type == "Sub":
            return _AffineStep(one, -value) if is_variable_first else _AffineStep(-one, value)
        return _AffineStep(1 / value, zero) if is_variable_first else None

    def _is_function_of_norm(self, name: str, vector: str) -> bool:
        """Return whether the tensor `name` is computed from `vector` alone, by the operators of a norm."""
        operators: list[str] = []
        pending_names = [name]
        while pending_names:
            current_name = pending_names.pop()
            if current_name == vector:
                continue
            node = self._producers.get(current_name)
            if node is None or node.op_type not in _NORM_OPERATORS or len(operators) > _MAX_NORM_NODES:
                return False
            operators.append(node.op_type)
            pending_names.extend(self._list_variables(node))
        return not _REDUCTIONS.isdisjoint(operators)

    def _list_variables(self, node: onnx.NodeProto) -> list[str]:
        return [name for name in node.input if name and name not in self._constants]

    def _list_constant_inputs(self, node: onnx.NodeProto) -> list[np.ndarray]:
        tensors = [self._constants[name] for name in node.input if name in self._constants]
        return [numpy_helper.to_array(tensor).astype(np.float32) for tensor in tensors]


def _is_vector(values: np.ndarray, min_length: int) -> bool:
    """Return whether `values` is one number, or at least `min_length` numbers along a single axis."""
    has_one_axis = values.size == max(values.shape, default=1)
    return has_one_axis and (values.size == 1 or values.size >= min_length)
