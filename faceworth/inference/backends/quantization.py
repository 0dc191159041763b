"""Post-training int8 quantisation of an OpenVINO model's convolutions.

Only the inputs and weights of convolutions are rounded. Residual sums, the first layer and depthwise layers stay in
float32, where they cost little and would lose much.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceworth.inference.backends.openvino_runtime import core, openvino, ops

_MIN_CHANNELS = 8  # Excludes the first layer, which has three
_MIN_RELATIVE_RANGE = 0.25  # A few faces underestimate the range of a channel that is rarely active.
_SIGNED_RANGE_EXPONENT = 0.5  # Divides a channel's range evenly between the activations and the weights
_MAX_ACTIVATION = 255  # Activations are uint8.
_MAX_WEIGHT = 126  # int8, with room for the rounding error that is carried between taps
# These avoid a division by zero for a channel that is always 0.
_MIN_ACTIVATION_RANGE = 1e-12
_MIN_WEIGHT_RANGE = 1e-30
_NON_CHANNEL_AXES = [0, 2, 3]


@dataclass(frozen=True)
class _ChannelStatistics:
    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray


@dataclass(frozen=True)
class _QuantizedInput:
    """A tensor as integer multiples of a step for each channel, and the channels' means before the rounding."""

    tensor: Any
    steps: np.ndarray
    means: np.ndarray


def quantize_model(model: Any, calibration_batches: Sequence[np.ndarray]) -> int:
    """Rewrite `model` in place and return the number of quantised convolutions. Its constants must be folded."""
    convolutions = [node for node in model.get_ordered_ops() if _is_quantizable(node)]
    if not convolutions:
        return 0
    # Collected first, because quantising a convolution can replace the tensor that the next one reads.
    input_tensors = [node.input_value(0) for node in convolutions]
    unique_tensors = list(dict.fromkeys(input_tensors))
    all_statistics = _measure_channels(model, unique_tensors, calibration_batches)
    quantized_inputs = {}
    for tensor, statistics in zip(unique_tensors, all_statistics, strict=True):
        quantized_inputs[tensor] = _quantize_activations(tensor, statistics)
    for node, tensor in zip(convolutions, input_tensors, strict=True):
        _quantize_convolution(node, quantized_inputs[tensor])
    return len(convolutions)


def _is_quantizable(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or node.input_value(1).get_node().get_type_name() != "Constant":
        return False
    kernel_shape = list(node.input_value(1).shape)
    if len(kernel_shape) != 4:
        return False
    channel_count = kernel_shape[1]
    return channel_count >= _MIN_CHANNELS and channel_count % 2 == 0


def _measure_channels(model: Any, tensors: list[Any], batches: Sequence[np.ndarray]) -> list[_ChannelStatistics]:
    """Return the statistics of each of `tensors` over all `batches`."""
    outputs = []
    for tensor in tensors:
        outputs.append(ops.reduce_min(tensor, _NON_CHANNEL_AXES))
        outputs.append(ops.reduce_max(tensor, _NON_CHANNEL_AXES))
        outputs.append(ops.reduce_mean(tensor, _NON_CHANNEL_AXES))
    measuring_model = openvino.Model(outputs, model.get_parameters())
    compiled = core.compile_model(measuring_model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    values_by_batch = [compiled(batch).to_tuple() for batch in batches]
    values_by_output = [np.stack(values) for values in zip(*values_by_batch, strict=True)]
    statistics = []
    for start in range(0, len(outputs), 3):
        minima, maxima, means = values_by_output[start : start + 3]
        statistics.append(_ChannelStatistics(minima.min(axis=0), maxima.max(axis=0), means.mean(axis=0)))
    return statistics


def _quantize_activations(tensor: Any, statistics: _ChannelStatistics) -> _QuantizedInput:
    ranges = np.maximum(-statistics.minima, statistics.maxima).clip(min=_MIN_ACTIVATION_RANGE)
    # Channels share a step after a ReLU, whose sparse outputs give unreliable ranges.
    exponent = _SIGNED_RANGE_EXPONENT if statistics.minima.min() < 0 else 0
    scales = np.maximum(ranges, _MIN_RELATIVE_RANGE * ranges.max()) ** exponent
    low = min((statistics.minima / scales).min(), 0)
    high = max((statistics.maxima / scales).max(), _MIN_ACTIVATION_RANGE)
    zero_point = round(-_MAX_ACTIVATION * low / (high - low))
    steps = (scales * (high - low) / _MAX_ACTIVATION).reshape(1, -1, 1, 1)
    min_integer = -zero_point
    max_integer = _MAX_ACTIVATION - zero_point
    rounded = ops.fake_quantize(
        tensor,
        np.float32(min_integer * steps),
        np.float32(max_integer * steps),
        np.float32(min_integer),
        np.float32(max_integer),
        _MAX_ACTIVATION + 1,
    )
    return _QuantizedInput(rounded.output(0), steps, statistics.means)


def _quantize_convolution(node: Any, quantized_input: _QuantizedInput) -> None:
    """Give `node` the quantised input and int8 weights, and add a bias that cancels the mean rounding error."""
    weights = node.input_value(1).get_node().data * quantized_input.steps
    integers, steps = _round_weights(weights)
    weight_errors = (weights - integers * steps) / quantized_input.steps
    mean_errors = weight_errors.sum(axis=(2, 3)) @ quantized_input.means

    consumers = node.output(0).get_target_inputs()
    dequantized = ops.multiply(ops.convert(integers.astype(np.int8), "f32"), steps.astype(np.float32))
    node.input(0).replace_source_output(quantized_input.tensor)
    node.input(1).replace_source_output(dequantized.output(0))
    corrected = ops.add(node, mean_errors.astype(np.float32).reshape(1, -1, 1, 1))
    for consumer in consumers:
        consumer.replace_source_output(corrected.output(0))


def _round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `weights` as integers, and the step of each output channel."""
    # Without VNNI, the products of two adjacent channels are summed in 16 bits. Bounding each pair of weights keeps
    # that sum from saturating, so the result does not depend on the processor.
    pair_sums = weights[:, ::2] + weights[:, 1::2]
    bounded_values = np.concatenate([weights, pair_sums], axis=1)
    ranges = np.abs(bounded_values).max(axis=(1, 2, 3), keepdims=True)
    steps = ranges.clip(min=_MIN_WEIGHT_RANGE) / _MAX_WEIGHT
    # Carrying each rounding error to the next tap cancels it where neighbouring pixels are alike.
    taps = (weights / steps).reshape(*weights.shape[:2], -1)
    integers = np.diff(taps.cumsum(axis=2).round(), prepend=0)
    return integers.reshape(weights.shape), steps
