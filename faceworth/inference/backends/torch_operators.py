"""ONNX's operators as torch functions that never synchronise with the host.

Tensors are positional arguments. Attributes, and the inputs in HOST_OPERANDS, are keyword arguments with Python
values. ONNX kept their names when it turned attributes into inputs, so one function serves every opset.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from faceworth.inference.backends import torch_windows

HOST_OPERANDS = frozenset(
    {"axes", "constant_value", "ends", "max", "min", "pads", "ratio", "repeats", "roi", "scales", "shape", "sizes"}
    | {"split", "starts", "steps", "training_mode"}
)
_TORCH_TYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}
_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13


def find_operator(name: str, opset: int, output_count: int) -> Callable[..., Any] | None:
    """Return the function of ONNX's operator `name`, or None if there is none."""
    if name == "Split":
        return partial(_split, output_count=output_count)
    if name == "Softmax" and opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
        return _apply_flattened_softmax
    return _OPERATORS.get(name)


def _apply_flattened_softmax(values: Tensor, axis: int = 1) -> Tensor:
    """Normalise over all axes from `axis` on, as older opsets do."""
    return values.flatten(axis).softmax(-1).reshape(values.shape)


def _multiply_matrices(
    left: Tensor, right: Tensor, bias: Tensor | None = None, alpha: float = 1, beta: float = 1, **transposes: int
) -> Tensor:
    if transposes.get("transA"):
        left = left.T
    if transposes.get("transB"):
        right = right.T
    if bias is None:
        return alpha * (left @ right)
    return torch.addmm(bias, left, right, alpha=alpha, beta=beta)


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    **_: Any,
) -> Tensor:
    attend = partial(functional.scaled_dot_product_attention, attn_mask=mask, is_causal=bool(is_causal), scale=scale)
    if query.dim() == 4:
        return attend(query, key, value)
    heads = [tokens.unflatten(2, (q_num_heads, -1)).transpose(1, 2) for tokens in (query, key, value)]
    return attend(*heads).transpose(1, 2).flatten(2)


