"""Reading the tables that name images: pairs lists and score files, with or without a header."""

import itertools
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from faceworth.evaluation.image_ids import IMAGE_EXTENSION
from faceworth.readers.tables import HeaderPredicate, TableBatch, normalize_header, read_batches
from faceworth.schemas.columns import normalize_column_name

_LINE_COLUMN = "\0line"  # No user's header has this name.
_CELLS_COLUMN = "\0cells"
_DELIMITERS = ("\t", ";", "|", ",")  # From the least likely to occur in a file name
_SPACES = " "
_ends_in_decimal_comma = re.compile(r"\s[-+]?\d{1,20},\d{1,20}(?:[eE][-+]?\d{1,3})?$").search
_is_number = re.compile(r"[-+]?\d[\d.,eE+-]*").fullmatch
has_image_extension = re.compile(f"{IMAGE_EXTENSION}$").search


def read_id_table(path: str, is_header: HeaderPredicate, expected_columns: str) -> Iterator[TableBatch]:
    """Yield the batches of a table. Without a header that `is_header` recognises, `get_cells` returns their rows."""
    batches = read_batches(path, is_header, expected_columns, lambda _: ("\0", [_LINE_COLUMN]))
    first_batch = next(batches, None)
    if first_batch is None:
        return
    batches = itertools.chain([first_batch], batches)
    if first_batch.table.column_names != [_LINE_COLUMN]:
        yield from batches
        return
    first_lines = first_batch.table[_LINE_COLUMN].to_pylist()
    delimiter = _select_delimiter(first_lines)
    first_cells = _split_line(first_lines[0], delimiter)
    split_batches = (_split_batch(batch, delimiter) for batch in batches)
    if is_header(set(map(normalize_column_name, first_cells))):
        yield from _apply_header(split_batches, first_cells)
    else:
        yield from split_batches


def get_cells(batch: TableBatch) -> list[list[str]] | None:
    """Return the cells of each row of a batch without a header, or None if it has one."""
    return batch.table[_CELLS_COLUMN].to_pylist() if batch.table.column_names == [_CELLS_COLUMN] else None


def _select_delimiter(lines: list[str]) -> str:
    """Return the first delimiter that most lines have."""
    lines = list(map(_remove_decimal_comma, lines))
    for delimiter in _DELIMITERS:
        if sum(delimiter in line.rstrip(delimiter) for line in lines) > len(lines) / 2:
            return delimiter
    return _SPACES


def _remove_decimal_comma(line: str) -> str:
    """Remove the score from `a.jpg 0,5`, whose comma is no delimiter."""
    match = _ends_in_decimal_comma(line)
    if match is None or any(delimiter in line[: match.start() + 1] for delimiter in _DELIMITERS):
        return line
    return line[: match.start()]


def _split_batch(batch: TableBatch, delimiter: str) -> TableBatch:
    rows = [_split_line(line, delimiter) for line in batch.table[_LINE_COLUMN].to_pylist()]
    return TableBatch(
        batch.source_name, pa.table({_CELLS_COLUMN: pa.array(rows, pa.list_(pa.string()))}), batch.row_labels
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without quotation marks and without empty ones at either end."""
    line = line.strip(" \t,;|")
    if delimiter == _SPACES or delimiter not in line:
        return _join_paths([word.strip('"') for word in line.split()])
    return [cell.strip(' \t"\xa0') for cell in line.split(delimiter)]


def _join_paths(words: list[str]) -> list[str]:
    """Join the words of each path that has spaces, which ends at an image's extension."""
    cells: list[str] = []
    pending: list[str] = []
    for word in words:
        if _is_number(word) and not pending:
            cells.append(word)
            continue
        pending.append(word)
        if has_image_extension(word):
            cells.append(" ".join(pending))
            pending = []
    return cells + pending


def _apply_header(batches: Iterable[TableBatch], header: list[str]) -> Iterator[TableBatch]:
    """Name the columns by the first row, which `read_batches` does not split at spaces."""
    for batch_index, batch in enumerate(batches):
        normalize_header(batch.source_name, header)
        start = 1 if batch_index == 0 else 0
        rows = (get_cells(batch) or [])[start:]
        for index, cells in enumerate(rows, start):
            if len(cells) != len(header):
                raise batch.create_error(index, f"{len(cells)} cells for {len(header)} columns")
        columns = {name: pa.array([cells[index] for cells in rows], pa.string()) for index, name in enumerate(header)}
        yield TableBatch(batch.source_name, pa.table(columns), batch.row_labels[start:])
