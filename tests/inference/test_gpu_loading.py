"""The GPU's code path: on torch's CPU device, and on a GPU where there is one."""

from contextlib import ExitStack

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.synthetic import SIDE, write_crops, write_network
from faceworth import FaceworthError
from faceworth.imaging.pyramid import Pyramids
from faceworth.inference import gpu_loading
from faceworth.inference.backends import torch_network
from faceworth.inference.backends.network import LinearLayer, Network
from faceworth.inference.backends.torch_resampling import resample_with_torch
from faceworth.inference.batches import create_requests, map_arrays
from faceworth.inference.embedder import load_embedder
from faceworth.inference.engine import start_engine
from faceworth.inference.gpu_loading import GpuLoader
from faceworth.inference.search import CANVAS_SIDE, ImageTask
from faceworth.readers.images import read_images
from faceworth.schemas.job import NO_DETECTOR, InferenceConfig, ModelSpec, Runtime
from tests.inference.helpers import (
    TORCH_DEVICES,
    create_spec,
    embed_with_onnxruntime,
    write_scaled_network,
)

FLOAT16, FLOAT32 = InferenceConfig("cuda", "float16"), InferenceConfig("cuda", "float32")


@pytest.fixture
def embed_on_device(monkeypatch):
    monkeypatch.setattr(gpu_loading, "BATCH_SIZE", 8)

    def embed(tasks, device, config, detector, comparators):
        monkeypatch.setattr("faceworth.inference.engine.require_gpus", lambda: [device])
        with ExitStack() as resources:
            engine = start_engine(config, detector, comparators, read_images, resources)
            return engine.embed_images(tasks, engine.dimensions), set(engine.runtimes.values())

    return embed


@pytest.fixture
def crop_tasks(tmp_path):
    return [ImageTask(str(path)) for path in sorted(write_crops(tmp_path / "crops", 4, 5).rglob("*.png"))]


