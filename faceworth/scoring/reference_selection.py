"""Selecting a subject's references: its best portraits among the images that match its other images."""

import numpy as np

from faceworth.scoring.groups import rank_within_groups

MIN_REFERENCE_SIMILARITY = 0.4  # Below this mean similarity to its subject, an image is a weak reference.

_MIN_RELATIVE_SIMILARITY = 0.7  # Of the subject's maximum. It excludes an untypical photo of the right person.
_MIN_IMAGES_PER_REFERENCE = 3  # Leaves two thirds of the images as probes


def select_references(
    max_count: int,
    *,
    subject_indices: np.ndarray,
    penalties: np.ndarray,
    similarities: np.ndarray,
    is_portrait: np.ndarray,
    is_usable: np.ndarray,
    is_eligible: np.ndarray,
) -> np.ndarray:
    """Return a mask of each subject's best candidates that match it, or else of its one best candidate.

    If the best is a portrait, the others must be too. The arrays have one entry for each image.

    Args:
        max_count: The most references of one subject.
        subject_indices: The subject of each image.
        penalties: Lower is better, and ties go to the earlier image.
        similarities: The mean similarity to the subject's other images. NaN passes every threshold.
        is_portrait: The images that are roughly frontal, unoccluded and neutral.
        is_usable: The images that count towards the number of references.
        is_eligible: The candidates.
    """
    subject_count = subject_indices.max(initial=-1) + 1
    maxima = np.full(subject_count, -np.inf)
    np.fmax.at(maxima, subject_indices[is_usable], similarities[is_usable])
    thresholds = np.maximum(_MIN_RELATIVE_SIMILARITY * maxima, np.minimum(MIN_REFERENCE_SIMILARITY, maxima))
    is_mismatched = similarities < thresholds[subject_indices]
    usable_counts = np.bincount(subject_indices[is_usable], minlength=subject_count)
    counts = np.clip(usable_counts // _MIN_IMAGES_PER_REFERENCE, 1, max_count)

    rows = np.flatnonzero(is_eligible)
    rows = rows[np.lexsort((penalties[rows], is_mismatched[rows], subject_indices[rows]))]
    subjects = subject_indices[rows]
    ranks = rank_within_groups(subjects)
    best_rows = rows[np.arange(len(rows)) - ranks]  # For each candidate, the best one of its subject
    is_acceptable = ~is_mismatched[rows] & (is_portrait[rows] | ~is_portrait[best_rows])
    is_selected = np.zeros(len(subject_indices), bool)
    is_selected[rows] = (ranks == 0) | (is_acceptable & (ranks < counts[subjects]))
    return is_selected
