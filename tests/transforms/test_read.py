import datetime

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.typehints.schemas import schema_from_element_type

import faceworth
from faceworth import FaceworthError
from faceworth.transforms import ReadLabels
from tests.helpers import label_embeddings, make_embedding_rows, read_rows_by_id
from tests.transforms.helpers import apply_transform, collect_elements, create_pipeline, open_embeddings_job


def collect_encoded_rows(rows):
    """Return the rows as dictionaries, after a shuffle has encoded them with their schema."""
    field_names = [field.name for field in schema_from_element_type(rows.element_type).fields]
    elements = collect_elements(rows | "Encode" >> beam.Reshuffle() | beam.Map(lambda row: row._asdict()))
    assert all(list(element) == field_names for element in elements)
    return {element["sample_id"]: element for element in elements}


def test_default_is_one_arrow_table_for_each_file(tmp_path, small_partitions):
    label_embeddings(make_embedding_rows(), tmp_path)
    tables = apply_transform(ReadLabels(), tmp_path / "out")
    assert len(tables) == faceworth.read_run(tmp_path / "out").counts["parts"] > 1
    assert pa.concat_tables(tables).sort_by("sample_id") == faceworth.read_labels(tmp_path / "out")


def test_rows_of_a_finished_run_equal_its_labels(dataset):
    expected = dataset.label()
    directories = create_pipeline() | beam.Create([str(dataset.output_directory)])
    assert collect_encoded_rows(directories | ReadLabels(as_rows=True)) == expected


def test_rows_after_label_faces_have_the_manifests_columns_as_identifiers(tmp_path):
    extras = {"age": 31, "Label": 0.5, "@note": "x", "class": True, "taken": datetime.date(2020, 1, 2)}
    with open_embeddings_job([row | extras for row in make_embedding_rows()], tmp_path) as job:
        rows = collect_encoded_rows(create_pipeline() | faceworth.LabelFaces(job) | ReadLabels(as_rows=True))
    actual = rows["000/1"]
    expected = read_rows_by_id(tmp_path / "out")["000/1"]
    assert list(actual.items())[:-5] == list(expected.items())[:-5]
    assert dict(list(actual.items())[-5:]) == {
        "age": 31,
        "input_Label": 0.5,
        "input__note": "x",
        "input_class": True,
        "taken": "2020-01-02",
    }


@pytest.mark.parametrize(
    ("create_element", "comparators", "expected"),
    [
        (beam.Row, [], {"age": 31}),
        (dict, ["a", "b"], {"other_columns": {"age": "31"}}),
    ],
)
def test_rows_after_a_pcollection_lose_no_column(tmp_path, create_element, comparators, expected):
    samples = [create_element(**row, age=31) for row in make_embedding_rows()]
    with faceworth.open_job(None, tmp_path, comparators=comparators, report=False) as job:
        directories = create_pipeline() | beam.Create(samples) | faceworth.LabelFaces(job)
        actual = collect_encoded_rows(directories | ReadLabels(as_rows=True))["000/1"]
    labels = read_rows_by_id(tmp_path)["000/1"]
    assert actual == {name: value for name, value in labels.items() if name != "age"} | expected


def test_rows_are_accepted_by_a_schema_aware_sink_and_aggregation(tmp_path):
    labels = label_embeddings(make_embedding_rows(), tmp_path)
    rows = create_pipeline() | beam.Create([str(tmp_path / "out")]) | ReadLabels(as_rows=True)
    _ = rows | beam.io.WriteToParquet(str(tmp_path / "rows"), shard_name_template="")
    counts = rows | beam.GroupBy("role").aggregate_field("subject", beam.combiners.CountCombineFn(), "row_count")
    assert sorted(collect_elements(counts | beam.Map(tuple))) == [("probe", 84), ("reference", 12)]
    assert {row["sample_id"]: row for row in pq.read_table(tmp_path / "rows").to_pylist()} == labels


def test_unknown_schema_fails_when_the_graph_is_built_unless_a_run_is_named(tmp_path):
    expected = label_embeddings(make_embedding_rows(), tmp_path)
    directories = create_pipeline() | beam.Create(["out"]) | beam.Map(lambda name: str(tmp_path / name))
    with pytest.raises(FaceworthError, match="schema_from"):
        _ = directories | "Unknown" >> ReadLabels(as_rows=True)
    directories = create_pipeline() | beam.Create(["out"]) | beam.Map(lambda name: str(tmp_path / name))
    assert collect_encoded_rows(directories | ReadLabels(as_rows=True, schema_from=tmp_path / "out")) == expected
