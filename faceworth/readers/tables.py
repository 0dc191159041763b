"""Reading a user's table: Parquet, or delimited text in any common encoding and dialect."""

import importlib.util
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.readers.formats import reject_unsupported_format
from faceworth.readers.parquet_images import find_image_column, list_embedded_images
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

type HeaderPredicate = Callable[[set[str]], object]  # Receives normalised column names
type HeaderInference = Callable[[str], tuple[str, list[str]] | None]  # The first line -> the delimiter and the header

BATCH_ROWS = 2048
_MAX_LINES_BEFORE_HEADER = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # What editors and spreadsheets save. Other code pages cannot be told apart.
_ENCODING_SAMPLE_BYTES = 1 << 24  # All of most files. A larger one is streamed in the encoding of its start.
_SIGNATURE_BYTES = 512
_MAX_CELL_CHARACTERS = 1 << 20

# A second instance of the csv module's parser, because its limit on the size of a cell belongs to the host program.
_csv_spec: Any = importlib.util.find_spec("_csv")
_csv = importlib.util.module_from_spec(_csv_spec)
_csv_spec.loader.exec_module(_csv)
_csv.field_size_limit(_MAX_CELL_CHARACTERS)


@dataclass(frozen=True)
class TableBatch:
    """Consecutive rows of a user's table, with the column names as written."""

    source_name: str
    table: pa.Table
    row_labels: Sequence[int | str]  # For messages: the row numbers that an editor or a spreadsheet shows

    def get_column(self, *names: str) -> pa.ChunkedArray | None:
        """Return the first of the columns with these normalised `names` that exists."""
        written_names = {normalize_column_name(name): name for name in self.table.column_names}
        return next((self.table[written_names[name]] for name in names if name in written_names), None)

    def get_strings(self, *names: str) -> list[str] | None:
        """Return `get_column(*names)` as stripped strings, which are empty for nulls."""
        column = self.get_column(*names)
        if column is None:
            return None
        try:
            return [(value or "").strip() for value in column.cast(pa.string()).to_pylist()]
        except pa.ArrowException:
            raise FaceworthError(
                f"{self.source_name}: the {names[0]} column has type {column.type}, not text"
            ) from None

    def filter_rows(self, mask: np.ndarray) -> "TableBatch":
        """Return the rows for which `mask` is true."""
        return TableBatch(self.source_name, self.table.filter(mask), list(itertools.compress(self.row_labels, mask)))

    def create_error(self, row_index: int, cause: str) -> FaceworthError:
        """Return an error that names the file and the row."""
        return FaceworthError(f"{self.source_name}, row {self.row_labels[row_index]}: {cause}")


def read_batches(
    path: str, is_header: HeaderPredicate, expected_columns: str, infer_header: HeaderInference | None = None
) -> Iterator[TableBatch]:
    """Read the table at `path`.

    Args:
        is_header: Recognises the header row.
        expected_columns: Describes that header in error messages.
        infer_header: Describes a text file without a header. None requires a header.
    """
    if not filesystem.is_file(path):
        raise FaceworthError(f"{path}: no such file")
    first_bytes = filesystem.read_bytes(path, 0, _SIGNATURE_BYTES)
    if first_bytes.startswith(b"PAR1"):
        return _read_parquet(path, is_header, expected_columns)
    reject_unsupported_format(path, first_bytes)
    return _read_text(path, _read_lines(path), is_header, expected_columns, infer_header)


def normalize_header(source_name: str, names: Sequence[str]) -> set[str]:
    """Return the normalised column names. Raises FaceworthError if two are equal."""
    normalized = [normalize_column_name(name) for name in names if name]
    if duplicates := {name for name in normalized if normalized.count(name) > 1}:
        raise FaceworthError(f"{source_name} has two columns named {min(duplicates)}")
    return set(normalized)


def _read_parquet(path: str, is_header: HeaderPredicate, expected_columns: str) -> Iterator[TableBatch]:
    with filesystem.open_file(path) as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            image_column = find_image_column(file.schema_arrow)
            names = file.schema_arrow.names
            first_row = 1
            if not is_header(normalize_header(path, names) | ({"uri"} if image_column else set())):
                raise FaceworthError(f"{path} needs {expected_columns}; it has {', '.join(names)}")
            for rows in (
                list_embedded_images(path, file, image_column) if image_column else file.iter_batches(BATCH_ROWS)
            ):
                yield TableBatch(path, pa.table(rows), range(first_row, first_row + len(rows)))
                first_row += len(rows)
        except (pa.ArrowException, OSError) as error:
            raise FaceworthError(f"cannot read {path} as Parquet: {error}") from None


