"""Loading the models on each GPU, in the fastest mode that agrees with plain float32 on a CPU."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from faceworth.imaging.degradations import PORTRAIT_SIDE
from faceworth.imaging.pyramid import Resampler
from faceworth.imaging.sample_faces import build_pyramids, load_sample_faces
from faceworth.inference.backends.fusion import Epilogue
from faceworth.inference.backends.network import Network
from faceworth.inference.backends.onnx_graph import load_graph
from faceworth.inference.backends.onnxruntime_network import load_onnxruntime_network
from faceworth.inference.backends.torch_network import load_torch_network
from faceworth.inference.backends.torch_resampling import resample_with_torch
from faceworth.inference.batches import FaceResults, ImageBatch, create_requests, put_rows, take_rows
from faceworth.inference.embedder import load_embedder
from faceworth.inference.gpu_device import GpuDevice
from faceworth.inference.search import CANVAS_SIDE
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSpec, NumberFormat

BATCH_SIZE = 256
_LARGE_CANVAS_PIXELS_PER_ROW = 12_800  # Few images need a large canvas: batches of 8 at 640, and of 2 at 1280
_CHECK_FACE_COUNT = 5
_MAX_FACE_ERROR = 1.0  # Pixels of the canvas
_MAX_EMBEDDING_ERROR = 0.03  # Euclidean, between unit vectors
_MAX_SERFIQ_ERROR = 0.005

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuMode:
    precision: NumberFormat
    uses_triton: bool
    captures: bool


class CheckedDevice:
    """A GpuDevice whose rows are computed again in float32 where they overflow."""

    def __init__(self, device: GpuDevice, load_float32_device: Callable[[], GpuDevice]) -> None:
        self.embedder, self.max_rows, self.max_bytes = device.embedder, device.max_rows, device.max_bytes
        self._device, self._get_float32_device, self._lock = device, cache(load_float32_device), threading.Lock()

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        results = self._device.embed_batches(batches)
        if not results.is_finite.all():
            rows = [(batch, row) for batch in batches for row in range(len(batch.requests.levels))]
            with self._lock:
                for index in np.flatnonzero(~results.is_finite):
                    batch, row = rows[index]
                    image = batch._replace(requests=take_rows(batch.requests, slice(row, row + 1)))
                    put_rows(results, slice(index, index + 1), self._get_float32_device().embed_batches([image]))
        return results


class GpuLoader:
    """Loads the same models on any number of GPUs, one after the other."""

    def __init__(self, config: InferenceConfig, detector: ModelSpec, comparators: Sequence[ModelSpec]) -> None:
        self._config, self._detector, self._comparators = config, detector, comparators
        self._graphs = {spec: load_graph(spec) for spec in (detector, *comparators) if spec.path}
        self._check_batch = _create_check_batch(detector, comparators)
        pool = ThreadPoolExecutor(1)  # The reference is computed while torch loads.
        self._expected = pool.submit(self._compute_reference)
        pool.shutdown(wait=False)

    def load_checked_device(self, device: str) -> CheckedDevice:
        """Raises FaceworthError if no mode both runs and agrees with the reference."""
        precision, is_cuda = self._config.precision, device.startswith("cuda")
        modes = [
            GpuMode(precision, is_cuda, is_cuda),
            GpuMode(precision, False, False),
            GpuMode("float32", False, False),
        ]
        failure = ""
        for mode in dict.fromkeys(modes):
            if failure:
                _logger.warning("%s falls back to unfused %s, which is slower: %s", device, mode.precision, failure)
            try:
                loaded = self._load_largest_device(device, mode)
            except FaceworthError:
                raise
            except Exception as error:  # Triton and graph capture fail in many ways, such as without a C compiler.
                failure = f"{type(error).__name__}: {error}"
                continue
            checked = CheckedDevice(loaded, lambda: self.load_device(device, modes[-1], 1))
            if not (failure := self._find_mismatch(checked)):
                return checked
        raise FaceworthError(f"the models do not run correctly on {device} ({failure}); try --device cpu")

    def load_device(self, device: str, mode: GpuMode, batch_size: int) -> GpuDevice:
        """Load without a check."""
        resampler: Resampler = resample_with_torch
        epilogue: Epilogue | None = None
        if mode.uses_triton:
            from faceworth.inference.backends import kernels

            resampler, epilogue = kernels.resample_with_triton, kernels.apply_epilogue

        def load_network(spec: ModelSpec, side: int) -> Network:
            size = batch_size if side <= CANVAS_SIDE else max(batch_size * _LARGE_CANVAS_PIXELS_PER_ROW // side**2, 1)
            return load_torch_network(
                self._graphs[spec],
                side,
                device=device,
                precision="float32" if spec.kind == "quality" else mode.precision,
                batch_size=size,
                epilogue=epilogue,
            )

        def upload(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device)

        with torch.cuda.device_of(torch.empty(0, device=device)):  # Triton launches on the current device.
            embedder = load_embedder(self._config, self._detector, self._comparators, load_network, device, upload)
            return GpuDevice(embedder, device, resampler, batch_size, captures=mode.captures)

    def _load_largest_device(self, device: str, mode: GpuMode) -> GpuDevice:
        batch_size = BATCH_SIZE
        while batch_size:
            try:
                return self.load_device(device, mode, batch_size)
            except torch.OutOfMemoryError:
                batch_size //= 2
            release_gpu_memory()
        raise FaceworthError(f"{device} has too little free memory for one image")

    def _compute_reference(self) -> FaceResults:
        def load_network(spec: ModelSpec, side: int) -> Network:
            return load_onnxruntime_network(self._graphs[spec], side)

        embedder = load_embedder(self._config, self._detector, self._comparators, load_network)
        return embedder.embed_batch(self._check_batch)

    def _find_mismatch(self, device: CheckedDevice) -> str:
        """Return a description of how `device` differs from the reference, or an empty string."""
        batch, expected = self._check_batch, self._expected.result()
        actual = device.embedder.create_results(len(expected.faces))
        for start in range(0, len(expected.faces), device.max_rows):
            rows = slice(start, start + device.max_rows)
            put_rows(actual, rows, device.embed_batches([batch._replace(requests=take_rows(batch.requests, rows))]))
        is_given = np.isnan(batch.requests.windows[:, 0])  # Embeddings are compared on identical faces.
        face_errors = np.abs(np.nan_to_num(actual.faces) - np.nan_to_num(expected.faces)).max(axis=1)
        differences = {
            # The median, because rounding can swap two anchors of equal confidence, which moves a face by pixels.
            "faces": (np.median(face_errors[~is_given]) if not is_given.all() else 0, _MAX_FACE_ERROR),
            "embeddings": (
                np.linalg.norm(actual.embeddings - expected.embeddings, axis=1)[is_given & expected.is_finite],
                _MAX_EMBEDDING_ERROR * len(self._comparators) ** 0.5,
            ),
            "SER-FIQ": ((np.nan_to_num(actual.serfiq) - np.nan_to_num(expected.serfiq))[is_given], _MAX_SERFIQ_ERROR),
        }
        for name, (difference, limit) in differences.items():
            if not (error := np.max(np.abs(difference), initial=0)) <= limit:
                return f"{name} differ from float32 on a CPU by {error:.3g}, where the limit is {limit:.3g}"
        return ""


def load_gpus(
    gpus: Sequence[str],
    config: InferenceConfig,
    detector: ModelSpec,
    comparators: Sequence[ModelSpec],
    host_buffers: Sequence[np.ndarray],
    resources: ExitStack,
) -> list[CheckedDevice]:
    """Load and capture all networks, and page-lock `host_buffers` until `resources` closes."""
    resources.callback(release_gpu_memory)
    loader = GpuLoader(config, detector, comparators)
    devices = [loader.load_checked_device(gpu) for gpu in gpus]
    if gpus[0].startswith("cuda"):
        _pin_buffers(host_buffers, resources)
    return devices


def _create_check_batch(detector: ModelSpec, comparators: Sequence[ModelSpec]) -> ImageBatch:
    """Return sample portraits with their faces given, followed by the same portraits to detect in."""
    pyramids, faces = build_pyramids(load_sample_faces()[:_CHECK_FACE_COUNT])
    copy_count = 1 if detector.kind == "none" else 2
    requests = create_requests(copy_count * len(faces))
    requests.levels[:], requests.image_sizes[:] = np.tile(pyramids.levels, (copy_count, 1, 1)), PORTRAIT_SIDE
    requests.faces[: len(faces)], requests.windows[len(faces) :] = faces, (0, 0, PORTRAIT_SIDE, PORTRAIT_SIDE)
    return ImageBatch(pyramids.pixels, requests, CANVAS_SIDE, frozenset(spec.name for spec in comparators))


def _pin_buffers(buffers: Sequence[np.ndarray], resources: ExitStack) -> None:
    runtime, is_portable = torch.cuda.cudart(), 1
    for pixels in buffers:
        if status := int(runtime.cudaHostRegister(pixels.ctypes.data, pixels.nbytes, is_portable)):
            _logger.warning("uploads are slower, because host memory cannot be page-locked (CUDA error %d)", status)
            with suppress(RuntimeError):  # Clears the error, which this thread's next kernel launch would raise.
                torch.zeros(1, device="cuda").add_(1)
            return
        resources.callback(_unpin_buffer, pixels)


def _unpin_buffer(pixels: np.ndarray) -> None:
    torch.cuda.cudart().cudaHostUnregister(pixels.ctypes.data)


def release_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