def _normalize_batch(
    values: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.batch_norm(values, mean, variance, scale, bias, eps=epsilon)


def _normalize_layer(
    values: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(values, values.shape[axis:], scale, bias, epsilon)


def _normalize_rms(values: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.rms_norm(values.float(), values.shape[axis:], eps=epsilon) * scale


def _normalize_groups(
    values: Tensor, scale: Tensor, bias: Tensor, num_groups: int = 0, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    """Apply a group normalisation, or without `num_groups` an instance normalisation."""
    return functional.group_norm(values, num_groups or len(scale), scale, bias, epsilon)


def _apply_prelu(values: Tensor, slopes: Tensor) -> Tensor:
    is_per_channel = slopes.shape[-3:] == (slopes.numel(), 1, 1) and values.dim() == 4
    if is_per_channel:
        return values.prelu(slopes.flatten())
    return torch.where(values < 0, values * slopes, values)


def _divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    rounding_mode = None if dividend.is_floating_point() else "trunc"
    return torch.div(dividend, divisor, rounding_mode=rounding_mode)


def _clip(values: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    limits = torch.finfo(values.dtype)  # An exporter writes float32's limits for an absent bound.
    lower_bound = min if min > limits.min else -math.inf
    upper_bound = max if max < limits.max else math.inf
    return values.clamp(lower_bound, upper_bound)


def _reduce(
    function: Callable[..., Tensor],
    values: Tensor,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if noop_with_empty_axes and not axes:
        return values
    return function(values, dim=list(axes or range(values.dim())), keepdim=bool(keepdims))


def _reshape(values: Tensor, shape: Sequence[int], allowzero: int = 0) -> Tensor:
    """Reshape `values`. A size of 0 always copies that of the input, because no network has an empty tensor."""
    return values.reshape([size or values.shape[axis] for axis, size in enumerate(shape)])


def _unsqueeze(values: Tensor, axes: int | Sequence[int]) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    rank = values.dim() + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        values = values.unsqueeze(axis)
    return values


def _slice(
    values: Tensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = (), steps: Sequence[int] = ()
) -> Tensor:
    for index, axis in enumerate(axes or range(len(starts))):
        step = steps[index] if steps else 1
        selected = range(values.shape[axis])[starts[index] : ends[index] : step]
        ascending = selected if step > 0 else selected[::-1]  # torch slices only forwards.
        values = torch.ops.aten.slice(values, axis, ascending.start, ascending.stop, ascending.step)
        if step < 0:
            values = values.flip(axis)
    return values


def _split(
    values: Tensor, *, output_count: int, split: Sequence[int] = (), axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    if split:
        return values.split(list(split), axis)
    return values.chunk(output_count, axis)


def _gather(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= values.dim()
    selected = values.index_select(axis, indices.flatten() % values.shape[axis])
    return selected.reshape(*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])


def _quantize(values: Tensor, scale: Tensor, zero_point: Tensor, **_: Any) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    integers = (values.float() / scale).round() + zero_point
    return integers.clamp(limits.min, limits.max)


_OPERATORS: dict[str, Callable[..., Any]] = {
    # Layers
    "Conv": torch_windows.convolve,
    "MaxPool": torch_windows.pool_maximum,
    "AveragePool": torch_windows.pool_average,
    "GlobalAveragePool": lambda values: values.mean(list(range(2, values.dim())), keepdim=True),
    "GlobalMaxPool": lambda values: values.amax(list(range(2, values.dim())), keepdim=True),
    "Gemm": _multiply_matrices,
    "MatMul": torch.matmul,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Attention": _apply_attention,
    "BatchNormalization": _normalize_batch,
    "LayerNormalization": _normalize_layer,
    "RMSNormalization": _normalize_rms,
    "GroupNormalization": _normalize_groups,
    "InstanceNormalization": _normalize_groups,
    "LpNormalization": lambda values, axis=-1, p=2: functional.normalize(values.float(), p, axis),
    "LRN": lambda values, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(
        values.float(), size, alpha, beta, bias
    ),
    # Activations
    "Relu": torch.relu,
    "PRelu": _apply_prelu,
    "LeakyRelu": lambda values, alpha=0.01: functional.leaky_relu(values, alpha),
    "Elu": functional.elu,
    "Gelu": functional.gelu,
    "Mish": functional.mish,
    "Swish": lambda values, alpha=1.0: values * torch.sigmoid(alpha * values),
    "HardSwish": functional.hardswish,
    "HardSigmoid": lambda values, alpha=0.2, beta=0.5: (alpha * values + beta).clamp(0, 1),
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softmax": lambda values, axis=-1: values.softmax(axis),
    "Clip": _clip,
    # Arithmetic
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Sign": torch.sign,
    "Reciprocal": torch.reciprocal,
    "Sqrt": torch.sqrt,
    "Exp": torch.exp,
    "Log": torch.log,
    "Erf": torch.erf,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    "Floor": torch.floor,
    "Ceil": torch.ceil,
    "Round": torch.round,
    "Where": torch.where,
    "IsNaN": torch.isnan,
    "Greater": torch.greater,
    "Less": torch.less,
    "Div": _divide,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Sum": lambda *operands: reduce(torch.add, operands),
    "Max": lambda *operands: reduce(torch.maximum, operands),
    "Min": lambda *operands: reduce(torch.minimum, operands),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceL2": lambda values, **options: _reduce(torch.linalg.vector_norm, values.float(), **options),
    "ReduceSumSquare": lambda values, **options: _reduce(torch.sum, values.float().square(), **options),
    # Types
    "Identity": lambda values: values,
    "Dropout": lambda values, **_: values,
    "Cast": lambda values, to, **_: values.to(_TORCH_TYPES[to]),
    "CastLike": lambda values, example, **_: values.to(example.dtype),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": lambda values, scale, zero_point, **_: (values - zero_point) * scale,
    # Shapes
    "Reshape": _reshape,
    "Flatten": lambda values, axis=1: values.reshape(math.prod(values.shape[:axis]), -1),
    "Transpose": lambda values, perm=(): values.permute(*(perm or reversed(range(values.dim())))),
    "Squeeze": lambda values, axes=(): values.squeeze(axes) if axes else values.squeeze(),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda values, shape: values.expand(torch.broadcast_shapes(values.shape, shape)),
    "Tile": lambda values, repeats: values.repeat(repeats),
    "Concat": lambda *operands, axis: torch.cat(operands, axis),
    "Slice": _slice,
    "Gather": _gather,
    "Pad": torch_windows.pad,
    "Resize": torch_windows.resize,
    "Upsample": torch_windows.resize,
}
