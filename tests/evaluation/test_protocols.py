import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.evaluation import edc
from faceworth.evaluation.bootstrap import SubjectBootstrap, compute_interval
from faceworth.evaluation.protocols import read_protocol
from tests.helpers import SyntheticDataset, compute_cosine, read_embedding_rows

IDS = ["Ann_B/Ann_B_0001.jpg", "Ann_B/Ann_B_0012.jpg", "Cy/Cy_0001.jpg"]
IMAGES = pa.table({"dataset": ["d"] * 3, "sample_id": IDS, "uri": IDS, "subject": ["Ann_B", "Ann_B", "Cy"]})


@pytest.mark.parametrize(
    "text",
    [
        "10\t300\nAnn_B\t1\t12\nAnn_B\t12\tCy\t1\nCy\t1\t2\n",
        "3\r\nAnn_B 1 12\r\n\r\nAnn_B 12 Cy 1\r\nCy 1 2",
        "name,imagenum1,imagenum2,\nAnn_B,1,12,\nAnn_B,12,Cy,1\nCy,1,2,\n",
        "Image 1;Image 2;Same\n{0};{1};TRUE\n{1};{2};false\n{2};other.jpg;1\n",
        "left,right\n{0},{1}\n{1},{2}\n{2},other.jpg\n",
        "{0} {1} 1\n{1} {2} 0\n{2} other.jpg 1\n",
    ],
)
def test_pairs_are_read_in_any_form(tmp_path, text):
    (tmp_path / "pairs.txt").write_text(text.format(*IDS))
    protocol = read_protocol(str(tmp_path / "pairs.txt"), IMAGES)
    assert (protocol.rows.tolist(), protocol.is_mated[:2].tolist()) == ([[0, 1], [1, 2], [2, -1]], [True, False])


@pytest.mark.parametrize(("text", "message"), [("Ann_B 1 12\nAnn_B 1\n", "row 2"), ("X 1 2\n", "no pair of the run")])
def test_invalid_pairs_name_the_cause(tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(FaceworthError, match=message):
        read_protocol(str(tmp_path / "pairs.txt"), IMAGES)


def test_bin_input_and_a_table_give_the_same_figures_from_the_output_of_score(tmp_path):
    dataset, random = SyntheticDataset(tmp_path, subject_count=30, images_per_subject=6), np.random.default_rng(0)
    subjects = random.integers(0, 30, (400, 2))
    subjects[:250, 1] = subjects[:250, 0]
    names = [
        [f"{subject:03d}/{index}.png" for subject, index in zip(pair, random.permutation(6), strict=False)]
        for pair in subjects
    ]
    is_mated = (subjects[:, 0] == subjects[:, 1]).tolist()
    images = [(dataset.photos / name).read_bytes() for pair in names for name in pair]
    (tmp_path / "set.bin").write_bytes(pickle.dumps((images, is_mated)))
    (tmp_path / "pairs.csv").write_text(
        "a,b,mated\n" + "".join(f"{a},{b},{m}\n" for (a, b), m in zip(names, is_mated, strict=True))
    )
    options = {"detector": "none", "comparators": dataset.options["comparators"]}
    faceworth.score(dataset.photos, tmp_path / "photos-out", **options)
    faceworth.score(tmp_path / "set.bin", tmp_path / "bin-out", **options)
    with pytest.raises(FaceworthError, match="--pairs"):
        faceworth.evaluate(tmp_path / "photos-out")

    assert (
        main(["evaluate", str(tmp_path / "photos-out"), f"--pairs={tmp_path}/pairs.csv", f"--json={tmp_path}/edc.json"])
        == 0
    )
    document, from_bin = json.loads((tmp_path / "edc.json").read_text()), faceworth.evaluate(tmp_path / "bin-out")
    embeddings = {row["sample_id"]: row["embedding_tiny"] for row in read_embedding_rows(tmp_path / "photos-out")}
    expected_scores = [compute_cosine(embeddings[a], embeddings[b]) for a, b in np.array(names)[is_mated]]
    np.testing.assert_allclose(from_bin.scores["protocol", "tiny"][0], expected_scores, atol=1e-5)
    entry, curve = document["edc"][0], document["curves"][0]
    assert entry["pauc"] == pytest.approx(from_bin.edc[0].pauc, rel=0.02)
    assert entry["pauc_normalised_low"] < entry["pauc_normalised"] < entry["pauc_normalised_high"]
    assert edc.Curve(np.array(curve["discard"]), np.array(curve["values"])).compute_area() == pytest.approx(
        entry["pauc"], rel=0.05
    )


def test_interval_equals_a_naive_bootstrap_over_subjects():
    random = np.random.default_rng(0)
    subjects = np.arange(150).repeat(20)
    qualities = random.normal(size=150)[subjects] + random.normal(size=len(subjects))
    is_error, ranks = qualities + random.normal(size=len(subjects)) < -2.5, edc.rank_qualities(qualities)

    def compute_pauc(rows):
        return edc.compute_error_curve(ranks[rows], is_error[rows]).compute_area() / is_error[rows].mean() / 0.2

    resamples = (np.arange(len(subjects)).reshape(150, 20)[random.integers(0, 150, 150)].ravel() for _ in range(600))
    expected = np.quantile(list(map(compute_pauc, resamples)), [0.025, 0.975])
    actual = compute_interval(
        compute_pauc(slice(None)), SubjectBootstrap(subjects, 0).resample_deviations(ranks, is_error)
    )
    assert actual == pytest.approx(expected, abs=0.1 * np.ptp(expected))