def _read_text(
    path: str,
    lines: Iterator[str],
    is_header: HeaderPredicate,
    expected_columns: str,
    infer_header: HeaderInference | None,
) -> Iterator[TableBatch]:
    head = list(itertools.islice(lines, _MAX_LINES_BEFORE_HEADER))
    layout = _find_header(head, is_header)
    if layout is None:
        first_line = next(filter(str.strip, head), "")
        inferred = infer_header(first_line) if infer_header else None
        if inferred is None:
            raise FaceworthError(
                f"{path} needs a header with {expected_columns}. Its first line is {first_line.strip()[:80]!r}"
            )
        layout = 0, *inferred
    header_line, delimiter, header = layout
    normalize_header(path, header)
    yield from _read_body(path, itertools.chain(head[header_line:], lines), header_line, delimiter, header)


def _read_lines(path: str) -> Iterator[str]:
    """Yield the lines of a text file, without a byte order mark."""
    sample = filesystem.read_bytes(path, 0, _ENCODING_SAMPLE_BYTES)
    if len(sample) == _ENCODING_SAMPLE_BYTES:  # End between two characters, also in UTF-16.
        sample = sample[: (sample.rfind(b"\n") + 1) // 2 * 2]
    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None:
        raise FaceworthError(f"{path} is neither Parquet nor text; save it as CSV in UTF-8")
    with io.TextIOWrapper(filesystem.open_file(path), match.encoding, newline="") as lines:
        try:
            yield from (line.removeprefix("\ufeff") for line in lines)
        except UnicodeError:
            raise FaceworthError(f"{path} is not in one text encoding; save it as UTF-8") from None


def _find_header(lines: list[str], is_header: HeaderPredicate) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, delimiter and cells."""
    for line_number, line in enumerate(lines, 1):
        for delimiter in sorted("\t,;|", key=line.count, reverse=True):
            reader = _csv.reader([line[: 1 << 16]], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
            if is_header(set(map(normalize_column_name, cells))):
                return line_number, delimiter, cells
    return None


def _read_body(
    path: str, lines: Iterator[str], header_line: int, delimiter: str, header: list[str]
) -> Iterator[TableBatch]:
    reader = _csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def read_rows() -> Iterator[tuple[int, list[str]]]:
        line_number = header_line + 1
        for cells in reader:
            if header_line + reader.line_num > line_number and _has_unclosed_quote(cells, delimiter, len(header)):
                raise FaceworthError(f"{path}, row {line_number}: a stray quotation mark joins it with the next rows")
            if any(map(str.strip, cells)):
                yield line_number, cells
            line_number = header_line + reader.line_num + 1

    try:
        for batch in itertools.batched(read_rows(), BATCH_ROWS):
            for line_number, cells in batch:
                if (header[-1] or header_line) and any(map(str.strip, cells[len(header) :])):
                    raise FaceworthError(f"{path}, row {line_number}: {len(cells)} cells for {len(header)} columns")
            columns = itertools.zip_longest(header, *(cells for _, cells in batch), fillvalue="")
            arrays = {
                name: pa.array([cell.strip() or None for cell in cells], pa.string())
                for name, *cells in columns
                if name
            }
            yield TableBatch(path, pa.table(arrays), [line_number for line_number, _ in batch])
    except _csv.Error as error:
        cause = f"{error}; is a quotation mark not closed?"
        raise FaceworthError(f"{path}, row {header_line + reader.line_num}: {cause}") from None


def _has_unclosed_quote(cells: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether most lines of a record with line breaks would be complete rows without its quotation marks."""
    lines = list(filter(str.strip, delimiter.join(cells).splitlines()))
    row_count = sum(line.count(delimiter) >= column_count - 1 for line in lines)
    return row_count > max(len(lines) / 2, 1) or (cells[-1].endswith("\n") and delimiter in cells[-1])
