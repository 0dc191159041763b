"""Parsing a manifest's lists of numbers: boxes, landmarks and embeddings."""

import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.column_aliases import BOX_COLUMNS, LANDMARK_COLUMNS
from faceworth.readers.manifests.landmark_order import find_order_errors
from faceworth.readers.tables import TableBatch, truncate_text
from faceworth.schemas.columns import POINTS_TYPE
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION

type RowErrors = dict[int, str]  # A message for the index of each invalid row

_COORDINATE_COLUMNS = {"box": BOX_COLUMNS, "landmarks": LANDMARK_COLUMNS}
_MIN_EXTENT = 1.5  # Pixels. Coordinates in [0, 1] have a smaller extent.
_MAX_COORDINATE = 1e6  # Pixels. No image that can be decoded is as wide.
_NULL_LENGTH = -1  # Represents a null among the lengths of lists

_NUMBER_TOKEN = re.compile(r"[^\s,;|\[\](){}]+")
_COMMA_BETWEEN_DIGITS = re.compile(r"(?<=\d),(?=\d)")
_OTHER_SEPARATOR = re.compile(r"\d,?[\s;|]+[-+]?\d")  # Something other than a comma alone separates two numbers.
_FRACTION_PART = re.compile(r"(?<![\d-])(?:-0,|0\d)")  # `-0` or a leading zero, which no list of integers has


def parse_points(batch: TableBatch, name: str) -> tuple[pa.Array, RowErrors]:
    """Return the lists of `box` or `landmarks`, and the errors of the invalid rows, whose lists are null.

    They are read from the column `name`, or else from one column for each coordinate.
    """
    coordinate_names = _COORDINATE_COLUMNS[name]
    column = batch.get_column(name)
    if column is None:
        column = _join_coordinate_columns(batch, coordinate_names)
    if column is None:
        return pa.nulls(len(batch.table), POINTS_TYPE), {}

    lists, errors = _parse_lists(batch, name, column, len(coordinate_names))
    values, row_indices = _convert_to_matrix(name, lists, len(coordinate_names), errors)
    is_out_of_range = _find_out_of_range_rows(name, values)
    for index in row_indices[is_out_of_range].tolist():
        errors[index] = f"{name} must be {', '.join(coordinate_names)} in pixels, and enclose an area"
    if name == "landmarks":
        errors |= find_order_errors(values[~is_out_of_range], row_indices[~is_out_of_range])
    has_error = np.isin(np.arange(len(lists)), list(errors))
    return pc.if_else(has_error, pa.scalar(None, POINTS_TYPE), lists), errors


def parse_embeddings(batch: TableBatch, name: str) -> pa.Array:
    """Return the column `name` as lists of one length. Raises FaceworthError for the first invalid row."""
    column = batch.get_column(name)
    if column is None:
        raise batch.create_error(0, f"there is no column {name}")
    lists, errors = _parse_lists(batch, name, column)
    dimension = _find_most_common_length(lists)
    if dimension > MAX_EMBEDDING_DIMENSION:
        raise batch.create_error(0, f"{name} has {dimension} dimensions; the limit is {MAX_EMBEDDING_DIMENSION}")
    values, row_indices = _convert_to_matrix(name, lists, dimension, errors)
    squared_norms = np.einsum("ij,ij->i", values, values)
    has_invalid_norm = (squared_norms == 0) | np.isinf(squared_norms)
    for index in row_indices[has_invalid_norm].tolist():
        errors[index] = f"{name} is all zeros or out of range; leave it empty if there is no embedding"
    if errors:
        raise create_first_error(batch, errors)
    return lists


def create_first_error(batch: TableBatch, errors: RowErrors) -> FaceworthError:
    """Return the error of the first invalid row."""
    index = min(errors)
    return batch.create_error(index, errors[index])


def _join_coordinate_columns(batch: TableBatch, names: tuple[str, ...]) -> pa.ChunkedArray | None:
    """Return the cells of the columns `names` as one text for each row, or None unless all of them exist."""
    columns = [batch.get_strings(name) for name in names]
    if not all(columns):
        return None
    texts = [" ".join(cells).replace(",", ".") for cells in zip(*columns, strict=True)]
    return pa.chunked_array([texts])


