"""Lists without a header, such as InsightFace's train.lst: each line has an image's path and its subject."""

import re

from faceworth.readers.layouts import is_image_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

match_list_suffix = re.compile(r"(?i)\.(?:lst|txt|list)$").search
_is_number = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?").fullmatch
_COORDINATE_COUNTS = (4, 10, 14)  # A box, five landmarks, or both


def infer_list_header(path: str, options: JobOptions, first_line: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the columns' names, if the line has an image's path. Other columns have empty names.

    The subject follows the path, as in InsightFace's lists, or else precedes it, as in MXNet's.

    Raises:
        FaceworthError: If the subject is needed, and no cell is clearly the subject.
    """
    delimiter = next((delimiter for delimiter in "\t;, " if delimiter in first_line.strip()), "\t")
    cells = [cell.strip() for cell in first_line.strip().split(delimiter) if cell.strip()]
    uri_index = next((index for index, cell in enumerate(cells) if is_image_name(cell)), None)
    if uri_index is None:
        return None
    following_cells = cells[uri_index + 1 :]
    cause = _find_ambiguity(cells, following_cells, delimiter)
    if cause and options.needs_subject_column:
        raise FaceworthError(
            f"{path} {cause}: its first line is {first_line.strip()[:80]!r}. Add a header that names the columns uri "
            "and subject, or take the subjects from the paths with --subject"
        )
    header = [""] * len(cells)
    header[uri_index] = "uri"
    if not cause:
        header[uri_index + 1 if following_cells else uri_index - 1] = "subject"
    return delimiter, header


def _find_ambiguity(cells: list[str], following_cells: list[str], delimiter: str) -> str | None:
    """Return why no cell can be taken as the subject, or None. `following_cells` are those after the path."""
    if len(cells) == 1:
        return "has no subject column"
    if len(following_cells) in _COORDINATE_COUNTS and all(map(_is_number, following_cells)):
        return "has coordinates after each path, and no subject column"
    if delimiter == " " and len(following_cells) > 1 and not any(map(_is_number, following_cells[:2])):
        return "has spaces between its columns, so the end of the subject is ambiguous"
    return None
