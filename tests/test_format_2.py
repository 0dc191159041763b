"""Outputs of format 2, with their synthetic inputs, must keep opening. Never regenerate the fixture."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth.cli import main
from faceworth.imaging.degradations import DEGRADATIONS
from faceworth.storage.run_reader import RunReader
from tests.helpers import read_rows_by_id


@pytest.fixture
def directory(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def get_model_options(directory):
    return {"detector": "none", "comparators": {"toy": directory / "toy.onnx"}, "device": "cpu", "precision": "float32"}


def label_photos(directory, name):
    options = {"references": "*/0.png", "augment": 2, "report": False, **get_model_options(directory)}
    faceworth.label(directory / "photos", directory / name, **options)
    return faceworth.read_labels(directory / name)


def test_every_command_reads_the_runs(directory):
    labelled = directory / "labelled"
    scored = directory / "scored"
    assert faceworth.read_labels(labelled) == pq.read_table(labelled / "labels")
    assert faceworth.read_labels(scored) == pq.read_table(scored / "qualities")
    assert "mine" in faceworth.evaluate(labelled, {"mine": scored}).qualities
    assert faceworth.export(labelled, "csv", directory / "labels.csv") == 24 + 2 * 18
    assert main(["report", str(labelled)]) == 0


def test_rerun_reuses_the_stored_embeddings(directory, monkeypatch):
    expected = faceworth.read_labels(directory / "labelled")
    monkeypatch.setattr("faceworth.models.comparators.NeuralComparator.embed_crops", None)  # Any inference raises.
    assert label_photos(directory, "labelled")["label"] == expected["label"]


def test_recipes_give_the_stored_variants(directory):
    labels = label_photos(directory, "new")
    assert set(labels["degradation"].drop_null().to_pylist()) == set(DEGRADATIONS)
    expected, actual = (
        RunReader.open(directory / name, "a test").read_embeddings("toy", np.arange(len(labels)))
        for name in ("labelled", "new")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_quality_model_gives_the_stored_qualities(directory):
    options = {"models": {"mine": directory / "quality.onnx"}, **get_model_options(directory)}
    faceworth.score(directory / "photos", directory / "new", **options)
    expected, actual = (faceworth.read_labels(directory / name)["quality_mine"] for name in ("scored", "new"))
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_run_serves_as_a_calibration_and_knows_its_people(directory, monkeypatch):
    monkeypatch.setattr("faceworth.scoring.matching._FALSE_DUPLICATE_PROBABILITY", 0.1)  # The toy comparator is weak.
    earlier = read_rows_by_id(directory / "labelled")
    subject = min(row["subject"] for row in earlier.values())
    (directory / "photos" / subject).rename(directory / "photos/renamed")
    options = {"references": "*/0.png", "report": False, **get_model_options(directory)}
    faceworth.label(directory / "photos", directory / "new", calibration=directory / "labelled", **options)
    for sample_id, row in read_rows_by_id(directory / "new").items():
        expected = earlier[sample_id.replace("renamed", subject)]
        assert row["split"] == expected["split"]
        if row["subject"] == "renamed":
            assert (row["flags"], row["resembles_subject"]) == (["duplicate_subject"], subject)
        else:
            assert row["label"] == expected["label"]
