"""The Beam schema of the labels, which must be known when the graph is built."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import apache_beam as beam
import pyarrow as pa
from apache_beam.typehints.row_type import RowTypeConstraint
from apache_beam.typehints.schemas import named_fields_from_element_type

from faceworth.filesystem import parquet_files
from faceworth.models.specs import predict_comparator_names, resolve_models
from faceworth.readers.elements import SOURCE_NAME
from faceworth.readers.formats.manifest import describe_manifest
from faceworth.readers.manifests.columns import find_aliases, list_extra_columns, rename_aliases
from faceworth.readers.registry import create_reader
from faceworth.schemas.columns import (
    append_extra_fields,
    create_labels_schema,
    normalize_column_name,
    unify_extra_fields,
)
from faceworth.schemas.job import Job
from faceworth.schemas.options import PathLike, parse_name_value_pairs
from faceworth.storage.labels import list_label_files

OVERFLOW_FIELD = "other_columns"


@dataclass(frozen=True)
class RowSchema:
    """The columns that become fields of a row.

    If the schema `is_partial`, any further columns are strings in the map field OVERFLOW_FIELD.
    """

    columns: pa.Schema
    is_partial: bool = False

    def create_type_hint(self) -> RowTypeConstraint:
        """Return the Beam type of a row."""
        fields = []
        for name, field in zip(self._get_field_names(), self.columns, strict=True):
            fields.append((name, _get_python_type(field.type) | None))
        if self.is_partial:
            fields.append((OVERFLOW_FIELD, Mapping[str, str]))
        return RowTypeConstraint.from_fields(fields)

    def convert_to_rows(self, labels: pa.Table) -> Iterator[beam.Row]:
        """Yield each row of `labels` with this schema's fields."""
        columns = {
            name: _convert_column(labels, field)
            for name, field in zip(self._get_field_names(), self.columns, strict=True)
        }
        if self.is_partial:
            other_rows = labels.select([name for name in labels.column_names if name not in self.columns.names])
            columns[OVERFLOW_FIELD] = [
                {name: str(value) for name, value in row.items() if value is not None} for row in other_rows.to_pylist()
            ]
        for values in zip(*columns.values(), strict=True):
            yield beam.Row(**dict(zip(columns, values, strict=True)))

    def _get_field_names(self) -> list[str]:
        """Return each column's name as Beam requires it: a Python identifier without a leading underscore."""
        names: list[str] = []
        for column in self.columns.names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", column)
            while not name[:1].isalpha() or keyword.iskeyword(name) or name in (*names, OVERFLOW_FIELD):
                name = f"input_{name}"
            names.append(name)
        return names


def read_row_schema(output_directories: Sequence[PathLike]) -> RowSchema:
    """Return the union of the columns of finished runs."""
    fields = []
    for directory in output_directories:
        first_path = list_label_files(directory)[0]
        fields += parquet_files.read_table(first_path).schema
    return RowSchema(unify_extra_fields(fields))


def predict_row_schema(job: Job, element_type: Any) -> RowSchema:
    """Return the columns of the labels that `job` will write. `element_type` is that of its PCollection, if any."""
    if job.reads_pcollection:
        manifests = _create_empty_manifests(job, element_type)
    else:
        tables = [create_reader(source, job.options).read_first_rows() for source in job.inputs]
        manifests = [table for table in tables if table is not None]
    comparator_names = job.comparator_names or _predict_comparator_names(job, manifests)
    on_top_names = parse_name_value_pairs(job.label_options.on_top, "--on-top")
    schema = create_labels_schema(comparator_names, on_top_names, has_variants=job.label_options.augment > 0)
    extra_schema = unify_extra_fields(table.field(name) for table in manifests for name in list_extra_columns(table))
    return RowSchema(append_extra_fields(schema, extra_schema), is_partial=job.reads_pcollection and not manifests)


def _predict_comparator_names(job: Job, manifests: list[pa.Table]) -> list[str]:
    columns = [normalize_column_name(name) for manifest in manifests for name in manifest.column_names]
    source = describe_manifest("", "", columns, job.options)
    if not source.has_images:
        return resolve_models(replace(job, inputs=(source,)), columns).comparator_names
    return predict_comparator_names(job.options)


def _create_empty_manifests(job: Job, element_type: Any) -> list[pa.Table]:
    """Return one table with the columns of the elements, or none if they have no schema."""
    try:
        hints = dict(named_fields_from_element_type(element_type))
    except (TypeError, ValueError):
        return []
    schema = pa.schema({name: _get_arrow_type(hints[name]) for name in sorted(hints)})
    aliases = find_aliases(SOURCE_NAME, schema.names, job.options)
    return [rename_aliases(schema.empty_table(), aliases)]


def _get_arrow_type(hint: Any) -> pa.DataType:
    """Return the Arrow type of a field's type hint, or a string for a type that has none."""
    arguments = [item for item in get_args(hint) if item is not type(None)]
    if arguments and hint == arguments[0] | None:  # An optional type
        return _get_arrow_type(arguments[0])
    if hint is str:
        return pa.string()
    if hint is bytes:
        return pa.binary()
    try:
        return pa.from_numpy_dtype(hint)
    except (TypeError, pa.ArrowException):
        return pa.string()


def _get_python_type(arrow_type: pa.DataType) -> Any:
    """Return the type of a column's field. Any other type, such as a timestamp or a struct, becomes a string."""
    if pa.types.is_list(arrow_type) and arrow_type.value_type in (pa.string(), pa.float32()):
        return Sequence[_get_python_type(arrow_type.value_type)]  # type: ignore[misc]
    if pa.types.is_integer(arrow_type):
        return int
    if pa.types.is_floating(arrow_type):
        return float
    if pa.types.is_boolean(arrow_type):
        return bool
    if pa.types.is_binary(arrow_type):
        return bytes
    return str


def _convert_column(labels: pa.Table, field: pa.Field) -> list[Any]:
    if field.name not in labels.column_names:
        return [None] * len(labels)
    values = labels[field.name].to_pylist()
    if _get_python_type(field.type) is str and labels[field.name].type != pa.string():
        return [None if value is None else str(value) for value in values]
    return values
