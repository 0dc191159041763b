import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from faceworth.inference.backends.openvino_runtime import core
from faceworth.inference.backends.torch_conversion import convert_to_torch
from faceworth.models.batch_loop import add_batch_loop
from faceworth.models.files import hash_file
from faceworth.models.onnx_graph import parse_model
from faceworth.schemas.job import ModelSpec
from faceworth.training.quality_graph import append_head, build_feature_model
from faceworth.training.ridge import LinearModel

KERNELS = np.random.default_rng(0).uniform(-0.3, 1, (7, 3, 3)).astype(np.float32)
FEATURE_COUNT = 1 + 5 * 2 * 3


def write_backbone(path, opset=13, batch_size=None):
    """Write seven 1 x 1 convolutions with activations. With a `batch_size`, the graph takes no other."""
    constants = {}
    nodes = []
    name = "image"
    for index, kernel in enumerate(KERNELS):
        constants[f"kernel{index}"] = kernel[:, :, None, None]
        nodes.append(helper.make_node("Conv", [name, f"kernel{index}"], [f"linear{index}"], kernel_shape=[1, 1]))
        name = f"activation{index}"
        nodes.append(helper.make_node("Relu", [f"linear{index}"], [name]))
    nodes.append(helper.make_node("GlobalAveragePool", [name], ["pooled"]))
    constants["flat_shape"] = np.array([3 * batch_size if batch_size else -1], np.int64)
    constants["shape"] = np.array([-1, 3], np.int64)
    nodes.append(helper.make_node("Reshape", ["pooled", "flat_shape"], ["flat"]))
    nodes.append(helper.make_node("Reshape", ["flat", "shape"], ["embedding"]))
    graph = helper.make_graph(
        nodes,
        "backbone",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch_size, 3, 112, 112])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [batch_size, 3])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return ModelSpec("backbone", "onnx", *hash_file(path))


def compute_expected_features(crops):
    values = 2 * crops.astype(np.float64) - 1
    statistics = []
    for kernel in KERNELS:
        values = np.maximum(np.einsum("oc,nchw->nohw", kernel, values), 0)
        statistics = [values.mean((2, 3)), np.sqrt((values**2).mean((2, 3))), *statistics]
    log_squared_norms = np.log((statistics[0] ** 2).sum(axis=1))
    return np.column_stack([log_squared_norms, *statistics[:10]])


def create_crops(count):
    random = np.random.default_rng(count)
    brightness = random.uniform(0.7, 1, (count, 1, 1, 1))
    return (brightness * random.random((count, 3, 112, 112))).astype(np.float32)


def build_model(backbone, coefficients, intercept=50):
    model = build_feature_model(backbone)
    append_head(model, LinearModel(np.zeros(FEATURE_COUNT), coefficients, intercept))
    return add_batch_loop(model)


def run_on_onnxruntime(model, crops):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"crops": crops})[0]


def run_on_openvino(model, crops):
    network = core.read_model(model.SerializeToString())
    network.reshape(list(crops.shape))
    return core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(crops)[0]


def run_on_torch(model, crops):
    inputs = torch.from_numpy(crops)
    (scores,) = convert_to_torch(model, inputs)(inputs)
    return scores.numpy()


def test_features_are_the_norm_and_the_statistics_of_the_last_five_activations(tmp_path):
    model = build_feature_model(write_backbone(tmp_path / "backbone.onnx"))
    crops = create_crops(3)
    assert run_on_onnxruntime(model, crops) == pytest.approx(compute_expected_features(crops), rel=1e-3)


@pytest.mark.parametrize("run_model", [run_on_onnxruntime, run_on_openvino, run_on_torch])
@pytest.mark.parametrize("opset", [9, 18])
def test_only_the_crops_outside_the_unit_range_score_nan(tmp_path, run_model, opset):
    coefficients = np.linspace(-1, 1, FEATURE_COUNT)
    model = build_model(write_backbone(tmp_path / "backbone.onnx", opset), coefficients)
    crops = create_crops(9)
    crops[1, 0, :2, 0] = (0, np.float32(255) * np.float32(1 / 255))
    crops[2, 0, :2, 0] = (-1e-5, 1 + 1e-5)
    crops[3] *= 255
    crops[4] = 2 * crops[4] - 1
    crops[5:, 2, 111, 111] = (1.01, -0.01, np.nan, np.inf)
    scores = run_model(model, crops)
    assert scores[:3] == pytest.approx(50 + compute_expected_features(crops[:3]) @ coefficients, abs=0.01)
    assert np.isnan(scores[3:]).all()


def test_predictions_beyond_the_limits_keep_their_order_within_0_to_100(tmp_path):
    backbone = write_backbone(tmp_path / "backbone.onnx")
    scores = []
    for prediction in (-1000, -10, -5, 0, 30, 100, 105, 1000):
        model = build_model(backbone, np.zeros(FEATURE_COUNT), prediction)
        scores.extend(run_on_onnxruntime(model, create_crops(1)))
    assert (np.diff(scores) > 0).all()
    assert scores[0] >= 0
    assert scores[-1] <= 100
    assert scores[4] == pytest.approx(30, abs=0.001)


@pytest.mark.parametrize(("batch_size", "opset"), [(1, 13), (4, 9), (4, 18)])
def test_model_on_a_backbone_with_a_fixed_batch_size_takes_any_number_of_crops(tmp_path, batch_size, opset):
    coefficients = np.linspace(-1, 1, FEATURE_COUNT)
    model = build_model(write_backbone(tmp_path / "backbone.onnx", opset, batch_size), coefficients)
    onnx.checker.check_model(model, full_check=True)
    for run_model, crop_count in ((run_on_onnxruntime, 1), (run_on_onnxruntime, 9), (run_on_openvino, 1)):
        crops = create_crops(crop_count)
        expected = 50 + compute_expected_features(crops) @ coefficients
        assert run_model(model, crops) == pytest.approx(expected, abs=0.01)

    onnx.save(model, tmp_path / "model.onnx")
    loaded_model = parse_model(str(tmp_path / "model.onnx"), "model.onnx")
    crops = create_crops(batch_size)
    assert run_on_torch(loaded_model, crops) == pytest.approx(run_on_onnxruntime(model, crops), abs=0.01)
