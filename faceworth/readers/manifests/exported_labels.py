"""Reading faceworth's own rows, such as an edited `export --format csv`, as a manifest.

The results are dropped, so that each image has the data set, id and URI that it had, and its embeddings are reused.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN
from faceworth.readers.reader import NO_SUBJECT_LABELS
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import create_labels_schema, normalize_column_name
from faceworth.schemas.job import Input
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

EXPORT_LAYOUT = "export"  # Of an Input that consists of those rows of an export that have its `dataset`
EXPORT_NOTE = (
    "these rows are a run's output, so its results are computed again; to use its box and landmarks as given, "
    "delete the column dataset"
)

_INPUT_COLUMNS = ("sample_id", "uri", "subject", "role")
# With an empty model name, the name of each model's column is only its prefix, which ends in an underscore.
_OUTPUT_COLUMNS = create_labels_schema([""], [""], has_variants=True).names
_MODEL_COLUMN_PREFIXES = tuple(name for name in _OUTPUT_COLUMNS if name.endswith("_"))
_IDENTIFYING_COLUMNS = frozenset({"dataset", "sample_id", "uri"})
_TYPICAL_COLUMNS = frozenset({"status", "face_count", "band", "flags", "eye_distance", "image_digest", "landmarks"})
_MIN_TYPICAL_COLUMNS = 3  # An editor may delete any column, and another manifest may have one of them by chance.


def is_export(column_names: Iterable[str]) -> bool:
    """Return whether a table with these columns is the output of `label` or `score`."""
    names = {normalize_column_name(name) for name in column_names}
    return _IDENTIFYING_COLUMNS.issubset(names) and len(names & _TYPICAL_COLUMNS) >= _MIN_TYPICAL_COLUMNS


def unescape_cells(batch: TableBatch) -> TableBatch:
    """Return `batch` without the apostrophes that stop a spreadsheet from evaluating a cell."""
    columns = []
    for column in batch.table.columns:
        if column.type == pa.string():
            column = pc.replace_substring_regex(column, ESCAPED_FORMULA_PATTERN, r"\1")
        columns.append(column)
    return replace(batch, table=pa.table(columns, batch.table.column_names))


def select_photos(batch: TableBatch, source: Input, skipped: SkippedFiles) -> TableBatch:
    """Return the rows that belong to `source` and are not variants, without their results."""
    batch = unescape_cells(batch)
    if source.layout == EXPORT_LAYOUT:
        datasets = np.array(batch.get_strings("dataset"))
        batch = batch.filter_rows(datasets == source.dataset)
    source_ids = batch.get_strings_or_empty("source_sample_id")
    is_variant = np.array([source_id != "" for source_id in source_ids], bool)
    for sample_id in batch.filter_rows(is_variant).get_strings_or_empty("sample_id"):
        skipped.add(SkipReason.VARIANT, sample_id)
    photos = batch.filter_rows(~is_variant)
    return replace(photos, table=drop_results(photos.table))


def drop_results(table: pa.Table) -> pa.Table:
    """Return the input and pass-through columns of an export, in which an empty subject means none."""
    columns = {}
    for written_name in table.column_names:
        name = normalize_column_name(written_name)
        if name == "subject":
            columns[written_name] = table[written_name].cast(pa.string()).fill_null(NO_SUBJECT_LABELS[0])
        elif not _is_result_column(name):
            columns[written_name] = table[written_name]
    return pa.table(columns)


def _is_result_column(name: str) -> bool:
    if name in _INPUT_COLUMNS:
        return False
    return name in _OUTPUT_COLUMNS or name.startswith(_MODEL_COLUMN_PREFIXES)
