"""From labels to a quality model, and from that to the qualities of loose photos."""

import re
import shutil
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageFilter
from scipy.stats import spearmanr

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.readers.crops import read_crops
from faceworth.training.ridge import fit_ridge
from tests.helpers import SyntheticDataset, get_column, read_rows_by_id


def run_model(path, rows):
    crops = np.stack(list(read_crops(rows))).transpose(0, 3, 1, 2) / np.float32(255)
    return onnxruntime.InferenceSession(path).run(["quality"], {"crops": crops})[0]


def get_paucs(evaluation, name):
    return [entry.pauc_normalised for entry in evaluation.edc if entry.quality == name and not entry.note]


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("synthetic"), subject_count=30)
    dataset.label(augment=1)
    dataset.model = dataset.directory / "quality.onnx"
    dataset.result = faceworth.train(dataset.output_directory, dataset.model, target="label")
    return dataset


def test_model_predicts_the_labels_of_other_subjects_and_ranks_loose_photos(
    london, data_directory, real_models, tmp_path
):
    model = tmp_path / "quality.onnx"
    result = faceworth.train(london, model, target="label")
    rows = faceworth.FaceDataset(london, "test").rows
    scores = run_model(model, rows)
    labels = rows["label"].to_numpy()
    assert scores.shape == (result.test_count,)
    assert result.test_error == pytest.approx(np.abs(scores - labels).mean(), abs=0.01)
    assert result.test_error < 0.6 * result.constant_error
    assert spearmanr(scores, labels).statistic > 0.8
    extremes = np.float32([0, 1, 5])[:, None, None, None] * np.ones((3, 112, 112), np.float32)
    (extreme_scores,) = onnxruntime.InferenceSession(model).run(None, {"crops": extremes})
    assert all(0 <= score <= 100 for score in extreme_scores[:2])
    assert np.isnan(extreme_scores[2])

    photos = tmp_path / "photos"
    photos.mkdir()
    for index, path in enumerate(sorted((data_directory / "data/lfw").glob("*/*_0001.jpg"))[:12]):
        shutil.copy(path, photos / f"{index}.jpg")
        Image.open(path).filter(ImageFilter.GaussianBlur(5)).save(photos / f"{index}-blurred.jpg")
    out = tmp_path / "out"
    run = faceworth.score(photos, out, models={"mine": model}, detector=real_models["detector"])
    assert not run.comparators
    qualities = faceworth.read_labels(out)
    assert qualities["quality_mine"].to_numpy() == pytest.approx(run_model(model, qualities), abs=0.05)
    by_id = get_column(read_rows_by_id(out), "quality_mine")
    assert sum(by_id[f"{index}.jpg"] > by_id[f"{index}-blurred.jpg"] for index in range(12)) >= 11


def test_training_is_deterministic_and_reads_each_image_once_with_the_test_split_last(
    synthetic, tmp_path, monkeypatch, capsys
):
    read_rows = []

    def record_rows(rows):
        read_rows.extend(rows.to_pylist())
        return read_crops(rows)

    def record_fit(sums, penalty):
        assert {row["split"] for row in read_rows} == {"train", "validation"}
        return fit_ridge(sums, penalty)

    monkeypatch.setattr("faceworth.training.prediction.read_crops", record_rows)
    monkeypatch.setattr("faceworth.training.tasks.fit_ridge", record_fit)
    run = synthetic.output_directory
    (tmp_path / "link").symlink_to(run)
    assert main(["train", str(run), f"{tmp_path}/link", f"--out={tmp_path}/again.onnx", "--target=label"]) == 0
    assert (tmp_path / "again.onnx").read_bytes() == synthetic.model.read_bytes()
    read_counts = Counter(row["sample_id"] for row in read_rows)
    assert set(read_counts.values()) == {1}
    assert read_rows[-1]["split"] == "test"

    validation_count = len(faceworth.FaceDataset(run, "validation"))
    train_count = len(faceworth.FaceDataset(run, "train")) + validation_count
    assert (synthetic.result.train_count, synthetic.result.validation_count) == (train_count, validation_count)
    assert f"Trained on {train_count} " in capsys.readouterr().out


def test_train_overwrites_only_its_own_models_and_names_a_missing_backbone(synthetic, tmp_path):
    with pytest.raises(FaceworthError, match="--out"):
        faceworth.train(synthetic.output_directory, synthetic.network)
    backbone = synthetic.network.rename(tmp_path / "moved.onnx")
    try:
        with pytest.raises(FaceworthError, match="missing.*--backbone"):
            faceworth.train(synthetic.output_directory, synthetic.model)
        result = faceworth.train(synthetic.output_directory, synthetic.model, backbone=backbone, target="label")
    finally:
        backbone.rename(synthetic.network)
    assert result.test_error == synthetic.result.test_error


