"""Reading the table of `--corrections`."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN
from faceworth.readers.column_aliases import SUBJECT_COLUMNS
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import normalize_text
from faceworth.schemas.corrections import CORRECTION_ROW_SCHEMA, Action

_REQUIRED_COLUMNS = frozenset({"sample_id", "action"})
_PARQUET_SIGNATURE = b"PAR1"


def read_correction_rows(path: str) -> pa.Table:
    """Return the rows of the table at `path` in CORRECTION_ROW_SCHEMA. A table with only a header has none.

    Raises:
        FaceworthError: If the file is no such table, or a row lacks a cell or has an unknown action.
    """
    batches = read_batches(path, _REQUIRED_COLUMNS.issubset, "the columns sample_id and action")
    is_text = filesystem.read_bytes(path, 0, len(_PARQUET_SIGNATURE)) != _PARQUET_SIGNATURE
    tables = [CORRECTION_ROW_SCHEMA.empty_table()]
    for batch in batches:
        rows = pa.Table.from_pylist(list(_parse_rows(batch)), CORRECTION_ROW_SCHEMA)
        tables.append(_unescape_formulas(rows) if is_text else rows)
    return pa.concat_tables(tables).combine_chunks()


def _parse_rows(batch: TableBatch) -> Iterator[dict[str, str | None]]:
    datasets = batch.get_strings_or_empty("dataset")
    sample_ids = batch.get_strings_or_empty("sample_id")
    actions = batch.get_strings_or_empty("action")
    subjects = batch.get_strings_or_empty(*SUBJECT_COLUMNS)
    subject_datasets = batch.get_strings_or_empty("subject_dataset")
    for index, row_label in enumerate(batch.row_labels):
        try:
            action = Action(actions[index].lower())
        except ValueError:
            cause = f"the action must be one of {', '.join(Action)}, not {actions[index]!r}"
            raise batch.create_error(index, cause) from None
        if not sample_ids[index]:
            raise batch.create_error(index, "the sample_id is empty")
        row = {
            "row_label": str(row_label),
            "dataset": datasets[index] or None,
            "sample_id": sample_ids[index],
            "action": action.value,
        }
        if action is Action.MOVE:
            if not subjects[index]:
                raise batch.create_error(index, f"the action move needs a subject for {sample_ids[index]}")
            row["subject"] = normalize_text(subjects[index])
            row["subject_dataset"] = subject_datasets[index] or None
        yield row


def _unescape_formulas(rows: pa.Table) -> pa.Table:
    """Remove the apostrophes that stop a spreadsheet from evaluating cells."""
    columns = [pc.replace_substring_regex(column, ESCAPED_FORMULA_PATTERN, r"\1") for column in rows.columns]
    return pa.table(columns, schema=rows.schema)
