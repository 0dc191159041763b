from collections import Counter

import numpy as np
import onnxruntime
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.imaging.degradations import DEGRADATIONS
from faceworth.storage.run_reader import RunReader
from tests.helpers import label_embeddings, make_embedding_rows


def test_variants_change_no_other_row_and_resume(dataset, pop_embedded_counts, small_partitions):
    expected = dataset.label(references=[])
    calibration = faceworth.read_run(dataset.output_directory).calibration
    evaluation = faceworth.evaluate(dataset.output_directory)
    pop_embedded_counts()
    labels = dataset.label(references=[], augment=2, report=True)
    assert pop_embedded_counts() == {"tiny": 48}
    assert {
        sample_id: {name: labels[sample_id][name] for name in row} for sample_id, row in expected.items()
    } == expected
    assert faceworth.read_run(dataset.output_directory).calibration == calibration
    np.testing.assert_equal(faceworth.evaluate(dataset.output_directory).scores, evaluation.scores)

    variants = [row for row in labels.values() if row["source_sample_id"]]
    probe_ids = [sample_id for sample_id, row in expected.items() if row["role"] == "probe"]
    assert Counter(row["source_sample_id"] for row in variants) == dict.fromkeys(probe_ids, 2)
    assert {row["degradation"] for row in variants} == set(DEGRADATIONS)
    for row in variants:
        assert all(row[name] == expected[row["source_sample_id"]][name] for name in ("split", "subject", "uri", "box"))
    for column in ("label", "pooled_label"):
        assert np.mean([row[column] - expected[row["source_sample_id"]][column] for row in variants]) < -5

    (dataset.photos / "000/4.png").touch()
    assert dataset.label(references=[], augment=3).items() >= labels.items()
    assert pop_embedded_counts() == {"tiny": 24}
    assert dataset.label(references=[]) == expected


def test_variants_are_not_matched_by_uri_and_do_not_train_the_on_top_model(dataset, tmp_path):
    paths = sorted(dataset.photos.glob("*/*"))
    rows = [f"{path},{path.parent.name},{index}" for index, path in enumerate(paths)]
    manifest = tmp_path / "set.csv"
    manifest.write_text("\n".join(["uri,subject,sample_id", *rows]))
    scores = tmp_path / "scores.csv"
    scores.write_text("uri,score\n" + "".join(f"{path},1\n" for path in paths))
    labels = dataset.label(manifest, references=[], augment=1)
    assert "q: 0 ids match no image" in faceworth.evaluate(dataset.output_directory, {"q": scores}).notes[0]
    result = faceworth.train_on_top(dataset.output_directory, "tiny", tmp_path / "model.npz", epochs=1)
    assert result.images == sum(row["split"] == "train" and not row["source_sample_id"] for row in labels.values())


def test_dataset_reproduces_the_pixels_that_were_embedded(data_directory, real_models, tmp_path):
    paths = sorted((data_directory / "data/london").glob("*_[f3]*/00[1-4]_*"))
    (tmp_path / "m.csv").write_text("uri,subject\n" + "".join(f"{path},{path.name[:3]}\n" for path in paths))
    models = real_models | {"comparators": {"arcface": real_models["comparators"]["arcface"]}, "precision": "float32"}
    faceworth.label(tmp_path / "m.csv", tmp_path / "out", augment=2, report=False, **models)
    dataset = faceworth.FaceDataset(tmp_path / "out")
    labels = faceworth.read_labels(tmp_path / "out")
    session = onnxruntime.InferenceSession(models["comparators"]["arcface"])
    actual = np.vstack([session.run(None, {"input.1": 2 * crop.numpy()[None] - 1})[0] for crop, _ in dataset])
    rows = np.flatnonzero(labels["label"].is_valid())
    assert len(rows) == len(dataset) == 3 * 16
    norms = np.linalg.norm(actual, axis=1)
    np.testing.assert_allclose(norms, labels["embedding_norm_arcface"].take(rows), rtol=1e-4)
    np.testing.assert_allclose(
        actual / norms[:, None], RunReader.open(tmp_path / "out", "a test").read_embeddings("arcface", rows), atol=1e-4
    )


def test_embeddings_cannot_be_augmented(tmp_path):
    with pytest.raises(FaceworthError, match="--augment.*images"):
        label_embeddings(make_embedding_rows(), tmp_path, augment=1)
