"""Scoring the mated (genuine) and non-mated (impostor) pairs of images."""

from dataclasses import dataclass

import numpy as np

from faceworth.scoring.embeddings import has_embedding

MAX_NON_MATED_IMAGES = 1_500  # On either side. A million pairs hold a thousand false matches at an FMR of 0.001.
_BATCH_PAIRS = 4096  # Bounds the copies of the embeddings of listed pairs


@dataclass(frozen=True)
class ScoredPairs:
    """Each pair's score, and the indices of its two images."""

    scores: np.ndarray
    left_indices: np.ndarray
    right_indices: np.ndarray


def score_mated_pairs(embeddings: np.ndarray, subjects: np.ndarray, left: np.ndarray, right: np.ndarray) -> ScoredPairs:
    """Return every pair of one of `left` and a later one of `right` that have the same subject.

    Both are indices into `embeddings` and `subjects`, sorted by subject.
    """
    left_subjects = np.unique(subjects[left])

    def group_by_subject(indices: np.ndarray) -> list[np.ndarray]:
        starts = np.searchsorted(subjects[indices], left_subjects, "left")
        stops = np.searchsorted(subjects[indices], left_subjects, "right")
        return [indices[start:stop] for start, stop in zip(starts, stops, strict=True)]

    groups = [ScoredPairs(np.zeros(0, np.float32), np.zeros(0, int), np.zeros(0, int))]
    for left_group, right_group in zip(group_by_subject(left), group_by_subject(right), strict=True):
        groups.append(_score_selected_pairs(embeddings, left_group, right_group, np.True_))
    return ScoredPairs(
        np.concatenate([group.scores for group in groups]),
        np.concatenate([group.left_indices for group in groups]),
        np.concatenate([group.right_indices for group in groups]),
    )


def score_non_mated_pairs(
    embeddings: np.ndarray, persons: np.ndarray, left: np.ndarray, right: np.ndarray, seed: int
) -> ScoredPairs:
    """Return the pairs of different `persons` among a seeded sample of the indices `left` and `right`."""
    left = np.random.default_rng(seed).permutation(left)[:MAX_NON_MATED_IMAGES]
    right = np.random.default_rng(seed).permutation(right)[:MAX_NON_MATED_IMAGES]
    return _score_selected_pairs(embeddings, left, right, persons[left][:, None] != persons[right])


def score_listed_pairs(embeddings: np.ndarray, pairs: np.ndarray) -> ScoredPairs:
    """Return the scores of `pairs`, which has two indices into `embeddings` in each row."""
    batches = np.array_split(pairs, 1 + len(pairs) // _BATCH_PAIRS)
    scores = [np.einsum("ij,ij->i", embeddings[batch[:, 0]], embeddings[batch[:, 1]]) for batch in batches]
    return ScoredPairs(np.concatenate(scores), pairs[:, 0], pairs[:, 1])


def _score_selected_pairs(
    embeddings: np.ndarray, left: np.ndarray, right: np.ndarray, is_selected: np.ndarray | np.bool_
) -> ScoredPairs:
    """Score each selected pair once. A reference may lack one comparator's embedding."""
    rows, columns = np.nonzero(is_selected & (left[:, None] < right) & has_embedding(embeddings[right]))
    scores = embeddings[left] @ embeddings[right].T
    return ScoredPairs(scores[rows, columns], left[rows], right[columns])
