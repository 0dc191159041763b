import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from faceworth import FaceworthError
from faceworth.evaluation.external_scores import read_external_scores
from faceworth.evaluation.image_ids import AMBIGUOUS, UNMATCHED, match_ids


def create_images(*qualified_ids):
    rows = []
    for qualified_id in qualified_ids:
        dataset, _, sample_id = qualified_id.partition("/")
        rows.append({"dataset": dataset, "sample_id": sample_id, "uri": f"/data/{qualified_id}"})
    return pa.Table.from_pylist(rows)


def read_scores(tmp_path, text, images, name="other"):
    (tmp_path / "scores.txt").write_text(text)
    return read_external_scores(str(tmp_path / "scores.txt"), images, name)


IMAGES = create_images("d/Ann B/Ann_1.jpg", "d/Ann B/Ann_2.jpg", "d/Cy Jr./Cy_Jr._1.jpg")
TWO_DATASETS = create_images("a/s/1.jpg", "a/s/2.jpg", "b/s/1.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "{0} 0.5\n{1} -2\n{2} 1e-3\n",
        "{0}\t0.5\n{1}\t-2\n{2}\t0.001\n",
        "{0},0.5\n{1},-2\n{2},0.001\n",
        '"{0}";"0,5"\n"{1}";"-2"\n"{2}";"0,001"\n',
        "{0} 0,5\n{1} -2,0\n{2} 0,001\n",
        "0.5 {0}\n-2 {1}\n0.001 {2}\n",
        "0,{0},0.5\n1,{1},-2\n2,{2},0.001\n",
        "My results\n\nphoto,value\n{0},0.5\n{1},-2\n{2},0.001\n",
        "path score\n{0} 0.5\n{1} -2\n{2} 0.001\n",
        "id,path,quality,quality_other\n1,{0},9,0.5\n2,{1},9,-2\n3,{2},9,0.001\n",
        "data/lfw/images/Ann_1.jpg 0.5\ndata/lfw/images/Ann_2.jpg -2\ndata/lfw/images/Cy_Jr._1.jpg 0.001\n",
        "Ann_1 [0.5]\nAnn_2 [-2.]\nCy_Jr._1 [0.001]\n",
        "C:\\crops\\Ann B\\Ann_1.png 0.5\nC:\\crops\\Ann B\\Ann_2.png -2\nC:\\crops\\Cy Jr.\\Cy_Jr._1.png 0.001\n",
    ],
)
def test_scores_are_read_in_any_form(tmp_path, text):
    scores = read_scores(tmp_path, text.format(*IMAGES["sample_id"].to_pylist()), IMAGES)
    assert scores.values.tolist() == [0.5, -2, 0.001]
    assert scores.notes[0] == "0 ids match no image, and 0 have no score."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s/2.jpg good\ns/2.jpg 1\n", "row 1: .*'good'"),
        ("s/2.jpg 1 2\n", "row 1: .*add a header"),
        ("0.5\n0.7\n", "no rows of an id and a score"),
        ("path,score,quality\ns/2.jpg,1,2\n", "score, quality"),
        ("path,quality,quality_mine\ns/2.jpg,1,2\n", "quality, quality_mine"),
        ("path,pooled_label\ns/2.jpg,1\n", "pooled_label is computed from"),
        ("s/1.jpg 1\n", "s/1.jpg fit several images.*`dataset`"),
        ("dataset,sample_id,score\nc,s/2.jpg,1\n", "data set c, the run a, b"),
    ],
)
def test_ambiguous_scores_are_an_error(tmp_path, text, message):
    with pytest.raises(FaceworthError, match=message):
        read_scores(tmp_path, text, TWO_DATASETS)


def test_scores_match_by_data_set_and_id(tmp_path):
    scores = read_scores(tmp_path, "dataset,sample_id,score\nb,s/1.jpg,1\na,1.png,2\nc,s/2.jpg,3\n", TWO_DATASETS)
    np.testing.assert_array_equal(scores.values, [2, np.nan, 1])
    assert scores.notes[0].startswith("1 ids match no image")


def test_scores_under_another_data_set_name_match_the_same_file(tmp_path):
    scores = read_scores(tmp_path, "dataset,sample_id,uri,score\nc,s/1.jpg,/data/b/s/1.jpg,1\n", TWO_DATASETS)
    np.testing.assert_array_equal(scores.values, [np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["x/b/s/1.jpg", "s/1.jpg", "2"], [2, AMBIGUOUS, 1]),
        (["s/2.jpg", "s/2.png", "t/2.jpg"], [1, UNMATCHED, UNMATCHED]),
        (["t/2.jpg", "u/2.jpg"], [AMBIGUOUS, AMBIGUOUS]),
        (["a/" * 200_000, "a/" * 200_000 + "s/1.jpg"], [UNMATCHED, 0]),
    ],
    ids=["several data sets", "other files", "copies with one name", "long ids"],
)
def test_id_names_only_one_image(ids, expected):
    assert match_ids(pa.chunked_array([ids]), TWO_DATASETS).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_any_form_of_a_path_matches_its_image(seed):
    random = np.random.default_rng(seed)
    paths = []
    for index in range(200):
        directories = random.choice(["x", "y.z", "é"], random.integers(0, 4))
        paths.append("/".join([*directories, f"n.{index}"]))
    images = create_images(*(f"d/{path}.jpg" for path in paths))
    ids = []
    for path in paths:
        components = f"/home/copy/{path}".split("/")
        start = random.integers(len(components))
        extension = random.choice(["", ".jpg", ".PNG"])
        ids.append("/".join(components[start:]) + extension)
    ids = [unicodedata.normalize(random.choice(["NFC", "NFD"]), name) for name in ids]
    assert match_ids(pa.chunked_array([ids]), images).tolist() == list(range(200))


def test_scores_of_other_bytes_are_counted(tmp_path):
    images = TWO_DATASETS.append_column("image_digest", [["1a", "2a", "3a"]])
    scores = read_scores(tmp_path, "id,image_digest,score\na/s/1.jpg,1a,1\na/s/2.jpg,2b,1\nb/s/1.jpg,,1\n", images)
    assert scores.notes[1].startswith("1 scores are of files with other bytes")
