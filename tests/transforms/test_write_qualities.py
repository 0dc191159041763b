"""Storing and reusing the scores of quality models."""

import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import faceworth
from faceworth import FaceworthError
from faceworth.models.handlers import load_graph
from faceworth.models.handlers.quality import QualityModel
from faceworth.models.quality_models import resolve_quality_models
from tests.helpers import ROOT, get_column, read_rows_by_id
from tests.inference.helpers import write_root_model


@pytest.fixture
def scored_counts(monkeypatch):
    """The number of faces in each call of a quality model."""
    counts = []
    score_faces = QualityModel.score_faces

    def count_faces(model, pyramids, faces):
        counts.append(len(faces))
        return score_faces(model, pyramids, faces)

    monkeypatch.setattr(QualityModel, "score_faces", count_faces)
    return counts


def score_dataset(dataset, **options):
    models = {"root": write_root_model(dataset.directory / "root.onnx")}
    return faceworth.score(dataset.photos, dataset.output_directory, detector="none", models=models, **options)


def test_scores_are_stored_without_an_embedding_and_a_corrupt_shard_is_recomputed(dataset, scored_counts):
    (dataset.photos / "000/1.png").write_bytes(b"not an image")
    run = score_dataset(dataset)

    scores = get_column(read_rows_by_id(dataset.output_directory), "quality_root")
    assert scores.pop("000/1.png") is None
    for sample_id, score in scores.items():
        pixels = np.asarray(Image.open(dataset.photos / sample_id))
        assert score == pytest.approx(np.sqrt(pixels / 255).mean(), abs=1e-4)
    assert (list(run.models), run.comparators) == (["root"], {})
    (shard,) = (dataset.output_directory / "embeddings" / run.tables["quality_root"]).iterdir()
    assert pq.read_schema(shard).names == ["score"]

    shard.write_bytes(shard.read_bytes()[:-20])
    score_dataset(dataset, comparators={"tiny": dataset.network})
    assert get_column(read_rows_by_id(dataset.output_directory), "quality_root") == scores | {"000/1.png": None}
    assert sum(scored_counts) == 2 * len(scores)


def test_scores_that_format_2_stored_are_reused_exactly(tmp_path, scored_counts):
    with tarfile.open(ROOT / "tests/fixtures/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = get_column(read_rows_by_id(tmp_path / "scored"), "quality_mine")
    subject_directory = min((tmp_path / "photos").iterdir())
    Image.new("L", (16, 16), 100).save(subject_directory / "new.png")

    options = {"detector": "none", "device": "cpu", "models": {"mine": tmp_path / "quality.onnx"}}
    run = faceworth.score(tmp_path / "photos", tmp_path / "scored", **options)

    actual = get_column(read_rows_by_id(tmp_path / "scored"), "quality_mine")
    assert actual.pop(f"{subject_directory.name}/new.png") is not None
    assert actual == expected
    assert scored_counts == [1]
    assert run.tables["quality_mine"] == "quality_mine-bb6e8fd72bd1d79d0fc9e0dd"


def test_model_that_is_nan_outside_its_range_takes_any_batch_size(tmp_path):
    (spec,) = resolve_quality_models({"root": write_root_model(tmp_path / "root.onnx")})
    assert load_graph(spec).fixed_batch_size == 0


def test_nan_score_is_an_error_that_names_the_option(dataset):
    with pytest.raises(FaceworthError, match="NaN.*--preprocess"):
        score_dataset(dataset, preprocess="root=mean=127.5,std=127.5")
