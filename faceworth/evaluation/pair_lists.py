"""Parsing lists of pairs, in the forms that benchmarks and FIQA projects publish.

One form holds for a whole file: a table with a header, LFW's lines, CALFW's two lines for each pair, or two ids and an
optional flag on each line.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from faceworth.evaluation.id_tables import get_cells, has_image_extension, read_id_table, shorten_text
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

# The names of the column that says whether a pair is mated, in order of preference
_SPECIFIC_MATED_COLUMNS = ("mated", "is_mated", "same", "is_same", "issame", "same_person", "is_same_person")
_VERIFICATION_COLUMNS = ("genuine", "is_genuine", "match", "is_match")
_GENERIC_LABEL_COLUMNS = ("label", "target", "flag", "gt", "ground_truth", "decision")
_MATED_COLUMNS = _SPECIFIC_MATED_COLUMNS + _VERIFICATION_COLUMNS + _GENERIC_LABEL_COLUMNS
_TRUE_PATTERN = re.compile(r"(?i)1(?:[.,]0+)?(?:e\+?0+)?|true|yes|mated|same|genuine|match")
_FALSE_PATTERN = re.compile(r"(?i)(?:0|-1)(?:[.,]0+)?(?:e\+?0+)?|false|no|non-mated|different|impost[eo]r")
# The first pattern that fits exactly two columns names the images: beside `image1`, `id1` is a subject.
_ID_COLUMN_PATTERNS = (
    r"(?:image|img|path|file|filename|file_name|sample|sample_id|uri)_?(?:[12abxy]|left|right)(?:_(?:path|name))?",
    r"(?:left|right|first|second|probe|reference)_(?:image|img|path|file)",
    r"id_?(?:[12ab]|left|right)|(?:left|right|first|second|probe|reference)(?:_id)?|[ab]",
)
_MAX_TITLE_ROWS = 50  # A title, an unknown header, or LFW's counts of folds and pairs may precede the pairs.
_INTEGER_PATTERN = re.compile(r"(\d{1,9})(?:\.0+)?", re.ASCII)
_PATH_CHARACTER_PATTERN = re.compile(r"[\d./\\]")  # A path has one of these, and a word of a title does not.


@dataclass(frozen=True)
class ListedPair:
    """Two ids as a list writes them."""

    left: str
    right: str
    is_mated: bool | None  # None if the list does not say
    dataset: str = ""


@dataclass(frozen=True)
class _Line:
    """The cells of one row of a list without a header."""

    batch: TableBatch
    index: int
    cells: list[str]

    def create_error(self, cause: str) -> FaceworthError:
        """Return an error that names the file and the row."""
        return self.batch.create_error(self.index, cause)


type _LineParser = Callable[[list[str]], ListedPair | None]  # Returns None for a line of another form


def read_pair_list(path: str) -> list[ListedPair]:
    """Read a list of at least one pair. Raises FaceworthError."""
    pairs: list[ListedPair] = []
    lines: list[_Line] = []
    for batch in read_id_table(path, _is_header, "image1, image2 and mated"):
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


def _is_header(names: set[str]) -> bool:
    return len(_find_id_columns(names)) == 2


def _find_id_columns(names: Collection[str]) -> list[str]:
    """Return the two of `names` that hold the ids of the images, or an empty list."""
    for pattern in _ID_COLUMN_PATTERNS:
        id_columns = [name for name in names if re.fullmatch(pattern, name)]
        if len(id_columns) == 2:
            return id_columns
    return []


def _parse_table(batch: TableBatch) -> Iterator[ListedPair]:
    """Yield the pairs of a batch with a header."""
    names = [normalize_column_name(name) for name in batch.table.column_names]
    left_name, right_name = _find_id_columns(names)
    left_ids = batch.get_strings(left_name) or []
    right_ids = batch.get_strings(right_name) or []
    flags = batch.get_strings(*_MATED_COLUMNS)
    datasets = batch.get_strings("dataset") or [""] * len(left_ids)
    for index in range(len(left_ids)):
        is_mated = None
        if flags:
            is_mated = _parse_flag(flags[index])
            if is_mated is None:
                cause = f"whether a pair is mated must be 1 or 0, not {shorten_text(flags[index])!r}"
                raise batch.create_error(index, cause)
        yield ListedPair(left_ids[index], right_ids[index], is_mated, datasets[index])


def _parse_flag(cell: str) -> bool | None:
    """Return whether `cell` says that a pair is mated, or None if it is no flag."""
    if _TRUE_PATTERN.fullmatch(cell):
        return True
    if _FALSE_PATTERN.fullmatch(cell):
        return False
    return None


def _parse_lines(lines: list[_Line]) -> list[ListedPair]:
    """Parse the lines in the form that fits most of them. Among forms that fit equally, the earlier one is taken."""
    form_descriptions: dict[_LineParser, str] = {
        _parse_ids_and_flag: "two ids, and 1 or 0 for whether they are mated",
        _parse_lfw_line: "`name i j` or `name1 i name2 j`",
        _parse_flag_and_ids: "1 or 0 for whether they are mated, and two ids",
        _parse_half_pair: "a file and its flag, as in CALFW's list",
        _parse_ids: "two ids",
    }
    parse_line = max(form_descriptions, key=lambda parser: _count_parsable_lines(lines, parser))
    pair_lines = lines[_count_title_lines(lines, parse_line) :]
    if not pair_lines:
        raise lines[-1].create_error("a pair must be `name i j`, `name1 i name2 j`, or two paths and a flag")
    pairs = []
    for line in pair_lines:
        pair = parse_line(line.cells)
        if pair is None:
            text = shorten_text(" ".join(line.cells))
            raise line.create_error(f"expected {form_descriptions[parse_line]}, not {text!r}")
        pairs.append(pair)
    if parse_line is _parse_half_pair:
        return _join_half_pairs(pairs, pair_lines)
    return pairs


def _count_parsable_lines(lines: list[_Line], parse_line: _LineParser) -> int:
    return sum(1 for line in lines if parse_line(line.cells) is not None)


def _count_title_lines(lines: list[_Line], parse_line: _LineParser) -> int:
    """Return the number of leading lines that are no pair and name no image file."""
    title_count = 0
    for line in lines[:_MAX_TITLE_ROWS]:
        names_image = any(has_image_extension(cell) for cell in line.cells)
        if names_image or parse_line(line.cells) is not None:
            break
        title_count += 1
    return title_count


def _parse_ids_and_flag(cells: list[str]) -> ListedPair | None:
    """Parse `id1 id2 flag`, perhaps after a row number."""
    if len(cells) == 4 and cells[0].isdigit() and has_image_extension(cells[1]):
        cells = cells[1:]
    if len(cells) != 3:
        return None
    left, right, flag = cells
    is_mated = _parse_flag(flag)
    if is_mated is None:
        return None
    if left.isdigit() != right.isdigit():  # Such as LFW's `name 2 1`
        return None
    return ListedPair(left, right, is_mated)


def _parse_flag_and_ids(cells: list[str]) -> ListedPair | None:
    """Parse `flag id1 id2`."""
    if len(cells) != 3:
        return None
    flag, left, right = cells
    return _parse_ids_and_flag([left, right, flag])


def _parse_lfw_line(cells: list[str]) -> ListedPair | None:
    """Parse `name i j`, which is mated, or `name1 i name2 j`."""
    if len(cells) == 3:
        left_name, left_number, right_number = cells
        right_name = left_name
    elif len(cells) == 4:
        left_name, left_number, right_name, right_number = cells
    else:
        return None
    left = _format_lfw_id(left_name, left_number)
    right = _format_lfw_id(right_name, right_number)
    if left is None or right is None:
        return None
    return ListedPair(left, right, is_mated=left_name == right_name)


def _format_lfw_id(name: str, number_text: str) -> str | None:
    """Return the path of an image of LFW, or None if `number_text` is no integer."""
    number = _parse_integer(number_text)
    if number is None:
        return None
    return f"{name}/{name}_{number:04d}.jpg"


def _parse_integer(text: str) -> int | None:
    """Parse an integer, which a spreadsheet may have written as `7.0`."""
    match = _INTEGER_PATTERN.fullmatch(text)
    return int(match[1]) if match else None


def _parse_ids(cells: list[str]) -> ListedPair | None:
    """Parse two paths, which a title of two words is not."""
    if len(cells) != 2 or not all(_PATH_CHARACTER_PATTERN.search(cell) for cell in cells):
        return None
    left, right = cells
    return ListedPair(left, right, is_mated=None)


def _parse_half_pair(cells: list[str]) -> ListedPair | None:
    """Parse `file flag`. The flag is 0 for a non-mated pair, and positive (the fold's number) for a mated one."""
    if len(cells) != 2:
        return None
    file_name, flag = cells
    fold_number = _parse_integer(flag)
    if file_name.isdigit() or fold_number is None:
        return None
    return ListedPair(file_name, "", is_mated=fold_number > 0)


def _join_half_pairs(halves: list[ListedPair], lines: list[_Line]) -> list[ListedPair]:
    """Return a pair for every two of `halves`, which are the results of `_parse_half_pair` for `lines`."""
    pairs = []
    for second_index in range(1, len(halves), 2):
        first = halves[second_index - 1]
        second = halves[second_index]
        if first.is_mated != second.is_mated:
            cause = "the two lines of a pair disagree on whether it is mated; is a line missing?"
            raise lines[second_index].create_error(cause)
        pairs.append(ListedPair(first.left, second.left, first.is_mated))
    if len(halves) % 2 == 1:
        raise lines[-1].create_error("a pair is two lines of `file flag`, and the last one has only one")
    return pairs
