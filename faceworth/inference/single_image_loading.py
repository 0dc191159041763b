"""Loading a detector and a quality model for one image at a time, with a short start-up.

The commands rewrite each ONNX graph so that it takes a batch, check it, and cache the compiled result. With a cold
cache that takes seconds. InsightFace's SCRFD exports and the models from `faceworth train` need no rewriting for one
image, so they are opened directly. Any other file is loaded as the commands load it.
"""

import logging
import os
from dataclasses import dataclass
from functools import partial

import numpy as np

from faceworth import filesystem
from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.inference.backends.openvino_network import compile_onnx_file
from faceworth.inference.embedder import FaceEmbedder, load_embedder
from faceworth.models import weights
from faceworth.models.detectors import (
    CANVAS_SIDE,
    SCRFD_INPUT_MEAN,
    SCRFD_INPUT_STD,
    ScrfdDetector,
    compute_scrfd_output_sizes,
)
from faceworth.models.network import Network
from faceworth.models.onnxruntime_network import onnxruntime  # Imported without its telemetry
from faceworth.models.quality_models import TRAIN_PRODUCER_NAME, inspect_quality_model, resolve_quality_models
from faceworth.models.specs import resolve_detector
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSet, Runtime
from faceworth.schemas.options import PathLike
from faceworth.schemas.preprocessing import UNIT_RANGE, Preprocessing

_CPU_CONFIG = InferenceConfig("cpu", "float32")
_MODEL_NAME = "model"
_LOG_ONLY_FATAL_ERRORS = 4  # InsightFace's exports declare the output shapes of one canvas, and others cause warnings.

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class QualityNetwork:
    """A compiled quality model, the input convention that `network` applies, and the metadata of its file."""

    file_name: str
    network: Network
    preprocessing: Preprocessing | None
    metadata: dict[str, str]


def load_detection_embedder(detector: PathLike | None) -> FaceEmbedder:
    """Return an embedder whose only model is what `--detector detector` names. Raises FaceworthError."""
    if detector is None:
        detector = weights.fetch_weights(weights.DEFAULTS["detector"])
    argument = _convert_path("detector", detector)
    session = _open_session(argument, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)
    if session is not None and _is_resizable_scrfd(session):
        scrfd = ScrfdDetector(partial(_create_scrfd_network, session), np.asarray)
        return FaceEmbedder(scrfd, comparators={}, quality_models={})

    from faceworth.inference.cpu_loading import load_cpu_detector  # Imports ncnn

    spec = fetch_staged_weights(resolve_detector(argument))
    return load_embedder(_CPU_CONFIG, ModelSet(spec), load_cpu_detector)


def load_quality_network(model: PathLike, convention: str | None) -> QualityNetwork:
    """Return the quality model in the file `model`, whose `--preprocess` is `convention`. Raises FaceworthError."""
    file_name = _convert_path("model", model)
    if convention is None:
        trained_network = _load_trained_model(file_name)
        if trained_network is not None:
            return trained_network
    return _load_any_model(file_name, convention)


def _convert_path(parameter_name: str, value: PathLike) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise FaceworthError(f"{parameter_name} must be the path of a file, not {value!r:.60}")
    return os.fspath(value)


def _open_session(file_name: str, level: onnxruntime.GraphOptimizationLevel) -> onnxruntime.InferenceSession | None:
    """Return a session that runs on the calling thread, or None unless `file_name` is a valid local .onnx file."""
    path = filesystem.normalize_path(file_name)
    if filesystem.is_remote(path) or not path.lower().endswith(".onnx"):
        return None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception:  # onnxruntime has many error types. The commands' loader repairs the file or names the cause.
        return None


def _is_resizable_scrfd(session: onnxruntime.InferenceSession) -> bool:
    """Return whether `session` takes a canvas of any size, and has the outputs of an SCRFD with landmarks."""
    try:
        _, _, height, width = session.get_inputs()[0].shape
        outputs = _run_scrfd(session, np.zeros((1, CANVAS_SIDE, CANVAS_SIDE, 3), np.uint8))
    except Exception:  # As in `_open_session`
        return False
    has_fixed_size = isinstance(height, int) or isinstance(width, int)
    output_sizes = [output.size for output in outputs]
    return not has_fixed_size and output_sizes == compute_scrfd_output_sizes(CANVAS_SIDE)


def _create_scrfd_network(session: onnxruntime.InferenceSession, side: int) -> Network:
    return Network(partial(_run_scrfd, session), side, Runtime("onnxruntime", "float32"))


def _run_scrfd(session: onnxruntime.InferenceSession, canvases: np.ndarray) -> list[np.ndarray]:
    """Return the outputs for a batch of one canvas."""
    inputs = canvases.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    inputs -= SCRFD_INPUT_MEAN
    inputs /= SCRFD_INPUT_STD
    outputs = session.run(None, {session.get_inputs()[0].name: inputs})
    return [output.reshape(1, -1) for output in outputs]


def _load_trained_model(file_name: str) -> QualityNetwork | None:
    """Return a model from `faceworth train` on OpenVINO, which is faster for it, or None for any other file."""
    session = _open_session(file_name, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    if session is None:
        return None
    properties = session.get_modelmeta()
    if properties.producer_name != TRAIN_PRODUCER_NAME:
        return None
    batch_size = session.get_inputs()[0].shape[0]
    if isinstance(batch_size, int) and batch_size > 1:  # Its backbone takes only that many crops.
        return None
    path = filesystem.normalize_path(file_name)
    try:
        network = compile_onnx_file(path, ALIGNED_SIDE, UNIT_RANGE.mean[0], UNIT_RANGE.std[0])
    except RuntimeError:  # The commands' loader has a fallback.
        return None
    return QualityNetwork(file_name, network, UNIT_RANGE, dict(properties.custom_metadata_map))


def _load_any_model(file_name: str, convention: str | None) -> QualityNetwork:
    from faceworth.inference.cpu_loading import load_cpu_network  # Imports ncnn

    conventions = {} if convention is None else {_MODEL_NAME: convention}
    (spec,) = resolve_quality_models({_MODEL_NAME: file_name}, conventions)
    model_info = inspect_quality_model(spec)
    if convention is None and not model_info.is_from_train:
        _logger.warning(
            "the input of %s is assumed to be %s. If it takes another, its scores are wrong: "
            "for [-1, 1], pass preprocess='mean=127.5,std=127.5'",
            file_name,
            spec.preprocessing,
        )
    network = load_cpu_network(fetch_staged_weights(spec), "float32", batch_size=1)
    return QualityNetwork(file_name, network, spec.preprocessing, model_info.metadata)
