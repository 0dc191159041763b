import csv

import numpy as np
import pyarrow as pa
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.imaging.alignment import TEMPLATE
from faceworth.readers.manifests.number_lists import parse_embeddings, parse_points
from faceworth.readers.tables import TableBatch, read_batches


def create_batch(name, *cells):
    return TableBatch("m.csv", pa.table({name: list(cells)}), range(2, 2 + len(cells)))


def format_numbers(numbers):
    return " ".join(str(number) for number in numbers)


@pytest.mark.parametrize("text", ["0.5 -0.25 1", "[0.5,-0.25,1]", "0,5 -0,25 1", "0,5;-0,25;1,0", "0,5, −0,25, 1"])
def test_embedding_is_read_in_any_spelling(text):
    assert parse_embeddings(create_batch("embedding_a", text), "embedding_a").to_pylist() == [[0.5, -0.25, 1]]


def test_decimal_commas_between_commas_are_an_error():
    with pytest.raises(FaceworthError, match="row 2.*decimal commas"):
        parse_embeddings(create_batch("embedding_a", "0,5,-0,25"), "embedding_a")


def test_invalid_points_are_errors_of_their_rows():
    point_arrays = [TEMPLATE, TEMPLATE.T, TEMPLATE[:, ::-1], TEMPLATE / 112, TEMPLATE[:4], TEMPLATE * np.nan]
    cells = [format_numbers(points.ravel()) for points in point_arrays]
    cells.append(" ".join(f"{x:.0f},{y:.0f}" for x, y in TEMPLATE))  # These are no decimal commas.
    lists, errors = parse_points(create_batch("landmarks", *cells), "landmarks")
    assert np.flatnonzero(lists.is_valid()).tolist() == [0, 6]
    for index, cause in enumerate(["x1 to x5", "y before x", "in pixels", "8 values", "NaN"], 1):
        assert cause in errors[index]


def test_detected_landmarks_of_every_pose_are_accepted(london):
    landmarks = faceworth.read_labels(london)["landmarks"].to_pylist()
    _, errors = parse_points(create_batch("landmarks", *landmarks), "landmarks")
    assert errors == {}


def test_long_cell_and_late_code_page_are_read_without_changing_the_hosts_limit(tmp_path):
    host_limit = csv.field_size_limit()
    long_cell = "0.12345678901234567890 " * 8192 + "1"
    text = "a,b\n" + f"x,{long_cell}\n" * 7 + "Zoë,1\n"
    (tmp_path / "m.csv").write_bytes(text.encode("cp1252"))
    (batch,) = read_batches(str(tmp_path / "m.csv"), {"a", "b"}.issubset, "a and b")
    assert batch.get_strings("a")[-1] == "Zoë"
    assert batch.get_strings("b")[0] == long_cell
    assert csv.field_size_limit() == host_limit
