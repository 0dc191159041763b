"""The normalised similarity: scores fused over the comparators, so that non-mated pairs have 0 and mated pairs 1.

Embeddings here are all comparators' concatenated.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from faceworth.scoring.embeddings import compute_row_products, split_by_comparator, sum_by_group
from faceworth.scoring.groups import rank_within_groups

_MAX_NON_MATED_SIMILARITY = 0.7  # Higher pairs are of duplicate subjects, and would hide them in a small set.
_MAX_NON_MATED_IMAGES = 1024  # Half a million pairs
_MAX_SEPARATION = 20  # In standard deviations. It bounds the weight of a comparator whose sample is tiny.
_MIN_VARIANCE = 1e-12  # Avoids a division by zero


@dataclass(frozen=True)
class NormalizedSimilarity:
    """similarity(a, b) = sum(weights * a * b) - offset. With too little data to fit it, every similarity is NaN."""

    weights: np.ndarray
    offset: float = math.nan
    self_similarity: float = math.nan  # Of an image to itself
    non_mated_std: float = math.nan

    @classmethod
    def fit(
        cls, embeddings: np.ndarray, subject_indices: np.ndarray, dimensions: Mapping[str, int]
    ) -> "NormalizedSimilarity":
        """Weight each comparator by Fisher's criterion, on a sample of images."""
        undefined = cls(np.full(embeddings.shape[1], np.nan, np.float32))
        counts = np.bincount(subject_indices)
        if np.count_nonzero(counts) < 2 or counts.max() < 2:
            return undefined
        rows = _select_spread_rows(subject_indices)
        is_non_mated = subject_indices[rows, None] < subject_indices[rows]
        weights = []
        fused_scores = np.zeros(is_non_mated.sum())
        scale = 0.0
        for view in split_by_comparator(embeddings, dimensions).values():
            scores = (view[rows] @ view[rows].T)[is_non_mated].astype(np.float64)
            difference = max(_compute_mated_mean(view, subject_indices) - scores.mean(), 0)
            weight = difference / (scores.var() + (difference / _MAX_SEPARATION) ** 2 + _MIN_VARIANCE)
            weights.append(weight)
            fused_scores += weight * scores
            scale += weight * difference
        if not scale:
            return undefined
        fused_scores /= scale
        is_typical = fused_scores - np.median(fused_scores) < _MAX_NON_MATED_SIMILARITY
        return cls(
            weights=(np.repeat(weights, list(dimensions.values())) / scale).astype(np.float32),
            offset=float(fused_scores.mean()),
            self_similarity=float(sum(weights) / scale - fused_scores.mean()),
            non_mated_std=float(fused_scores[is_typical].std()),
        )

    @property
    def is_defined(self) -> bool:
        """Whether there were enough images to fit it."""
        return not math.isnan(self.offset)

    def compare_rows(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the similarity of each row of `left` to the same row of `right`."""
        return compute_row_products(left * self.weights, right) - self.offset

    def compare_all(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the similarity of every row of `left` to every row of `right`. Both may be stacks of matrices."""
        return left @ (right * self.weights).mT - self.offset

    def compute_chance_similarity(self, probability: float, subject_count: int) -> float:
        """Return what the nearest of `subject_count` non-mated images exceeds with `probability`."""
        return -NormalDist().inv_cdf(probability / max(subject_count, 1)) * self.non_mated_std


def _select_spread_rows(subject_indices: np.ndarray) -> np.ndarray:
    """Return each subject's first image, then each one's second, and so on, up to _MAX_NON_MATED_IMAGES."""
    order = np.argsort(subject_indices, kind="stable")
    ranks = rank_within_groups(subject_indices[order])
    return order[np.argsort(ranks, kind="stable")[:_MAX_NON_MATED_IMAGES]]


def _compute_mated_mean(embeddings: np.ndarray, subject_indices: np.ndarray) -> float:
    """Return the mean over the subjects of the mean score of each one's pairs of images."""
    counts = np.bincount(subject_indices)
    sums = sum_by_group(embeddings, subject_indices, len(counts))
    pair_sums = np.einsum("ij,ij->i", sums, sums, dtype=np.float64) - counts
    has_pairs = counts > 1
    pair_counts = counts * (counts - 1)
    return float(np.mean(pair_sums[has_pairs] / pair_counts[has_pairs]))
