"""The search among subjects gives the same bits on a GPU."""

import numpy as np
import pytest

import faceworth
from faceworth.inference.gpu import sketch_search
from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.sketches import find_candidates
from tests.helpers import label_embeddings, make_embedding_rows

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_candidates_equal_those_of_integer_arithmetic(device, monkeypatch):
    monkeypatch.setattr(sketch_search, "_MAX_TILE_SCORES", 200_000)
    random = np.random.default_rng(0)
    queries, targets = (
        np.rint(127 * l2_normalize(random.normal(size=(count, 128)))).astype(np.int8) for count in (700, 900)
    )
    thresholds = random.integers(2049, 3000, 700).astype(np.float32)  # float16 would round them.
    expected = np.argwhere(queries.astype(np.int64) @ targets.astype(np.int64).T > thresholds[:, None]).tolist()
    assert (
        np.transpose(sketch_search.find_candidates_on_device(device, queries, targets, thresholds)).tolist() == expected
    )
    assert sorted(np.transpose(find_candidates(queries, targets, thresholds)).tolist()) == expected
    assert len(sketch_search.find_candidates_on_device(device, queries[:0], targets, thresholds[:0])[0]) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_labels_equal_those_of_the_search_on_a_cpu(device, tmp_path, monkeypatch):
    rows = make_embedding_rows(subject_count=200, images_per_subject=4, dimensions=(128, 96))
    rows[1]["subject"] = "150"
    expected = label_embeddings(rows, tmp_path, "cpu")
    monkeypatch.setattr("faceworth.transforms.match._MIN_GPU_SUBJECTS", 0)
    monkeypatch.setattr("faceworth.transforms.match.select_gpus", lambda _: [device])
    monkeypatch.setattr("faceworth.transforms.match.find_candidates", None)
    assert label_embeddings(rows, tmp_path, "device") == expected
    assert faceworth.read_labels(tmp_path / "device")["resembles_subject"][1].as_py() == "000"
