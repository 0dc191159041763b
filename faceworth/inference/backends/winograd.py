"""Wide 3 x 3 convolutions for two thirds of the arithmetic: Winograd's F(2, 3) down the rows of an OpenVINO model.

Two rows of output take four products with a kernel row instead of six. From one such convolution to the next,
tensors stay split into their even and odd rows.
"""

from functools import cache
from typing import Any

import numpy as np

from faceworth.inference.backends.openvino_runtime import openvino, ops

_MIN_CHANNELS = 128  # Narrower layers lose as much on the sums as they gain on the products.
_GEOMETRY = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1], "auto_pad": "explicit"}
_POINTWISE = {"Add": ops.add, "PRelu": ops.prelu, "Relu": ops.relu, "BatchNormInference": ops.batch_norm_inference}


def apply_winograd(model: Any) -> None:
    """Rewrite `model` in place. It must have a static input shape and folded constants."""
    split_tensors: dict[Any, list[Any]] = {}

    @cache
    def get_row_halves(tensor: Any) -> list[Any]:
        return split_tensors.get(tensor) or _split_rows(tensor)

    @cache
    def get_interleaved(tensor: Any) -> Any:
        return _interleave_rows(*split_tensors[tensor]).output(0)

    for node in model.get_ordered_ops():
        inputs = node.input_values()
        is_static = all(tensor.partial_shape.is_static for tensor in inputs)
        if is_static and _is_eligible(node):
            even, odd = get_row_halves(inputs[0])
            split_tensors[node.output(0)] = _convolve_halves(even, odd, inputs[1].get_node().data)
        elif is_static and node.get_type_name() in _POINTWISE and any(tensor in split_tensors for tensor in inputs):
            build, attributes = _POINTWISE[node.get_type_name()], node.get_attributes()
            split_tensors[node.output(0)] = [
                build(*half, **attributes) for half in zip(*map(get_row_halves, inputs), strict=True)
            ]
        else:
            for port, tensor in zip(node.inputs(), inputs, strict=True):
                if tensor in split_tensors:
                    port.replace_source_output(get_interleaved(tensor))
    openvino.passes.ConstantFolding().run_on_model(model)


def _is_eligible(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or node.get_attributes() != _GEOMETRY:
        return False
    image, kernel = node.input_values()
    _, channels, height, _ = image.shape
    is_3x3 = kernel.get_node().get_type_name() == "Constant" and list(kernel.shape)[2:] == [3, 3] and height % 2 == 0
    return is_3x3 and channels >= _MIN_CHANNELS


def _convolve_halves(even: Any, odd: Any, kernel: np.ndarray) -> list[Any]:
    top, middle, bottom = np.split(kernel, 3, axis=2)
    terms = (
        (_mix_rows(odd, [1, -1], above=1), top),
        (ops.add(odd, even), (top + middle + bottom) / 2),
        (ops.subtract(odd, even), (top - middle + bottom) / 2),
        (_mix_rows(even, [-1, 1], below=1), bottom),
    )
    first, plus, minus, last = (
        ops.convolution(rows, np.ascontiguousarray(weights), [1, 1], [0, 1], [0, 1], [1, 1]) for rows, weights in terms
    )
    return [ops.add(first, ops.add(plus, minus)), ops.add(last, ops.subtract(plus, minus))]


def _mix_rows(tensor: Any, factors: list[int], step: int = 1, above: int = 0, below: int = 0) -> Any:
    """Return weighted sums of adjacent rows. Unlike a slice, a convolution keeps OpenVINO's channels-last layout."""
    kernel = np.tile(np.array(factors, tensor.get_element_type().to_dtype())[:, None], (tensor.shape[1], 1, 1, 1, 1))
    return ops.group_convolution(tensor, kernel, [step, 1], [above, 0], [below, 0], [1, 1])


def _split_rows(tensor: Any) -> list[Any]:
    shape = list(tensor.shape)
    if len(shape) < 2:
        return [tensor, tensor]
    tensor = ops.reshape(tensor, [1] * (4 - len(shape)) + shape, False)  # With fewer axes, layouts would be converted.
    return (
        [tensor, tensor] if shape[-2] == 1 else [_mix_rows(tensor, selector, step=2) for selector in ([1, 0], [0, 1])]
    )


def _interleave_rows(even: Any, odd: Any) -> Any:
    count, channels, height, width = even.shape
    side_by_side = ops.transpose(ops.concat([even, odd], 3), [0, 2, 3, 1])
    return ops.transpose(ops.reshape(side_by_side, [count, 2 * height, width, channels], False), [0, 3, 1, 2])
