"""Lists without a header, such as InsightFace's train.lst: each line has an image's path and its subject."""

import re

from faceworth.readers.layouts import is_image_name
from faceworth.readers.tables import truncate_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

_LIST_SUFFIXES = (".lst", ".txt", ".list")
_DELIMITERS = ("\t", ";", ",", " ")  # From the least likely to occur in a path
_NUMBER = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?")
_COORDINATE_COUNTS = (4, 10, 14)  # A box, five landmarks, or both


def has_list_suffix(path: str) -> bool:
    """Return whether the file at `path` may be a list without a header."""
    return path.lower().endswith(_LIST_SUFFIXES)


def infer_list_header(path: str, options: JobOptions, first_line: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the column names, or None if the line has no image's path.

    The subject follows the path, as in InsightFace's lists, or else precedes it, as in MXNet's. The other columns have
    empty names.

    Raises:
        FaceworthError: If the subject is needed, and no cell is clearly the subject.
    """
    line = first_line.strip()
    delimiter = _select_delimiter(line)
    cells = [cell.strip() for cell in line.split(delimiter) if cell.strip()]
    uri_indices = [index for index, cell in enumerate(cells) if is_image_name(cell)]
    if not uri_indices:
        return None
    uri_index = uri_indices[0]
    names = [""] * len(cells)
    names[uri_index] = "uri"

    cells_after_uri = cells[uri_index + 1 :]
    ambiguity = _describe_ambiguity(cells, cells_after_uri, delimiter)
    if ambiguity is None:
        subject_index = uri_index + 1 if cells_after_uri else uri_index - 1
        names[subject_index] = "subject"
    elif options.needs_subject_column:
        raise FaceworthError(
            f"{path} {ambiguity}: its first line is {truncate_text(line)!r}. Add a header that names the columns uri "
            "and subject, or take the subjects from the paths with --subject"
        )
    return delimiter, names


def _select_delimiter(line: str) -> str:
    for delimiter in _DELIMITERS:
        if delimiter in line:
            return delimiter
    return _DELIMITERS[0]


def _describe_ambiguity(cells: list[str], cells_after_uri: list[str], delimiter: str) -> str | None:
    """Return why no cell can be taken as the subject, or None."""
    if len(cells) == 1:
        return "has no subject column"
    is_number = [_NUMBER.fullmatch(cell) is not None for cell in cells_after_uri]
    if len(cells_after_uri) in _COORDINATE_COUNTS and all(is_number):
        return "has coordinates after each path, and no subject column"
    if delimiter == " " and len(cells_after_uri) > 1 and not any(is_number[:2]):
        return "has spaces between its columns, so the end of the subject is ambiguous"
    return None
