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
from faceworth.models.network import LinearLayer, Network
from faceworth.schemas.job import ModelSpec, NumberFormat, Runtime

COMPARATOR_BATCH_SIZE = 8  # Larger batches overflow the cache and run no faster.


def load_openvino_network(
    spec: ModelSpec,
    precision: NumberFormat,
    side: int = 0,
    get_calibration_crops: Callable[[int], np.ndarray] | None = None,
) -> Network:
    """Compile `spec`, or load it from the cache. Raises RuntimeError if OpenVINO cannot run it.

    `side` is a detector's input size. int8 needs `get_calibration_crops`, which is called with the graph's side.
    """
    if precision == "bfloat16" and not has_bfloat16():  # A cluster's workers may differ from the one that planned.
        precision = "float32"
    properties = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "NUM_STREAMS": get_cpu_count(),
        "INFERENCE_NUM_THREADS": get_cpu_count(),
        "ENABLE_CPU_PINNING": False,
    }

    def compile_network() -> Arrays:
        model, arrays = _build_model(spec, precision, side, get_calibration_crops)
        core.compile_model(model, "CPU", properties).export_model(blob := io.BytesIO())
        return arrays | {"blob": np.frombuffer(blob.getbuffer(), np.uint8)}

    host = [str(core.get_property("CPU", name)) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    key = [*spec.cache_key, precision, side, openvino.__version__, *host]
    arrays = load_cached_arrays("openvino", key, compile_network)
    blob = openvino.Tensor(arrays["blob"], shared_memory=True)
    compiled = core.import_model(blob, "CPU", properties)
    runtime = Runtime("openvino", arrays["precision"].item())
    last_layer = LinearLayer(arrays["weight"], arrays["bias"]) if "weight" in arrays else None
    return Network(_RequestPool(compiled, blob).run, compiled.input().shape[1], runtime, last_layer)


def _build_model(
    spec: ModelSpec, precision: NumberFormat, side: int, get_calibration_crops: Callable[[int], np.ndarray] | None
) -> tuple[Any, Arrays]:
    """Return a model that takes uint8 images, and the arrays that are cached with it."""
    from faceworth.models.onnx_graph import load_graph  # A cached network never imports onnx.

    graph = load_graph(spec)
    batch_size, side = (graph.fixed_batch_size or COMPARATOR_BATCH_SIZE, graph.side) if graph.side else (1, side)
    model = read_static_model(graph, batch_size, side)
    # Intel's matrix units multiply too cheaply to trade products for sums.
    if precision == "float32" or not _has_amx():
        apply_winograd(model)
    if precision == "int8":  # After Winograd's transform, so that its terms are rounded only once
        assert get_calibration_crops
        inputs = (get_calibration_crops(side).transpose(0, 3, 1, 2).astype(np.float32) - graph.mean) / graph.std
        batches = np.resize(inputs, (math.ceil(len(inputs) / batch_size), batch_size, 3, side, side))
        if not quantize_model(model, list(batches)):
            precision = "float32"

    processor = openvino.preprocess.PrePostProcessor(model)
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    processor.input().preprocess().convert_element_type(openvino.Type.f32).mean(graph.mean).scale(graph.std)
    return processor.build(), {"precision": np.array(precision), **(vars(graph.last_layer) if graph.last_layer else {})}


def _has_amx() -> bool:
    import torch

    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


class _RequestPool:
    """Spreads each call's images over all streams, in batches of the compiled size. Thread-safe."""

    def __init__(self, compiled: Any, blob: Any) -> None:
        self._blob, self._batch_size = blob, compiled.input().shape[0]  # `compiled` reads its weights from `blob`.
        self._threads = ThreadPoolExecutor(get_cpu_count(), "openvino")
        # Created now, because creating one waits for a running inference, with the GIL held.
        self._idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(get_cpu_count()):
            self._idle_requests.put(compiled.create_infer_request())

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        batches = np.split(images, range(self._batch_size, len(images), self._batch_size))
        return [np.concatenate(outputs) for outputs in zip(*self._threads.map(self._run_batch, batches), strict=True)]

    def _run_batch(self, images: np.ndarray) -> list[np.ndarray]:
        request = self._idle_requests.get()
        try:
            inputs = request.input_tensors[0].data
            inputs[: len(images)], inputs[len(images) :] = images, 0
            request.infer(share_outputs=True)
            outputs = (tensor.data.reshape(self._batch_size, -1) for tensor in request.output_tensors)
            return [output[: len(images)].astype(np.float32) for output in outputs]
        finally:
            self._idle_requests.put(request)
