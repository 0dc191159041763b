"""An output of format 3, with its synthetic input, must keep opening. Never regenerate the fixture."""

import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import faceworth
from tests.helpers import label_embeddings, read_rows_by_id


@pytest.fixture
def directory(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/format_3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_run_opens_and_evaluates(directory):
    assert faceworth.read_run(directory / "labelled").format_version == 3
    assert faceworth.read_labels(directory / "labelled") == pq.read_table(directory / "labelled/labels")
    assert faceworth.evaluate(directory / "labelled").edc


def test_run_serves_as_a_calibration_for_its_own_images(directory):
    rows = pq.read_table(directory / "set.parquet").to_pylist()
    actual = label_embeddings(rows, directory, "new", calibration=directory / "labelled")
    expected = read_rows_by_id(directory / "labelled")
    assert {flag for row in expected.values() for flag in row["flags"]} == {"wrong_subject", "duplicate_subject"}
    for column in ("label", "pooled_label", "split", "flags", "resembles_subject"):
        assert [row[column] for row in actual.values()] == [row[column] for row in expected.values()]
