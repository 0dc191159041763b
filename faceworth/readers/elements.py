"""Reading the elements of a user's PCollection as the rows of a manifest."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from faceworth.readers.manifest import rename_columns
from faceworth.readers.manifest_columns import REQUIRED_COLUMNS, find_aliases, is_manifest_header
from faceworth.readers.tables import TableBatch, normalize_header
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

SOURCE_NAME = "the PCollection"


def convert_to_dict(element: Any) -> dict[str, Any]:
    """Return the fields of a mapping, a `beam.Row` or a named tuple."""
    fields = element._asdict() if hasattr(element, "_asdict") else element
    if not isinstance(fields, Mapping):
        raise FaceworthError(f"an element of {SOURCE_NAME} must be a dict or a beam.Row, not {type(element).__name__}")
    return {str(name): _convert_value(value) for name, value in fields.items()}


def validate_columns(names: Collection[str], options: JobOptions) -> set[str]:
    """Return the normalised column names. Raises FaceworthError if a required column is missing."""
    normalized = normalize_header(SOURCE_NAME, list(names))
    if not is_manifest_header(normalized, options):
        raise FaceworthError(f"{SOURCE_NAME} needs {REQUIRED_COLUMNS}; it has {', '.join(names)}")
    normalized |= set(find_aliases(SOURCE_NAME, names, options).values())
    if normalized.isdisjoint({"sample_id", "uri"}):
        raise FaceworthError(f"{SOURCE_NAME} has no order to number its elements by, so it needs a sample_id column")
    return normalized


def find_key_columns(names: Collection[str], options: JobOptions) -> tuple[str, str]:
    """Return the columns, as written, of an element's subject and id. Without a subject column, both are the id."""
    written_names = {normalize_column_name(name): name for name in names}
    written_names |= {name: alias for alias, name in find_aliases(SOURCE_NAME, names, options).items()}
    id_column = written_names.get("sample_id") or written_names["uri"]
    return written_names.get("subject", id_column), id_column


def create_batch(rows: Iterable[dict[str, Any]], names: Collection[str], options: JobOptions) -> TableBatch:
    """Return `rows` as a table with the columns `names`, sorted by subject and id. A missing field is null."""
    subject_column, id_column = find_key_columns(names, options)
    rows = sorted(rows, key=lambda row: (str(row.get(subject_column)), str(row.get(id_column))))
    columns = {}
    for name in names:
        try:
            columns[name] = pa.array([row.get(name) for row in rows], from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise FaceworthError(f"the {name} values of {SOURCE_NAME} have no common Arrow type: {error}") from None
    return rename_columns(
        TableBatch(SOURCE_NAME, pa.table(columns), [repr(row.get(id_column)) for row in rows]), options
    )


def _convert_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.ravel() if isinstance(value, np.ndarray) else value  # Landmarks of shape (5, 2)
