import numpy as np
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from tests.helpers import label_embeddings, make_embedding_rows


def test_on_top_model_works_for_given_embeddings(tmp_path, capsys):
    samples = make_embedding_rows(subject_count=40, images_per_subject=20)
    label_embeddings(samples, tmp_path)
    model = tmp_path / "a.npz"
    assert main(["train-on-top", str(tmp_path / "out"), "--comparator=a", f"--out={model}", "--epochs=40"]) == 0
    assert f"Trained on {len(faceworth.read_labels(tmp_path / 'out', 'train'))} images" in capsys.readouterr().out

    labels = label_embeddings(samples, tmp_path, on_top={"a": model})
    probes = [row for row in labels.values() if row["split"] == "train" and row["label"] is not None]
    qualities = [row["serfiq_on_top_a"] for row in probes]
    utilities = [row["utility_a"] for row in probes]
    assert np.corrcoef(qualities, utilities)[0, 1] > 0.3
    assert "serfiq_on_top_a" in faceworth.evaluate(tmp_path / "out").qualities
    with pytest.raises(FaceworthError, match="--on-top b.*24.*16"):
        label_embeddings(samples, tmp_path, on_top={"b": model})
    np.savez(model, format=np.array([{}], object))
    with pytest.raises(FaceworthError, match="a.npz"):
        label_embeddings(samples, tmp_path, on_top={"a": model})


def test_training_respects_the_subject_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("faceworth.commands.train_on_top._MAX_SUBJECTS", 5)
    label_embeddings(make_embedding_rows(subject_count=20), tmp_path)
    training = faceworth.train_on_top(tmp_path / "out", "a", tmp_path / "a.npz")
    assert (training.subjects, training.images) == (5, 40)
    assert training.accuracy > 0.9
