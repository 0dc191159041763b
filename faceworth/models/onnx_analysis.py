"""Reading from a comparator's arithmetic how it normalises its input, and which linear layer ends it."""

import numpy as np
import onnx
from onnx import numpy_helper

from faceworth.models.network import LinearLayer
from faceworth.models.onnx_edits import get_attributes
from faceworth.schemas.preprocessing import RAW_PIXELS, UNIT_RANGE, Preprocessing

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# These change the type, the layout or only the rounding of their first input.
_COPIES = (
    *("Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_NORM_OPERATORS = (
    *("ReduceL2", "ReduceSum", "ReduceSumSquare", "Pow", "Mul", "Abs", "Sqrt", "Reciprocal", "Add", "Div"),
    *("Clip", "Max", "Expand", "Shape", "Tile", *_COPIES),
)

# A graph that divides by 20 or subtracts 50 takes pixels in [0, 255].
_MAX_RAW_PIXEL_SCALE = 0.05
_MAX_RAW_PIXEL_SHIFT = -50
# One that subtracts a mean near 0.5 and then stretches the result takes pixels in [0, 1].
_MIN_UNIT_RANGE_MEAN = 0.3
_MIN_UNIT_RANGE_SCALE = 1.5


class GraphAnalysis:
    """`graph` must be canonical."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}

    def infer_preprocessing(self) -> Preprocessing:
        """Return the convention that the scaling at the start of the graph implies, or else InsightFace's."""
        name = self._graph.input[0].name
        scale = 1.0
        shift = 0.0
        while True:
            consumers = [node for node in self._graph.node if name in node.input and node.op_type != "Shape"]
            step = self._get_affine_step(consumers[0]) if len(consumers) == 1 else None
            if step is None:
                break
            gain, offset = (float(np.mean(values)) for values in step)
            name = consumers[0].output[0]
            scale = scale * gain
            shift = shift * gain + offset
            if abs(scale) < _MAX_RAW_PIXEL_SCALE or shift < _MAX_RAW_PIXEL_SHIFT:
                return RAW_PIXELS
        centres_unit_range = scale > _MIN_UNIT_RANGE_SCALE and shift < -_MIN_UNIT_RANGE_MEAN * scale
        return UNIT_RANGE if centres_unit_range else Preprocessing()

    def skip_normalization(self, name: str) -> str:
        """Return the tensor of which `name` is the L2 normalisation, or `name`."""
        node = self._producers.get(name)
        while node and node.op_type in _COPIES:
            node = self._producers.get(node.input[0])
        if node and node.op_type == "LpNormalization":
            return node.input[0]
        if node and node.op_type in ("Div", "Mul") and len(self._list_variables(node)) == 2:
            for vector, factor in (node.input, node.input[::-1]):
                if "Reduce" in self._list_operators_between(vector, factor):
                    return vector
        return name

    def find_last_layer(self, name: str) -> tuple[str, LinearLayer] | None:
        """Return the input and the weights of the linear layer that, with constant scales and shifts, gives `name`."""
        scale = np.ones(1)
        shift = np.zeros(1)
        node = self._producers.get(name)
        while node:
            step = self._get_affine_step(node)
            if step is None:
                break
            if any(
                values.size not in (1, max(scale.size, values.size)) or values.size != max(values.shape, default=1)
                for values in step
            ):
                return None
            shift = shift + scale * step[1].ravel()
            scale = scale * step[0].ravel()
            node = self._producers.get(self._list_variables(node)[0])
        if not node or node.op_type not in ("Gemm", "MatMul", "Conv") or len(self._list_variables(node)) != 1:
            return None
        (hidden,) = self._list_variables(node)
        attributes = get_attributes(node)
        weight, *biases = (self._get_constant(operand) for operand in node.input if operand in self._constants)
        is_weight_first = node.input[0] != hidden
        if node.op_type == "Conv":  # Linear if its kernel covers its whole input
            weight = weight.reshape(len(weight), -1).T
        elif is_weight_first != bool(attributes.get("transA" if is_weight_first else "transB")):
            weight = weight.T
        producer = self._producers.get(hidden)
        if is_weight_first and producer and producer.op_type == "Transpose":
            hidden = producer.input[0]
        if weight.ndim != 2 or attributes.get("group", 1) != 1 or scale.size not in (1, weight.shape[1]):
            return None
        bias = attributes.get("beta", 1) * sum((values.ravel() for values in biases), np.zeros(weight.shape[1]))
        weight = attributes.get("alpha", 1) * weight * scale.astype(np.float32)
        return hidden, LinearLayer(np.ascontiguousarray(weight, np.float32), (bias * scale + shift).astype(np.float32))

    def _get_affine_step(self, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the scale and the shift that `node` applies to its one variable input, if it does no more."""
        one = np.ones(1)
        zero = np.zeros(1)
        variables = self._list_variables(node)
        if node.op_type in _COPIES:
            return one, zero
        if len(variables) != 1 or node.op_type not in (*_ARITHMETIC, "BatchNormalization"):
            return None
        operands = [self._get_constant(name) for name in node.input if name in self._constants]
        if node.op_type == "BatchNormalization":
            gain, shift, mean, variance = operands
            gain = gain / np.sqrt(variance + get_attributes(node).get("epsilon", 1e-5))
            return gain, shift - mean * gain
        (value,) = operands
        is_variable_first = node.input[0] == variables[0]
        if node.op_type == "Div":
            return (1 / value, zero) if is_variable_first else None
        steps = {
            "Add": (one, value),
            "Mul": (value, zero),
            "Sub": (one, -value) if is_variable_first else (-one, value),
        }
        return steps[node.op_type]

    def _list_operators_between(self, source: str, target: str) -> str:
        """Return the operators that compute `target` from `source` alone, or nothing if they are not a norm's."""
        operators: list[str] = []
        pending = [target]
        while pending:
            name = pending.pop()
            if name != source:
                node = self._producers.get(name)
                if not node or node.op_type not in _NORM_OPERATORS or len(operators) > 32:
                    return ""
                operators.append(node.op_type)
                pending += self._list_variables(node)
        return " ".join(operators)

    def _list_variables(self, node: onnx.NodeProto) -> list[str]:
        return [name for name in node.input if name and name not in self._constants]

    def _get_constant(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name]).astype(np.float32)
