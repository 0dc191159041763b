"""Running one model on crops outside a pipeline, as `train`, `evaluate` and `report` do."""

from collections.abc import Callable

import numpy as np

from faceworth.inference.gpu.compatibility import validate_gpu_compatibility
from faceworth.inference.hardware import select_gpus
from faceworth.models.handlers import load_graph
from faceworth.models.network import summarize_error
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device

type CropNetwork = Callable[[np.ndarray], list[np.ndarray]]  # uint8 (rows, side, side, 3) -> outputs (rows, values)

_GPU_BATCH_SIZE = 64  # The callers pass that many crops at once.


def load_crop_network(spec: ModelSpec, device: Device) -> CropNetwork:
    """Load `spec` in float32, on the device that `label` selects for the same `--device`.

    Raises:
        FaceworthError: If `device` is `cuda` and there is no usable GPU, or if the model fails on the GPU.
    """
    spec = fetch_staged_weights(spec)
    gpus = select_gpus(device)
    if gpus:
        return _load_gpu_network(spec, gpus[0])
    from faceworth.inference.cpu_loading import load_cpu_network  # A GPU machine needs no OpenVINO.

    return load_cpu_network(spec, "float32").run


def _load_gpu_network(spec: ModelSpec, gpu: str) -> CropNetwork:
    import torch

    from faceworth.inference.backends.torch_network import load_torch_network

    def create_error(error: RuntimeError) -> FaceworthError:
        return FaceworthError(f"{spec.file_name} fails on {gpu} ({summarize_error(error)}); try --device cpu")

    validate_gpu_compatibility([spec])
    try:
        network = load_torch_network(load_graph(spec), device=gpu, precision="float32", batch_size=_GPU_BATCH_SIZE)
    except RuntimeError as error:
        raise create_error(error) from None

    def run_network(crops: np.ndarray) -> list[np.ndarray]:
        try:
            outputs = network.run(torch.tensor(crops, device=gpu))
            return [output.cpu().numpy() for output in outputs]
        except RuntimeError as error:
            raise create_error(error) from None

    return run_network
