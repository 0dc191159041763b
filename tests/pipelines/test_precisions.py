"""The default precisions keep the labels of float32. `pytest -s` prints the figures that docs/method.md quotes."""

import csv

import numpy as np
import pytest
from scipy.stats import spearmanr

import faceworth


def measure_drift(output_directory, float32_directory):
    """Return the 99th percentile of the absolute difference and the mean difference, by column."""
    actual, expected = (faceworth.read_labels(directory) for directory in (output_directory, float32_directory))
    assert actual["status"] == expected["status"]
    drifts = {}
    for name in ("utility_score_mean", "utility_score_arcface", "utility_score_facenet"):
        differences = actual[name].drop_null().to_numpy() - expected[name].drop_null().to_numpy()
        drifts[name] = np.quantile(np.abs(differences), 0.99).item(), differences.mean().item()
    print(output_directory.name, faceworth.read_run(output_directory).precision, drifts)
    return drifts


def test_default_precision_is_within_one_point_of_float32(named_run, data_directory, real_models, tmp_path):
    name, output_directory = named_run
    run = faceworth.read_run(output_directory)
    if run.device == "cpu":  # This FaceNet passes the int8 check, and this MobileFaceNet does not.
        assert [model["precision"] == "int8" for model in run.comparators.values()] == [False, True]
    options = {option: run.options[option] for option in ("subject", "references")}
    faceworth.label(
        data_directory / "data" / name, tmp_path, precision="float32", report=False, **options, **real_models
    )
    drifts = measure_drift(output_directory, tmp_path)
    assert 0 < drifts["utility_score_mean"][0] <= 1
    assert all(drift <= 2 and abs(bias) < 0.2 for drift, bias in drifts.values())


@pytest.mark.cuda
def test_gpu_labels_agree_with_float32_and_the_stock_libraries(data_directory, real_models, tmp_path):
    for precision in ("auto", "float32"):
        options = {"device": "cuda", "precision": precision, "references": "*_0001.jpg", "report": False}
        run = faceworth.label(data_directory / "data/lfw", tmp_path / precision, **options, **real_models)
        runtimes = {(model["backend"], model["precision"]) for model in (run.detector, *run.comparators.values())}
        assert runtimes == {("torch-triton", precision.replace("auto", "float16"))}
    drift, bias = measure_drift(tmp_path / "auto", tmp_path / "float32")["utility_score_mean"]
    assert drift <= 1 and abs(bias) < 0.1

    labels = {row["sample_id"]: row for row in faceworth.read_labels(tmp_path / "auto").to_pylist()}
    expected = [
        row for row in csv.DictReader((data_directory / "expected/lfw.csv").open()) if row["sample_id"] in labels
    ]
    for column in ("utility_arcface", "utility_facenet"):
        pairs = np.array([(labels[row["sample_id"]][column], float(row[column])) for row in expected])
        rho = spearmanr(*pairs.T).statistic
        print(column, "rho", rho)
        assert rho > 0.99
