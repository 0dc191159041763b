"""Running a graph on onnxruntime in plain float32: the fallback of a CPU, and the reference for checking a GPU."""

import os
from copy import deepcopy

import numpy as np

from faceworth.models.network import Network, OnnxGraph, summarize_error
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Runtime

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read when onnxruntime is imported

import onnxruntime  # noqa: E402


def load_onnxruntime_network(graph: OnnxGraph, side: int = 0) -> Network:
    """Return a network that runs the smallest batches. Raises FaceworthError if onnxruntime cannot load `graph`."""
    model = deepcopy(graph.model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")  # A detector may declare one image size and accept any.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise _create_error(graph, error) from None

    def run_network(images: np.ndarray) -> list[np.ndarray]:
        inputs = (images.transpose(0, 3, 1, 2).astype(np.float32) - graph.mean) / graph.std
        size = graph.fixed_batch_size or 1
        batches = np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
        try:
            results = [session.run(None, {session.get_inputs()[0].name: batch}) for batch in batches]
            return [
                np.stack(outputs).reshape(len(batches) * size, -1)[: len(images)]
                for outputs in zip(*results, strict=True)
            ]
        except Exception as error:
            raise _create_error(graph, error) from None

    return Network(run_network, graph.side or side, Runtime("onnxruntime", "float32"), graph.last_layer)


def _create_error(graph: OnnxGraph, error: Exception) -> FaceworthError:
    return FaceworthError(f"cannot run {graph.path}: {summarize_error(error)}")
