"""Each step of a GPU's fallback chain, with its failure injected on torch's CPU device."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import faceworth
from benchmarks.synthetic import write_crops, write_network
from faceworth import FaceworthError
from faceworth.inference.backends import kernels
from faceworth.inference.backends.torch_resampling import resample_with_torch
from faceworth.inference.batches import ImageBatch
from faceworth.inference.gpu import loading as gpu_loading
from faceworth.inference.gpu.device import GpuDevice
from faceworth.inference.gpu.loading import GpuLoader
from faceworth.inference.loader import ImageLoader
from faceworth.inference.search import CANVAS_SIDE, ImageTask
from faceworth.readers.images import read_images
from faceworth.schemas.job import NO_DETECTOR, InferenceConfig, ModelSet, ModelSpec, Runtime
from tests.inference.backends.kernel_checks import apply_plain_epilogue
from tests.inference.helpers import create_spec, embed_with_onnxruntime

FLOAT16 = InferenceConfig("cuda", "float16")
CUDNN_ERROR = "GET was unable to find an engine to execute this computation"


class ConvolutionFault(TorchDispatchMode):
    """Passes the result of each of this thread's convolutions through `inject`."""

    def __init__(self, inject):
        super().__init__()
        self._inject = inject

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return self._inject(result) if "conv" in str(operator) else result


def fail_in_types(*dtypes):
    def inject(result):
        if result.dtype in dtypes:
            raise RuntimeError(CUDNN_ERROR)
        return result

    return ConvolutionFault(inject)


def limit_memory(max_rows):
    def inject(result):
        if len(result) > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    return ConvolutionFault(inject)


class FakeCuda:
    """Gives torch's CPU device a GPU's modes. A kernel or a graph raises while its name is in `failing_parts`."""

    def __init__(self, monkeypatch):
        self.failing_parts = set()
        list_modes = gpu_loading.list_gpu_modes
        monkeypatch.setattr(gpu_loading, "list_gpu_modes", lambda precision, _: list_modes(precision, "cuda:0"))
        monkeypatch.setattr(gpu_loading, "BATCH_SIZE", 8)
        monkeypatch.setattr(kernels, "apply_epilogue", self._guard_function("Triton", apply_plain_epilogue))
        monkeypatch.setattr(kernels, "resample_with_triton", self._guard_function("Triton", resample_with_torch))
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(GpuDevice, "_capture_graph", lambda _, run, pool: self._guard_function("graph", run))

    def _guard_function(self, part, function):
        def run_function(*arguments):
            if part in self.failing_parts:
                raise RuntimeError(f"{part} has failed")
            return function(*arguments)

        return run_function

    @contextmanager
    def fail_part(self, part):
        self.failing_parts.add(part)
        yield


@pytest.fixture
def fake_cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def workload(tmp_path):
    """A loader of the tiny comparator, a batch of eight crops, and their embeddings on onnxruntime."""
    spec = create_spec(write_network(tmp_path / "x.onnx"))
    tasks = [ImageTask(str(path)) for path in sorted(write_crops(tmp_path / "crops", 2, 4).rglob("*.png"))]
    pixels = np.zeros(1 << 16, np.uint8)
    requests = ImageLoader(read_images, has_detector=False).load_images(tasks, pixels, 1 << 20).requests
    return SimpleNamespace(
        loader=GpuLoader(FLOAT16, ModelSet(NO_DETECTOR, [spec])),
        batch=ImageBatch(pixels, requests, CANVAS_SIDE, frozenset("x")),
        expected=embed_with_onnxruntime(tasks, NO_DETECTOR, [spec]).results.embeddings,
    )


def assert_expected_embeddings(device, workload):
    np.testing.assert_allclose(device.embed_batches([workload.batch]).embeddings, workload.expected, atol=0.005)


