"""Outputs of commit 93b725e, with their synthetic inputs, must keep opening. Never regenerate the fixture."""

import hashlib
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth.cli import main
from faceworth.storage.run_reader import RunReader


@pytest.fixture
def fixture_directory(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def label_photos(directory, output_directory, **options):
    models = {"detector": "none", "comparators": {"toy": directory / "toy.onnx"}, "device": "cpu"}
    return faceworth.label(
        directory / "photos", output_directory, references="*/0.png", report=False, **models, **options
    )


@pytest.mark.parametrize("name", ["from_images", "from_embeddings"])
def test_every_command_reads_the_run(fixture_directory, name):
    output_directory = fixture_directory / name
    labels = faceworth.read_labels(output_directory)
    assert labels == pq.read_table(output_directory / "labels")
    assert len(labels) == faceworth.read_run(output_directory).counts["images"] == 24
    assert faceworth.evaluate(output_directory).edc
    assert faceworth.export(output_directory, "csv", fixture_directory / "labels.csv") == 24
    assert main(["report", str(output_directory)]) == 0
    assert "<img" in (output_directory / "report.html").read_text()


def test_rerun_reuses_the_stored_embeddings(fixture_directory, monkeypatch):
    output_directory = fixture_directory / "from_images"
    expected_labels = faceworth.read_labels(output_directory).drop_columns(["uri", "portrait_misses"])
    expected_tables = faceworth.read_run(output_directory).tables
    monkeypatch.setattr("faceworth.models.comparators.NeuralComparator.embed_crops", None)  # Any inference raises.
    assert label_photos(fixture_directory, output_directory, precision="float32").tables == expected_tables
    labels = faceworth.read_labels(output_directory)
    assert labels["occlusion"].is_valid() == labels["error"].is_null()
    assert labels["image_digest"].null_count == 0
    assert labels.select(expected_labels.column_names).to_pylist() == [
        {name: pytest.approx(value, abs=1e-4) for name, value in row.items()} for row in expected_labels.to_pylist()
    ]


def test_new_embeddings_equal_the_stored_ones(fixture_directory):
    label_photos(fixture_directory, fixture_directory / "new", precision="float32")
    expected, actual = (
        RunReader.open(fixture_directory / name, "a test").read_embeddings("toy", np.arange(24))
        for name in ("from_images", "new")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_run_serves_as_a_calibration(fixture_directory):
    calibration = fixture_directory / "from_embeddings"
    manifest = fixture_directory / "embeddings.parquet"
    output_directory = fixture_directory / "new"
    faceworth.label(manifest, output_directory, calibration=calibration, report=False)
    assert faceworth.read_labels(output_directory)["label"] == faceworth.read_labels(calibration)["label"]


def test_corrupt_shard_without_a_checksum_is_named(fixture_directory):
    shard = next((fixture_directory / "from_images").glob("embeddings/toy-*/*.parquet"))
    data = shard.read_bytes()
    shard.write_bytes(data[:1000] + bytes(300) + data[1300:])
    with pytest.raises(faceworth.FaceworthError, match=f"{shard.name} is corrupt"):
        faceworth.evaluate(fixture_directory / "from_images")


def test_crops_are_verified_against_the_stored_faces(fixture_directory):
    dataset = faceworth.FaceDataset(fixture_directory / "from_images")
    for row in dataset.rows.to_pylist():
        data = (fixture_directory / "photos" / row["sample_id"]).read_bytes()
        assert row["image_digest"] == hashlib.sha256(data).hexdigest()[:16]
    assert len(dataset) == faceworth.read_run(fixture_directory / "from_images").labelled_count > 0
