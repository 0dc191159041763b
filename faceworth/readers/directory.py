"""Listing a directory or a zip archive of images."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import pyarrow as pa

from faceworth.readers.layouts import get_layout, is_image_name
from faceworth.readers.number_lists import LANDMARK_COLUMNS
from faceworth.readers.tables import BATCH_ROWS, read_batches
from faceworth.readers.zip_archive import list_zip_members
from faceworth.schemas.columns import POINTS_TYPE
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input, PathRange
from faceworth.storage import filesystem
from faceworth.storage.directories import walk_files


class PublishedBoxes:
    """A box around each image's published landmarks, which selects its face. Empty for most layouts."""

    def __init__(self, source: Input) -> None:
        directories = source.path, posixpath.dirname(source.path)
        paths = [
            f"{directory}/{name}" for directory in directories for name in get_layout(source.layout).landmark_files
        ]
        keys, boxes = [np.zeros(0, np.uint64)], [np.zeros((0, 4), np.float32)]
        for path in filter(filesystem.is_file, paths):
            for batch in read_batches(path, {"name_id", *LANDMARK_COLUMNS}.issubset, "NAME_ID and P1X to P5Y"):
                try:
                    coordinates = np.array([batch.get_strings(name) for name in LANDMARK_COLUMNS], np.float32)
                except ValueError as error:
                    raise FaceworthError(f"{path}: a landmark is not a number: {error}") from None
                points = coordinates.T.reshape(-1, 5, 2)
                centres, radii = points.mean(axis=1), np.ptp(points, axis=1).max(axis=1, keepdims=True)
                keys.append(hash_keys("", batch.get_strings("name_id") or []))
                boxes.append(np.hstack([centres - radii, centres + radii]))
        order = np.argsort(np.concatenate(keys))
        self._keys, self._boxes = np.concatenate(keys)[order], np.concatenate(boxes)[order]

    def find_boxes(self, sample_ids: Sequence[str]) -> pa.Array:
        if not len(self._keys):
            return pa.nulls(len(sample_ids), POINTS_TYPE)
        keys = hash_keys("", ["/".join(posixpath.splitext(name)[0].split("/")[-2:]) for name in sample_ids])
        rows = np.searchsorted(self._keys, keys) % len(self._keys)
        matches = zip(self._boxes[rows], self._keys[rows] == keys, strict=True)
        return pa.array([box if is_match else None for box, is_match in matches], POINTS_TYPE)


def list_image_files(source: Input, path_range: PathRange) -> Iterator[tuple[str, str, str]]:
    """Yield the name, URI and change token of each image."""
    if source.kind == "zip":
        change_token = filesystem.get_change_token(source.path)
        yield from ((name, uri, change_token) for name, uri in list_zip_members(source.path) if is_image_name(name))
        return
    for path, change_token in walk_files(source.path, is_image_name, path_range):
        yield (name := _escape_invalid_utf8(path)), f"{source.path}/{name}", change_token


def list_directory(source: Input, path_range: PathRange, boxes: PublishedBoxes) -> Iterator[pa.Table]:
    """An image that is in no subdirectory has no subject."""
    layout = get_layout(source.layout)
    match_sample, is_candidate = re.compile(layout.sample_pattern).search, re.compile(layout.candidate_pattern).search
    samples = ((*file, match[1]) for file in list_image_files(source, path_range) if (match := match_sample(file[0])))
    for batch in batched(samples, BATCH_ROWS):
        sample_ids, uris, change_tokens, subjects = zip(*batch, strict=True)
        yield pa.table(
            {
                "sample_id": sample_ids,
                "uri": uris,
                "subject": pa.array(subjects, pa.string()),
                "change_token": change_tokens,
                "is_candidate": [bool(is_candidate(name)) for name in sample_ids],
                "box": boxes.find_boxes(sample_ids),
            }
        )


def _escape_invalid_utf8(name: str) -> str:
    """Parquet strings must be UTF-8. A file with an escaped name becomes an `unreadable` row."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
