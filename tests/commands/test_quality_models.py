"""Quality models that `train` did not write, in `score` and `evaluate`."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import faceworth
from faceworth import FaceworthError
from faceworth.models.quality_models import resolve_quality_models
from faceworth.readers.crops import read_crops
from tests.helpers import SyntheticDataset

SIGNED_BGR = "bgr,mean=127.5,std=127.5"


def write_model(path, output_names=("features", "qs"), side=112):
    """Write a model whose `qs` is the mean square of its input's first channel, and whose `norm` is another number."""
    nodes = [
        helper.make_node("Mul", ["image", "image"], ["squares"]),
        helper.make_node("GlobalAveragePool", ["squares"], ["means"]),
        helper.make_node("Flatten", ["means"], ["features"]),
        helper.make_node("MatMul", ["features", "first"], ["qs"]),
        helper.make_node("Sqrt", ["qs"], ["norm"]),
        helper.make_node("Neg", ["qs"], ["age"]),
    ]
    graph = helper.make_graph(
        nodes,
        "other",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [numpy_helper.from_array(np.float32([[1], [0], [0]]), "first")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)
    return path


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("quality-models"))
    dataset.label()
    dataset.crops = np.stack(list(read_crops(faceworth.read_labels(dataset.output_directory))))
    return dataset


def compute_mean_squares(values):
    return (values**2).mean(axis=(1, 2))


def test_score_applies_a_stated_convention_and_names_an_assumed_one(labelled, tmp_path):
    model = write_model(tmp_path / "other.onnx", ("norm", "features", "qs"))
    options = {"detector": "none", "models": {"stated": model, "assumed": model}}
    run = faceworth.score(labelled.photos, tmp_path / "out", preprocess={"stated": SIGNED_BGR}, **options)
    qualities = faceworth.read_labels(tmp_path / "out")
    expected = compute_mean_squares(labelled.crops[..., 2] / 127.5 - 1)
    assert qualities["quality_stated"].to_numpy() == pytest.approx(expected, rel=0.01)
    expected = compute_mean_squares(labelled.crops[..., 0] / 255)
    assert qualities["quality_assumed"].to_numpy() == pytest.approx(expected, rel=0.01)
    assumed_notes = [note for note in run.notes if "assumed to be RGB in [0, 1]" in note]
    assert [note.partition(":")[0] for note in assumed_notes] == ["quality_assumed"]


@pytest.mark.parametrize("side", [112, 96])
def test_evaluate_applies_a_stated_convention_and_names_an_assumed_one(labelled, tmp_path, side):
    model = write_model(tmp_path / "other.onnx", side=side)
    models = {"stated": model, "assumed": model}
    result = faceworth.evaluate(
        labelled.output_directory, models=models, preprocess={"stated": SIGNED_BGR}, device="cpu"
    )
    crops = labelled.crops[result.images["_row"].to_numpy()]
    assert result.image_qualities["stated"] == pytest.approx(compute_mean_squares(crops[..., 2] / 127.5 - 1), rel=0.05)
    assert result.image_qualities["assumed"] == pytest.approx(compute_mean_squares(crops[..., 0] / 255), rel=0.05)
    assert [note.partition(":")[0] for note in result.notes if "RGB in [0, 1]" in note] == ["assumed"]


def test_model_with_several_possible_qualities_is_an_error(tmp_path):
    with pytest.raises(FaceworthError, match="several outputs.*norm, age"):
        resolve_quality_models({"other": write_model(tmp_path / "other.onnx", ("features", "norm", "age"))})
