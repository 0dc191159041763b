import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import faceworth
from faceworth.inference import cpu_loading
from faceworth.inference.backends import openvino_network
from faceworth.inference.cpu_loading import load_cpu_detector, load_cpu_network
from faceworth.models.cache import load_cached_arrays
from faceworth.models.handlers import load_graph
from faceworth.models.onnxruntime_network import load_onnxruntime_network
from faceworth.schemas.job import Runtime
from tests.helpers import get_column
from tests.inference.helpers import create_spec, load_known_crops


def reject_model(*_):
    raise RuntimeError("no conversion rule")


def test_fallback_runs_a_detector_that_declares_one_size(data_directory, monkeypatch):
    spec = create_spec(data_directory / "models/scrfd_2.5g_kps.onnx", "scrfd")
    canvases = load_known_crops(data_directory, 256)[:2]
    expected = load_cpu_network(spec, "float32", 256).run(canvases)
    monkeypatch.setattr(cpu_loading, "load_openvino_network", reject_model)
    for actual_output, expected_output in zip(
        load_cpu_network(spec, "float32", 256).run(canvases), expected, strict=True
    ):
        np.testing.assert_allclose(actual_output, expected_output, atol=1e-3)


@pytest.mark.parametrize("side", [256, 640])
@pytest.mark.parametrize("file", ["det_500m.onnx", "scrfd_2.5g_kps.onnx"])
def test_detector_on_ncnn_equals_onnxruntime(data_directory, file, side):
    spec = create_spec(data_directory / "models" / file, "scrfd")
    canvases = load_known_crops(data_directory, side)[:2]
    network = load_cpu_detector(spec, side)
    assert network.runtime == Runtime("ncnn", "float32")
    expected_outputs = load_onnxruntime_network(load_graph(spec), side).run(canvases)
    for actual, expected in zip(network.run(canvases), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("operator", "changes", "cause"),
    [("Relu", {"op_type": "Tanh"}, "the operator Tanh"), ("Resize", {"mode": b"linear"}, "differ from onnxruntime")],
)
def test_detector_that_ncnn_cannot_run_uses_openvino(real_models, tmp_path, caplog, operator, changes, cause):
    model = onnx.load(real_models["detector"])
    node = next(node for node in model.graph.node if node.op_type == operator)
    node.op_type = changes.get("op_type", operator)
    for attribute in node.attribute:
        if attribute.name in changes:
            attribute.s = changes[attribute.name]
    onnx.save(model, tmp_path / "detector.onnx")
    network = load_cpu_detector(create_spec(tmp_path / "detector.onnx", "scrfd"), 256)
    assert network.runtime == Runtime("openvino", "float32")
    assert cause in caplog.text


def test_run_json_records_every_runtime_that_computed_rows(dataset, monkeypatch, caplog):
    def read_runtime():
        model = faceworth.read_run(dataset.output_directory).comparators["tiny"]
        return model["backend"], model["precision"]

    expected = get_column(dataset.label(out=dataset.directory / "expected", precision="float32"), "utility_tiny")
    (dataset.photos / "005").rename(dataset.directory / "005")
    with monkeypatch.context() as patch:
        patch.setattr(cpu_loading, "load_openvino_network", reject_model)
        dataset.label(precision="int8")
    assert read_runtime() == ("onnxruntime", "float32")
    assert "tiny runs on onnxruntime" in caplog.text and "no conversion rule" in caplog.text

    (dataset.directory / "005").rename(dataset.photos / "005")
    assert get_column(dataset.label(precision="int8"), "utility_tiny") == pytest.approx(expected, abs=1e-4)
    assert read_runtime() == ("onnxruntime+openvino", "float32")  # It has no convolution to quantise.


def test_worker_without_bfloat16_reports_float32(dataset, monkeypatch):
    monkeypatch.setattr(openvino_network, "has_bfloat16", lambda: False)
    assert load_cpu_network(create_spec(dataset.network), "bfloat16").runtime == Runtime("openvino", "float32")


def test_network_is_compiled_once(dataset, monkeypatch):
    spec = create_spec(dataset.network)
    crops = np.random.default_rng(0).integers(0, 256, (11, 16, 16, 3), np.uint8)
    expected = load_cpu_network(spec, "float32").run(crops)
    monkeypatch.setattr(openvino_network, "_build_model", None)
    np.testing.assert_array_equal(load_cpu_network(spec, "float32").run(crops), expected)


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-50], lambda data: data[:500] + b"x" + data[501:], lambda _: b""]
)
def test_corrupt_cache_entry_is_recomputed(tmp_path, monkeypatch, corrupt):
    monkeypatch.setenv("FACEWORTH_CACHE", str(tmp_path))
    load_cached_arrays("x", [1], lambda: {"values": np.zeros(1000)})
    (path,) = tmp_path.glob("compiled/*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_cached_arrays("x", [1], lambda: {"values": np.ones(1)})["values"].tolist() == [1]
    assert load_cached_arrays("x", [1], None)["values"].tolist() == [1]


def test_new_cache_entry_deletes_only_the_unused_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("FACEWORTH_CACHE", str(tmp_path))
    for name in ("used", "unused"):
        load_cached_arrays(name, [], dict)
    for path in tmp_path.glob("compiled/*"):
        os.utime(path, (0, 0))
    load_cached_arrays("used", [], None)
    load_cached_arrays("new", [], dict)
    assert {path.name.partition("-")[0] for path in tmp_path.glob("compiled/*")} == {"used", "new"}


def test_unwritable_cache_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FACEWORTH_CACHE", str(tmp_path / "file/cache"))
    assert load_cached_arrays("x", [1], lambda: {"values": np.ones(1)})["values"].tolist() == [1]


def test_signal_is_handled_after_another_thread_frees_a_network(dataset):
    script = """
import gc, signal, sys, threading
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.models.onnxruntime_network import load_onnxruntime_network
from faceworth.schemas.job import ModelSpec
networks = [load_cpu_network(ModelSpec("x", "onnx", *sys.argv[1:]), "float32")]
thread = threading.Thread(target=lambda: (networks.clear(), gc.collect()))
thread.start()
thread.join()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    command = [sys.executable, "-c", script, dataset.network, create_spec(dataset.network).sha256]
    assert subprocess.check_output(command, text=True) == "handled\n"
