"""A manifest's lists of numbers: boxes, landmarks and embeddings."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.imaging.alignment import TEMPLATE
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import POINTS_TYPE
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION

LANDMARK_COLUMNS = tuple(f"p{point}{axis}" for point in range(1, 6) for axis in "xy")
_COORDINATE_COLUMNS = {"box": ("x1", "y1", "x2", "y2"), "landmarks": LANDMARK_COLUMNS}
_MIN_EXTENT = 1.5  # Pixels. Coordinates in [0, 1] have a smaller extent.
_MAX_COORDINATE = 1e6  # Pixels. No image that can be decoded is as wide.
_MIN_TEMPLATE_FIT = 0.7  # A frontal face fits the template with 0.99, and a profile with 0.8.
_MIN_FIT_GAIN = 0.1  # Another order of the landmarks must fit clearly better to be named.
# The indices that would restore the expected order
_OTHER_LANDMARK_ORDERS = {
    "x1 to x5 and then y1 to y5": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    "y before x, or right before left": [2, 3, 0, 1, 4, 5, 8, 9, 6, 7],
    "with the corners of the mouth exchanged": [0, 1, 2, 3, 4, 5, 8, 9, 6, 7],
    "with the nose first": [2, 3, 4, 5, 0, 1, 6, 7, 8, 9],
    "with the nose last": [0, 1, 2, 3, 8, 9, 4, 5, 6, 7],
}
_LANDMARK_ORDER = "the order must be x, y of the left eye, right eye, nose, and left and right corner of the mouth"
_split_numbers = re.compile(r"[^\s,;|\[\](){}]+").findall

type RowErrors = dict[int, str]


def parse_points(batch: TableBatch, name: str) -> tuple[pa.Array, RowErrors]:
    """Read the list column `box` or `landmarks`, or else one column for each coordinate. An invalid row is null."""
    axes = _COORDINATE_COLUMNS[name]
    column = batch.get_column(name)
    coordinates = [batch.get_strings(axis) for axis in axes]
    if column is None and all(coordinates):
        column = pa.chunked_array([[" ".join(row).replace(",", ".") for row in zip(*coordinates, strict=True)]])
    if column is None:
        return pa.nulls(len(batch.table), POINTS_TYPE), {}
    lists, errors = _parse_lists(batch, name, column, len(axes))
    values, row_indices = _convert_to_matrix(name, lists, len(axes), errors)
    points = values.reshape(len(row_indices), len(axes) // 2, 2)
    extents = points[:, 1] - points[:, 0] if name == "box" else np.ptp(points, axis=1)
    is_invalid = (extents < _MIN_EXTENT).any(axis=1) | (np.abs(values) > _MAX_COORDINATE).any(axis=1)
    cause = f"{name} must be {', '.join(axes)} in pixels, and enclose an area"
    errors |= dict.fromkeys(row_indices[is_invalid].tolist(), cause)
    if name == "landmarks":
        errors |= _find_order_errors(values[~is_invalid], row_indices[~is_invalid])
    is_valid = np.isin(np.arange(len(lists)), list(errors), invert=True)
    return pc.if_else(is_valid, lists, pa.scalar(None, POINTS_TYPE)), errors


def parse_embeddings(batch: TableBatch, name: str) -> pa.Array:
    """Read the column `name` as lists of one length. Raises FaceworthError for the first invalid row."""
    column = batch.get_column(name)
    if column is None:
        raise batch.create_error(0, f"there is no column {name}")
    lists, errors = _parse_lists(batch, name, column)
    dimension = (pc.mode(pc.list_value_length(lists)).to_pylist() or [{"mode": 1}])[0]["mode"]
    if dimension > MAX_EMBEDDING_DIMENSION:
        raise batch.create_error(0, f"{name} has {dimension} dimensions; the limit is {MAX_EMBEDDING_DIMENSION}")
    values, row_indices = _convert_to_matrix(name, lists, dimension, errors)
    squared_norms = np.einsum("ij,ij->i", values, values)
    cause = f"{name} is all zeros or out of range; leave it empty if there is no embedding"
    errors |= dict.fromkeys(row_indices[(squared_norms == 0) | np.isinf(squared_norms)].tolist(), cause)
    if errors:
        raise batch.create_error(min(errors), errors[min(errors)])
    return lists


def _parse_lists(batch: TableBatch, name: str, column: pa.ChunkedArray, length: int = 0) -> tuple[pa.Array, RowErrors]:
    """Convert a column of lists, or of text such as `[1, 2]` or `1 2`. `length` is that of each list, if known."""
    column = column.combine_chunks()
    errors = {}
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        lists = []
        for index, cell in enumerate(column.to_pylist()):
            try:
                lists.append(_parse_text(cell, length) if cell and cell.strip() else None)
            except ValueError as error:
                lists.append(None)
                errors[index] = f"{name} is not a list of numbers: {str(error)[:80]}"
        return pa.array(lists, POINTS_TYPE), errors
    try:
        if pa.types.is_nested(getattr(column.type, "value_type", pa.null())):  # Landmarks as five pairs
            column = pa.array([None if cell is None else sum(cell, []) for cell in column.to_pylist()])
        return column.cast(POINTS_TYPE, safe=False), errors
    except (pa.ArrowException, TypeError):
        raise batch.create_error(0, f"{name} has type {column.type}, not a list of numbers") from None


def _parse_text(text: str, length: int) -> np.ndarray:
    """A comma between digits is a decimal comma if there is no decimal point and something else separates numbers."""
    text = text.replace("\N{MINUS SIGN}", "-")
    numbers = _split_numbers(text)
    if "." not in text and len(numbers) != length and re.search(r"\d,\d", text):
        if re.search(r"\d,?[\s;|]+[-+]?\d", text):
            numbers = _split_numbers(re.sub(r"(?<=\d),(?=\d)", ".", text))
        elif re.search(r"(?<![\d-])(?:-0,|0\d)", text) or set(numbers[::2]) == {"0"}:
            raise ValueError("it has decimal commas, and commas between numbers")
    return np.array(numbers, np.float32)


def _convert_to_matrix(name: str, lists: pa.Array, length: int, errors: RowErrors) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the indices of the rows with `length` finite numbers, and add the others to `errors`."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(-1))
    for index in np.flatnonzero((lengths != length) & (lengths >= 0)).tolist():
        errors[index] = f"{name} has {lengths[index]} values, expected {length}"
    row_indices = np.flatnonzero(lengths == length)
    values = np.asarray((lists.take(row_indices) if errors else lists).flatten()).reshape(len(row_indices), length)
    is_finite = np.isfinite(values).all(axis=1)
    if not is_finite.all():
        errors |= dict.fromkeys(row_indices[~is_finite].tolist(), f"{name} contains NaN or infinity")
        return values[is_finite], row_indices[is_finite]
    return values, row_indices


def _find_order_errors(landmarks: np.ndarray, row_indices: np.ndarray) -> RowErrors:
    """Return the rows that do not have the shape of a face, or have it clearly more in another order."""
    fits = _compute_template_fit(landmarks)
    other_fits = np.array([_compute_template_fit(landmarks[:, order]) for order in _OTHER_LANDMARK_ORDERS.values()])
    is_reordered = other_fits.max(axis=0) > np.maximum(fits + _MIN_FIT_GAIN, 0.9)
    errors = {}
    for index in np.flatnonzero(is_reordered | (fits < _MIN_TEMPLATE_FIT)):
        order = list(_OTHER_LANDMARK_ORDERS)[other_fits[:, index].argmax()]
        cause = f"seem to be {order}" if is_reordered[index] else "do not have the shape of a face"
        errors[int(row_indices[index])] = f"the landmarks {cause}; {_LANDMARK_ORDER}"
    return errors


def _compute_template_fit(landmarks: np.ndarray) -> np.ndarray:
    """Return the Procrustes correlation with the alignment template, which ignores position, scale and rotation."""
    points = landmarks.reshape(-1, 5, 2) @ [1, 1j]
    points -= points.mean(axis=1, keepdims=True)
    template = TEMPLATE @ [1, 1j]
    template -= template.mean()
    return np.abs(points @ template.conj()) / (np.linalg.norm(points, axis=1) * np.linalg.norm(template) + 1e-9)
