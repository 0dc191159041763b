import numpy as np
import pytest

from faceworth import FaceworthError, Options
from faceworth.inference import config, int8_check
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.inference.int8_samples import crop_calibration_faces, crop_check_faces
from faceworth.schemas.job import ModelSpec
from tests.inference.helpers import create_spec, load_known_crops

NOISE = np.random.default_rng(0).normal(size=(2, 5000)) / 2.576  # 99% within 1


@pytest.mark.parametrize(
    ("drifts", "expected"),
    [
        ([1.2 * NOISE[0], 1.2 * NOISE[1]], {"0", "1"}),
        ([1.8 * NOISE[0], 2.2 * NOISE[1]], {"0"}),
        ([0.1 * NOISE[0] - 0.25, 0.1 * NOISE[1]], {"1"}),
        ([1.9 * NOISE[0], 1.5 * NOISE[1]], {"1"}),  # Each passes, but their mean drifts by more than 1.
        ([np.array([np.nan]), NOISE[1]], {"1"}),
        ([1.5 * NOISE[0]], set()),
    ],
)
def test_selection_applies_the_drift_and_bias_limits(monkeypatch, drifts, expected):
    monkeypatch.setattr(int8_check, "measure_int8_drift", lambda spec: drifts[int(spec.name)])
    specs = [ModelSpec(str(index), "onnx", "file") for index in range(len(drifts))]
    assert int8_check.select_int8_comparators(specs) == expected


@pytest.mark.parametrize(
    ("precision", "image_count", "expected"),
    [("auto", 499, set()), ("auto", 500, {"a"}), ("float32", 10**6, set()), ("int8", 1, {"a", "b"})],
)
def test_auto_uses_the_check_only_for_a_large_input(monkeypatch, precision, image_count, expected):
    monkeypatch.setattr(int8_check, "select_int8_comparators", lambda _: frozenset("a"))
    monkeypatch.setattr(config.platform, "machine", lambda: "x86_64")
    specs = [ModelSpec("a", "onnx", "file"), ModelSpec("b", "facenet", "file"), ModelSpec("hog", "hog")]
    options = Options(["in"], "out", device="cpu", precision=precision)
    assert config.select_inference_config(options, specs, image_count).int8_comparators == expected


def test_int8_on_a_gpu_is_an_error(torch_cpu_as_gpu):
    with pytest.raises(FaceworthError, match="int8.*--device cpu"):
        config.select_inference_config(Options(["in"], "out", precision="int8"), [], 1)


def test_check_faces_are_deterministic_and_not_calibration_faces():
    spec = ModelSpec("x", "onnx")
    crops, subjects = crop_check_faces(spec, 32)
    calibration_crops = crop_calibration_faces(spec, 32)
    np.testing.assert_array_equal(crop_check_faces(spec, 32)[0], crops)
    distinct_crops = {crop.tobytes() for crop in (*crops, *calibration_crops)}
    assert len(distinct_crops) == len(crops) + len(calibration_crops)
    assert len(set(subjects)) == 5


def test_quantised_facenet_is_close_to_float32(data_directory, real_models):
    spec = create_spec(real_models["comparators"]["facenet"])
    crops = load_known_crops(data_directory, 160)
    quantized = load_cpu_network(spec, "int8")
    (actual,) = quantized.run(crops)
    (expected,) = load_cpu_network(spec, "float32").run(crops)
    assert quantized.runtime.precision == "int8"
    assert 1e-3 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05
    np.testing.assert_array_equal(quantized.run(crops[3:])[0], actual[3:])
