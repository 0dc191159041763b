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
from faceworth.readers.inputs import describe_manifest, list_shards
from faceworth.readers.manifest import read_first_rows
from faceworth.readers.manifest_columns import find_aliases, list_extra_columns, rename_aliases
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
        names = self._get_field_names()
        types = (_get_python_type(field.type) | None for field in self.columns)
        overflow = [(OVERFLOW_FIELD, Mapping[str, str])] if self.is_partial else []
        return RowTypeConstraint.from_fields([*zip(names, types, strict=True), *overflow])

    def convert_to_rows(self, labels: pa.Table) -> Iterator[beam.Row]:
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
        """Beam requires Python identifiers that do not start with an underscore."""
        names: list[str] = []
        for column in self.columns.names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", column)
            while not name[:1].isalpha() or keyword.iskeyword(name) or name in (*names, OVERFLOW_FIELD):
                name = f"input_{name}"
            names.append(name)
        return names


def read_row_schema(output_directories: Sequence[PathLike]) -> RowSchema:
    """Return the union of the columns of finished runs."""
    schemas = (parquet_files.read_table(list_label_files(directory)[0]).schema for directory in output_directories)
    return RowSchema(unify_extra_fields(field for schema in schemas for field in schema))


def predict_row_schema(job: Job, element_type: Any) -> RowSchema:
    """Return the columns of the labels that `job` will write. `element_type` is that of its PCollection, if any."""
    if job.reads_pcollection:
        tables = [schema.empty_table() for schema in _convert_to_arrow_schemas(element_type)]
        manifests = [rename_aliases(t, find_aliases(SOURCE_NAME, t.column_names, job.options)) for t in tables]
    else:
        paths = [list_shards(source)[0] for source in job.inputs if source.kind in ("manifest", "embeddings")]
        manifests = [read_first_rows(path, job.options) for path in paths]
    comparator_names = job.comparator_names or _predict_comparator_names(job, manifests)
    schema = create_labels_schema(
        comparator_names, parse_name_value_pairs(job.label_options.on_top, "--on-top"), job.label_options.augment > 0
    )
    extra_schema = unify_extra_fields(table.field(name) for table in manifests for name in list_extra_columns(table))
    return RowSchema(append_extra_fields(schema, extra_schema), is_partial=job.reads_pcollection and not manifests)


def _predict_comparator_names(job: Job, manifests: list[pa.Table]) -> list[str]:
    columns = [normalize_column_name(name) for manifest in manifests for name in manifest.column_names]
    source = describe_manifest("", "", columns, job.options)
    if source.kind == "embeddings":
        return resolve_models(replace(job, inputs=(source,)), columns).comparator_names
    return predict_comparator_names(job.options)


def _convert_to_arrow_schemas(element_type: Any) -> list[pa.Schema]:
    """Return the schema of the elements, or nothing if they have none."""
    try:
        fields = named_fields_from_element_type(element_type)
    except (TypeError, ValueError):
        return []
    return [pa.schema({name: _get_arrow_type(hint) for name, hint in sorted(fields, key=lambda field: field[0])})]


def _get_arrow_type(hint: Any) -> pa.DataType:
    """A column of any other type is declared as a string."""
    arguments = [item for item in get_args(hint) if item is not type(None)]
    if arguments and hint == arguments[0] | None:  # An optional type
        return _get_arrow_type(arguments[0])
    try:
        return pa.from_numpy_dtype(hint) if hint not in (str, bytes) else {str: pa.string(), bytes: pa.binary()}[hint]
    except (TypeError, pa.ArrowException):
        return pa.string()


def _get_python_type(arrow_type: pa.DataType) -> Any:
    """A column of any other type, such as a timestamp or a struct, becomes a string."""
    if pa.types.is_list(arrow_type) and arrow_type.value_type in (pa.string(), pa.float32()):
        return Sequence[_get_python_type(arrow_type.value_type)]  # type: ignore[misc]
    predicates = {
        int: pa.types.is_integer,
        float: pa.types.is_floating,
        bool: pa.types.is_boolean,
        bytes: pa.types.is_binary,
    }
    return next((python_type for python_type, predicate in predicates.items() if predicate(arrow_type)), str)


def _convert_column(labels: pa.Table, field: pa.Field) -> list[Any]:
    if field.name not in labels.column_names:
        return [None] * len(labels)
    values = labels[field.name].to_pylist()
    if _get_python_type(field.type) is str and labels[field.name].type != pa.string():
        return [None if value is None else str(value) for value in values]
    return values
