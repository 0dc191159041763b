"""The GPU's code path: on torch's CPU device, and on a GPU where there is one."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.synthetic import write_crops, write_network
from faceworth.imaging.pyramid import Pyramids
from faceworth.inference.backends.torch_resampling import resample_with_torch
from faceworth.inference.batches import create_requests, map_arrays, take_rows
from faceworth.inference.embedder import load_embedder
from faceworth.inference.engine import start_engine
from faceworth.inference.gpu import loading as gpu_loading
from faceworth.inference.search import CANVAS_SIDE, ImageTask
from faceworth.models.network import LinearLayer, Network
from faceworth.models.quality_models import resolve_quality_models
from faceworth.readers.images import read_images
from faceworth.schemas.job import NO_DETECTOR, InferenceConfig, ModelSet, ModelSpec, Runtime
from tests.inference.helpers import (
    TORCH_DEVICES,
    HostTensorDetector,
    create_spec,
    embed_with_onnxruntime,
    write_root_model,
    write_scaled_network,
)

FLOAT16 = InferenceConfig("cuda", "float16")
FLOAT32 = InferenceConfig("cuda", "float32")


# The largest error of one image. That of `embeddings` is Euclidean, over two comparators' unit vectors.
MAX_ERRORS = {
    "float32": {"faces": 0.01, "measures": 0.02, "embeddings": 0.01, "serfiq": 5e-5},
    "float16": {"faces": 0.5, "measures": 0.5, "embeddings": 0.1, "serfiq": 0.005},
}
# In float16, two anchors of equal confidence can swap. That moves a face by pixels, in few images.
MAX_SWAPPED_IMAGES = {"float32": 0, "float16": 2}
MAX_ERRORS_AFTER_SWAP = {"faces": 8, "embeddings": 0.4, "serfiq": 0.02}


def compute_image_errors(actual, expected, name):
    differences = getattr(actual, name) - getattr(expected, name)
    if name == "embeddings":
        return np.linalg.norm(differences, axis=1)
    return np.abs(differences).max(axis=1)


def assert_close_results(actual, expected, precision):
    """Check every image, and not a statistic of all of them."""
    np.testing.assert_array_equal(actual.face_counts, expected.face_counts)
    is_swapped = compute_image_errors(actual, expected, "faces") > MAX_ERRORS[precision]["faces"]
    assert is_swapped.sum() <= MAX_SWAPPED_IMAGES[precision]
    for name, limit in MAX_ERRORS[precision].items():
        assert compute_image_errors(actual, expected, name)[~is_swapped].max() <= limit, name
    for name, limit in MAX_ERRORS_AFTER_SWAP.items():
        assert compute_image_errors(actual, expected, name).max() <= limit, name


@pytest.fixture
def embed_on_device(monkeypatch):
    monkeypatch.setattr(gpu_loading, "BATCH_SIZE", 8)

    def embed(tasks, device, config, detector, comparators, quality_models=()):
        monkeypatch.setattr("faceworth.inference.engine.require_gpus", lambda: [device])
        with ExitStack() as resources:
            engine = start_engine(config, ModelSet(detector, comparators, quality_models), read_images, resources)
            return engine.embed_images(tasks, engine.model_names), {runtime for _, runtime in engine.list_runtimes()}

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
    face_rows = slice(len(paths))
    assert_close_results(take_rows(embedded.results, face_rows), take_rows(expected, face_rows), config.precision)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("factor", [1, 1e5], ids=["in range", "overflowing"])
def test_float16_equals_float32(embed_on_device, crop_tasks, tmp_path, device, factor):
    spec = write_scaled_network(tmp_path / "x.onnx", factor)
    expected = embed_with_onnxruntime(crop_tasks, NO_DETECTOR, [spec]).results
    embedded, (runtime,) = embed_on_device(crop_tasks, device, FLOAT16, NO_DETECTOR, [spec])
    assert runtime.precision == "float16"
    np.testing.assert_allclose(embedded.results.embeddings, expected.embeddings, atol=0.005)
    np.testing.assert_allclose(embedded.results.serfiq, expected.serfiq, atol=0.002)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_stage_that_synchronises_runs_without_capture(embed_on_device, crop_tasks, tmp_path, device, caplog):
    comparators = [create_spec(write_network(tmp_path / "x.onnx")), ModelSpec("hog", "hog")]
    expected = embed_with_onnxruntime(crop_tasks, NO_DETECTOR, comparators).results
    embedded, _ = embed_on_device(crop_tasks, device, FLOAT32, NO_DETECTOR, comparators)
    assert "falls back" not in caplog.text
    assert np.abs((embedded.results.embeddings * expected.embeddings).sum(axis=1) - 2).max() < 0.02


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_quality_model_alone_runs_in_float32(embed_on_device, crop_tasks, tmp_path, device):
    specs = resolve_quality_models({"root": write_root_model(tmp_path / "root.onnx")})
    expected = [np.sqrt(np.asarray(Image.open(task.uri)) / 255).mean() for task in crop_tasks]
    embedded, (runtime,) = embed_on_device(crop_tasks, device, FLOAT16, NO_DETECTOR, [], specs)
    assert runtime.precision == "float32"
    np.testing.assert_allclose(embedded.results.qualities[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("method", ["sampled", "expected"])
def test_capturable_stages_never_touch_host_memory(method):
    def load_network(spec, side):
        anchor_counts = [2 * (side // stride) ** 2 for stride in (8, 16, 32)]
        detector_sizes = [count * columns for columns in (1, 4, 10) for count in anchor_counts]
        sizes = {"detector": detector_sizes, "quality_x": [1]}.get(spec.name, [32])
        layer = LinearLayer(np.ones((32, 8), np.float32), np.ones(8, np.float32))
        runtime = Runtime("torch", "float16")
        return Network(lambda x: [x.new_zeros(len(x), n).float() for n in sizes], 112, runtime, layer)

    def upload(array):
        return torch.from_numpy(array).to("meta")

    comparators = [ModelSpec(kind, kind, "file", dropout=0.4) for kind in ("onnx", "facenet")]
    models = ModelSet(ModelSpec("detector", "scrfd"), comparators, [ModelSpec("quality_x", "quality", "file")])
    config = InferenceConfig("cuda", "float16", method)
    embedder = load_embedder(config, models, load_network, "meta", upload)
    requests = map_arrays(upload, create_requests(4))
    results = map_arrays(upload, embedder.create_results(4))
    pyramids = Pyramids(upload(np.zeros(99, np.uint8)), requests.levels, resample_with_torch)
    stages = list(embedder.list_stages(True, CANVAS_SIDE, embedder.model_names))
    with HostTensorDetector() as detector:
        for stage in stages:
            stage.run(pyramids, requests, results)
    assert [stage.is_capturable for stage in stages] == [True] * 6
    assert len(detector.operators) > 100
