"""Post-training int8 quantisation of an OpenVINO model's convolutions.

Only the inputs and weights of convolutions are rounded. Residual sums, the first layer and depthwise layers stay in
float32, where they cost little and would lose much.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faceworth.inference.backends.openvino_runtime import core, openvino, ops

_MIN_CHANNELS = 8
_MIN_RELATIVE_RANGE = 0.25  # A few faces underestimate the range of a channel that is rarely active.


@dataclass(frozen=True)
class _ChannelStatistics:
    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray


def quantize_model(model: Any, calibration_batches: Sequence[np.ndarray]) -> int:
    """Rewrite `model` in place and return the number of quantised convolutions. Its constants must be folded."""
    convolutions = [node for node in model.get_ordered_ops() if _is_quantizable(node)]
    if not convolutions:
        return 0
    tensors = list(dict.fromkeys(node.input_value(0) for node in convolutions))
    statistics = dict(zip(tensors, _measure_channels(model, tensors, calibration_batches), strict=True))
    quantized = {tensor: _quantize_activations(tensor, statistics[tensor]) for tensor in tensors}
    # Collected first, because quantising a convolution can replace the tensor that the next one reads.
    for node, tensor in [(node, node.input_value(0)) for node in convolutions]:
        _quantize_convolution(node, *quantized[tensor], statistics[tensor].means)
    return len(convolutions)


def _is_quantizable(node: Any) -> bool:
    if node.get_type_name() != "Convolution" or node.input_value(1).get_node().get_type_name() != "Constant":
        return False
    shape = list(node.input_value(1).shape)
    return len(shape) == 4 and shape[1] >= _MIN_CHANNELS and shape[1] % 2 == 0


def _measure_channels(model: Any, tensors: list[Any], batches: Sequence[np.ndarray]) -> list[_ChannelStatistics]:
    reductions = ops.reduce_min, ops.reduce_max, ops.reduce_mean
    outputs = [reduce(tensor, [0, 2, 3]) for tensor in tensors for reduce in reductions]
    compiled = core.compile_model(
        openvino.Model(outputs, model.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    values = [np.stack(output) for output in zip(*(compiled(batch).to_tuple() for batch in batches), strict=True)]
    return [
        _ChannelStatistics(minima.min(axis=0), maxima.max(axis=0), means.mean(axis=0))
        for minima, maxima, means in zip(values[::3], values[1::3], values[2::3], strict=True)
    ]


def _quantize_activations(tensor: Any, statistics: _ChannelStatistics) -> tuple[Any, np.ndarray]:
    """Return `tensor` as integer multiples of a step for each channel, and those steps."""
    ranges = np.maximum(-statistics.minima, statistics.maxima).clip(min=1e-12)
    # Channels share a step after a ReLU, whose sparse outputs give unreliable ranges.
    exponent = 0.5 if statistics.minima.min() < 0 else 0
    scales = np.maximum(ranges, _MIN_RELATIVE_RANGE * ranges.max()) ** exponent
    low, high = min((statistics.minima / scales).min(), 0), max((statistics.maxima / scales).max(), 1e-12)
    zero_point, steps = round(-255 * low / (high - low)), (scales * (high - low) / 255).reshape(1, -1, 1, 1)
    limits = -zero_point * steps, (255 - zero_point) * steps, -zero_point, 255 - zero_point
    return ops.fake_quantize(tensor, *map(np.float32, limits), 256).output(0), steps


def _quantize_convolution(node: Any, activations: Any, activation_steps: np.ndarray, input_means: np.ndarray) -> None:
    weights = node.input_value(1).get_node().data * activation_steps
    # Without VNNI, the products of two adjacent channels are summed in 16 bits. Bounding each pair of weights keeps
    # that sum from saturating, so the result does not depend on the processor.
    bounded = np.concatenate([weights, weights[:, ::2] + weights[:, 1::2]], axis=1)
    steps = np.abs(bounded).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-30) / 126
    # Carrying each rounding error to the next tap cancels it where neighbouring pixels are alike.
    taps = (weights / steps).reshape(*weights.shape[:2], -1)
    integers = np.diff(taps.cumsum(axis=2).round(), prepend=0).reshape(weights.shape)
    mean_errors = ((weights - integers * steps) / activation_steps).sum(axis=(2, 3)) @ input_means

    consumers = node.output(0).get_target_inputs()
    dequantized = ops.multiply(ops.convert(integers.astype(np.int8), "f32"), steps.astype(np.float32))
    node.input(0).replace_source_output(activations)
    node.input(1).replace_source_output(dequantized.output(0))
    corrected = ops.add(node, mean_errors.astype(np.float32).reshape(1, -1, 1, 1))
    for consumer in consumers:
        consumer.replace_source_output(corrected.output(0))
