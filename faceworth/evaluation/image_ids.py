"""The rule by which the ids in a pairs list or a score file name a run's images.

An id is a path. It names the image whose `uri` it is, or with whose `dataset/sample_id` it shares its end: either ends
in the other. The extension may be missing or another. An id that fits several images equally well names none.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.storage.labels import find_variants
from faceworth.storage.run_reader import RunReader

type _Matcher = Callable[[pa.ChunkedArray, pa.Table], np.ndarray]  # Ids, and images with a `path` -> their indices

UNMATCHED = -1
AMBIGUOUS = -2
IMAGE_EXTENSION = r"\.(?i:jpe?g|jfif|png|bmp|webp|tiff?|gif|p[bgpn]m(?:\.bz2)?|jp2|j2k|hei[cf]|avif)"

_FACEQNET_CROP_SUFFIX = rf"({IMAGE_EXTENSION})_0\.jpg$"  # FaceQnet scores a crop of each face; 0 is the first.


def read_image_ids(reader: RunReader, *other_columns: str) -> pa.Table:
    """Return what `match_ids` needs of every row of a run. A variant's `uri` is null, as it names the source photo."""
    columns = ["uri", "dataset", "sample_id", *other_columns, *reader.run.variant_columns]
    images = pa.concat_tables(reader.iter_tables(columns))
    uris = pc.if_else(find_variants(images), None, images["uri"])
    return images.set_column(images.column_names.index("uri"), "uri", uris)


def match_ids(ids: pa.ChunkedArray, images: pa.Table, datasets: pa.ChunkedArray | None = None) -> np.ndarray:
    """Return the index in `images` of each id, or UNMATCHED or AMBIGUOUS.

    Args:
        ids: The ids.
        images: The `dataset`, `sample_id` and `uri` of each image.
        datasets: The data set of each id, or an empty string. An id matches only in its own data set.
    """
    if datasets is None:
        return _match_paths(ids, images)
    row_indices = np.full(len(ids), UNMATCHED)
    for dataset in ["", *images["dataset"].unique().to_pylist()]:
        id_indices = np.flatnonzero(pc.equal(datasets, dataset))
        if len(id_indices) == 0:
            continue
        candidates = _find_dataset_images(images, dataset)
        matches = _match_paths(ids.take(id_indices), images.take(candidates))
        row_indices[id_indices] = _translate_indices(matches, candidates)
    return row_indices


def look_up_keys(queries: pa.ChunkedArray, keys: pa.ChunkedArray) -> np.ndarray:
    """Return the index in `keys` of each query, or UNMATCHED or AMBIGUOUS. A null matches nothing."""
    nullable_indices = pc.index_in(queries, keys, skip_nulls=True)
    indices = nullable_indices.fill_null(UNMATCHED).to_numpy().astype(np.int64)
    is_found = indices >= 0
    if is_found.any():
        first_occurrences = pc.index_in(keys, keys).to_numpy()
        is_repeated = np.bincount(first_occurrences, minlength=len(keys)) > 1
        indices[is_found & is_repeated[indices]] = AMBIGUOUS
    return indices


def _find_dataset_images(images: pa.Table, dataset: str) -> np.ndarray:
    """Return the indices of the images of `dataset`, or all if it is empty."""
    if not dataset:
        return np.arange(len(images))
    return np.flatnonzero(pc.equal(images["dataset"], dataset))


def _match_paths(ids: pa.ChunkedArray, images: pa.Table) -> np.ndarray:
    """Match by `sample_id`, then by `uri`, then by the ends of the paths, and last without the extensions."""
    row_indices = look_up_keys(ids, images["sample_id"])
    if UNMATCHED not in row_indices:
        return row_indices
    ids = pc.replace_substring_regex(_normalize_paths(ids), _FACEQNET_CROP_SUFFIX, r"\1")
    _match_remaining(row_indices, ids, _normalize_paths(images["uri"]))
    files = pa.table({"dataset": _normalize_paths(images["dataset"]), "path": _normalize_paths(images["sample_id"])})
    row_indices = _apply_matchers(row_indices, ids, files, [_match_longer_ids, _match_shorter_ids])
    if UNMATCHED not in row_indices:
        return row_indices
    return _match_stems(row_indices, ids, files)


def _match_stems(row_indices: np.ndarray, ids: pa.ChunkedArray, files: pa.Table) -> np.ndarray:
    """Return `row_indices` after matching the remaining ids without their extensions."""
    id_stems = _remove_extension(ids)
    file_stems = pa.table({"dataset": files["dataset"], "path": _remove_extension(files["path"])})
    stem_indices = _apply_matchers(row_indices, id_stems, file_stems, [_match_longer_ids, _match_shorter_ids])
    # If the list has both 1.jpg and 1.png, they are two images.
    has_extension = np.asarray(pc.not_equal(ids, id_stems))
    is_already_matched = np.isin(stem_indices, row_indices[row_indices >= 0])
    row_indices = np.where(has_extension & is_already_matched, row_indices, stem_indices)
    if (row_indices == UNMATCHED).all():
        return _apply_matchers(row_indices, id_stems, file_stems, [_match_copies])
    return row_indices


