import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.evaluation import edc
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
        "{0} {1} 1.000e+00\n{1} {2} 0.000e+00\n{2} other.jpg 1.000e+00\n",
        "{0} {1}\n{1} {2}\n{2} other.jpg\n",
        "img1 img2 issame\n{0} {1} True\n{1} {2} False\n{2} other.jpg True\n",
        "id1,image1,id2,image2,mated\nA,{0},A,{1},1\nA,{1},C,{2},0\nC,{2},C,other.jpg,1\n",
        '"1","{0}","{1}"\n"0","{1}","{2}"\n"1","{2}","other.jpg"\n',
        "1 my photos/{0} my photos/{1} 1\n2 my photos/{1} my photos/{2} 0\n3 {2} other.jpg 1\n",
        "Ann_B_0001 Ann_B_0012 1\nAnn_B_0012 Cy_0001 0\nCy_0001 other 1\n",
        "Ann_B_0001.jpg 7\nAnn_B_0012.jpg 7\nAnn_B_0012.jpg 0\nCy_0001.jpg 0\nCy_0001.jpg 10\nother.jpg 10\n",
        "file,fold\nx/Ann_B_0001.png,1\nx/Ann_B_0012.png,1\nx/Ann_B_0012.png,0\nx/Cy_0001.png,0\nx/Cy_0001.png,2\ny,2\n",
    ],
)
def test_pairs_are_read_in_any_form(tmp_path, text):
    (tmp_path / "pairs.txt").write_text(text.format(*IDS))
    protocol = read_protocol(str(tmp_path / "pairs.txt"), IMAGES)
    assert protocol.rows.tolist() == [[0, 1], [1, 2], [2, -1]]
    assert protocol.is_mated[:2].tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "expected_rows", "expected_flags"),
    [
        ("0 1 1\n1 2 0\n", [[0, 1], [1, 2]], [True, False]),
        ("7 2 1\n7 2 3\n", [[4, 3], [4, 5]], [True, True]),
    ],
)
def test_lines_of_three_numbers_are_read_in_the_form_that_fits_all(tmp_path, text, expected_rows, expected_flags):
    ids = ["0", "1", "2", "7/7_0001.jpg", "7/7_0002.jpg", "7/7_0003.jpg"]
    images = pa.table({"dataset": ["d"] * 6, "sample_id": ids, "uri": ids, "subject": pa.nulls(6, pa.string())})
    (tmp_path / "pairs.txt").write_text(text)
    protocol = read_protocol(str(tmp_path / "pairs.txt"), images)
    assert protocol.rows.tolist() == expected_rows
    assert protocol.is_mated.tolist() == expected_flags


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ann_B 1 12\nAnn_B 1\n", "row 2"),
        ("X 1 2\n", "no pair of the run"),
        ("{0} {1} 1\n{1} {2} maybe\n{0} {2} 0\n", "row 2.*maybe"),
        ("{0} {1} 1\n{1} {2}\n{0} {2} 0\n", "row 2"),
        ("{0} 1\n{1} 0\n{2} 0\n", "row 2.*disagree"),
        ("{0} 1\n{1} 1\n{2} 0\n", "row 3.*only one"),
        ("a,b,mated\n{0},{1},2\n", "row 2.*1 or 0"),
        ("only a title\n", "row 1"),
    ],
)
def test_invalid_pairs_name_the_cause(tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text.format(*IDS))
    with pytest.raises(FaceworthError, match=message):
        read_protocol(str(tmp_path / "pairs.txt"), IMAGES)


def test_bin_input_keeps_a_non_mated_pair_that_mated_pairs_connect(dataset, monkeypatch):
    images = [(dataset.photos / name).read_bytes() for name in ("000/0.png", "000/1.png", "001/0.png")]
    path = dataset.directory / "set.bin"
    path.write_bytes(pickle.dumps(([images[index] for index in (0, 1, 1, 2, 0, 2)], [True, True, False])))
    faceworth.score(path, dataset.output_directory, detector="none", comparators=dataset.options["comparators"])

    def count_pairs():
        mated_scores, non_mated_scores = faceworth.evaluate(dataset.output_directory).scores["protocol", "tiny"]
        return len(mated_scores), len(non_mated_scores)

    with monkeypatch.context() as patch:
        patch.setattr("faceworth.evaluation.protocols.MATED_COLUMN", "absent")  # As in a run of format 2
        assert count_pairs() == (2, 1)
        path.unlink()
        assert "has moved or changed" in faceworth.evaluate(dataset.output_directory).notes[1]
    assert count_pairs() == (2, 1)


def test_bin_input_and_a_table_give_the_same_figures_from_the_output_of_score(tmp_path):
    dataset = SyntheticDataset(tmp_path, subject_count=30, images_per_subject=6)
    random = np.random.default_rng(0)
    subjects = random.integers(0, 30, (400, 2))
    subjects[:250, 1] = subjects[:250, 0]
    names = []
    for left_subject, right_subject in subjects:
        left_index, right_index = random.permutation(6)[:2]
        names.append([f"{left_subject:03d}/{left_index}.png", f"{right_subject:03d}/{right_index}.png"])
    is_mated = (subjects[:, 0] == subjects[:, 1]).tolist()
    images = [(dataset.photos / name).read_bytes() for pair in names for name in pair]
    (tmp_path / "set.bin").write_bytes(pickle.dumps((images, is_mated)))
    lines = [f"{left},{right},{flag}" for (left, right), flag in zip(names, is_mated, strict=True)]
    (tmp_path / "pairs.csv").write_text("\n".join(["a,b,mated", *lines]))
    options = {"detector": "none", "comparators": dataset.options["comparators"]}
    faceworth.score(dataset.photos, tmp_path / "photos-out", **options)
    faceworth.score(tmp_path / "set.bin", tmp_path / "bin-out", **options)
    with pytest.raises(FaceworthError, match="--pairs"):
        faceworth.evaluate(tmp_path / "photos-out")

    arguments = [f"--pairs={tmp_path}/pairs.csv", f"--json={tmp_path}/edc.json"]
    assert main(["evaluate", str(tmp_path / "photos-out"), *arguments]) == 0
    document = json.loads((tmp_path / "edc.json").read_text())
    bin_evaluation = faceworth.evaluate(tmp_path / "bin-out")
    embeddings = {row["sample_id"]: row["embedding_tiny"] for row in read_embedding_rows(tmp_path / "photos-out")}
    mated_names = np.array(names)[is_mated]
    expected_scores = [compute_cosine(embeddings[left], embeddings[right]) for left, right in mated_names]
    mated_scores, _ = bin_evaluation.scores["protocol", "tiny"]
    np.testing.assert_allclose(mated_scores, expected_scores, atol=1e-5)

    entry = document["edc"][0]
    assert entry["pauc"] == pytest.approx(bin_evaluation.edc[0].pauc, rel=0.02)
    assert entry["pauc_normalised_low"] < entry["pauc_normalised"] < entry["pauc_normalised_high"]
    points = document["curves"][0]
    curve = edc.Curve(np.array(points["discard"]), np.array(points["values"]))
    assert curve.compute_area() == pytest.approx(entry["pauc"], rel=0.05)