def _find_out_of_range_rows(name: str, values: np.ndarray) -> np.ndarray:
    """Return which rows of coordinates enclose no area, or cannot be pixels."""
    row_count, coordinate_count = values.shape
    points = values.reshape(row_count, coordinate_count // 2, 2)
    # A box's extent is negative if its corners are exchanged.
    extents = points[:, 1] - points[:, 0] if name == "box" else np.ptp(points, axis=1)
    is_too_small = (extents < _MIN_EXTENT).any(axis=1)
    is_too_large = (np.abs(values) > _MAX_COORDINATE).any(axis=1)
    return is_too_small | is_too_large


def _find_most_common_length(lists: pa.Array) -> int:
    """Return the most common length of the lists, or 1 if all are null."""
    modes = pc.mode(pc.list_value_length(lists)).to_pylist()
    if not modes:
        return 1
    return modes[0]["mode"]


def _parse_lists(
    batch: TableBatch, name: str, column: pa.ChunkedArray, expected_length: int = 0
) -> tuple[pa.Array, RowErrors]:
    """Convert a column of lists, or of text such as `[1, 2]` or `1 2`. `expected_length` is 0 if it is unknown."""
    cells = column.combine_chunks()
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        return _parse_text_cells(name, cells.to_pylist(), expected_length)
    item_type = getattr(cells.type, "value_type", pa.null())
    try:
        if pa.types.is_nested(item_type):  # Landmarks as five pairs
            cells = pa.array([_flatten_pairs(cell) for cell in cells.to_pylist()])
        return cells.cast(POINTS_TYPE, safe=False), {}
    except (pa.ArrowException, TypeError):
        raise batch.create_error(0, f"{name} has type {cells.type}, not a list of numbers") from None


def _flatten_pairs(pairs: list[list[float]] | None) -> list[float] | None:
    if pairs is None:
        return None
    if not all(isinstance(pair, list) for pair in pairs):
        raise TypeError("an element is not a list")
    return list(itertools.chain.from_iterable(pairs))


def _parse_text_cells(name: str, cells: list[str | None], expected_length: int) -> tuple[pa.Array, RowErrors]:
    """Return a list for each cell, which is null if the cell is empty or invalid, and the errors."""
    lists: list[np.ndarray | None] = [None] * len(cells)
    errors = {}
    for index, cell in enumerate(cells):
        if cell is None or not cell.strip():
            continue
        try:
            lists[index] = _parse_text(cell, expected_length)
        except ValueError as error:
            errors[index] = f"{name} is not a list of numbers: {truncate_text(str(error))}"
    return pa.array(lists, POINTS_TYPE), errors


def _parse_text(text: str, expected_length: int) -> np.ndarray:
    """Return the numbers in `text`. Raises ValueError.

    A comma between digits is a decimal comma if there is no decimal point and something else separates the numbers.
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    tokens = _NUMBER_TOKEN.findall(text)
    may_have_decimal_commas = "." not in text and len(tokens) != expected_length and _COMMA_BETWEEN_DIGITS.search(text)
    if may_have_decimal_commas:
        if _OTHER_SEPARATOR.search(text):
            tokens = _NUMBER_TOKEN.findall(_COMMA_BETWEEN_DIGITS.sub(".", text))
        elif _FRACTION_PART.search(text) or set(tokens[::2]) == {"0"}:
            raise ValueError("it has decimal commas, and commas between numbers")
    return np.array(tokens, np.float32)


def _convert_to_matrix(name: str, lists: pa.Array, length: int, errors: RowErrors) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the indices of the rows with `length` finite numbers, and add the others to `errors`."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(_NULL_LENGTH))
    has_wrong_length = (lengths != length) & (lengths != _NULL_LENGTH)
    for index in np.flatnonzero(has_wrong_length).tolist():
        errors[index] = f"{name} has {lengths[index]} values, expected {length}"
    row_indices = np.flatnonzero(lengths == length)
    if errors:  # Otherwise no copy is needed, because `flatten` omits the nulls.
        lists = lists.take(row_indices)
    values = np.asarray(lists.flatten()).reshape(len(row_indices), length)
    is_finite = np.isfinite(values).all(axis=1)
    if is_finite.all():
        return values, row_indices
    for index in row_indices[~is_finite].tolist():
        errors[index] = f"{name} contains NaN or infinity"
    return values[is_finite], row_indices[is_finite]
