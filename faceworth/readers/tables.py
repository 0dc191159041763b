"""Reading a user's table: Parquet, or delimited text in any common encoding and dialect."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.readers import delimited_text
from faceworth.readers.delimited_text import HeaderPredicate, TextHeader
from faceworth.readers.parquet_images import find_image_column, list_embedded_images
from faceworth.readers.unsupported_formats import reject_unsupported_format
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

# Receives the first line of a file without a header. Returns the delimiter and the column names, or None.
type HeaderInference = Callable[[str], tuple[str, list[str]] | None]

BATCH_ROWS = 2048  # Enough to amortise each Arrow call, and few enough for rows with embeddings

_MAX_LINES_BEFORE_HEADER = 50  # A title or comments may precede the header.
_SIGNATURE_BYTES = 512  # Enough to recognise every unsupported format
_PARQUET_SIGNATURE = b"PAR1"
_PARQUET_BUFFER_BYTES = 1 << 20  # Streams a column chunk instead of reading it whole
_MAX_QUOTED_CHARACTERS = 80  # Of a user's text in an error message


@dataclass(frozen=True)
class TableBatch:
    """Consecutive rows of a user's table, with the column names as written."""

    source_name: str
    table: pa.Table
    row_labels: Sequence[int | str]  # For messages: the row numbers that an editor or a spreadsheet shows

    def get_column(self, *names: str) -> pa.ChunkedArray | None:
        """Return the first of the columns with these normalised `names` that exists, or None."""
        written_names = map_written_names(self.table.column_names)
        for name in names:
            if name in written_names:
                return self.table[written_names[name]]
        return None

    def get_strings(self, *names: str) -> list[str] | None:
        """Return `get_column(*names)` as stripped strings, which are empty for nulls."""
        column = self.get_column(*names)
        if column is None:
            return None
        try:
            values = column.cast(pa.string()).to_pylist()
        except pa.ArrowException:
            message = f"{self.source_name}: the {names[0]} column has type {column.type}, not text"
            raise FaceworthError(message) from None
        return [(value or "").strip() for value in values]

    def get_strings_or_empty(self, *names: str) -> list[str]:
        """Return `get_strings(*names)`, or an empty string for each row if there is no such column."""
        return self.get_strings(*names) or [""] * len(self.table)

    def filter_rows(self, mask: np.ndarray) -> "TableBatch":
        """Return the rows for which `mask` is true."""
        row_labels = list(itertools.compress(self.row_labels, mask))
        return TableBatch(self.source_name, self.table.filter(mask), row_labels)

    def create_error(self, row_index: int, cause: str) -> FaceworthError:
        """Return an error that names the file and the row."""
        return FaceworthError(f"{self.source_name}, row {self.row_labels[row_index]}: {cause}")


def read_batches(
    path: str, is_header: HeaderPredicate, expected_columns: str, infer_header: HeaderInference | None = None
) -> Iterator[TableBatch]:
    """Read the table at `path` in batches. Raises FaceworthError if it is missing or invalid.

    Args:
        is_header: Recognises the header row.
        expected_columns: Describes that header in error messages.
        infer_header: Describes a text file without a header. None requires a header.
    """
    if not filesystem.is_file(path):
        raise FaceworthError(f"{path}: no such file")
    first_bytes = filesystem.read_bytes(path, 0, _SIGNATURE_BYTES)
    if first_bytes.startswith(_PARQUET_SIGNATURE):
        return _read_parquet(path, is_header, expected_columns)
    reject_unsupported_format(path, first_bytes)
    return _read_text(path, is_header, expected_columns, infer_header)


def normalize_header(source_name: str, names: Sequence[str]) -> set[str]:
    """Return the normalised column names. Raises FaceworthError if two are equal."""
    name_counts = Counter(normalize_column_name(name) for name in names if name)
    duplicate_names = [name for name, count in name_counts.items() if count > 1]
    if duplicate_names:
        raise FaceworthError(f"{source_name} has two columns named {min(duplicate_names)}")
    return set(name_counts)


def map_written_names(names: Iterable[str]) -> dict[str, str]:
    """Return the column `names` as they are written, by their normalised names."""
    return {normalize_column_name(name): name for name in names}


def truncate_text(text: str) -> str:
    """Return the start of a user's `text`, for an error message."""
    return text.strip()[:_MAX_QUOTED_CHARACTERS]


def _read_parquet(path: str, is_header: HeaderPredicate, expected_columns: str) -> Iterator[TableBatch]:
    with filesystem.open_file(path) as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            written_names = file.schema_arrow.names
            names = normalize_header(path, written_names)
            image_column = find_image_column(file.schema_arrow)
            if image_column:
                names.add("uri")
                batches = list_embedded_images(path, file, image_column)
            else:
                batches = file.iter_batches(BATCH_ROWS)
            if not is_header(names):
                raise FaceworthError(f"{path} needs {expected_columns}; it has {', '.join(written_names)}")
            first_row = 1
            for rows in batches:
                yield TableBatch(path, pa.table(rows), range(first_row, first_row + len(rows)))
                first_row += len(rows)
        except (pa.ArrowException, OSError) as error:
            raise FaceworthError(f"cannot read {path} as Parquet: {error}") from None


def _read_text(
    path: str, is_header: HeaderPredicate, expected_columns: str, infer_header: HeaderInference | None
) -> Iterator[TableBatch]:
    lines = delimited_text.read_lines(path)
    first_lines = list(itertools.islice(lines, _MAX_LINES_BEFORE_HEADER))
    header = delimited_text.find_header(first_lines, is_header)
    if header is None:
        header = _infer_header(path, first_lines, expected_columns, infer_header)
    normalize_header(path, header.names)
    body_lines = itertools.chain(first_lines[header.line_number :], lines)
    for rows in itertools.batched(delimited_text.parse_rows(path, body_lines, header), BATCH_ROWS):
        line_numbers = [line_number for line_number, _ in rows]
        table = _convert_to_table(header.names, [cells for _, cells in rows])
        yield TableBatch(path, table, line_numbers)


def _infer_header(
    path: str, first_lines: list[str], expected_columns: str, infer_header: HeaderInference | None
) -> TextHeader:
    """Return the columns of a file without a header. Raises FaceworthError if they cannot be inferred."""
    first_line = next((line for line in first_lines if line.strip()), "")
    inferred_header = infer_header(first_line) if infer_header else None
    if inferred_header is None:
        raise FaceworthError(
            f"{path} needs a header with {expected_columns}. Its first line is {truncate_text(first_line)!r}"
        )
    delimiter, names = inferred_header
    return TextHeader(0, delimiter, names)


def _convert_to_table(names: list[str], rows: list[list[str]]) -> pa.Table:
    """Return the named columns of `rows`. An empty or missing cell is null."""
    columns = {}
    for name, *cells in itertools.zip_longest(names, *rows, fillvalue=""):
        if name:
            columns[name] = pa.array([cell.strip() or None for cell in cells], pa.string())
    return pa.table(columns)
