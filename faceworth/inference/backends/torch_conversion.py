"""Converting an ONNX graph of any opset to a torch program for one input shape.

All arithmetic on shapes and constants is done here, once, by ONNX's reference implementation. So the program only
launches kernels, and a CUDA graph can contain it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import numpy_helper

from faceworth.inference.backends.torch_operators import HOST_OPERANDS, find_operator
from faceworth.inference.backends.torch_program import Program, Step, enable_mixed_precision
from faceworth.models.onnx_edits import evaluate_node, get_attributes, get_opset

_PRODUCTS = ("Conv", "Gemm", "MatMul")  # Their constants are stored in the type of the input.
_SHAPE_READERS = ("Shape", "Size")


def convert_to_torch(model: onnx.ModelProto, example: torch.Tensor) -> Program:
    """Return `model` for inputs with the shape, type and device of `example`, which it is run on once.

    Raises:
        NotImplementedError: If an operator has no torch function, or a shape depends on the input's values.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    tracer = _Tracer(get_opset(model), model.graph.input[0].name, example)
    with enable_mixed_precision(example):
        tracer.trace_graph(model.graph)
    output_names = [output.name for output in model.graph.output]
    return Program(model.graph.input[0].name, output_names, tracer.steps, tracer.constants, tracer.shapes)


class _Layout(NamedTuple):
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Tracer:
    """Runs each node: on the host if its result is the same for all inputs, and otherwise as a step on the device."""

    def __init__(self, opset: int, input_name: str, example: torch.Tensor) -> None:
        self.steps: list[Step] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.shapes: dict[str, torch.Size] = {input_name: example.shape}
        self._opset = opset
        self._example = example
        self._host_values: dict[str, np.ndarray] = {}
        self._layouts = {input_name: _Layout(example.stride(), example.dtype)}

    def trace_graph(self, graph: onnx.GraphProto) -> None:
        """Run the nodes of `graph`, and record their steps, constants and shapes."""
        for tensor in graph.initializer:
            self._host_values[tensor.name] = numpy_helper.to_array(tensor)
        for node in graph.node:
            self._trace_node(node)

    def _trace_node(self, node: onnx.NodeProto) -> None:
        names = [name for name in node.input if name]
        if node.op_type == "If":
            self._trace_branch(node)
        elif all(name in self._host_values for name in names):
            self._evaluate_on_host(node, [self._host_values[name] for name in names])
        elif node.op_type in _SHAPE_READERS:
            placeholder = np.broadcast_to(np.float32(0), self.shapes[names[0]])
            self._evaluate_on_host(node, [placeholder])
        else:
            self._add_step(node)

    def _trace_branch(self, node: onnx.NodeProto) -> None:
        condition = self._get_host_value(node, node.input[0])
        branch = get_attributes(node)["then_branch" if condition else "else_branch"]
        self.trace_graph(branch)
        for source, name in zip(branch.output, node.output, strict=True):
            self._trace_node(onnx.helper.make_node("Identity", [source.name], [name]))

    def _evaluate_on_host(self, node: onnx.NodeProto, operands: Iterable[np.ndarray]) -> None:
        names = [name for name in node.input if name]
        operands_by_name = dict(zip(names, operands, strict=True))
        results = evaluate_node(node, operands_by_name, self._opset)
        self._host_values.update(zip(node.output, results, strict=True))

    def _add_step(self, node: onnx.NodeProto) -> None:
        function = find_operator(node.op_type, self._opset, len(node.output))
        if function is None:
            raise NotImplementedError(f"the operator {node.op_type} is not implemented")
        options = {name: _decode_text(value) for name, value in get_attributes(node).items()}
        parameters = onnx.defs.get_schema(node.op_type, self._opset).inputs
        inputs = []
        for index, name in enumerate(node.input):
            parameter_name = parameters[min(index, len(parameters) - 1)].name  # The last one may be variadic.
            if parameter_name not in HOST_OPERANDS:
                inputs.append(self._upload_if_constant(name, node))
            elif name:
                options[parameter_name] = self._get_host_value(node, name)
        step = Step(node.op_type, function, inputs, list(node.output), options)
        tensors = {name: self._get_operand(name) for name in inputs if name}
        step.run(tensors)
        for name in tensors.keys() & set(step.outputs):
            self.shapes[name] = tensors[name].shape
            self._layouts[name] = _Layout(tensors[name].stride(), tensors[name].dtype)
        self.steps.append(step)

    def _get_operand(self, name: str) -> torch.Tensor:
        """Return a constant, or zeros in a variable's layout. Keeping all variables would take gigabytes."""
        if name in self.constants:
            return self.constants[name]
        layout = self._layouts[name]
        return self._example.new_empty_strided(self.shapes[name], layout.strides, dtype=layout.dtype).zero_()

    def _upload_if_constant(self, name: str, node: onnx.NodeProto) -> str:
        """Return the name under which a step finds the tensor `name`."""
        if name not in self._host_values:
            return name
        tensor = torch.tensor(self._host_values[name], device=self._example.device)
        if node.op_type in _PRODUCTS:
            name = f"{name}:product"
            tensor = tensor.to(self._example.dtype)
        if node.op_type == "Conv" and tensor.dim() == 4:
            tensor = tensor.to(memory_format=torch.channels_last)
        self.constants[name] = tensor
        return name

    def _get_host_value(self, node: onnx.NodeProto, name: str) -> Any:
        if name not in self._host_values:
            raise NotImplementedError(f"an operand of {node.op_type} depends on the pixels")
        return self._host_values[name].tolist()


def _decode_text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value
