"""Writing tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from faceworth import filesystem

ESCAPED_FORMULA_PATTERN = r"^'([=+\-@'])"  # Replacing it with its group undoes the escaping of `write_csv`.


def write_csv(tables: Iterable[pa.Table], path: str) -> int:
    """Write UTF-8 with a BOM, escaping cells that would be evaluated as formulas. Return the row count."""
    row_count = 0
    with filesystem.open_atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text)
        for index, table in enumerate(tables):
            if index == 0:
                writer.writerow(map(_format_cell, table.column_names))
            writer.writerows(zip(*map(_format_column, table.columns), strict=True))
            row_count += len(table)
        text.detach()
    return row_count


def _format_column(column: pa.ChunkedArray) -> Iterable[Any]:
    is_numeric = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    return column.cast(pa.string()).to_pylist() if is_numeric else map(_format_cell, column.to_pylist())


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], float):
        return "[" + " ".join(f"{number:.2f}" for number in value) + "]"
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] in ("\t", "\r", "'") else text