@pytest.mark.parametrize(
    ("device", "config", "expected_backend"),
    [
        ("cpu", FLOAT32, "torch"),
        pytest.param("cuda:0", FLOAT32, "torch-triton", marks=pytest.mark.cuda),
        pytest.param("cuda:0", FLOAT16, "torch-triton", marks=pytest.mark.cuda),
    ],
)
def test_real_faces_equal_onnxruntime(
    data_directory, real_models, embed_on_device, tmp_path, device, config, expected_backend
):
    paths = sorted((data_directory / "data/lfw").rglob("*.jpg"))[:300:30]
    for side in (900, 1700):  # A refinement, and a search on the larger canvases
        canvas = Image.new("RGB", (side, side), "grey")
        canvas.paste(Image.open(paths[0]), (side // 2, side // 3))
        paths.append(tmp_path / f"{side}.jpg")
        canvas.save(paths[-1])
    Image.new("RGB", (800, 800)).save(tmp_path / "blank.png")
    tasks = [ImageTask(str(path)) for path in [*paths, tmp_path / "blank.png"]]
    detector = create_spec(real_models["detector"], "scrfd", name="detector")
    comparators = [create_spec(path, name=name) for name, path in real_models["comparators"].items()]

    expected = embed_with_onnxruntime(tasks, detector, comparators).results
    embedded, runtimes = embed_on_device(tasks, device, config, detector, comparators)

    assert runtimes == {Runtime(expected_backend, config.precision)}
    assert embedded.results.is_complete.tolist() == expected.is_complete.tolist() == [True] * len(paths) + [False]
    tolerances = {"faces": 0.02, "face_counts": 0, "measures": 0.02, "embeddings": 0.002, "serfiq": 5e-4}
    for name, tolerance in tolerances.items():
        actual_values, expected_values = (getattr(results, name)[:-1] for results in (embedded.results, expected))
        errors = np.abs(actual_values - expected_values).reshape(len(paths), -1).max(axis=1)
        # In float16, two anchors of equal confidence can swap in a few images.
        assert np.median(errors) <= 25 * tolerance if config is FLOAT16 else errors.max() <= tolerance, name


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("factor", [1, 1e5], ids=["in range", "overflowing"])
def test_float16_equals_float32(embed_on_device, crop_tasks, tmp_path, device, factor):
    spec = write_scaled_network(tmp_path / "x.onnx", factor)
    expected = embed_with_onnxruntime(crop_tasks, NO_DETECTOR, [spec]).results
    embedded, (runtime,) = embed_on_device(crop_tasks, device, FLOAT16, NO_DETECTOR, [spec])
    assert runtime.precision == "float16"
    np.testing.assert_allclose(embedded.results.embeddings, expected.embeddings, atol=0.005)
    np.testing.assert_allclose(embedded.results.serfiq, expected.serfiq, atol=0.002)


def test_mode_that_differs_from_the_reference_is_not_used(tmp_path, monkeypatch, caplog):
    build_module, wrong_types = torch_network.build_module, {torch.float16}

    def build_wrong_module(model, example, epilogue):
        module = build_module(model, example, epilogue)
        if example.dtype in wrong_types:
            next(module.parameters())[0] *= 1.5
        return module

    monkeypatch.setattr(torch_network, "build_module", build_wrong_module)
    loader = GpuLoader(FLOAT16, NO_DETECTOR, [create_spec(write_network(tmp_path / "x.onnx"))])
    assert loader.load_checked_device("cpu").embedder.runtimes == {"x": Runtime("torch", "float32")}
    assert "embeddings differ" in caplog.text
    wrong_types.add(torch.float32)
    with pytest.raises(FaceworthError, match="embeddings differ.*--device cpu"):
        loader.load_checked_device("cpu")


def test_out_of_memory_halves_the_batch(tmp_path, monkeypatch):
    convolve, max_rows = torch.conv2d, 6

    def convolve_within_limit(images, *operands):
        if len(images) > max_rows:
            raise torch.OutOfMemoryError
        return convolve(images, *operands)

    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve_within_limit)
    loader = GpuLoader(FLOAT16, NO_DETECTOR, [create_spec(write_network(tmp_path / "x.onnx"))])
    assert loader.load_checked_device("cpu").max_rows == 4
    max_rows = 0
    with pytest.raises(FaceworthError, match="too little free memory"):
        loader.load_checked_device("cpu")


def write_network_with_node(path, node):
    model = onnx.load(write_network(path))
    model.graph.node[0].output[0] = "convolved"
    model.graph.node.insert(1, node)
    for name, value in {"start": 0, "end": SIDE, "axis": 2}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
    onnx.save(model, path)
    return create_spec(path)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_stages_that_synchronise_run_without_capture(embed_on_device, crop_tasks, tmp_path, device, caplog):
    node = onnx.helper.make_node("Slice", ["convolved", "start", "end", "axis"], ["features"])
    comparators = [write_network_with_node(tmp_path / "x.onnx", node), ModelSpec("hog", "hog")]
    expected = embed_with_onnxruntime(crop_tasks, NO_DETECTOR, comparators).results
    embedded, _ = embed_on_device(crop_tasks, device, FLOAT32, NO_DETECTOR, comparators)
    assert "falls back" not in caplog.text
    assert np.abs((embedded.results.embeddings * expected.embeddings).sum(axis=1) - 2).max() < 0.02


def test_unsupported_operator_is_named(tmp_path):
    spec = write_network_with_node(tmp_path / "x.onnx", onnx.helper.make_node("Hardmax", ["convolved"], ["features"]))
    with pytest.raises(FaceworthError, match="Hardmax.*--device cpu"):
        GpuLoader(FLOAT32, NO_DETECTOR, [spec]).load_checked_device("cpu")


@pytest.mark.parametrize("method", ["sampled", "expected"])
def test_capturable_stages_never_touch_host_memory(method):
    """A meta tensor has no values, so reading one raises. Any tensor on another device would be an upload."""

    class HostTensorDetector(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            tensors = [value for value in torch.utils._pytree.tree_leaves((args, result)) if torch.is_tensor(value)]
            assert all(tensor.is_meta for tensor in tensors) and "lift_fresh" not in str(operator), operator
            operators.append(operator)
            return result

    def load_network(spec, side):
        anchor_counts = [2 * (side // stride) ** 2 for stride in (8, 16, 32)]
        sizes = [count * columns for columns in (1, 4, 10) for count in anchor_counts] if side else [32]
        layer = LinearLayer(np.ones((32, 8), np.float32), np.ones(8, np.float32))
        runtime = Runtime("torch", "float16")
        return Network(lambda x: [x.new_zeros(len(x), n).float() for n in sizes], 112, runtime, layer, True)

    def upload(array):
        return torch.from_numpy(array).to("meta")

    comparators, operators = [ModelSpec(kind, kind, "file", dropout=0.4) for kind in ("onnx", "facenet")], []
    config = InferenceConfig("cuda", "float16", method)
    embedder = load_embedder(config, ModelSpec("detector", "scrfd"), comparators, load_network, "meta", upload)
    requests, results = map_arrays(upload, create_requests(4)), map_arrays(upload, embedder.create_results(4))
    pyramids = Pyramids(upload(np.zeros(99, np.uint8)), requests.levels, resample_with_torch)
    stages = list(embedder.list_stages(True, CANVAS_SIDE, embedder.dimensions))
    with HostTensorDetector():
        for stage in stages:
            stage.run(pyramids, requests, results)
    assert [stage.is_capturable for stage in stages] == [True] * 5
    assert len(operators) > 100


def test_detector_that_differs_from_the_reference_is_not_used(real_models, monkeypatch):
    build_module = torch_network.build_module

    def build_shifted_module(model, example, epilogue):
        module = build_module(model, example, epilogue)
        forward = module.forward
        module.forward = lambda pixels: forward(pixels.roll(3, dims=3))
        return module

    monkeypatch.setattr(gpu_loading, "BATCH_SIZE", 5)
    monkeypatch.setattr(torch_network, "build_module", build_shifted_module)
    loader = GpuLoader(FLOAT32, create_spec(real_models["detector"], "scrfd"), [ModelSpec("hog", "hog")])
    with pytest.raises(FaceworthError, match="faces differ"):
        loader.load_checked_device("cpu")
