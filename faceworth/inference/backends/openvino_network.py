"""Running a graph on OpenVINO, with one single-threaded stream for each core."""

import io
import math
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from faceworth.inference.backends.openvino_runtime import core, has_bfloat16, openvino, read_static_model
from faceworth.inference.backends.quantization import quantize_model
from faceworth.inference.backends.winograd import apply_winograd
from faceworth.inference.hardware import get_cpu_count
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.network import LinearLayer, Network, OnnxGraph
from faceworth.schemas.job import ModelSpec, NumberFormat, Runtime

COMPARATOR_BATCH_SIZE = 8  # Larger batches overflow the cache and run no faster.


def load_openvino_network(
    spec: ModelSpec,
    precision: NumberFormat,
    side: int = 0,
    get_calibration_crops: Callable[[int], np.ndarray] | None = None,
    batch_size: int = COMPARATOR_BATCH_SIZE,
) -> Network:
    """Compile `spec`, or load it from the cache.

    Args:
        spec: The model.
        precision: The number format of its products.
        side: The input size, if the model is a detector.
        get_calibration_crops: Returns crops of a given side. Required for int8.
        batch_size: The number of crops in one inference, unless the graph fixes it. A detector takes one image.

    Raises:
        RuntimeError: If OpenVINO cannot run the model.
    """
    if precision == "bfloat16" and not has_bfloat16():  # A cluster's workers may differ from the one that planned.
        precision = "float32"
    properties = _create_properties(precision)

    def compile_network() -> Arrays:
        from faceworth.models.handlers import load_graph  # A cached network never imports onnx.

        model, arrays = _build_model(load_graph(spec), precision, side, batch_size, get_calibration_crops)
        stream = io.BytesIO()
        core.compile_model(model, "CPU", properties).export_model(stream)
        return arrays | {"blob": np.frombuffer(stream.getbuffer(), np.uint8)}

    processor = [str(core.get_property("CPU", name)) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    key = [*spec.cache_key, precision, side, batch_size, openvino.__version__, *processor]
    arrays = load_cached_arrays("openvino", key, compile_network)
    blob = openvino.Tensor(arrays["blob"], shared_memory=True)
    compiled = core.import_model(blob, "CPU", properties)
    runtime = Runtime("openvino", arrays["precision"].item())
    last_layer = LinearLayer(arrays["weight"], arrays["bias"]) if "weight" in arrays else None
    return Network(_RequestPool(compiled, blob).run, compiled.input().shape[1], runtime, last_layer)


def compile_onnx_file(path: str, side: int, mean: float, std: float) -> Network:
    """Compile an ONNX file as it is, in float32 and for one image at a time, without the package onnx or the cache.

    Args:
        path: A local file whose one input is (RGB - mean) / std, channels first.
        side: The width and the height of that input.
        mean: See `path`.
        std: See `path`.

    Raises:
        RuntimeError: If OpenVINO cannot run the file.
    """
    model = read_static_model(path, 1, side)
    apply_winograd(model)
    compiled = core.compile_model(_add_pixel_input(model, mean, std), "CPU", _create_properties("float32"))
    return Network(_RequestPool(compiled).run, side, Runtime("openvino", "float32"))


def _create_properties(precision: NumberFormat) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "NUM_STREAMS": get_cpu_count(),
        "INFERENCE_NUM_THREADS": get_cpu_count(),
        "ENABLE_CPU_PINNING": False,
    }


def _build_model(
    graph: OnnxGraph,
    precision: NumberFormat,
    side: int,
    batch_size: int,
    get_calibration_crops: Callable[[int], np.ndarray] | None,
) -> tuple[Any, Arrays]:
    """Return a model that takes uint8 images, and the arrays that are cached with it."""
    if graph.side:
        side = graph.side
        batch_size = graph.fixed_batch_size or batch_size
    else:  # A detector
        batch_size = 1
    model = read_static_model(graph.model.SerializeToString(), batch_size, side)
    # Intel's matrix units multiply too cheaply to trade products for sums.
    if precision == "float32" or not _has_amx():
        apply_winograd(model)
    if precision == "int8":  # After Winograd's transform, so that its terms are rounded only once
        assert get_calibration_crops
        batches = _create_calibration_batches(graph, get_calibration_crops(side), batch_size)
        quantized_count = quantize_model(model, batches)
        if quantized_count == 0:
            precision = "float32"

    arrays = {"precision": np.array(precision)}
    if graph.last_layer:
        arrays["weight"] = graph.last_layer.weight
        arrays["bias"] = graph.last_layer.bias
    return _add_pixel_input(model, graph.mean, graph.std), arrays


def _create_calibration_batches(graph: OnnxGraph, crops: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Return `crops` as inputs of `graph`. The last batch is filled with the first crops."""
    inputs = (crops.transpose(0, 3, 1, 2).astype(np.float32) - graph.mean) / graph.std
    batch_count = math.ceil(len(inputs) / batch_size)
    return list(np.resize(inputs, (batch_count, batch_size, *inputs.shape[1:])))


def _add_pixel_input(model: Any, mean: float, std: float) -> Any:
    """Return `model` with an input of uint8 images, channels last."""
    processor = openvino.preprocess.PrePostProcessor(model)
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    processor.input().preprocess().convert_element_type(openvino.Type.f32).mean(mean).scale(std)
    return processor.build()


def _has_amx() -> bool:
    import torch

    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


class _RequestPool:
    """Spreads each call's images over all streams, in batches of the compiled size. Thread-safe."""

    def __init__(self, compiled: Any, blob: Any = None) -> None:
        self._blob = blob  # An imported model reads its weights from it.
        self._batch_size = compiled.input().shape[0]
        self._threads = ThreadPoolExecutor(get_cpu_count(), "openvino")
        # Created now, because creating one waits for a running inference, with the GIL held.
        self._idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(get_cpu_count()):
            self._idle_requests.put(compiled.create_infer_request())

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        """Return each output of the model, with one row for each of `images`."""
        if len(images) <= self._batch_size:
            return self._run_batch(images)
        batches = np.split(images, range(self._batch_size, len(images), self._batch_size))
        outputs_by_batch = self._threads.map(self._run_batch, batches)
        return [np.concatenate(parts) for parts in zip(*outputs_by_batch, strict=True)]

    def _run_batch(self, images: np.ndarray) -> list[np.ndarray]:
        request = self._idle_requests.get()
        try:
            inputs = request.input_tensors[0].data
            inputs[: len(images)] = images
            inputs[len(images) :] = 0
            request.infer(share_outputs=True)
            outputs = [tensor.data.reshape(self._batch_size, -1) for tensor in request.output_tensors]
            return [output[: len(images)].astype(np.float32) for output in outputs]
        finally:
            self._idle_requests.put(request)
