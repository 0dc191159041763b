"""Lists without a header, such as InsightFace's train.lst: each line has an image's path and its subject."""

import re

from faceworth.readers.layouts import is_image_name

match_list_suffix = re.compile(r"(?i)\.(?:lst|txt|list)$").search


def infer_list_header(first_line: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the columns' names, if the line has a path. Other columns have empty names.

    The subject follows the path, as in InsightFace's lists, or else precedes it, as in MXNet's.
    """
    delimiter = next((delimiter for delimiter in "\t;, " if delimiter in first_line.strip()), "\t")
    cells = [cell.strip() for cell in first_line.strip().split(delimiter) if cell.strip()]
    for index in (index for index, cell in enumerate(cells) if is_image_name(cell)):
        header = [""] * len(cells)
        header[index + 1 if index + 1 < len(cells) else index - 1], header[index] = "subject", "uri"
        return delimiter, header
    return None