def test_score_equals_label_and_is_accepted_by_evaluate_and_report(synthetic, tmp_path):
    run = synthetic.output_directory
    out = tmp_path / "out"
    options = {"detector": "none", "comparators": {"tiny": synthetic.network}}
    faceworth.score(synthetic.photos, out, models={"mine": synthetic.model}, **options)
    scored = read_rows_by_id(out)
    labelled = read_rows_by_id(run)
    assert len(scored) == 150
    for column in ("serfiq_tiny", "embedding_norm_tiny", "sharpness"):
        assert get_column(scored, column) == pytest.approx({name: labelled[name][column] for name in scored}, 1e-4)

    evaluation = faceworth.evaluate(run, {"stored": out}, models={"computed": synthetic.model}, keep_trained=True)
    assert get_paucs(evaluation, "stored")
    assert get_paucs(evaluation, "stored") == pytest.approx(get_paucs(evaluation, "computed"), abs=0.01)
    assert main(["report", str(run), f"--quality=stored={out}"]) == 0
    assert "stored" in (run / "report.html").read_text()
    with pytest.raises(FaceworthError, match="no labels"):
        faceworth.train(out, tmp_path / "model.onnx")
    with pytest.raises(FaceworthError, match="--out"):
        faceworth.score(synthetic.photos, run, **options)


def test_score_reports_a_bad_photo_and_rejects_a_comparator_as_a_model(synthetic, tmp_path):
    photos = shutil.copytree(synthetic.photos / "000", tmp_path / "photos")
    (photos / "broken.png").write_bytes(b"not an image")
    arguments = ["score", str(photos), f"--out={tmp_path}/out", "--detector=none"]
    assert main([*arguments, f"--model=mine={synthetic.model}"]) == 0
    qualities = get_column(read_rows_by_id(tmp_path / "out"), "quality_mine")
    assert [name for name, quality in qualities.items() if quality is None] == ["broken.png"]
    with pytest.raises(FaceworthError, match="not a quality model"):
        faceworth.score(photos, tmp_path / "other", detector="none", models={"mine": synthetic.network})


def list_evaluated_splits(evaluation, output_directory):
    return set(faceworth.read_labels(output_directory)["split"].take(evaluation.images["_row"]).to_pylist())


def test_evaluate_leaves_out_the_training_subjects_of_a_model_and_of_its_scores(synthetic, tmp_path):
    run = synthetic.output_directory
    evaluation = faceworth.evaluate(run, models={"mine": synthetic.model})
    assert list_evaluated_splits(evaluation, run) == {"test"}
    photos = [row for row in read_rows_by_id(run).values() if row["source_sample_id"] is None]
    train_probe_count = len([row for row in photos if row["role"] == "probe" and row["split"] != "test"])
    assert evaluation.exclusions["probe", "training_subject"] == train_probe_count
    assert any(f"Left out {train_probe_count} probes" in note and "trained on" in note for note in evaluation.notes)

    lines = [f"{path},{index}" for index, path in enumerate(sorted(synthetic.photos.rglob("*.png")))]
    (tmp_path / "photos.csv").write_text("\n".join(["path,quality", *lines]))
    model = shutil.copy(synthetic.model, tmp_path)
    arguments = ["score", f"{tmp_path}/photos.csv", f"--out={tmp_path}/out", "--detector=none", f"--model=m={model}"]
    assert main(arguments) == 0
    (tmp_path / "quality.onnx").unlink()
    stored = faceworth.evaluate(run, {"trained": tmp_path / "out"})
    assert stored.images == evaluation.images
    assert stored.image_qualities["trained"] == pytest.approx(evaluation.image_qualities["mine"], abs=0.05)


def test_train_leaves_out_the_test_persons_of_other_runs(synthetic, tmp_path, capsys):
    """The second run has the same people under other names, in files with other bytes."""
    for path in synthetic.photos.rglob("*.png"):
        directory = tmp_path / f"others/person-{path.parent.name}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).point(lambda value: value ^ 1).save(directory / path.name)
    labels = [*read_rows_by_id(synthetic.output_directory).values()]
    labels += synthetic.label(tmp_path / "others", tmp_path / "out").values()
    held_out = {row["subject"][-3:] for row in labels if row["split"] == "test"}
    train_rows = [row for row in labels if row["split"] != "test" and row["label"] is not None]
    expected_count = len([row for row in train_rows if row["subject"][-3:] not in held_out])
    assert expected_count < len(train_rows)

    runs = [str(synthetic.output_directory), str(tmp_path / "out")]
    assert main(["train", *runs, f"--out={tmp_path}/model.onnx", "--target=label", "--device=cpu"]) == 0
    text = capsys.readouterr().out
    assert f"Trained on {expected_count} images" in text
    left_out_counts = re.findall(r"Left out (\d+) images of \d+ subjects", text)
    assert sum(map(int, left_out_counts)) == len(train_rows) - expected_count
    assert "embedding_norm_tiny" in text


@pytest.mark.parametrize(
    ("target", "message"), [("band", "not a numeric column.*utility_score_mean"), ("embedding_norm_tiny", "0 to 100")]
)
def test_train_rejects_a_target_that_a_model_cannot_return(synthetic, tmp_path, target, message):
    with pytest.raises(FaceworthError, match=message):
        faceworth.train(synthetic.output_directory, tmp_path / "model.onnx", target=target)


def test_default_target_is_the_pooled_label_which_references_have_too(synthetic, tmp_path):
    result = faceworth.train(synthetic.output_directory, tmp_path / "model.onnx")
    rows = faceworth.read_labels(synthetic.output_directory, "test")
    rows = rows.filter(rows["source_sample_id"].is_null())
    assert "reference" in rows["role"].to_pylist()
    errors = np.abs(run_model(tmp_path / "model.onnx", rows) - rows["pooled_label"].to_numpy())
    assert result.test_error == pytest.approx(errors.mean(), abs=0.01)
    assert result.notes == ["The target is pooled_label."]
