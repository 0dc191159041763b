"""ONNX's operators on the spatial axes of images, as torch functions. `torch_operators` explains the arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_INTERPOLATION_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
_STRICT_FLAGS = {"benchmark": False, "deterministic": False, "cudnn_enabled": True, "allow_tf32": False}


def convolve(values: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    """Apply a convolution of one or two dimensions."""
    kernel_shape = weight.shape[2:]
    strides = window.get("strides", [1] * len(kernel_shape))
    dilations = window.get("dilations", [1] * len(kernel_shape))
    window["kernel_shape"] = kernel_shape
    values, padding = _pad_for_window(values, 0, **window)
    if weight.dtype == torch.float32:  # Only this call forbids TF32 without changing the host program's cuDNN flags.
        output_padding = [0] * len(kernel_shape)
        return torch.ops.aten._convolution(
            values,
            weight,
            bias,
            strides,
            padding,
            dilations,
            transposed=False,
            output_padding=output_padding,
            groups=group,
            **_STRICT_FLAGS,
        )
    function = functional.conv1d if len(kernel_shape) == 1 else functional.conv2d
    return function(values, weight, bias, strides, padding, dilations, group)


def pool_maximum(values: Tensor, *, ceil_mode: int = 0, **window: Any) -> Tensor:
    """Return the maximum of each window."""
    values, padding = _pad_for_window(values, -math.inf, **window)
    strides = window.get("strides", 1)
    dilations = window.get("dilations", 1)
    return functional.max_pool2d(values, window["kernel_shape"], strides, padding, dilations, bool(ceil_mode))


def pool_average(values: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tensor:
    """Return the mean of each window."""

    def average_with_padding(images: Tensor) -> Tensor:
        images, padding = _pad_for_window(images, 0, **window)
        return functional.avg_pool2d(images, window["kernel_shape"], window.get("strides", 1), padding, bool(ceil_mode))

    has_padding = any(window.get("pads", ())) or window.get("auto_pad", "").startswith("SAME")
    if count_include_pad or not has_padding:
        return average_with_padding(values)
    return average_with_padding(values) / average_with_padding(torch.ones_like(values[:1, :1]))


def pad(
    values: Tensor,
    pads: Sequence[int],
    mode: str = "constant",
    value: float = 0,
    constant_value: float = 0,
    axes: Sequence[int] = (),
) -> Tensor:
    """Return `values` with padding.

    `pads` has the widths before each of `axes`, and then those after each. `value` is an older `constant_value`.
    """
    axes = axes or range(values.dim())
    widths_by_axis = {}
    for index, axis in enumerate(axes):
        widths_by_axis[axis % values.dim()] = (pads[index], pads[index + len(axes)])
    first_axis = 0 if mode == "constant" else 2  # torch's other modes take only the spatial axes.
    widths: list[int] = []
    for axis in reversed(range(first_axis, values.dim())):
        widths.extend(widths_by_axis.get(axis, (0, 0)))
    return functional.pad(values, widths, _PADDING_MODES[mode], value or constant_value)


def resize(
    values: Tensor,
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    **_: Any,
) -> Tensor:
    """Resize the last two axes, with the conventions that torch exports."""
    aligns_corners = None
    if mode != "nearest":
        aligns_corners = coordinate_transformation_mode == "align_corners"
    size = sizes[-2:] or None
    scale_factor = scales[-2:] or None
    return functional.interpolate(values, size, scale_factor, _INTERPOLATION_MODES[mode], aligns_corners)


def _pad_for_window(
    values: Tensor,
    fill_value: float,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    storage_order: int = 0,
) -> tuple[Tensor, list[int]]:
    """Return `values`, padded if the two sides of an axis differ, and the padding that is left to torch's layer."""
    rank = len(kernel_shape)
    before = list(pads[:rank]) or [0] * rank
    after = list(pads[rank:]) or [0] * rank
    if auto_pad.startswith("SAME"):
        for axis, size in enumerate(values.shape[2:]):
            last_start = (size - 1) // strides[axis] * strides[axis]
            window_extent = (kernel_shape[axis] - 1) * dilations[axis] + 1
            total = max(last_start + window_extent - size, 0)
            before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after[axis] = total - before[axis]
    if before == after:
        return values, before
    padded = pad(values, before + after, constant_value=fill_value, axes=range(2, 2 + rank))
    return padded, [0] * rank
