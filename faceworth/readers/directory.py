"""Listing a directory or a zip archive of images."""

import posixpath
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem.directories import SkipCallback, walk_files
from faceworth.readers.layouts import IMAGE_NAME_PATTERN, get_layout
from faceworth.readers.number_lists import LANDMARK_COLUMNS
from faceworth.readers.tables import read_batches
from faceworth.readers.zip_archive import list_zip_images
from faceworth.schemas.columns import POINTS_TYPE
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input, PathRange
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason
from faceworth.storage.write_guard import resolve_links

_BATCH_FILES = 4096  # Enough to amortise each Arrow call, and few enough to detect a layout from the first batch


class PublishedBoxes:
    """A box around each image's published landmarks, which selects its face. Empty for most layouts."""

    def __init__(self, source: Input) -> None:
        keys = [np.zeros(0, np.uint64)]
        boxes = [np.zeros((0, 4), np.float32)]
        for path in filter(filesystem.is_file, list_landmark_paths(source)):
            for batch in read_batches(path, {"name_id", *LANDMARK_COLUMNS}.issubset, "NAME_ID and P1X to P5Y"):
                try:
                    coordinates = np.array([batch.get_strings(name) for name in LANDMARK_COLUMNS], np.float32)
                except ValueError as error:
                    raise FaceworthError(f"{path}: a landmark is not a number: {error}") from None
                points = coordinates.T.reshape(-1, 5, 2)
                centres = points.mean(axis=1)
                radii = np.ptp(points, axis=1).max(axis=1, keepdims=True)
                keys.append(hash_keys("", batch.get_strings("name_id") or []))
                boxes.append(np.hstack([centres - radii, centres + radii]))
        order = np.argsort(np.concatenate(keys))
        self._keys = np.concatenate(keys)[order]
        self._boxes = np.concatenate(boxes)[order]

    def find_boxes(self, sample_ids: pa.ChunkedArray) -> pa.Array:
        """Return each sample's box, or null."""
        if not len(self._keys):
            return pa.nulls(len(sample_ids), POINTS_TYPE)
        keys = hash_keys("", ["/".join(posixpath.splitext(name)[0].split("/")[-2:]) for name in sample_ids.to_pylist()])
        rows = np.searchsorted(self._keys, keys) % len(self._keys)
        matches = zip(self._boxes[rows], self._keys[rows] == keys, strict=True)
        return pa.array([box if is_match else None for box, is_match in matches], POINTS_TYPE)


def list_landmark_paths(source: Input) -> list[str]:
    """Return where the layout of `source` may have tables of landmarks: in its directory, or beside it."""
    directories = source.path, posixpath.dirname(source.path)
    return [f"{directory}/{name}" for directory in directories for name in get_layout(source.layout).landmark_files]


def list_image_files(
    source: Input, path_range: PathRange, output_directory: str, skipped: SkippedFiles
) -> Iterator[pa.Table]:
    """Yield tables with the sample_id, uri and change_token of each image, and count the other files in `skipped`."""
    if source.kind == "zip":
        return _list_zip_images(source, skipped)
    return _list_tree_images(source.path, path_range, output_directory, skipped)


def select_samples(images: pa.Table, source: Input, skipped: SkippedFiles) -> pa.Table:
    """Return the `images` that are samples in the layout of `source`, with their subject and is_candidate.

    An image that is in no subdirectory has no subject.
    """
    layout = get_layout(source.layout)
    if layout.excluded_pattern:
        is_included = pc.invert(pc.match_substring_regex(images["sample_id"], layout.excluded_pattern))
        images = _filter_files(images, is_included, partial(skipped.add, SkipReason.EXCLUDED_BY_LAYOUT))
    matches = pc.extract_regex(images["sample_id"], layout.sample_pattern)
    subjects = pc.struct_field(matches, "subject")
    images = images.append_column("subject", pc.if_else(pc.equal(subjects, ""), None, subjects))
    images = _filter_files(images, matches.is_valid(), partial(skipped.add, SkipReason.OUTSIDE_LAYOUT))
    return images.append_column("is_candidate", pc.match_substring_regex(images["sample_id"], layout.candidate_pattern))


def create_skip_counter(directory: str, output_directory: str, skipped: SkippedFiles) -> SkipCallback:
    """Return a function that counts a file of `directory` in `skipped`, unless it is in `output_directory`."""
    output_prefix = f"{resolve_links(output_directory)}/".removeprefix(f"{resolve_links(directory)}/")

    def count_file(reason: SkipReason, name: str) -> None:
        if not name.startswith(output_prefix):
            skipped.add(reason, name)

    return count_file


def _list_zip_images(source: Input, skipped: SkippedFiles) -> Iterator[pa.Table]:
    change_token = filesystem.get_change_token(source.path)
    for batch in batched(list_zip_images(source, skipped), _BATCH_FILES):
        names, uris, errors = zip(*batch, strict=True)
        columns = {"sample_id": names, "uri": uris, "change_token": [change_token] * len(batch)}
        yield pa.table(columns | {"error": pa.array(errors, pa.string())})


def _list_tree_images(
    directory: str, path_range: PathRange, output_directory: str, skipped: SkippedFiles
) -> Iterator[pa.Table]:
    count_file = create_skip_counter(directory, output_directory, skipped)
    for batch in batched(walk_files(directory, bool, path_range, count_file), _BATCH_FILES):
        names = pa.array([_escape_invalid_utf8(name) for name, _ in batch], pa.string())
        change_tokens = pa.array([change_token for _, change_token in batch], pa.string())
        uris = pc.binary_join_element_wise(directory, names, "/")
        files = pa.table({"sample_id": names, "uri": uris, "change_token": change_tokens})
        is_image = pc.match_substring_regex(names, IMAGE_NAME_PATTERN)
        yield _filter_files(files, is_image, partial(count_file, SkipReason.NOT_AN_IMAGE))


def _filter_files(files: pa.Table, mask: pa.Array, on_skip: Callable[[str], None]) -> pa.Table:
    for name in files["sample_id"].filter(pc.invert(mask)).to_pylist():
        on_skip(name)
    return files.filter(mask)


def _escape_invalid_utf8(name: str) -> str:
    """Parquet strings must be UTF-8. A file with an escaped name becomes an `unreadable` row."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
