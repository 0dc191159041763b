"""Wide 3 x 3 convolutions for two thirds of the arithmetic: Winograd's F(2, 3) down the rows of an OpenVINO model.

Two rows of output take four products with a kernel row instead of six. From one such convolution to the next,
tensors stay split into their even and odd rows.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from faceworth.inference.backends.openvino_runtime import openvino, ops

_MIN_CHANNELS = 128  # Narrower layers lose as much on the sums as they gain on the products.
_GEOMETRY = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1], "auto_pad": "explicit"}
_POINTWISE = {"Add": ops.add, "PRelu": ops.prelu, "Relu": ops.relu, "BatchNormInference": ops.batch_norm_inference}


class _RowHalves(NamedTuple):
    even: Any
    odd: Any


def apply_winograd(model: Any) -> None:
    """Rewrite `model` in place. It must have a static input shape and folded constants."""
    split_tensors: dict[Any, _RowHalves] = {}

    @cache
    def get_row_halves(tensor: Any) -> _RowHalves:
        if tensor in split_tensors:
            return split_tensors[tensor]
        return _split_rows(tensor)

    @cache
    def get_interleaved(tensor: Any) -> Any:
        return _interleave_rows(split_tensors[tensor]).output(0)

    for node in model.get_ordered_ops():
        inputs = node.input_values()
        is_static = all(tensor.partial_shape.is_static for tensor in inputs)
        has_split_input = any(tensor in split_tensors for tensor in inputs)
        if is_static and _is_eligible(node):
            image, kernel = inputs
            split_tensors[node.output(0)] = _convolve_halves(get_row_halves(image), kernel.get_node().data)
        elif is_static and has_split_input and node.get_type_name() in _POINTWISE:
            operands = [get_row_halves(tensor) for tensor in inputs]
            split_tensors[node.output(0)] = _apply_to_halves(node, operands)
        else:
            for port, tensor in zip(node.inputs(), inputs, strict=True):
                if tensor in split_tensors:
                    port.replace_source_output(get_interleaved(tensor))
    openvino.passes.ConstantFolding().run_on_model(model)


def _is_eligible(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or node.get_attributes() != _GEOMETRY:
        return False
    image, kernel = node.input_values()
    _, channel_count, height, _ = image.shape
    is_constant = kernel.get_node().get_type_name() == "Constant"
    is_3x3 = list(kernel.shape)[2:] == [3, 3]
    return is_constant and is_3x3 and height % 2 == 0 and channel_count >= _MIN_CHANNELS


def _apply_to_halves(node: Any, operands: list[_RowHalves]) -> _RowHalves:
    """Return copies of the pointwise `node` for the even and for the odd rows."""
    create_node = _POINTWISE[node.get_type_name()]
    attributes = node.get_attributes()
    even_operands = [halves.even for halves in operands]
    odd_operands = [halves.odd for halves in operands]
    return _RowHalves(create_node(*even_operands, **attributes), create_node(*odd_operands, **attributes))


def _convolve_halves(halves: _RowHalves, kernel: np.ndarray) -> _RowHalves:
    """Return the convolution with a 3 x 3 `kernel`, from Winograd's four products."""
    top, middle, bottom = np.split(kernel, 3, axis=2)
    first = _convolve_rows(_mix_rows(halves.odd, [1, -1], top_padding=1), top)
    plus = _convolve_rows(ops.add(halves.odd, halves.even), (top + middle + bottom) / 2)
    minus = _convolve_rows(ops.subtract(halves.odd, halves.even), (top - middle + bottom) / 2)
    last = _convolve_rows(_mix_rows(halves.even, [-1, 1], bottom_padding=1), bottom)
    even = ops.add(first, ops.add(plus, minus))
    odd = ops.add(last, ops.subtract(plus, minus))
    return _RowHalves(even, odd)


def _convolve_rows(tensor: Any, kernel_row: np.ndarray) -> Any:
    kernel = np.ascontiguousarray(kernel_row)
    return ops.convolution(tensor, kernel, strides=[1, 1], pads_begin=[0, 1], pads_end=[0, 1], dilations=[1, 1])


def _mix_rows(tensor: Any, factors: list[int], stride: int = 1, top_padding: int = 0, bottom_padding: int = 0) -> Any:
    """Return weighted sums of adjacent rows. Unlike a slice, a convolution keeps OpenVINO's channels-last layout."""
    column = np.array(factors, tensor.get_element_type().to_dtype())[:, None]
    kernel = np.tile(column, (tensor.shape[1], 1, 1, 1, 1))
    return ops.group_convolution(
        tensor, kernel, strides=[stride, 1], pads_begin=[top_padding, 0], pads_end=[bottom_padding, 0], dilations=[1, 1]
    )


def _split_rows(tensor: Any) -> _RowHalves:
    """Return the even and the odd rows. A tensor that is broadcast over the rows is both."""
    shape = list(tensor.shape)
    if len(shape) < 2:
        return _RowHalves(tensor, tensor)
    image_shape = [1] * (4 - len(shape)) + shape  # With fewer axes, layouts would be converted.
    image = ops.reshape(tensor, image_shape, special_zero=False)
    if shape[-2] == 1:
        return _RowHalves(image, image)
    return _RowHalves(_mix_rows(image, [1, 0], stride=2), _mix_rows(image, [0, 1], stride=2))


def _interleave_rows(halves: _RowHalves) -> Any:
    image_count, channel_count, height, width = halves.even.shape
    side_by_side = ops.concat([halves.even, halves.odd], 3)
    channels_last = ops.transpose(side_by_side, [0, 2, 3, 1])
    interleaved = ops.reshape(channels_last, [image_count, 2 * height, width, channel_count], special_zero=False)
    return ops.transpose(interleaved, [0, 3, 1, 2])
