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


@dataclass(frozen=True)
class PairSet:
    """One comparator's scores of one kind of pairs.

    Attributes:
        kind: `protocol`, `probe-probe` or `probe-reference`.
        comparator: The comparator's name.
        mated: The pairs of one person.
        non_mated: The pairs of two persons.
        mated_subjects: For each mated pair, a number that identifies its person in the bootstrap.
    """

    kind: str
    comparator: str
    mated: ScoredPairs
    non_mated: ScoredPairs
    mated_subjects: np.ndarray


def score_mated_pairs(embeddings: np.ndarray, subjects: np.ndarray, left: np.ndarray, right: np.ndarray) -> ScoredPairs:
    """Return every pair of one of `left` and a later one of `right` that have the same subject.

    Both are indices into `embeddings` and `subjects`, sorted by subject.
    """
    distinct_subjects = np.unique(subjects[left])
    left_groups = _group_by_subject(left, subjects, distinct_subjects)
    right_groups = _group_by_subject(right, subjects, distinct_subjects)
    no_pairs = ScoredPairs(np.zeros(0, np.float32), np.zeros(0, int), np.zeros(0, int))
    groups = [no_pairs]  # `np.concatenate` needs at least one array.
    for left_group, right_group in zip(left_groups, right_groups, strict=True):
        groups.append(_score_selected_pairs(embeddings, left_group, right_group, is_selected=np.True_))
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
    is_non_mated = persons[left][:, None] != persons[right]
    return _score_selected_pairs(embeddings, left, right, is_non_mated)


def score_listed_pairs(embeddings: np.ndarray, pairs: np.ndarray) -> ScoredPairs:
    """Return the scores of `pairs`, which has two indices into `embeddings` in each row."""
    batch_count = 1 + len(pairs) // _BATCH_PAIRS
    batch_scores = []
    for batch in np.array_split(pairs, batch_count):
        left_embeddings = embeddings[batch[:, 0]]
        right_embeddings = embeddings[batch[:, 1]]
        batch_scores.append(np.einsum("ij,ij->i", left_embeddings, right_embeddings))
    return ScoredPairs(np.concatenate(batch_scores), pairs[:, 0], pairs[:, 1])


def _group_by_subject(indices: np.ndarray, subjects: np.ndarray, distinct_subjects: np.ndarray) -> list[np.ndarray]:
    """Return for each of `distinct_subjects` its slice of `indices`, which are sorted by subject."""
    starts = np.searchsorted(subjects[indices], distinct_subjects, "left")
    stops = np.searchsorted(subjects[indices], distinct_subjects, "right")
    return [indices[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _score_selected_pairs(
    embeddings: np.ndarray, left: np.ndarray, right: np.ndarray, is_selected: np.ndarray | np.bool_
) -> ScoredPairs:
    """Score each pair once that the matrix `is_selected` marks."""
    is_ordered = left[:, None] < right
    is_comparable = has_embedding(embeddings[right])  # A reference may lack one comparator's embedding.
    rows, columns = np.nonzero(is_selected & is_ordered & is_comparable)
    scores = embeddings[left] @ embeddings[right].T
    return ScoredPairs(scores[rows, columns], left[rows], right[columns])
