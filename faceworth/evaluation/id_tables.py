"""Reading the tables that name images: pairs lists and score files, with or without a header."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
from more_itertools import peekable

from faceworth.evaluation.image_ids import IMAGE_EXTENSION
from faceworth.readers.tables import HeaderPredicate, TableBatch, normalize_header, read_batches
from faceworth.schemas.columns import normalize_column_name

_LINE_COLUMN = "\0line"  # No user's header has this name.
_CELLS_COLUMN = "\0cells"
_DELIMITERS = ("\t", ";", "|", ",")  # From the least likely to occur in a file name
_SPACES = " "
_MAX_QUOTED_LENGTH = 200  # Of a user's text in an error message: a line of a binary file may have any length.
_TRAILING_DECIMAL_COMMA_PATTERN = re.compile(r"\s[-+]?\d{1,20},\d{1,20}(?:[eE][-+]?\d{1,3})?$")
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.,eE+-]*")
_IMAGE_EXTENSION_PATTERN = re.compile(f"{IMAGE_EXTENSION}$")


def read_id_table(path: str, is_header: HeaderPredicate, expected_columns: str) -> Iterator[TableBatch]:
    """Yield the batches of a table. Without a header that `is_header` recognises, `get_cells` returns their rows."""
    batches = peekable(read_batches(path, is_header, expected_columns, _get_unsplit_format))
    if not batches:
        return
    first_table = batches.peek().table
    if first_table.column_names != [_LINE_COLUMN]:
        yield from batches
        return
    first_lines = first_table[_LINE_COLUMN].to_pylist()
    delimiter = _select_delimiter(first_lines)
    split_batches = (_split_batch(batch, delimiter) for batch in batches)
    first_cells = _split_line(first_lines[0], delimiter)
    first_names = {normalize_column_name(cell) for cell in first_cells}
    if is_header(first_names):
        yield from _apply_header(split_batches, first_cells)
    else:
        yield from split_batches


def get_cells(batch: TableBatch) -> list[list[str]] | None:
    """Return the cells of each row of a batch without a header, or None if it has one."""
    if batch.table.column_names != [_CELLS_COLUMN]:
        return None
    return batch.table[_CELLS_COLUMN].to_pylist()


def has_image_extension(text: str) -> bool:
    """Return whether `text` ends in the extension of an image file."""
    return _IMAGE_EXTENSION_PATTERN.search(text) is not None


def shorten_text(text: str) -> str:
    """Return the start of a user's text, to quote in an error message."""
    return text[:_MAX_QUOTED_LENGTH]


def _get_unsplit_format(_first_line: str) -> tuple[str, list[str]]:
    """Return a delimiter that no line has and one column name, so that `read_batches` yields whole lines."""
    return "\0", [_LINE_COLUMN]


def _select_delimiter(lines: list[str]) -> str:
    """Return the first delimiter that most lines have."""
    lines = [_remove_decimal_comma(line) for line in lines]
    for delimiter in _DELIMITERS:
        delimited_lines = [line for line in lines if delimiter in line.rstrip(delimiter)]
        if len(delimited_lines) > len(lines) / 2:
            return delimiter
    return _SPACES


def _remove_decimal_comma(line: str) -> str:
    """Remove the score from `a.jpg 0,5`, whose comma is no delimiter."""
    match = _TRAILING_DECIMAL_COMMA_PATTERN.search(line)
    if match is None:
        return line
    text_before_score = line[: match.start() + 1]  # With the white space, which may be a tab
    if any(delimiter in text_before_score for delimiter in _DELIMITERS):
        return line
    return line[: match.start()]


def _split_batch(batch: TableBatch, delimiter: str) -> TableBatch:
    """Return a batch of whole lines as one that `get_cells` reads."""
    rows = [_split_line(line, delimiter) for line in batch.table[_LINE_COLUMN].to_pylist()]
    table = pa.table({_CELLS_COLUMN: pa.array(rows, pa.list_(pa.string()))})
    return TableBatch(batch.source_name, table, batch.row_labels)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without quotation marks and without empty ones at either end."""
    line = line.strip(" \t,;|")
    if delimiter == _SPACES or delimiter not in line:
        words = [word.strip('"') for word in line.split()]
        return _join_paths(words)
    return [cell.strip(' \t"\N{NO-BREAK SPACE}') for cell in line.split(delimiter)]


def _join_paths(words: list[str]) -> list[str]:
    """Join the words of each path that has spaces, which ends at an image's extension."""
    cells: list[str] = []
    path_words: list[str] = []
    for word in words:
        if not path_words and _NUMBER_PATTERN.fullmatch(word):
            cells.append(word)
            continue
        path_words.append(word)
        if has_image_extension(word):
            cells.append(" ".join(path_words))
            path_words = []
    return cells + path_words


def _apply_header(batches: Iterable[TableBatch], header: list[str]) -> Iterator[TableBatch]:
    """Name the columns by the first row, which `read_batches` does not split at spaces."""
    for batch_index, batch in enumerate(batches):
        normalize_header(batch.source_name, header)  # Raises if a name is repeated
        start = 1 if batch_index == 0 else 0
        rows = batch.table[_CELLS_COLUMN][start:].to_pylist()
        for row_index, cells in enumerate(rows, start):
            if len(cells) != len(header):
                raise batch.create_error(row_index, f"{len(cells)} cells for {len(header)} columns")
        columns = {}
        for column_index, name in enumerate(header):
            columns[name] = pa.array([cells[column_index] for cells in rows], pa.string())
        yield TableBatch(batch.source_name, pa.table(columns), batch.row_labels[start:])
