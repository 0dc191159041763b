"""Parsing lists of pairs, in the forms that benchmarks and FIQA projects publish.

One form holds for a whole file: a table with a header, LFW's lines, CALFW's two lines for each pair, or two ids and an
optional flag on each line.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from faceworth.evaluation.id_tables import get_cells, has_image_extension, read_id_table
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

_MATED_COLUMNS = (
    *("mated", "is_mated", "same", "is_same", "issame", "same_person", "is_same_person", "genuine", "is_genuine"),
    *("match", "is_match", "label", "target", "flag", "gt", "ground_truth", "decision"),
)
_match_true = re.compile(r"(?i)1(?:[.,]0+)?(?:e\+?0+)?|true|yes|mated|same|genuine|match").fullmatch
_match_false = re.compile(r"(?i)(?:0|-1)(?:[.,]0+)?(?:e\+?0+)?|false|no|non-mated|different|impost[eo]r").fullmatch
# The first pattern that fits exactly two columns names the images: beside `image1`, `id1` is a subject.
_ID_COLUMN_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?:image|img|path|file|filename|file_name|sample|sample_id|uri)_?(?:[12abxy]|left|right)(?:_(?:path|name))?",
        r"(?:left|right|first|second|probe|reference)_(?:image|img|path|file)",
        r"id_?(?:[12ab]|left|right)|(?:left|right|first|second|probe|reference)(?:_id)?|[ab]",
    )
)
_MAX_TITLE_ROWS = 50  # A title, an unknown header, or LFW's counts of folds and pairs may precede the pairs.
_match_integer = re.compile(r"(\d{1,9})(?:\.0+)?", re.ASCII).fullmatch


@dataclass(frozen=True)
class ListedPair:
    """Two ids as a list writes them."""

    left: str
    right: str
    is_mated: bool | None  # None if the list does not say
    dataset: str = ""


@dataclass(frozen=True)
class _Line:
    batch: TableBatch
    index: int
    cells: list[str]

    def create_error(self, cause: str) -> FaceworthError:
        return self.batch.create_error(self.index, cause)


type _LineParser = Callable[[list[str]], ListedPair | None]  # Returns None for a line of another form


def read_pair_list(path: str) -> list[ListedPair]:
    """Return at least one pair. Raises FaceworthError."""
    pairs: list[ListedPair] = []
    lines: list[_Line] = []
    for batch in read_id_table(path, _find_id_columns, "image1, image2 and mated"):
        rows = get_cells(batch)
        if rows is None:
            pairs += _parse_table(batch)
        else:
            lines += [_Line(batch, index, cells) for index, cells in enumerate(rows) if cells]
    if lines:
        pairs = _parse_lines(lines)
    if not pairs:
        raise FaceworthError(f"{path} has no pairs")
    return pairs


def _find_id_columns(names: set[str] | list[str]) -> list[str]:
    for pattern in _ID_COLUMN_PATTERNS:
        id_columns = list(filter(pattern.fullmatch, names))
        if len(id_columns) == 2:
            return id_columns
    return []


def _parse_table(batch: TableBatch) -> Iterator[ListedPair]:
    left_name, right_name = _find_id_columns(list(map(normalize_column_name, batch.table.column_names)))
    left_ids = batch.get_strings(left_name) or []
    right_ids = batch.get_strings(right_name) or []
    flags = batch.get_strings(*_MATED_COLUMNS)
    datasets = batch.get_strings("dataset") or [""] * len(left_ids)
    for index, (left, right, dataset) in enumerate(zip(left_ids, right_ids, datasets, strict=True)):
        is_mated = _parse_flag(flags[index]) if flags else None
        if flags and is_mated is None:
            raise batch.create_error(index, f"whether a pair is mated must be 1 or 0, not {flags[index][:200]!r}")
        yield ListedPair(left, right, is_mated, dataset)


def _parse_flag(cell: str) -> bool | None:
    """Return whether `cell` says that a pair is mated, or None if it is no flag."""
    if _match_true(cell):
        return True
    return False if _match_false(cell) else None


def _parse_lines(lines: list[_Line]) -> list[ListedPair]:
    """Parse the lines in the form that fits most of them. Among forms that fit equally, the earlier one is taken."""
    forms: dict[_LineParser, str] = {
        _parse_ids_and_flag: "two ids, and 1 or 0 for whether they are mated",
        _parse_lfw_line: "`name i j` or `name1 i name2 j`",
        _parse_flag_and_ids: "1 or 0 for whether they are mated, and two ids",
        _parse_half_pair: "a file and its flag, as in CALFW's list",
        _parse_ids: "two ids",
    }
    parse_line = max(forms, key=lambda parse: sum(parse(line.cells) is not None for line in lines))
    title_count = len(list(itertools.takewhile(lambda line: _is_title(line, parse_line), lines[:_MAX_TITLE_ROWS])))
    if title_count == len(lines):
        raise lines[-1].create_error("a pair must be `name i j`, `name1 i name2 j`, or two paths and a flag")
    lines = lines[title_count:]
    pairs = []
    for line in lines:
        pair = parse_line(line.cells)
        if pair is None:
            raise line.create_error(f"expected {forms[parse_line]}, not {' '.join(line.cells)[:200]!r}")
        pairs.append(pair)
    return _join_half_pairs(pairs, lines) if parse_line is _parse_half_pair else pairs


def _is_title(line: _Line, parse_line: _LineParser) -> bool:
    return parse_line(line.cells) is None and not any(map(has_image_extension, line.cells))


def _parse_ids_and_flag(cells: list[str]) -> ListedPair | None:
    """Parse `id1 id2 flag`, perhaps after a row number."""
    if len(cells) == 4 and cells[0].isdigit() and has_image_extension(cells[1]):
        cells = cells[1:]
    if len(cells) != 3:
        return None
    left, right, flag = cells
    is_mated = _parse_flag(flag)
    return ListedPair(left, right, is_mated) if is_mated is not None and left.isdigit() == right.isdigit() else None


def _parse_flag_and_ids(cells: list[str]) -> ListedPair | None:
    return _parse_ids_and_flag([*cells[1:], cells[0]]) if len(cells) == 3 else None


def _parse_lfw_line(cells: list[str]) -> ListedPair | None:
    if len(cells) == 3:
        cells = [cells[0], cells[1], cells[0], cells[2]]
    if len(cells) != 4:
        return None
    left_name, left_number, right_name, right_number = cells
    left = _format_lfw_id(left_name, left_number)
    right = _format_lfw_id(right_name, right_number)
    return ListedPair(left, right, left_name == right_name) if left and right else None


def _format_lfw_id(name: str, number: str) -> str | None:
    match = _match_integer(number)
    return f"{name}/{name}_{int(match[1]):04d}.jpg" if match else None


def _parse_ids(cells: list[str]) -> ListedPair | None:
    """Parse two paths, which a title of two words is not."""
    is_pair = len(cells) == 2 and all(re.search(r"[\d./\\]", cell) for cell in cells)
    return ListedPair(cells[0], cells[1], None) if is_pair else None


def _parse_half_pair(cells: list[str]) -> ListedPair | None:
    """Parse `file flag`. The flag is 0 for a non-mated pair, and positive (the fold's number) for a mated one."""
    match = _match_integer(cells[1]) if len(cells) == 2 and not cells[0].isdigit() else None
    return ListedPair(cells[0], "", int(match[1]) > 0) if match else None


def _join_half_pairs(halves: list[ListedPair], lines: list[_Line]) -> list[ListedPair]:
    pairs = []
    for first, second, line in zip(halves[::2], halves[1::2], lines[1::2], strict=False):
        if first.is_mated != second.is_mated:
            raise line.create_error("the two lines of a pair disagree on whether it is mated; is a line missing?")
        pairs.append(ListedPair(first.left, second.left, first.is_mated))
    if len(halves) % 2 == 1:
        raise lines[-1].create_error("a pair is two lines of `file flag`, and the last one has only one")
    return pairs
