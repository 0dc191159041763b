"""Writing tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from faceworth import filesystem

# Unicode's white space. Unlike Python's `\s`, that of Arrow's regular expressions matches only ASCII.
_WHITE_SPACE = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
# A spreadsheet evaluates a cell that begins with one of four signs, even after spaces, and may do so after a tab or a
# carriage return. A leading apostrophe is escaped too, so that the escaping can be undone.
_ESCAPED_PREFIX = rf"{_WHITE_SPACE}*[=+\-@]|[\t\r']"
_ESCAPED_PREFIX_PATTERN = re.compile(_ESCAPED_PREFIX)
ESCAPED_FORMULA_PATTERN = f"^'({_ESCAPED_PREFIX})"  # Replacing it with its group undoes the escaping of `write_csv`.


def write_csv(tables: Iterable[pa.Table], path: str) -> int:
    """Write UTF-8 with a BOM, escaping cells that would be evaluated as formulas. Return the row count."""
    row_count = 0
    with filesystem.open_atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text)
        for index, table in enumerate(tables):
            if index == 0:
                writer.writerow(_escape_formula(name) for name in table.column_names)
            columns = [_format_column(column) for column in table.columns]
            writer.writerows(zip(*columns, strict=True))
            row_count += len(table)
        text.detach()  # Flushes, and leaves closing to `open_atomic`
    return row_count


def _format_column(column: pa.ChunkedArray) -> list[str | None]:
    """Return the text of each cell. Numbers are never escaped, so that a negative one stays a number."""
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.cast(pa.string()).to_pylist()
    return [_escape_formula(_format_value(value)) for value in column.to_pylist()]


def _format_value(value: Any) -> str:
    """Return the text of a value that is no number. A list is separated by spaces."""
    if value is None:
        return ""
    if not isinstance(value, list):
        return str(value)
    if value and isinstance(value[0], float):
        numbers = " ".join(f"{number:.2f}" for number in value)
        return f"[{numbers}]"
    return " ".join(str(item) for item in value)


def _escape_formula(text: str) -> str:
    """Return `text`, with a leading apostrophe if a spreadsheet could evaluate it."""
    if _ESCAPED_PREFIX_PATTERN.match(text):
        return f"'{text}"
    return text