def test_first_mode_is_kept_without_a_fault(fake_cuda, workload, caplog):
    device = workload.loader.load_checked_device("cpu")
    assert_expected_embeddings(device, workload)
    assert device.embedder.runtimes == {"x": Runtime("torch-triton", "float16")}
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("fails_at_load", [True, False], ids=["at load", "at the first batch"])
@pytest.mark.parametrize(
    ("create_fault", "cause", "precision"),
    [
        (lambda cuda: cuda.fail_part("Triton"), "Triton has failed", "float16"),
        (lambda cuda: cuda.fail_part("graph"), "graph has failed", "float16"),
        (lambda _: fail_in_types(torch.float16), CUDNN_ERROR, "float32"),
    ],
    ids=["Triton", "CUDA graph", "cuDNN in float16"],
)
def test_failing_mode_falls_back(fake_cuda, workload, caplog, fails_at_load, create_fault, cause, precision):
    device = None if fails_at_load else workload.loader.load_checked_device("cpu")
    with create_fault(fake_cuda):
        device = device or workload.loader.load_checked_device("cpu")
        assert_expected_embeddings(device, workload)
    assert device.embedder.runtimes == {"x": Runtime("torch", precision)}
    assert f"falls back to unfused {precision}, which is slower: {cause}" in caplog.text


def test_failing_capture_falls_back(fake_cuda, workload, monkeypatch, caplog):
    def fail_capture(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GpuDevice, "_capture_graph", fail_capture)
    assert_expected_embeddings(workload.loader.load_checked_device("cpu"), workload)
    assert "stream is capturing" in caplog.text


@pytest.mark.parametrize("fails_at_load", [True, False], ids=["at load", "at the first batch"])
def test_out_of_memory_halves_the_batch(fake_cuda, workload, fails_at_load):
    device = None if fails_at_load else workload.loader.load_checked_device("cpu")
    with limit_memory(3):
        device = device or workload.loader.load_checked_device("cpu")
        assert_expected_embeddings(device, workload)
    assert device.max_rows == 2
    assert device.embedder.runtimes["x"].precision == "float16"


@pytest.mark.parametrize("fails_at_load", [True, False], ids=["at load", "at the first batch"])
@pytest.mark.parametrize(
    ("create_fault", "message"),
    [
        (lambda: fail_in_types(torch.float16, torch.float32), f"{CUDNN_ERROR}.*--device cpu"),
        (lambda: limit_memory(0), "too little free memory"),
    ],
    ids=["cuDNN", "memory"],
)
def test_failure_of_every_mode_names_the_cause(fake_cuda, workload, fails_at_load, create_fault, message):
    device = None if fails_at_load else workload.loader.load_checked_device("cpu")
    with create_fault(), pytest.raises(FaceworthError, match=message):
        (device or workload.loader.load_checked_device("cpu")).embed_batches([workload.batch])


def test_mode_that_differs_from_the_reference_is_not_used(fake_cuda, workload, caplog):
    with ConvolutionFault(lambda result: result.flip(1) if result.dtype == torch.float16 else result):
        device = workload.loader.load_checked_device("cpu")
    assert device.embedder.runtimes == {"x": Runtime("torch", "float32")}
    assert "embeddings differ" in caplog.text
    with ConvolutionFault(lambda result: result.flip(1)), pytest.raises(FaceworthError, match="embeddings differ"):
        workload.loader.load_checked_device("cpu")


def test_detector_that_differs_from_the_reference_is_not_used(real_models, monkeypatch):
    monkeypatch.setattr(gpu_loading, "BATCH_SIZE", 5)
    detector = create_spec(real_models["detector"], "scrfd")
    loader = GpuLoader(replace(FLOAT16, precision="float32"), ModelSet(detector, [ModelSpec("hog", "hog")]))
    first_layer_size = CANVAS_SIDE // 2
    shift = ConvolutionFault(lambda result: result.roll(1, 3) if result.shape[3] == first_layer_size else result)
    with shift, pytest.raises(FaceworthError, match="faces differ"):
        loader.load_checked_device("cpu")


def test_run_json_records_a_fallback_during_the_run(dataset, torch_cpu_as_gpu, monkeypatch):
    embed_batches = GpuDevice.embed_batches

    def fail_on_the_dataset(device, batches):
        is_check = batches[0].requests.image_sizes.min() > 100
        if not is_check and device.embedder.runtimes["tiny"].precision == "float16":
            raise RuntimeError(CUDNN_ERROR)
        return embed_batches(device, batches)

    monkeypatch.setattr(GpuDevice, "embed_batches", fail_on_the_dataset)
    assert {row["status"] for row in dataset.label().values()} == {"ok"}
    assert "float32" in faceworth.read_run(dataset.output_directory).comparators["tiny"]["precision"]
