"""Finding the repeats of a photo within a subject. Where embeddings leave it open, the pixels decide."""

from functools import lru_cache

import numpy as np

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import get_cpu_count
from faceworth.schemas.job import Job
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.portrait import find_profiles
from faceworth.scoring.repeats import (
    find_identical_embeddings,
    find_identical_files,
    find_similar_pairs,
    select_originals,
)
from faceworth.storage.labels import has_value

_MIN_SCORE_WITHOUT_PIXELS = 0.98  # Few separate shots reach it.
_CACHED_CROP_COUNT = 1024  # The pairs are ordered by row, so an image is rarely decoded twice.


def find_originals(job: Job, images: ImageRows) -> np.ndarray:
    """Return for each of `images` the row of the best copy of its photo, which is its own unless it is a repeat.

    An image that the user has kept is never a repeat.
    """
    allows_copies = job.label_options.allow_copies
    if allows_copies and not job.has_images:
        return np.arange(len(images))
    is_compared = has_value(images.table, "status", "ok") & images.get_mask("has_subject")
    file_sizes = np.zeros(len(images), np.int64)
    if job.has_images:
        pairs = find_identical_files(images, is_compared)
        if not allows_copies:
            is_compared[pairs[:, 1]] = False
            pairs = np.concatenate([pairs, _find_near_copies(job, images, is_compared)])
        rows = np.unique(pairs)
        change_tokens = images.table["change_token"].take(rows).fill_null("").to_pylist()
        file_sizes[rows] = [filesystem.parse_file_size(token) for token in change_tokens]
    else:
        pairs = find_identical_embeddings(images, is_compared)
    original_rows = select_originals(images, pairs, file_sizes)
    kept_rows = np.flatnonzero(images.get_mask("is_kept"))
    original_rows[kept_rows] = kept_rows
    return original_rows


def _find_near_copies(job: Job, images: ImageRows, mask: np.ndarray) -> np.ndarray:
    pairs, scores = find_similar_pairs(images, mask, len(job.comparators))
    if len(pairs) == 0:
        return pairs
    from faceworth.imaging.near_copies import is_near_copy, select_thresholds  # Imports the image libraries
    from faceworth.readers.crops import find_crop

    faces = images.table.select(["uri", "sample_id", "digest", "box", "landmarks"])
    eye_distances = images.get_values("eye_distance")
    is_profile = find_profiles(images.table)

    @lru_cache(_CACHED_CROP_COUNT)
    def read_crop(row: int) -> np.ndarray | None:
        return find_crop(faces.slice(row, 1))

    def compare_pair(index: int) -> bool:
        rows = pairs[index]
        first = read_crop(int(rows[0]))
        second = read_crop(int(rows[1]))
        if first is None or second is None:  # The image of a calibration's reference may no longer exist.
            return scores[index] > _MIN_SCORE_WITHOUT_PIXELS
        thresholds = select_thresholds(eye_distances[rows], is_profile[rows].any())
        return is_near_copy(first, second, thresholds)

    thread_count = max(get_cpu_count(), filesystem.get_io_concurrency(job.inputs[0].path))
    is_copy = np.fromiter(prefetch(compare_pair, range(len(pairs)), thread_count), bool)
    return pairs[is_copy]
