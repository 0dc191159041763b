"""Finding the repeats of a photo within a subject: identical, resized, re-encoded or lightly edited."""

from collections.abc import Iterator

import numpy as np

from faceworth.scoring.clusters import iter_subject_stacks
from faceworth.scoring.groups import find_first_members
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.portrait import find_profiles

IDENTICAL_SCORE = 0.9999

_MIN_IDENTIFYING_DIMENSION = 32  # With fewer, two photos can have the same embedding.
# The pixels are compared above these mean scores.
_MIN_SCORE = 0.9  # An edit can disturb the estimate of the pose.
_MIN_SAME_POSE_SCORE = 0.82  # Copies at a JPEG quality of 15 have 0.85 and more.
_MIN_REDUCED_SCORE = 0.6  # For a much smaller face in the same pose
_MAX_POSE_DIFFERENCE = 12  # Degrees of yaw or pitch
_MAX_REDUCED_EYE_DISTANCE = 20  # Pixels. Below it, the scores fall quickly.
_MIN_REDUCTION = 1.5  # The ratio of the two faces' sizes
_MIN_EYE_DISTANCE = 8  # A smaller face has no detail to compare.
_NEIGHBOR_COUNT = 2  # The most similar images that each is compared with. Chains link the other copies.
_WINDOW_ROWS = 1024  # In a larger subject, only images that are near in one coordinate of the embedding are compared.
_MIN_RELATIVE_SIZE = 0.9  # A face that is smaller than that part of the largest copy's has been reduced.
_MIN_EDIT_DIFFERENCE = 0.3  # Of occlusion or expression. Re-encoding moves them by less.


def find_identical_pairs(images: ImageRows, mask: np.ndarray, has_images: bool) -> np.ndarray:
    """Return pairs of rows of one subject that have the same bytes, or the same given embedding."""
    rows = np.flatnonzero(mask)
    if has_images:
        values = images.table["digest"].fill_null(0).to_numpy()[rows]
    else:
        values = np.abs(images.embeddings[:, :_MIN_IDENTIFYING_DIMENSION]).sum(axis=1)[rows]
    rows = rows[np.lexsort((values, images.subject_indices[rows]))]
    pairs = np.column_stack([rows[:-1], rows[1:]])
    pairs = pairs[images.subject_indices[rows[:-1]] == images.subject_indices[rows[1:]]]
    if has_images:
        digests = images.table["digest"].fill_null(0).to_numpy()
        return pairs[digests[pairs[:, 0]] == digests[pairs[:, 1]]]
    return pairs[_have_same_embedding(images.embeddings, pairs)]


def find_similar_pairs(images: ImageRows, mask: np.ndarray, comparator_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of rows of one subject whose pixels are worth comparing, and their mean scores."""
    all_pairs = [np.zeros((0, 2), np.int64)]
    all_scores = [np.zeros(0, np.float32)]
    for rows in _iter_windows(images, mask):
        stack = images.embeddings[rows]
        scores = stack @ stack.mT / comparator_count
        scores[:, np.eye(rows.shape[1], dtype=bool)] = -1
        neighbors = np.argsort(-scores, axis=2, kind="stable")[:, :, :_NEIGHBOR_COUNT]
        neighbor_rows = np.take_along_axis(rows[:, None], neighbors, axis=2)
        all_pairs.append(np.stack(np.broadcast_arrays(rows[:, :, None], neighbor_rows), axis=3).reshape(-1, 2))
        all_scores.append(np.take_along_axis(scores, neighbors, axis=2).ravel())
    pairs, positions = np.unique(np.sort(np.concatenate(all_pairs), axis=1), axis=0, return_index=True)
    scores = np.concatenate(all_scores)[positions]

    pose_differences = [np.ptp(np.abs(images.get_values(name)[pairs]), axis=1) for name in ("yaw", "pitch")]
    has_other_pose = np.any(np.greater(pose_differences, _MAX_POSE_DIFFERENCE), axis=0)
    smaller, larger = np.sort(images.get_values("eye_distance")[pairs], axis=1).T
    is_reduced = (smaller < _MAX_REDUCED_EYE_DISTANCE) & (larger > _MIN_REDUCTION * smaller)
    min_scores = np.select([has_other_pose, is_reduced], [_MIN_SCORE, _MIN_REDUCED_SCORE], _MIN_SAME_POSE_SCORE)
    is_profile = find_profiles(images.table)[pairs].any(axis=1)  # Its eyes are close however large it is.
    is_candidate = (scores > min_scores) & (is_profile | ~(larger < _MIN_EYE_DISTANCE))
    return pairs[is_candidate], scores[is_candidate]


def select_originals(images: ImageRows, pairs: np.ndarray, file_sizes: np.ndarray) -> np.ndarray:
    """Return for each row the best copy of its photo: a reference, or else one with the largest face.

    Among those, a face that is not painted over, the fewest bystanders and then the largest file decide.
    """
    groups = find_first_members(len(images), pairs)
    sizes = _measure_face_sizes(images, np.unique(pairs))
    largest = np.zeros(len(images))
    np.maximum.at(largest, groups, sizes)
    is_reduced = sizes < _MIN_RELATIVE_SIZE * largest[groups]
    preferences = [~images.get_mask(name) for name in ("is_candidate", "is_reference", "is_inherited")]
    face_counts = np.nan_to_num(images.get_values("face_count"))
    order = np.lexsort(
        (-file_sizes, face_counts, _find_edited_copies(images, groups), is_reduced, *preferences, groups)
    )
    return order[np.searchsorted(groups[order], groups)]


def _find_edited_copies(images: ImageRows, groups: np.ndarray) -> np.ndarray:
    """Return a mask of the copies with a clearly stronger occlusion or expression than another copy of their photo."""
    values = np.fmax(images.get_values("occlusion"), images.get_values("expression"))
    minima = np.full(len(images), np.inf)
    np.fmin.at(minima, groups, values)
    return values > minima[groups] + _MIN_EDIT_DIFFERENCE


def _measure_face_sizes(images: ImageRows, rows: np.ndarray) -> np.ndarray:
    """Return the height of the face's box for `rows`, and 0 for the other rows and where there is no box."""
    sizes = np.zeros(len(images))
    sizes[rows] = [box[3] - box[1] if box else 0 for box in images.table["box"].take(rows).to_pylist()]
    return sizes


def _have_same_embedding(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    is_same = np.zeros(len(pairs), bool)
    if embeddings.shape[1] < _MIN_IDENTIFYING_DIMENSION:
        return is_same
    heads = embeddings[:, :_MIN_IDENTIFYING_DIMENSION]  # They reject most pairs at a fraction of the cost.
    distances = np.square(heads[pairs[:, 0]] - heads[pairs[:, 1]]).sum(axis=1)
    candidates = np.flatnonzero(distances < 2 * (1 - IDENTICAL_SCORE))
    left, right = embeddings[pairs[candidates].T]
    is_same[candidates] = np.einsum("ij,ij->i", left, right) > IDENTICAL_SCORE * np.einsum("ij,ij->i", left, left)
    return is_same


def _iter_windows(images: ImageRows, mask: np.ndarray) -> Iterator[np.ndarray]:
    for rows in iter_subject_stacks(images.subject_indices, mask):
        if rows.shape[1] <= _WINDOW_ROWS:
            yield rows
            continue
        rows = np.take_along_axis(rows, np.argsort(images.embeddings[rows, 0], axis=1, kind="stable"), axis=1)
        for start in range(0, rows.shape[1] - _WINDOW_ROWS // 2, _WINDOW_ROWS // 2):
            yield rows[:, start : start + _WINDOW_ROWS]
