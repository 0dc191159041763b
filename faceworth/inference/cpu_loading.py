"""Loading the models on a CPU."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from faceworth.inference.backends.ncnn_network import load_ncnn_network
from faceworth.inference.backends.openvino_network import load_openvino_network
from faceworth.inference.embedder import FaceEmbedder, load_embedder
from faceworth.inference.hardware import get_cpu_count
from faceworth.inference.int8_samples import crop_calibration_faces
from faceworth.models.network import Network, summarize_error
from faceworth.schemas.job import InferenceConfig, ModelSpec, NumberFormat

_logger = logging.getLogger(__name__)


def load_cpu_embedder(config: InferenceConfig, detector: ModelSpec, comparators: Sequence[ModelSpec]) -> FaceEmbedder:
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # OpenVINO loads without the GIL.
        networks = {
            spec: pool.submit(load_cpu_network, spec, config.get_precision(spec.name))
            for spec in comparators
            if spec.path
        }

        def load_network(spec: ModelSpec, side: int) -> Network:
            return load_cpu_detector(spec, side) if spec is detector else networks[spec].result()

        return load_embedder(config, detector, comparators, load_network)


def load_cpu_detector(spec: ModelSpec, side: int) -> Network:
    """Return `spec` in float32, because landmarks from bfloat16 or int8 would move labels by several points."""
    try:
        return load_ncnn_network(spec, side)
    except RuntimeError as error:
        _logger.warning("%s does not run on ncnn, which is fastest: %s", spec.file_name, summarize_error(error))
        return load_cpu_network(spec, "float32", side)


def load_cpu_network(spec: ModelSpec, precision: NumberFormat, side: int = 0) -> Network:
    """Return `spec` on OpenVINO or, with a warning, on onnxruntime in float32."""
    try:
        return load_openvino_network(spec, precision, side, partial(crop_calibration_faces, spec))
    except RuntimeError as error:
        from faceworth.models.onnx_graph import load_graph
        from faceworth.models.onnxruntime_network import load_onnxruntime_network

        network, cause = load_onnxruntime_network(load_graph(spec), side), str(error).strip().splitlines()[-1]
        _logger.warning("%s runs on onnxruntime in float32, which is slower; OpenVINO reports: %s", spec.name, cause)
        return network
