"""Loading the models on each GPU, in the fastest mode that agrees with plain float32 on a CPU."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from faceworth.imaging.pyramid import Resampler
from faceworth.inference.backends.fusion import Epilogue
from faceworth.inference.backends.torch_network import load_torch_network
from faceworth.inference.backends.torch_resampling import resample_with_torch
from faceworth.inference.embedder import load_embedder
from faceworth.inference.gpu.check import GpuCheck
from faceworth.inference.gpu.device import GpuDevice
from faceworth.inference.gpu.fallback import FallbackDevice, OverflowRepair
from faceworth.inference.search import CANVAS_SIDE
from faceworth.models.handlers import get_handler, load_graph
from faceworth.models.network import Network, summarize_error
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec, NumberFormat

BATCH_SIZE = 256  # Halved until the models fit the memory
_LARGE_CANVAS_PIXELS_PER_ROW = 12_800  # Few images need a large canvas: batches of 8 at 640, and of 2 at 1280
_REGISTER_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuMode:
    """How a GPU runs the models: their precision, with or without fused kernels and CUDA graphs."""

    precision: NumberFormat
    uses_triton: bool = False
    captures: bool = False


def list_gpu_modes(precision: NumberFormat, device: str) -> list[GpuMode]:
    """Return the modes to try, the fastest first. Only the first captures, which needs the GPU to itself."""
    is_cuda = device.startswith("cuda")
    modes = [GpuMode(precision, uses_triton=is_cuda, captures=is_cuda), GpuMode(precision), GpuMode("float32")]
    return list(dict.fromkeys(modes))


class GpuLoader:
    """Loads the same models on any number of GPUs, one after the other."""

    def __init__(self, config: InferenceConfig, models: ModelSet) -> None:
        self._config = config
        self._models = models
        self._graphs = {spec: load_graph(spec) for spec in models.networks}
        self._check = GpuCheck(config, models, self._graphs)

    def load_checked_device(self, device: str) -> FallbackDevice:
        """Load the fastest mode that runs and agrees with the reference. Raises FaceworthError if none does."""
        modes = iter(list_gpu_modes(self._config.precision, device))
        repair = OverflowRepair(partial(self.load_device, device, GpuMode("float32"), batch_size=1))
        return FallbackDevice(partial(self._load_next_mode, device, modes, repair), repair)

    def load_device(self, device: str, mode: GpuMode, batch_size: int) -> GpuDevice:
        """Load the models on `device` in `mode`, without checking their results."""
        resampler: Resampler = resample_with_torch
        epilogue: Epilogue | None = None
        if mode.uses_triton:
            from faceworth.inference.backends import kernels

            resampler = kernels.resample_with_triton
            epilogue = kernels.apply_epilogue

        def load_network(spec: ModelSpec, side: int) -> Network:
            return load_torch_network(
                self._graphs[spec],
                side,
                device=device,
                precision=get_handler(spec.kind).select_precision(mode.precision),
                batch_size=_scale_batch_size(batch_size, side),
                epilogue=epilogue,
            )

        def upload(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device)

        with torch.cuda.device_of(torch.empty(0, device=device)):  # Triton launches on the current device.
            embedder = load_embedder(self._config, self._models, load_network, device, upload)
            return GpuDevice(embedder, device, resampler, batch_size, captures=mode.captures)

    def _load_next_mode(self, device: str, modes: Iterator[GpuMode], repair: OverflowRepair, failure: str) -> GpuDevice:
        """Consume `modes` up to the first that passes the check. `failure` is that of the previous mode, if any."""
        for mode in modes:
            if failure:
                _logger.warning("%s falls back to unfused %s, which is slower: %s", device, mode.precision, failure)
                release_gpu_memory()
            try:
                return self._load_largest_device(device, mode, repair)
            except FaceworthError:
                raise
            except Exception as error:  # Triton, cuDNN and graph capture fail in many ways.
                failure = summarize_error(error)
        raise FaceworthError(f"the models do not run correctly on {device} ({failure}); try --device cpu")

    def _load_largest_device(self, device: str, mode: GpuMode, repair: OverflowRepair) -> GpuDevice:
        batch_size = BATCH_SIZE
        while batch_size > 0:
            try:
                return self._load_and_check(device, mode, batch_size, repair)
            except torch.OutOfMemoryError:
                batch_size //= 2
            release_gpu_memory()
        raise FaceworthError(f"{device} has too little free memory for one image")

    def _load_and_check(self, device: str, mode: GpuMode, batch_size: int, repair: OverflowRepair) -> GpuDevice:
        loaded = self.load_device(device, mode, batch_size)
        self._check.validate_device(partial(repair.embed_batches, loaded))
        return loaded


def _scale_batch_size(batch_size: int, canvas_side: int) -> int:
    """Return the batch size of a network, which is smaller for a detector on a large canvas."""
    if canvas_side <= CANVAS_SIDE:
        return batch_size
    return max(batch_size * _LARGE_CANVAS_PIXELS_PER_ROW // canvas_side**2, 1)


def load_gpus(
    gpus: Sequence[str],
    config: InferenceConfig,
    models: ModelSet,
    host_buffers: Sequence[np.ndarray],
    resources: ExitStack,
) -> list[FallbackDevice]:
    """Load and capture all networks, and page-lock `host_buffers` until `resources` closes."""
    resources.callback(release_gpu_memory)
    loader = GpuLoader(config, models)
    devices = [loader.load_checked_device(gpu) for gpu in gpus]
    if gpus[0].startswith("cuda"):
        _pin_buffers(host_buffers, resources)
    return devices


def _pin_buffers(buffers: Sequence[np.ndarray], resources: ExitStack) -> None:
    runtime = torch.cuda.cudart()
    for pixels in buffers:
        status = int(runtime.cudaHostRegister(pixels.ctypes.data, pixels.nbytes, _REGISTER_FOR_ALL_DEVICES))
        if status != 0:
            _logger.warning("uploads are slower, because host memory cannot be page-locked (CUDA error %d)", status)
            with suppress(RuntimeError):  # Clears the error, which this thread's next kernel launch would raise.
                torch.zeros(1, device="cuda").add_(1)
            return
        resources.callback(_unpin_buffer, pixels)


def _unpin_buffer(pixels: np.ndarray) -> None:
    torch.cuda.cudart().cudaHostUnregister(pixels.ctypes.data)


def release_gpu_memory() -> None:
    """Return the memory of unreferenced models to the driver."""
    gc.collect()
    torch.cuda.empty_cache()
