"""Checking, without a GPU, that the GPU backend computes a model's outputs. The result is cached."""

from collections.abc import Iterable
from functools import partial
from importlib.metadata import version

import numpy as np

from faceworth.inference.hardware import has_gpu_driver, list_gpus
from faceworth.inference.search import CANVAS_SIDE
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.handlers import load_graph
from faceworth.models.network import summarize_error
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSpec

_IMAGE_COUNT = 2  # With one, a graph that mixes the images of a batch would pass.
_MAX_RELATIVE_ERROR = 0.03  # A quantised graph differs by about a hundredth, and any other by far less.


def validate_models_for_device(job: Job) -> None:
    """Raise FaceworthError if `job` would select a GPU, and has a model that cannot run on one."""
    device = job.options.device
    if device == "cpu" or (device == "auto" and not has_gpu_driver()):
        return
    try:
        validate_gpu_compatibility(job.models.networks)
    except FaceworthError:
        if device == "cuda" or list_gpus():  # Called last, because it imports torch and a cached check does not.
            raise


def validate_gpu_compatibility(specs: Iterable[ModelSpec]) -> None:
    """Run each model on torch's CPU device. Raises FaceworthError if one fails, or differs from onnxruntime."""
    for spec in specs:
        if spec.path:
            key = [*spec.cache_key, version("torch")]
            load_cached_arrays("gpu-check", key, partial(_compare_backends, spec))


def _compare_backends(spec: ModelSpec) -> Arrays:
    import torch

    from faceworth.inference.backends.torch_network import load_torch_network
    from faceworth.models.onnx_graph import create_noise_images
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    def create_error(cause: str) -> FaceworthError:
        return FaceworthError(f"{spec.file_name} cannot run on a GPU ({cause}); use --device cpu")

    graph = load_graph(fetch_staged_weights(spec))
    side = graph.side or CANVAS_SIDE
    images = create_noise_images(_IMAGE_COUNT, side)
    expected_outputs = load_onnxruntime_network(graph, side).run(images)
    try:
        network = load_torch_network(graph, side, device="cpu", precision="float32", batch_size=_IMAGE_COUNT)
        outputs = [output.numpy() for output in network.run(torch.from_numpy(images))]
    except Exception as error:  # An operator with unexpected operands fails in many ways.
        raise create_error(summarize_error(error)) from None
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        tolerance = _MAX_RELATIVE_ERROR * np.linalg.norm(expected)
        if actual.shape != expected.shape or np.linalg.norm(actual - expected) > tolerance:
            raise create_error("torch computes other outputs than onnxruntime")
    return {}
