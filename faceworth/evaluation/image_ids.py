"""The rule by which the ids in a pairs list or a score file name a run's images.

An id is a path. It names the image whose `uri` it is, or with whose `dataset/sample_id` it shares its end: either ends
in the other. The extension may be missing or another. An id that fits several images equally well names none.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import normalize_text
from faceworth.storage.labels import find_variants
from faceworth.storage.run_reader import RunReader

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


def normalize_id(text: str) -> str:
    """Return an id as a run would spell it."""
    return normalize_text(text.replace("\\", "/")).removeprefix("./")


def match_ids(ids: pa.ChunkedArray, images: pa.Table, datasets: pa.ChunkedArray | None = None) -> np.ndarray:
    """Return the index in `images` of each normalised id, or UNMATCHED or AMBIGUOUS.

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
        candidates = np.flatnonzero(pc.equal(images["dataset"], dataset)) if dataset else np.arange(len(images))
        matches = _match_paths(ids.take(id_indices), images.take(candidates))
        row_indices[id_indices] = np.where(matches >= 0, candidates[np.maximum(matches, 0)], matches)
    return row_indices


def look_up_keys(queries: pa.ChunkedArray, keys: pa.ChunkedArray) -> np.ndarray:
    """Return the index in `keys` of each query, or UNMATCHED or AMBIGUOUS. A null matches nothing."""
    indices = pc.index_in(queries, keys, skip_nulls=True).fill_null(UNMATCHED).to_numpy().astype(np.int64)
    is_found = indices >= 0
    if is_found.any():
        is_repeated = np.bincount(pc.index_in(keys, keys).to_numpy(), minlength=len(keys)) > 1
        indices[is_found & is_repeated[indices]] = AMBIGUOUS
    return indices


def _match_paths(ids: pa.ChunkedArray, images: pa.Table) -> np.ndarray:
    row_indices = look_up_keys(ids, images["sample_id"])
    if (row_indices != UNMATCHED).all():
        return row_indices
    ids = pc.replace_substring_regex(ids, _FACEQNET_CROP_SUFFIX, r"\1")
    sample_ids = pa.chunked_array([list(map(normalize_id, images["sample_id"].to_pylist()))], pa.string())
    _match_remaining(row_indices, ids, images["uri"])
    _match_ends(row_indices, ids, sample_ids, images["dataset"])

    stems = _remove_extension(ids)
    sample_stems = _remove_extension(sample_ids)
    stem_indices = row_indices.copy()
    _match_ends(stem_indices, stems, sample_stems, images["dataset"])
    # If the list has both 1.jpg and 1.png, they are two images.
    is_other_file = np.asarray(pc.not_equal(ids, stems)) & np.isin(stem_indices, row_indices[row_indices >= 0])
    row_indices = np.where(is_other_file, row_indices, stem_indices)
    return _match_copies(stems, sample_stems) if (row_indices == UNMATCHED).all() else row_indices


def _match_ends(
    row_indices: np.ndarray, ids: pa.ChunkedArray, sample_ids: pa.ChunkedArray, datasets: pa.ChunkedArray
) -> None:
    """Match the remaining ids that end in a sample id, the longest first, or that are the end of one."""
    if (row_indices != UNMATCHED).all():
        return
    qualified_ids = pc.binary_join_element_wise(datasets, sample_ids, "/")
    depths = range(_get_max_depth(qualified_ids), 0, -1)
    for depth in depths:
        id_ends = _take_last_components(ids, depth)
        _match_remaining(row_indices, id_ends, qualified_ids)
        _match_remaining(row_indices, id_ends, sample_ids)
    for depth in depths[1:]:
        _match_remaining(row_indices, ids, _take_last_components(sample_ids, depth))


def _match_copies(ids: pa.ChunkedArray, sample_ids: pa.ChunkedArray) -> np.ndarray:
    """Match the ids of copies in other directories, by the longest end that one id and one image alone share."""
    distinct_ids = pa.chunked_array([ids.unique()])
    row_indices = np.full(len(distinct_ids), UNMATCHED)
    for depth in range(_get_max_depth(sample_ids), 0, -1):
        id_ends = _take_last_components(distinct_ids, depth)
        matches = look_up_keys(id_ends, _take_last_components(sample_ids, depth))
        matches[(matches >= 0) & (look_up_keys(id_ends, id_ends) == AMBIGUOUS)] = AMBIGUOUS
        row_indices = np.where(row_indices == UNMATCHED, matches, row_indices)
    return row_indices[pc.index_in(ids, distinct_ids).to_numpy()]


def _match_remaining(row_indices: np.ndarray, queries: pa.ChunkedArray, keys: pa.ChunkedArray) -> None:
    """Look up the queries whose entry in `row_indices` is UNMATCHED, and update it."""
    remaining = np.flatnonzero(row_indices == UNMATCHED)
    if len(remaining) > 0:
        row_indices[remaining] = look_up_keys(queries.take(remaining), keys)


def _take_last_components(paths: pa.ChunkedArray, count: int) -> pa.ChunkedArray:
    """Return the last `count` components of each path, or null if it has fewer. The time is linear in its length."""
    components = pc.split_pattern(pc.utf8_reverse(paths), "/", max_splits=count)
    ends = pc.utf8_reverse(pc.binary_join(pc.list_slice(components, 0, count), "/"))
    return pc.if_else(pc.greater_equal(pc.list_value_length(components), count), ends, None)


def _get_max_depth(paths: pa.ChunkedArray) -> int:
    return pc.max(pc.count_substring(paths, "/")).as_py() + 1


def _remove_extension(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, f"{IMAGE_EXTENSION}$", "")
