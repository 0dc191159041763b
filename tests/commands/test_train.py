"""The fit, the metadata and the Beam graph of `train`, on a run of two data sets and several files of labels."""

import csv
import hashlib
import json
import math
import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
from onnx import helper, numpy_helper
from scipy.special import softplus
from sklearn.linear_model import Ridge

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.models import weights
from faceworth.readers.crops import read_crops
from faceworth.storage import partitions
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, has_signature
from faceworth.training.backbone import resolve_backbone
from faceworth.training.quality_graph import build_feature_model
from tests.helpers import SyntheticDataset, read_files, write_parquet


def run_model(model, rows):
    crops = np.stack(list(read_crops(rows))).transpose(0, 3, 1, 2) / np.float32(255)
    return onnxruntime.InferenceSession(model).run(None, {"crops": crops})[0]


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def read_test_probes(output_directory):
    labels = pa.concat_tables(RunReader.open(output_directory, "a test").iter_tables())
    rows = [row for row in labels.to_pylist() if row["split"] == "test" and row["role"] == "probe"]
    return labels.take([row["_row"] for row in rows if not row["source_sample_id"] and not row["flags"]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with a model. Its manifest's column `grade` is 30 points higher in the second data set."""
    dataset = SyntheticDataset(tmp_path_factory.mktemp("train"), subject_count=24, images_per_subject=14)
    manifests = {"first": [], "second": []}
    for path in sorted(dataset.photos.glob("*/*.png")):
        name = "first" if path.parent.name < "012" else "second"
        grade = 60 - 10 * (int(path.stem) % 5) + {"first": 0, "second": 30}[name]
        role = "reference" if path.stem == "0" else "probe"
        manifests[name].append(
            {"uri": str(path), "subject": f"Person {path.parent.name}", "role": role, "grade": grade}
        )
    inputs = [write_parquet(rows, dataset.directory / f"{name}.parquet") for name, rows in manifests.items()]
    del dataset.options["references"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitions, "PARTITION_ROWS", (60, 120))
        dataset.label(inputs, augment=1)
    dataset.model = dataset.directory / "quality.onnx"
    dataset.result = faceworth.train(dataset.output_directory, dataset.model, target="grade")
    return dataset


def test_model_equals_a_ridge_regression_that_is_centred_for_each_data_set(trained):
    labels = faceworth.read_labels(trained.output_directory)
    flags = labels["flags"].to_pylist()
    is_clean = np.array([not {"wrong_subject", "wrong_reference", "duplicate_image"} & set(names) for names in flags])
    rows = labels.filter(is_clean & (labels["split"].to_numpy() != "test"))
    backbone = resolve_backbone(None, [faceworth.read_run(trained.output_directory)])
    features = run_model(build_feature_model(backbone).SerializeToString(), rows).astype(np.float64)
    row_weights = np.where(rows["source_sample_id"].is_valid(), 0.1, 1)
    targets = rows["grade"].to_numpy()
    centred = np.column_stack([features, targets])
    for name in ("first", "second"):
        is_member = rows["dataset"].to_numpy() == name
        centred[is_member] -= np.average(centred[is_member], axis=0, weights=row_weights[is_member])
    variances = np.average(centred[:, :-1] ** 2, axis=0, weights=row_weights)
    scales = np.sqrt(variances + 1e-6 * variances.mean())
    ridge = Ridge(10_000).fit(centred[:, :-1] / scales, centred[:, -1], row_weights)
    slope, _ = np.polyfit(ridge.predict(centred[:, :-1] / scales), centred[:, -1], 1, w=np.sqrt(row_weights))
    predictions = slope * ridge.predict(features / scales)
    predictions += np.average(targets - predictions, weights=row_weights)
    expected = 100 - 3 * softplus(100 / 3 - softplus(predictions / 3))
    assert trained.result.train_count == len(rows)
    assert run_model(trained.model, rows) == pytest.approx(expected, abs=0.01)


def test_stored_thresholds_describe_the_gate_on_the_test_split(trained):
    thresholds = json.loads(read_metadata(trained.model)["thresholds"])
    assert thresholds == trained.result.thresholds
    assert len(thresholds) >= 3
    probes = read_test_probes(trained.output_directory)
    scores = run_model(trained.model, probes)
    embeddings = RunReader.open(trained.output_directory, "a test").read_embeddings("tiny", probes["_row"].to_numpy())
    subjects = probes["subject"].to_pylist()
    pairs = np.array([(a, b) for a, b in combinations(range(len(probes)), 2) if subjects[a] == subjects[b]])
    similarities = (embeddings[pairs[:, 0]] * embeddings[pairs[:, 1]]).sum(axis=1)
    is_error = similarities < np.quantile(similarities, 0.05)
    for entry in thresholds:
        is_accepted = scores >= entry["min_quality"]
        assert (entry["quality"], entry["comparator"], entry["run"]) == ("model", "tiny", 0)
        assert entry["discard"] == pytest.approx(1 - is_accepted.mean())
        assert entry["fnmr"] == pytest.approx(is_error[is_accepted[pairs].all(axis=1)].mean())
    expected_note = f"Run 0: Measured on {len(probes)} images of test subjects, with {len(pairs)} mated pairs. With so"
    assert expected_note in read_metadata(trained.model)["thresholds_note"]


def test_beam_graph_gives_the_local_result_and_prints_the_thresholds(trained, tmp_path, capsys):
    run = trained.output_directory
    assert faceworth.read_run(run).counts["parts"] >= 4
    files = read_files(run)
    model = tmp_path / "beam.onnx"
    assert main(["train", str(run), f"--out={model}", "--target=grade", "--", "--direct_num_workers=2"]) == 0
    probes = read_test_probes(run)
    assert run_model(model, probes) == pytest.approx(run_model(trained.model, probes), abs=1e-4)
    assert read_metadata(model) == read_metadata(trained.model)
    text = capsys.readouterr().out
    assert (
        f"error is {trained.result.test_error:.1f} points, and a constant's {trained.result.constant_error:.1f}" in text
    )
    for entry in trained.result.thresholds:
        assert f"{entry['discard']:.1%}" in text
        assert f"{entry['fnmr']:.2%}" in text
    assert read_files(run) == files


def test_changed_image_is_named_by_a_beam_worker_and_the_earlier_model_stays(trained, tmp_path):
    model = shutil.copy(trained.model, tmp_path)
    image = trained.photos / "000/3.png"
    original_bytes = image.read_bytes()
    shutil.copy(trained.photos / "001/3.png", image)
    try:
        with pytest.raises(FaceworthError, match="000/3.png has changed"):
            faceworth.train(trained.output_directory, model, beam_options=["--direct_num_workers=1"])
    finally:
        image.write_bytes(original_bytes)
    assert (tmp_path / "quality.onnx").read_bytes() == trained.model.read_bytes()


def test_metadata_names_the_backbone_and_its_terms_but_no_path_or_subject(trained, tmp_path, monkeypatch):
    network = onnx.load(trained.network)
    network.graph.node[0].doc_string = f"File {tmp_path}/export.py, line 1"
    helper.set_model_props(network, {"source": str(tmp_path)})
    backbone = tmp_path / "annotated.onnx"
    onnx.save(network, backbone)
    sha256 = hashlib.sha256(backbone.read_bytes()).hexdigest()
    monkeypatch.setitem(weights.DEFAULTS, "arcface", replace(weights.DEFAULTS["arcface"], sha256=sha256))
    faceworth.train(trained.output_directory, tmp_path / "model.onnx", backbone=backbone)

    metadata = read_metadata(tmp_path / "model.onnx")
    assert json.loads(metadata["backbone"]) == {"name": "annotated.onnx", "sha256": sha256}
    assert "annotated.onnx, whose terms apply to it: non-commercial research only" in metadata["terms"]
    assert "tiny.onnx, whose terms apply to it: faceworth does not know" in read_metadata(trained.model)["terms"]
    convention = json.loads(metadata["input"])
    assert (convention["name"], convention["channels"], convention["range"]) == ("crops", "RGB", [0, 1])
    assert convention["landmarks"][0] == [38.2946, 51.6963]
    data = (tmp_path / "model.onnx").read_bytes()
    for private_text in (str(tmp_path.parent), "Person", "second"):
        assert private_text.encode() not in data


def test_backbone_with_a_fixed_batch_size_gives_the_same_model(trained, tmp_path):
    network = onnx.load(trained.network)
    for value in (*network.graph.input, *network.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 3
    network.graph.initializer.append(numpy_helper.from_array(np.array([3 * 1024]), "flat_shape"))
    network.graph.initializer.append(numpy_helper.from_array(np.array([3, 1024]), "shape"))
    network.graph.node[1].CopyFrom(helper.make_node("Reshape", ["flat", "shape"], ["hidden"]))
    network.graph.node.insert(1, helper.make_node("Reshape", ["features", "flat_shape"], ["flat"]))
    onnx.save(network, tmp_path / "fixed.onnx")
    model = tmp_path / "model.onnx"
    faceworth.train(trained.output_directory, model, target="grade", backbone=tmp_path / "fixed.onnx")
    assert has_signature(str(model), OutputKind.QUALITY_MODEL)

    probes = read_test_probes(trained.output_directory)
    expected = run_model(trained.model, probes)
    assert run_model(model, probes[:7]) == pytest.approx(expected[:7], abs=0.01)
    evaluation = faceworth.evaluate(trained.output_directory, models={"fixed": model})
    assert np.sort(evaluation.image_qualities["fixed"]) == pytest.approx(np.sort(expected), abs=0.01)


def test_run_without_test_subjects_gives_a_model_without_thresholds(trained, tmp_path):
    labels = faceworth.read_labels(trained.output_directory, "train").to_pylist()
    rows = [row for row in labels if row["dataset"] == "first" and not row["source_sample_id"]]
    with open(tmp_path / "first.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["uri", "subject", "role"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    trained.label(tmp_path / "first.csv", tmp_path / "out")
    result = faceworth.train(tmp_path / "out", tmp_path / "model.onnx")
    assert (result.test_count, result.evaluations, result.thresholds) == (0, {}, [])
    assert math.isnan(result.test_error)
    metadata = read_metadata(tmp_path / "model.onnx")
    assert metadata["thresholds"] == "[]"
    assert metadata["thresholds_note"].startswith("No thresholds")

    both_runs = faceworth.train([tmp_path / "out", trained.output_directory], tmp_path / "model.onnx")
    assert {entry["run"] for entry in both_runs.thresholds} == {1}
