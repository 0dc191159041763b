"""Running a graph on onnxruntime in plain float32: the reference for every check, and the fallback of a CPU."""

import math
import os
from copy import deepcopy

import numpy as np

from faceworth.models.network import Network, OnnxGraph, summarize_error
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Runtime

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read when onnxruntime is imported

import onnxruntime  # noqa: E402

_LOG_ONLY_FATAL_ERRORS = 4  # The other errors are raised too.


def load_onnxruntime_network(graph: OnnxGraph, side: int = 0) -> Network:
    """Return a network that runs the smallest batches. Raises FaceworthError if onnxruntime cannot load `graph`."""
    session = _create_session(graph)
    input_name = session.get_inputs()[0].name
    batch_size = graph.fixed_batch_size or 1

    def run_network(images: np.ndarray) -> list[np.ndarray]:
        inputs = (images.transpose(0, 3, 1, 2).astype(np.float32) - graph.mean) / graph.std
        batch_count = math.ceil(len(images) / batch_size)
        batches = np.resize(inputs, (batch_count, batch_size, *inputs.shape[1:]))  # Repeats images to fill the last
        outputs = []
        try:
            batch_results = [session.run(None, {input_name: batch}) for batch in batches]
            for batch_outputs in zip(*batch_results, strict=True):
                rows = np.stack(batch_outputs).reshape(batch_count * batch_size, -1)
                outputs.append(rows[: len(images)])
        except Exception as error:
            raise _create_error(graph, error) from None
        return outputs

    return Network(run_network, graph.side or side, Runtime("onnxruntime", "float32"), graph.last_layer)


def _create_session(graph: OnnxGraph) -> onnxruntime.InferenceSession:
    model = deepcopy(graph.model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")  # A detector may declare one image size and accept any.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise _create_error(graph, error) from None


def _create_error(graph: OnnxGraph, error: Exception) -> FaceworthError:
    return FaceworthError(f"cannot run {graph.path}: {summarize_error(error)}")
