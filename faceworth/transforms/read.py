"""Reading the labels of finished runs in a pipeline."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import apache_beam as beam
import pyarrow as pa

from faceworth.filesystem import parquet_files
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.storage.labels import list_label_files
from faceworth.transforms.fan_out import DataclassTransform
from faceworth.transforms.row_schema import RowSchema, read_row_schema


@runtime_checkable
class LabelSource(Protocol):
    """A transform that outputs the directory of labels that it has yet to write."""

    def predict_row_schema(self, element_type: Any) -> RowSchema:
        """Return the columns of those labels, given the type of the input's elements."""


@dataclass(eq=False, kw_only=True)
class ReadLabels(DataclassTransform):
    """Read the labels of finished runs.

    Input: output directories, such as the output of `LabelFaces`.
    Output: one Arrow table for each file of labels, or with `as_rows` one `beam.Row` for each image.

    Args:
        as_rows: Whether to yield rows with a Beam schema, for SQL, BigQuery or any other sink. docs/pipelines.md
            describes the fields.
        schema_from: A finished run whose columns the rows are to have. It is required with `as_rows` unless the input
            comes directly from `LabelFaces` or `beam.Create`.

    Raises:
        FaceworthError: When the graph is built, if the schema is unknown. On a worker, if a run is incomplete.
    """

    as_rows: bool = False
    schema_from: PathLike | None = None

    def expand(self, directories: beam.PCollection) -> beam.PCollection:
        """Read the files of labels in parallel."""
        if directories.element_type is Run:
            raise FaceworthError("ReadLabels takes output directories; apply it to the output of LabelFaces")
        tables = (
            directories
            | "ListFiles" >> beam.FlatMap(list_label_files).with_input_types(Any)
            | beam.Reshuffle()
            | "ReadFiles" >> beam.Map(parquet_files.read_table).with_output_types(pa.Table)
        )
        if not self.as_rows:
            return tables
        schema = read_row_schema([self.schema_from]) if self.schema_from else _find_row_schema(directories)
        convert_to_rows = beam.FlatMap(lambda labels: schema.convert_to_rows(labels))
        return tables | "ConvertToRows" >> convert_to_rows.with_output_types(schema.create_type_hint())


def _find_row_schema(directories: beam.PCollection) -> RowSchema:
    """Ask the transform that produces `directories`, or a composite transform that contains it."""
    node = directories.producer
    while node:
        if isinstance(node.transform, LabelSource):
            return node.transform.predict_row_schema(node.inputs[0].element_type)
        if isinstance(node.transform, beam.Create):
            return read_row_schema(node.transform.values)
        node = node.parent
    raise FaceworthError(
        "ReadLabels(as_rows=True) needs the columns when the graph is built; apply it directly to LabelFaces or "
        "beam.Create, or pass schema_from=OUTPUT_DIRECTORY"
    )
