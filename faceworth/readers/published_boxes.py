"""The face positions that a data set such as VGGFace2 publishes beside its images."""

import posixpath

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.column_aliases import LANDMARK_COLUMNS
from faceworth.readers.layouts import get_layout
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import POINTS_TYPE
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input

_REQUIRED_COLUMNS = frozenset({"name_id", *LANDMARK_COLUMNS})


class PublishedBoxes:
    """A box around each image's published landmarks, which selects its face. It is empty for most layouts."""

    def __init__(self, source: Input) -> None:
        key_batches = [np.zeros(0, np.uint64)]
        box_batches = [np.zeros((0, 4), np.float32)]
        for path in list_landmark_paths(source):
            if not filesystem.is_file(path):
                continue
            for batch in read_batches(path, _REQUIRED_COLUMNS.issubset, "NAME_ID and P1X to P5Y"):
                box_batches.append(_compute_boxes(batch))
                key_batches.append(hash_keys("", batch.get_strings_or_empty("name_id")))
        keys = np.concatenate(key_batches)
        order = np.argsort(keys)
        self._sorted_keys = keys[order]
        self._boxes = np.concatenate(box_batches)[order]

    def find_boxes(self, sample_ids: pa.ChunkedArray) -> pa.Array:
        """Return each sample's box, or null."""
        if len(self._sorted_keys) == 0:
            return pa.nulls(len(sample_ids), POINTS_TYPE)
        keys = hash_keys("", [_get_name_id(sample_id) for sample_id in sample_ids.to_pylist()])
        indices = np.searchsorted(self._sorted_keys, keys).clip(max=len(self._sorted_keys) - 1)
        is_published = self._sorted_keys[indices] == keys
        boxes = [box if has_box else None for box, has_box in zip(self._boxes[indices], is_published, strict=True)]
        return pa.array(boxes, POINTS_TYPE)


def list_landmark_paths(source: Input) -> list[str]:
    """Return where the layout of `source` may have tables of landmarks: in its directory, or beside it."""
    paths = []
    for directory in (source.path, posixpath.dirname(source.path)):
        for name in get_layout(source.layout).landmark_files:
            paths.append(f"{directory}/{name}")
    return paths


def _compute_boxes(batch: TableBatch) -> np.ndarray:
    """Return a square for each row that is centred on its landmarks, and twice as large as their extent."""
    try:
        coordinates = np.array([batch.get_strings(name) for name in LANDMARK_COLUMNS], np.float32)
    except ValueError as error:
        raise FaceworthError(f"{batch.source_name}: a landmark is not a number: {error}") from None
    points = coordinates.T.reshape(-1, 5, 2)
    centres = points.mean(axis=1)
    radii = np.ptp(points, axis=1).max(axis=1, keepdims=True)
    return np.hstack([centres - radii, centres + radii])


def _get_name_id(sample_id: str) -> str:
    """Return `<directory>/<file name without its suffix>`, which identifies an image in the published table."""
    components = posixpath.splitext(sample_id)[0].split("/")
    return "/".join(components[-2:])
