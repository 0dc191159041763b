"""Running a detector on ncnn in float32, with one image on each core.

A detector needs float32, and consists of narrow 3 x 3 convolutions. ncnn has Winograd's F(4 x 4, 3 x 3) for those,
which needs a quarter of the products, and which OpenVINO lacks.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ncnn
import numpy as np

from faceworth.inference.backends.ncnn_conversion import UnsupportedGraphError, convert_to_ncnn
from faceworth.inference.hardware import get_cpu_count
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.network import Network
from faceworth.schemas.job import ModelSpec, Runtime

_MAX_ERROR = 1e-3  # Of confidences, and of offsets in strides. Rounding causes a hundredth of it.


def load_ncnn_network(spec: ModelSpec, side: int) -> Network:
    """Convert the detector `spec` for canvases of `side` pixels, or load it from the cache.

    Raises:
        RuntimeError: If the graph cannot be converted, or the result differs from onnxruntime's.
    """
    key = [*spec.cache_key, side, ncnn.__version__]
    arrays = load_cached_arrays("ncnn", key, lambda: _convert_detector(spec, side))
    return Network(_NetworkRunner(arrays).run, side, Runtime("ncnn", "float32"))


def _convert_detector(spec: ModelSpec, side: int) -> Arrays:
    # A cached network imports neither onnx nor onnxruntime.
    from faceworth.inference.backends.openvino_runtime import read_static_model
    from faceworth.models.handlers import load_graph
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    graph = load_graph(spec)
    static_model = read_static_model(graph.model.SerializeToString(), batch_size=1, side=side)
    model = convert_to_ncnn(static_model)
    arrays = {
        "description": np.array(model.description),
        "weights": np.frombuffer(model.weights, np.uint8),
        "names": np.array([model.input_name, *model.output_names]),
        "normalization": np.array([graph.mean, graph.std]),
    }
    images = np.random.default_rng(0).integers(0, 256, (1, side, side, 3), np.uint8)
    expected_outputs = load_onnxruntime_network(graph, side).run(images)
    actual_outputs = _NetworkRunner(arrays).run(images)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if actual.shape != expected.shape or not np.allclose(actual, expected, atol=_MAX_ERROR):
            raise UnsupportedGraphError("the outputs differ from onnxruntime's")
    return arrays


class _NetworkRunner:
    """Spreads each call's images over all cores. Thread-safe."""

    def __init__(self, arrays: Arrays) -> None:
        self._input_name, *self._output_names = arrays["names"].tolist()
        self._mean, self._std = arrays["normalization"].tolist()
        self._threads = ThreadPoolExecutor(get_cpu_count(), "ncnn")
        self._net = ncnn.Net()
        options = self._net.opt
        options.num_threads = 1
        options.use_vulkan_compute = False
        options.use_fp16_packed = False
        options.use_fp16_storage = False
        options.use_fp16_arithmetic = False
        options.use_bf16_packed = False
        options.use_bf16_storage = False
        with tempfile.TemporaryDirectory() as directory:  # The binding reads weights only from a file.
            path = Path(directory, "weights")
            path.write_bytes(arrays["weights"].data)
            _check_status(self._net.load_param_mem(arrays["description"].item()))
            _check_status(self._net.load_model(str(path)))

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        """Return each output of the network, with one row for each of `images`."""
        outputs_by_image = self._threads.map(self._run_image, images)
        return [np.stack(rows) for rows in zip(*outputs_by_image, strict=True)]

    def _run_image(self, image: np.ndarray) -> list[np.ndarray]:
        height, width, _ = image.shape
        pixels = ncnn.Mat.from_pixels(np.ascontiguousarray(image), ncnn.Mat.PixelType.PIXEL_RGB, width, height)
        pixels.substract_mean_normalize([self._mean] * 3, [1 / self._std] * 3)
        outputs = []
        with self._net.create_extractor() as extractor:
            extractor.input(self._input_name, pixels)
            for name in self._output_names:
                status, output = extractor.extract(name)
                _check_status(status)
                outputs.append(np.array(output).ravel())
        return outputs


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(f"ncnn returns the status {status}")
