"""Loading the models on a CPU."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from faceworth.inference.backends.ncnn_network import load_ncnn_network
from faceworth.inference.backends.openvino_network import COMPARATOR_BATCH_SIZE, load_openvino_network
from faceworth.inference.config import get_model_precision
from faceworth.inference.embedder import FaceEmbedder, load_embedder
from faceworth.inference.hardware import get_cpu_count
from faceworth.inference.int8_samples import crop_calibration_faces
from faceworth.models.handlers import load_graph
from faceworth.models.network import Network, summarize_error
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec, NumberFormat

_logger = logging.getLogger(__name__)


def load_cpu_embedder(config: InferenceConfig, models: ModelSet) -> FaceEmbedder:
    """Compile `models` for this CPU in parallel, or load them from the cache."""
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # OpenVINO loads without the GIL.
        futures = {}
        for spec in models.crop_models:
            if spec.path:
                precision = get_model_precision(config, spec)
                futures[spec] = pool.submit(load_cpu_network, spec, precision)

        def load_network(spec: ModelSpec, side: int) -> Network:
            if spec is models.detector:
                return load_cpu_detector(spec, side)
            return futures[spec].result()

        return load_embedder(config, models, load_network)


def load_cpu_detector(spec: ModelSpec, side: int) -> Network:
    """Return the detector for canvases of `side` pixels, in float32, on ncnn or with a warning on another backend."""
    try:
        return load_ncnn_network(spec, side)
    except RuntimeError as error:
        _logger.warning("%s does not run on ncnn, which is fastest: %s", spec.file_name, summarize_error(error))
        return load_cpu_network(spec, "float32", side)


def load_cpu_network(
    spec: ModelSpec, precision: NumberFormat, side: int = 0, batch_size: int = COMPARATOR_BATCH_SIZE
) -> Network:
    """Return `spec` on OpenVINO or, with a warning, on onnxruntime in float32.

    `side` is a detector's input size. `batch_size` is the number of crops that another model computes at once.
    """
    try:
        return load_openvino_network(spec, precision, side, partial(crop_calibration_faces, spec), batch_size)
    except RuntimeError as error:
        from faceworth.models.onnxruntime_network import load_onnxruntime_network

        network = load_onnxruntime_network(load_graph(spec), side)
        cause = str(error).strip().splitlines()[-1]  # The earlier lines are OpenVINO's stack.
        _logger.warning("%s runs on onnxruntime in float32, which is slower; OpenVINO reports: %s", spec.name, cause)
        return network
