"""The arrays that travel between the host and a device. Each has one row per image."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from faceworth.imaging.alignment import FACE_LENGTH
from faceworth.imaging.arrays import Array
from faceworth.imaging.pyramid import LEVEL_COUNT, LEVEL_FIELDS
from faceworth.schemas.columns import MEASURES


class FaceRequests(NamedTuple):
    """The fields of each image's `Attempt`, with NaN for None."""

    levels: Array
    image_sizes: Array
    faces: Array
    face_counts: Array
    windows: Array
    hints: Array
    ranks: Array
    min_box_widths: Array
    extent_limits: Array


class FaceResults(NamedTuple):
    """What the models computed for each image.

    In a row that is not `is_complete`, only `faces`, `face_counts` and `is_certain` are valid. `embeddings` has the
    comparators' unit vectors side by side, and `serfiq` and `norms` have one column for each comparator.
    """

    faces: Array
    face_counts: Array
    is_certain: Array  # False if the face needs a confirmation
    is_complete: Array
    is_finite: Array  # False after a numeric overflow
    measures: Array
    embeddings: Array
    serfiq: Array
    norms: Array
    qualities: Array  # One column for each quality model, in its own units


def create_requests(row_count: int) -> FaceRequests:
    """Return requests for nothing, on an image of one pixel."""
    return FaceRequests(
        levels=np.ones((row_count, LEVEL_COUNT, len(LEVEL_FIELDS)), np.int32),
        image_sizes=np.ones((row_count, 2), np.float32),
        faces=np.full((row_count, FACE_LENGTH), np.nan, np.float32),
        face_counts=np.zeros(row_count, np.int32),
        windows=np.full((row_count, 4), np.nan, np.float32),
        hints=np.full((row_count, 4), np.nan, np.float32),
        ranks=np.zeros(row_count, np.int64),
        min_box_widths=np.full(row_count, -np.inf, np.float32),
        extent_limits=np.full((row_count, 2), (-np.inf, np.inf), np.float32),
    )


def create_results(row_count: int, dimensions: list[int], quality_model_count: int = 0) -> FaceResults:
    """Return results without any face, for comparators of the given `dimensions`."""
    return FaceResults(
        faces=np.full((row_count, FACE_LENGTH), np.nan, np.float32),
        face_counts=np.zeros(row_count, np.int32),
        is_certain=np.ones(row_count, bool),
        is_complete=np.zeros(row_count, bool),
        is_finite=np.ones(row_count, bool),
        measures=np.full((row_count, len(MEASURES)), np.nan, np.float32),
        embeddings=np.zeros((row_count, sum(dimensions)), np.float32),
        serfiq=np.full((row_count, len(dimensions)), np.nan, np.float32),
        norms=np.full((row_count, len(dimensions)), np.nan, np.float32),
        qualities=np.full((row_count, quality_model_count), np.nan, np.float32),
    )


def map_arrays[T: tuple](function: Callable[..., Any], *batches: T) -> T:
    """Apply `function` to the corresponding arrays of `batches`."""
    batch_type = type(batches[0])
    results = [function(*arrays) for arrays in zip(*batches, strict=True)]
    return batch_type(*results)


def take_rows[T: tuple](batch: T, rows: int | slice | np.ndarray) -> T:
    """Return the given `rows` of each array of `batch`. A slice gives views."""
    return map_arrays(lambda array: array[rows], batch)


def put_rows[T: tuple](target: T, rows: slice | np.ndarray, source: T) -> None:
    """Copy each array of `source` into the given `rows` of the same array of `target`."""
    for target_array, source_array in zip(target, source, strict=True):
        target_array[rows] = source_array


def concatenate_batches[T: tuple](batches: list[T]) -> T:
    """Return one batch with the rows of all `batches`, which are on the host."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *batches)


class ImageBatch(NamedTuple):
    """Decoded images on the host, and the work to do on them. `requests.levels` index `pixels`."""

    pixels: np.ndarray
    requests: FaceRequests
    canvas_side: int
    model_names: frozenset[str]  # The comparators and quality models to run

    @property
    def row_count(self) -> int:
        """The number of images."""
        return len(self.requests.levels)

    def select_rows(self, rows: slice) -> "ImageBatch":
        """Return a batch with only the requests in `rows`. It shares all of the pixels."""
        return self._replace(requests=take_rows(self.requests, rows))
