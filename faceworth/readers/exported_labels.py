"""Reading faceworth's own rows, such as an edited `export --format csv`, as a manifest.

The results are dropped, so that each image has the data set, id and URI that it had, and its embeddings are reused.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN
from faceworth.readers.samples import NO_SUBJECT_LABELS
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
_OUTPUT_COLUMNS = create_labels_schema([""], [""], has_variants=True).names  # A model's columns end in an underscore.
_MODEL_PREFIXES = tuple(name for name in _OUTPUT_COLUMNS if name.endswith("_"))
# An editor may delete any column, and another manifest may have one of these by chance.
_TYPICAL_COLUMNS = frozenset({"status", "face_count", "band", "flags", "eye_distance", "image_digest", "landmarks"})
_MIN_TYPICAL_COLUMNS = 3


def is_export(column_names: Iterable[str]) -> bool:
    """Return whether a table with these columns is the output of `label` or `score`."""
    names = set(map(normalize_column_name, column_names))
    return names >= {"dataset", "sample_id", "uri"} and len(names & _TYPICAL_COLUMNS) >= _MIN_TYPICAL_COLUMNS


def unescape_cells(batch: TableBatch) -> TableBatch:
    """Return `batch` without the apostrophes that stop a spreadsheet from evaluating a cell."""
    columns = [
        pc.replace_substring_regex(column, ESCAPED_FORMULA_PATTERN, r"\1") if column.type == pa.string() else column
        for column in batch.table.columns
    ]
    return TableBatch(batch.source_name, pa.table(columns, batch.table.column_names), batch.row_labels)


def select_photos(batch: TableBatch, source: Input, skipped: SkippedFiles) -> TableBatch:
    """Return the rows that belong to `source` and are not variants, without their results."""
    batch = unescape_cells(batch)
    if source.layout == EXPORT_LAYOUT:
        batch = batch.filter_rows(np.array(batch.get_strings("dataset")) == source.dataset)
    is_variant = np.array(batch.get_strings("source_sample_id") or [""] * len(batch.table), bool)
    for sample_id in batch.filter_rows(is_variant).get_strings("sample_id") or []:
        skipped.add(SkipReason.VARIANT, sample_id)
    batch = batch.filter_rows(~is_variant)
    return TableBatch(batch.source_name, drop_results(batch.table), batch.row_labels)


def drop_results(table: pa.Table) -> pa.Table:
    """Return the input and pass-through columns of an export, in which an empty subject means none."""
    columns = {}
    for written_name in table.column_names:
        name = normalize_column_name(written_name)
        if name == "subject":
            columns[written_name] = table[written_name].cast(pa.string()).fill_null(NO_SUBJECT_LABELS[0])
        elif name in _INPUT_COLUMNS or not (name in _OUTPUT_COLUMNS or name.startswith(_MODEL_PREFIXES)):
            columns[written_name] = table[written_name]
    return pa.table(columns)
