import random
import shutil
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.runners.errors import unwrap_worker_errors
from tests.helpers import get_column, label_embeddings, make_embedding_rows, read_rows_by_id
from tests.transforms.helpers import apply_transform


class Sample(NamedTuple):
    uri: str
    subject: int


def label_elements(elements, output_directory, **options):
    with unwrap_worker_errors(), faceworth.open_job(None, output_directory, report=False, **options) as job:
        assert apply_transform(faceworth.LabelFaces(job), *elements) == [str(output_directory)]
    return read_rows_by_id(output_directory)


@pytest.mark.parametrize("create_element", [dict, beam.Row])
def test_elements_get_the_labels_of_their_manifest(tmp_path, create_element):
    rows = [row | {"camera": index % 3} for index, row in enumerate(make_embedding_rows())]
    actual = label_elements([create_element(**row) for row in rows], tmp_path / "actual", dataset="set")
    assert actual == label_embeddings(rows, tmp_path)


def test_result_is_independent_of_element_order(tmp_path, monkeypatch):
    monkeypatch.setattr("faceworth.transforms.import_elements._MAX_MEAN_SPLIT_ROWS", 30)
    rows = make_embedding_rows()
    expected = label_elements(rows, tmp_path)
    run = faceworth.read_run(tmp_path)
    assert run.counts["parts"] == 4
    random.Random(0).shuffle(rows)
    label_elements(rows, tmp_path)
    assert faceworth.read_run(tmp_path) == run  # Nothing was recomputed.

    changed = next(row for row in rows if row["sample_id"] == "000/1")
    changed["embedding_a"] = -np.array(changed["embedding_a"])
    actual = label_elements(rows, tmp_path)["000/1"]["mated_mean_a"]
    assert actual == pytest.approx(-expected["000/1"]["mated_mean_a"], abs=1e-6)


def test_images_are_embedded_once_and_references_are_selected(dataset, pop_embedded_counts, monkeypatch):
    monkeypatch.chdir(dataset.photos)
    expected = dataset.label(out=dataset.directory / "expected", references=[])
    pop_embedded_counts()
    samples = [Sample(name, int(name[:3])) for name in expected]
    options = dataset.options | {"references": []}
    actual = label_elements(samples, dataset.output_directory, **options)
    assert pop_embedded_counts() == {"tiny": 30}
    for name in ("uri", "role", "utility_tiny"):
        assert get_column(actual, name) == pytest.approx(get_column(expected, name), abs=1e-4)

    shutil.copy(dataset.photos / "000/1.png", dataset.photos / "000/9.png")
    elements = [*(sample._asdict() for sample in samples), {"uri": dataset.photos / "000/9.png", "subject": 0}]
    assert len(label_elements(elements, dataset.output_directory, **options)) == 31
    assert pop_embedded_counts()["tiny"] <= 1


def test_missing_field_is_null(tmp_path, monkeypatch):
    monkeypatch.setattr("faceworth.transforms.import_elements._MAX_MEAN_SPLIT_ROWS", 30)
    rows = make_embedding_rows()
    rows[1]["age"] = 31
    del rows[2]["role"], rows[2]["embedding_b"]
    labels = label_elements(rows, tmp_path)
    assert [labels[f"000/{index}"]["age"] for index in (1, 2)] == [31, None]
    assert (labels["000/2"]["role"], labels["000/2"]["utility_b"]) == ("probe", None)


@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (lambda rows: [], "empty"),
        (lambda rows: ["a.jpg"], "dict.*str"),
        (lambda rows: [{"photo": "a.jpg", "subject": "a"}], "uri.*photo"),
        (lambda rows: [{"subject": "a", "embedding_a": [1.0]}], "sample_id"),
        (lambda rows: [*rows, rows[3]], "duplicate sample_id: 000/3"),
        (lambda rows: [*rows[1:], rows[0] | {"subject": None}], "'000/0'.*subject"),
        (lambda rows: [*rows[1:], rows[0] | {"role": 1}], "role"),
    ],
)
def test_invalid_elements_name_the_cause(tmp_path, modify_rows, message):
    with pytest.raises(FaceworthError, match=message):
        label_elements(modify_rows(make_embedding_rows()), tmp_path)
