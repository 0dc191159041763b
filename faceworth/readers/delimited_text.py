"""Parsing delimited text: detecting its encoding, its header and its delimiter, and splitting its rows."""

import importlib.util
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import charset_normalizer

from faceworth import filesystem
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

type HeaderPredicate = Callable[[set[str]], object]  # Receives normalised column names

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # What editors and spreadsheets save. Other code pages cannot be told apart.
_ENCODING_SAMPLE_BYTES = 1 << 24  # All of most files. A larger one is streamed in the encoding of its start.
_BYTE_ORDER_MARK = "\ufeff"
_DELIMITERS = "\t,;|"
_MAX_CELL_CHARACTERS = 1 << 20  # Enough for the longest embedding as text
_MAX_HEADER_CHARACTERS = 1 << 16  # Bounds the time for each line that is tried as the header


@dataclass(frozen=True)
class TextHeader:
    """The columns of a text file."""

    line_number: int  # Counted from 1, or 0 if the file has no header and the names are inferred
    delimiter: str
    names: list[str]  # A column with an empty name is ignored.

    @property
    def allows_extra_cells(self) -> bool:
        """Whether a row may have more cells than there are names: only if an inferred last column is ignored."""
        return self.line_number == 0 and not self.names[-1]


def _load_private_csv_module() -> Any:
    """Return a second instance of the csv module's parser, whose limit on a cell's size the host program never sees."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_MAX_CELL_CHARACTERS)
    return module


_csv = _load_private_csv_module()


def read_lines(path: str) -> Iterator[str]:
    """Yield the lines of a text file, without a byte order mark. Raises FaceworthError if it cannot be decoded."""
    encoding = _detect_encoding(path)
    with io.TextIOWrapper(filesystem.open_file(path), encoding, newline="") as file:
        try:
            for line in file:
                yield line.removeprefix(_BYTE_ORDER_MARK)
        except UnicodeError:
            raise FaceworthError(f"{path} is not in one text encoding; save it as UTF-8") from None


def find_header(lines: list[str], is_header: HeaderPredicate) -> TextHeader | None:
    """Return the first of `lines` that `is_header` accepts with any delimiter, or None."""
    for line_number, line in enumerate(lines, 1):
        delimiters_by_frequency = sorted(_DELIMITERS, key=line.count, reverse=True)
        for delimiter in delimiters_by_frequency:
            reader = _csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in next(reader, [])]
            if is_header({normalize_column_name(name) for name in names}):
                return TextHeader(line_number, delimiter, names)
    return None


def parse_rows(path: str, lines: Iterable[str], header: TextHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-empty row of `lines`, which follow the header.

    Raises:
        FaceworthError: If a quotation mark is not closed, or a row has too many cells.
    """
    reader = _csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    column_count = len(header.names)
    first_line = header.line_number + 1
    try:
        for cells in reader:
            last_line = header.line_number + reader.line_num
            if last_line > first_line and _has_unclosed_quote(cells, header):
                raise FaceworthError(
                    f"{path}, row {first_line}: an unclosed quotation mark joins it with the next rows"
                )
            if len(cells) > column_count and not header.allows_extra_cells and _has_text(cells[column_count:]):
                raise FaceworthError(f"{path}, row {first_line}: {len(cells)} cells for {column_count} columns")
            if _has_text(cells):
                yield first_line, cells
            first_line = last_line + 1
    except _csv.Error as error:
        line_number = header.line_number + reader.line_num
        raise FaceworthError(f"{path}, row {line_number}: {error}; is a quotation mark not closed?") from None


def _detect_encoding(path: str) -> str:
    sample = filesystem.read_bytes(path, 0, _ENCODING_SAMPLE_BYTES)
    if len(sample) == _ENCODING_SAMPLE_BYTES:
        # End between two characters: at a line break, and for UTF-16 at an even length.
        length = sample.rfind(b"\n") + 1
        sample = sample[: length - length % 2]
    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None:
        raise FaceworthError(f"{path} is neither Parquet nor text; save it as CSV in UTF-8")
    return match.encoding


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _has_unclosed_quote(cells: list[str], header: TextHeader) -> bool:
    """Return whether a record with line breaks consists of rows that a quotation mark has joined.

    That is so if its last cell runs to the end of the file, or if most of its lines, and at least two, would be
    complete rows.
    """
    delimiter = header.delimiter
    last_cell = cells[-1]
    if last_cell.endswith("\n") and delimiter in last_cell:
        return True
    lines = [line for line in delimiter.join(cells).splitlines() if line.strip()]
    complete_rows = [line for line in lines if line.count(delimiter) >= len(header.names) - 1]
    return len(complete_rows) > 1 and len(complete_rows) > len(lines) / 2