def _apply_matchers(
    row_indices: np.ndarray, ids: pa.ChunkedArray, images: pa.Table, matchers: list[_Matcher]
) -> np.ndarray:
    """Return `row_indices` after each matcher has tried the remaining ids on the images that have their file names."""
    row_indices = row_indices.copy()
    file_names = _remove_directory(images["path"])
    for match in matchers:
        remaining = np.flatnonzero(row_indices == UNMATCHED)
        remaining_ids = ids.take(remaining)
        is_candidate = pc.is_in(file_names, _remove_directory(remaining_ids))
        candidates = np.flatnonzero(is_candidate)
        if len(candidates) > 0:
            matches = match(remaining_ids, images.take(candidates))
            row_indices[remaining] = _translate_indices(matches, candidates)
    return row_indices


def _translate_indices(matches: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Replace each index into `candidates` by its value. UNMATCHED and AMBIGUOUS stay."""
    return np.where(matches >= 0, candidates[np.maximum(matches, 0)], matches)


def _match_longer_ids(ids: pa.ChunkedArray, images: pa.Table) -> np.ndarray:
    """Match the ids that end in an image's path, with or without its data set. The longest path wins."""
    row_indices = np.full(len(ids), UNMATCHED)
    qualified_paths = pc.binary_join_element_wise(images["dataset"], images["path"], "/")
    for depth in range(_get_max_depth(qualified_paths), 0, -1):
        id_ends = _take_last_components(ids, depth)
        _match_remaining(row_indices, id_ends, qualified_paths)
        _match_remaining(row_indices, id_ends, images["path"])
    return row_indices


def _match_shorter_ids(ids: pa.ChunkedArray, images: pa.Table) -> np.ndarray:
    """Match the ids that are the end of an image's path."""
    row_indices = np.full(len(ids), UNMATCHED)
    for depth in range(1, _get_max_depth(images["path"])):
        _match_remaining(row_indices, ids, _take_last_components(images["path"], depth))
    return row_indices


def _match_copies(ids: pa.ChunkedArray, images: pa.Table) -> np.ndarray:
    """Match the ids of copies in other directories, by the longest end that one id and one image alone share."""
    distinct_ids = pa.chunked_array([ids.unique()])
    row_indices = np.full(len(distinct_ids), UNMATCHED)
    for depth in range(_get_max_depth(images["path"]), 0, -1):
        id_ends = _take_last_components(distinct_ids, depth)
        matches = look_up_keys(id_ends, _take_last_components(images["path"], depth))
        is_shared_by_ids = look_up_keys(id_ends, id_ends) == AMBIGUOUS
        matches[(matches >= 0) & is_shared_by_ids] = AMBIGUOUS
        row_indices = np.where(row_indices == UNMATCHED, matches, row_indices)
    return row_indices[pc.index_in(ids, distinct_ids).to_numpy()]


def _match_remaining(row_indices: np.ndarray, queries: pa.ChunkedArray, keys: pa.ChunkedArray) -> None:
    """Look up the queries whose entry in `row_indices` is UNMATCHED, and update it."""
    remaining = np.flatnonzero(row_indices == UNMATCHED)
    if len(remaining) > 0:
        row_indices[remaining] = look_up_keys(queries.take(remaining), keys)


def _take_last_components(paths: pa.ChunkedArray, count: int) -> pa.ChunkedArray:
    """Return the last `count` components of each path, or null if it has fewer. The time is linear in its length."""
    reversed_components = pc.split_pattern(pc.utf8_reverse(paths), "/", max_splits=count)
    reversed_ends = pc.binary_join(pc.list_slice(reversed_components, 0, count), "/")
    is_long_enough = pc.greater_equal(pc.list_value_length(reversed_components), count)
    return pc.if_else(is_long_enough, pc.utf8_reverse(reversed_ends), None)


def _get_max_depth(paths: pa.ChunkedArray) -> int:
    """Return the largest number of components of any of `paths`."""
    slash_counts = pc.count_substring(paths, "/")
    return pc.max(slash_counts).as_py() + 1


def _normalize_paths(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the canonical form of each path, whichever operating system wrote it."""
    paths = pc.replace_substring(paths, "\\", "/")
    paths = pc.replace_substring_regex(paths, r"^\./", "")
    return pc.utf8_normalize(paths, "NFD")


def _remove_directory(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return _take_last_components(paths, 1)


def _remove_extension(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, f"{IMAGE_EXTENSION}$", "")
