"""Selecting a device, and refusing on the launcher what a GPU cannot run."""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from faceworth import FaceworthError
from faceworth.commands.job import create_job
from faceworth.commands.keywords import parse_options
from faceworth.inference import hardware
from faceworth.inference.backends import torch_network, torch_operators
from faceworth.inference.crop_network import load_crop_network
from faceworth.inference.gpu import compatibility as gpu_compatibility
from tests.inference.helpers import create_spec

CROPS = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)


@pytest.fixture
def install_gpus(monkeypatch):
    """A function that makes torch report GPUs of the given compute capabilities."""

    def install(*capabilities, driver_version=13000):
        def get_driver_version(pointer):
            ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = driver_version
            return 0

        monkeypatch.setattr(hardware, "_load_driver", lambda: SimpleNamespace(cuDriverGetVersion=get_driver_version))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_version >= 13000)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"GPU {index}")

    return install


def test_only_gpus_that_torch_is_built_for_are_selected(install_gpus):
    install_gpus((6, 1), (7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (12, 1), (13, 0))
    expected = ["cuda:2", "cuda:3", "cuda:4", "cuda:6", "cuda:7"]
    assert hardware.select_gpus("auto") == hardware.select_gpus("cuda") == expected
    assert hardware.select_gpus("cpu") == []


@pytest.mark.parametrize(
    ("capability", "driver_version", "cause"), [((7, 0), 13000, "sm_70"), ((9, 0), 12020, "needs driver 580")]
)
def test_unusable_gpu_is_named_with_the_cause(install_gpus, dataset, caplog, capability, driver_version, cause):
    install_gpus(capability, driver_version=driver_version)
    assert dataset.plan().config.device == "cpu"
    assert cause in caplog.text
    assert "using the CPU" in caplog.text
    with pytest.raises(FaceworthError, match=cause):
        dataset.plan(device="cuda")


def insert_operator(path, operator):
    model = onnx.load(path)
    model.graph.node[0].output[0] = "convolved"
    model.graph.node.insert(1, onnx.helper.make_node(operator, ["convolved"], ["features"]))
    onnx.save(model, path)


def create_dataset_job(dataset, **options):
    return create_job(parse_options(dataset.photos, dataset.output_directory, dataset.options | options))


def test_unsupported_operator_is_refused_only_for_a_gpu(dataset, install_gpus):
    insert_operator(dataset.network, "Hardmax")
    create_dataset_job(dataset)
    with pytest.raises(FaceworthError, match="tiny.onnx cannot run on a GPU.*Hardmax.*--device cpu"):
        create_dataset_job(dataset, device="cuda", runner="flink")
    install_gpus((7, 0))
    create_dataset_job(dataset)
    install_gpus((9, 0))
    create_dataset_job(dataset, device="cpu")
    with pytest.raises(FaceworthError, match="Hardmax"):
        create_dataset_job(dataset)


def test_operator_that_torch_computes_differently_is_refused(dataset, monkeypatch):
    insert_operator(dataset.network, "Tanh")
    monkeypatch.setitem(torch_operators._OPERATORS, "Tanh", torch.sigmoid)
    with pytest.raises(FaceworthError, match="other outputs than onnxruntime"):
        gpu_compatibility.validate_gpu_compatibility([create_spec(dataset.network)])


def test_crop_network_runs_on_the_selected_device(dataset, torch_cpu_as_gpu, monkeypatch):
    def fail_loading(*_, **__):
        raise RuntimeError("CUDA error")

    spec = create_spec(dataset.network)
    (expected,) = load_crop_network(spec, "cpu")(CROPS)
    np.testing.assert_allclose(load_crop_network(spec, "auto")(CROPS)[0], expected, atol=1e-4)
    monkeypatch.setattr(torch_network, "load_torch_network", fail_loading)
    load_crop_network(spec, "cpu")
    with pytest.raises(FaceworthError, match="CUDA error.*--device cpu"):
        load_crop_network(spec, "auto")
