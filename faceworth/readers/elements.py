"""Reading the elements of a user's PCollection as the rows of a manifest."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from faceworth.readers.manifests.columns import REQUIRED_COLUMNS, find_aliases, is_manifest_header, rename_columns
from faceworth.readers.tables import TableBatch, map_written_names, normalize_header
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

SOURCE_NAME = "the PCollection"  # In messages, in place of a manifest's path


def convert_to_dict(element: Any) -> dict[str, Any]:
    """Return the fields of a mapping, a `beam.Row` or a named tuple. Raises FaceworthError for any other type."""
    fields = element._asdict() if hasattr(element, "_asdict") else element
    if not isinstance(fields, Mapping):
        raise FaceworthError(f"an element of {SOURCE_NAME} must be a dict or a beam.Row, not {type(element).__name__}")
    return {str(name): _convert_value(value) for name, value in fields.items()}


def validate_columns(names: Collection[str], options: JobOptions) -> set[str]:
    """Return the normalised column names. Raises FaceworthError if a required column is missing."""
    normalized_names = normalize_header(SOURCE_NAME, list(names))
    if not is_manifest_header(normalized_names, options):
        raise FaceworthError(f"{SOURCE_NAME} needs {REQUIRED_COLUMNS}; it has {', '.join(names)}")
    aliases = find_aliases(SOURCE_NAME, names, options)
    normalized_names.update(aliases.values())
    if "sample_id" not in normalized_names and "uri" not in normalized_names:
        raise FaceworthError(f"{SOURCE_NAME} has no order to number its elements by, so it needs a sample_id column")
    return normalized_names


def find_key_columns(names: Collection[str], options: JobOptions) -> tuple[str, str]:
    """Return the columns, as written, of an element's subject and id. Without a subject column, both are the id."""
    written_names = map_written_names(names)
    for alias, standard_name in find_aliases(SOURCE_NAME, names, options).items():
        written_names[standard_name] = alias
    id_column = written_names.get("sample_id") or written_names["uri"]
    subject_column = written_names.get("subject", id_column)
    return subject_column, id_column


def create_batch(rows: Iterable[dict[str, Any]], names: Collection[str], options: JobOptions) -> TableBatch:
    """Return `rows` as a table with the columns `names`, sorted by subject and id. A missing field is null."""
    subject_column, id_column = find_key_columns(names, options)

    def get_sort_key(row: dict[str, Any]) -> tuple[str, str]:
        return str(row.get(subject_column)), str(row.get(id_column))

    sorted_rows = sorted(rows, key=get_sort_key)
    table = pa.table({name: _create_column(sorted_rows, name) for name in names})
    row_labels = [repr(row.get(id_column)) for row in sorted_rows]
    return rename_columns(TableBatch(SOURCE_NAME, table, row_labels), options)


def _create_column(rows: list[dict[str, Any]], name: str) -> pa.Array:
    try:
        return pa.array([row.get(name) for row in rows], from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise FaceworthError(f"the {name} values of {SOURCE_NAME} have no common Arrow type: {error}") from None


def _convert_value(value: Any) -> Any:
    """Return a path as a string, and an array such as landmarks of shape (5, 2) with one dimension."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray):
        return value.ravel()
    return value
