"""Finding the repeats of a photo within a subject: identical, resized, re-encoded or lightly edited."""

from collections.abc import Iterator

import numpy as np

from faceworth.scoring.clusters import iter_subject_stacks
from faceworth.scoring.embeddings import compute_row_products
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


def find_identical_files(images: ImageRows, mask: np.ndarray) -> np.ndarray:
    """Return pairs of the rows in `mask` that are of one subject and have the same bytes."""
    digests = images.table["digest"].fill_null(0).to_numpy()
    pairs = _pair_neighbors(images, mask, digests)
    return pairs[digests[pairs[:, 0]] == digests[pairs[:, 1]]]


def find_identical_embeddings(images: ImageRows, mask: np.ndarray) -> np.ndarray:
    """Return pairs of the rows in `mask` that are of one subject and have the same given embedding."""
    sort_keys = np.abs(images.embeddings[:, :_MIN_IDENTIFYING_DIMENSION]).sum(axis=1)
    pairs = _pair_neighbors(images, mask, sort_keys)
    return pairs[_have_same_embedding(images.embeddings, pairs)]


def _pair_neighbors(images: ImageRows, mask: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Sort each subject's rows in `mask` by `sort_keys`, and return the pairs of consecutive ones."""
    rows = np.flatnonzero(mask)
    rows = rows[np.lexsort((sort_keys[rows], images.subject_indices[rows]))]
    pairs = np.column_stack([rows[:-1], rows[1:]])
    is_same_subject = images.subject_indices[rows[:-1]] == images.subject_indices[rows[1:]]
    return pairs[is_same_subject]


def find_similar_pairs(images: ImageRows, mask: np.ndarray, comparator_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of rows of one subject whose pixels are worth comparing, and their mean scores."""
    pairs, scores = _find_nearest_pairs(images, mask, comparator_count)
    has_other_pose = np.zeros(len(pairs), bool)
    for angle_name in ("yaw", "pitch"):
        angles = np.abs(images.get_values(angle_name)[pairs])
        has_other_pose |= np.ptp(angles, axis=1) > _MAX_POSE_DIFFERENCE
    eye_distances = np.sort(images.get_values("eye_distance")[pairs], axis=1)
    smaller = eye_distances[:, 0]
    larger = eye_distances[:, 1]
    is_reduced = (smaller < _MAX_REDUCED_EYE_DISTANCE) & (larger > _MIN_REDUCTION * smaller)
    min_scores = np.select([has_other_pose, is_reduced], [_MIN_SCORE, _MIN_REDUCED_SCORE], _MIN_SAME_POSE_SCORE)
    is_profile = find_profiles(images.table)[pairs].any(axis=1)  # Its eyes are close however large it is.
    is_too_small = (larger < _MIN_EYE_DISTANCE) & ~is_profile
    is_candidate = (scores > min_scores) & ~is_too_small
    return pairs[is_candidate], scores[is_candidate]


def _find_nearest_pairs(images: ImageRows, mask: np.ndarray, comparator_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted, distinct pairs of an image and one of its nearest neighbours, and their mean scores."""
    pair_parts = [np.zeros((0, 2), np.int64)]
    score_parts = [np.zeros(0, np.float32)]
    for rows in _iter_windows(images, mask):
        stack = images.embeddings[rows]  # (subject, image, dimension)
        scores = stack @ stack.mT / comparator_count
        scores[:, np.eye(rows.shape[1], dtype=bool)] = -1
        neighbors = np.argsort(-scores, axis=2, kind="stable")[:, :, :_NEIGHBOR_COUNT]
        neighbor_rows = np.take_along_axis(rows[:, None], neighbors, axis=2)
        image_rows = np.broadcast_to(rows[:, :, None], neighbor_rows.shape)
        pair_parts.append(np.column_stack([image_rows.ravel(), neighbor_rows.ravel()]))
        score_parts.append(np.take_along_axis(scores, neighbors, axis=2).ravel())
    sorted_pairs = np.sort(np.concatenate(pair_parts), axis=1)
    pairs, first_indices = np.unique(sorted_pairs, axis=0, return_index=True)
    return pairs, np.concatenate(score_parts)[first_indices]


def select_originals(images: ImageRows, pairs: np.ndarray, file_sizes: np.ndarray) -> np.ndarray:
    """Return for each row the best copy of its photo: a reference, or else one with the largest face.

    Among those, a face that is not painted over, the fewest bystanders and then the largest file decide.
    """
    groups = find_first_members(len(images), pairs)
    sizes = _measure_face_sizes(images, np.unique(pairs))
    largest = np.zeros(len(images))
    np.maximum.at(largest, groups, sizes)
    is_reduced = sizes < _MIN_RELATIVE_SIZE * largest[groups]
    criteria = [  # Lower is better, and the first one decides.
        groups,
        ~images.get_mask("is_inherited"),
        ~images.get_mask("is_reference"),
        ~images.get_mask("is_candidate"),
        is_reduced,
        _find_edited_copies(images, groups),
        np.nan_to_num(images.get_values("face_count")),
        -file_sizes,
    ]
    order = np.lexsort(criteria[::-1])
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
    for row, box in zip(rows, images.table["box"].take(rows).to_pylist(), strict=True):
        if box:
            _, top, _, bottom = box
            sizes[row] = bottom - top
    return sizes


def _have_same_embedding(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    is_same = np.zeros(len(pairs), bool)
    if embeddings.shape[1] < _MIN_IDENTIFYING_DIMENSION:
        return is_same
    heads = embeddings[:, :_MIN_IDENTIFYING_DIMENSION]  # They reject most pairs at a fraction of the cost.
    distances = np.square(heads[pairs[:, 0]] - heads[pairs[:, 1]]).sum(axis=1)
    candidates = np.flatnonzero(distances < 2 * (1 - IDENTICAL_SCORE))
    left = embeddings[pairs[candidates, 0]]
    right = embeddings[pairs[candidates, 1]]
    is_same[candidates] = compute_row_products(left, right) > IDENTICAL_SCORE * compute_row_products(left, left)
    return is_same


def _iter_windows(images: ImageRows, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the stacks of `iter_subject_stacks`, with a large subject divided into windows that overlap by half."""
    for rows in iter_subject_stacks(images.subject_indices, mask):
        if rows.shape[1] <= _WINDOW_ROWS:
            yield rows
            continue
        order = np.argsort(images.embeddings[rows, 0], axis=1, kind="stable")
        rows = np.take_along_axis(rows, order, axis=1)
        for start in range(0, rows.shape[1] - _WINDOW_ROWS // 2, _WINDOW_ROWS // 2):
            yield rows[:, start : start + _WINDOW_ROWS]
