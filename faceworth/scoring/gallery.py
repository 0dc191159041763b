"""Each probe's mean score against its mated (genuine) and its non-mated (impostor) references."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from faceworth.scoring.embeddings import (
    compute_group_scores,
    has_embedding,
    iter_batches,
    split_by_comparator,
    sum_by_group,
)
from faceworth.scoring.moments import Moments, ScoreStatistics

_GRAM_BATCH_ROWS = 4096  # Bounds the error of a sum in float32
_FIXED_POINT_SCALE = 2.0**36  # Resolves 1e-11, and the sums of 130 million references fit in int64.


@dataclass(frozen=True)
class ProbeScores:
    """The means are NaN for a probe that lacks an embedding, a mated reference or a non-mated reference."""

    mated_mean: np.ndarray
    non_mated_mean: np.ndarray
    statistics: ScoreStatistics


@dataclass(frozen=True)
class AnchorMoments:
    """One comparator's *anchors*, the references that count as non-mated: their number, sum and Gram matrix.

    The sums are fixed-point integers, so `+` gives the same bits in any order.
    """

    count: int
    scaled_sum: np.ndarray
    scaled_gram: np.ndarray

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, is_anchor: np.ndarray) -> "AnchorMoments":
        total = embeddings[is_anchor].sum(axis=0, dtype=np.float64)
        gram = _compute_gram(embeddings, is_anchor)
        scaled_sum, scaled_gram = (np.rint(values * _FIXED_POINT_SCALE).astype(np.int64) for values in (total, gram))
        return cls(int((is_anchor & has_embedding(embeddings)).sum()), scaled_sum, scaled_gram)

    def __add__(self, other: "AnchorMoments") -> "AnchorMoments":
        return AnchorMoments(
            self.count + other.count, self.scaled_sum + other.scaled_sum, self.scaled_gram + other.scaled_gram
        )


@dataclass(frozen=True)
class GalleryMoments:
    """Each comparator's AnchorMoments. `+` merges two."""

    by_comparator: dict[str, AnchorMoments] = field(default_factory=dict)

    @classmethod
    def from_embeddings(
        cls, references: np.ndarray, is_anchor: np.ndarray, dimensions: Mapping[str, int]
    ) -> "GalleryMoments":
        views = split_by_comparator(references, dimensions)
        return cls({name: AnchorMoments.from_embeddings(view, is_anchor) for name, view in views.items()})

    def __add__(self, other: "GalleryMoments") -> "GalleryMoments":
        if not (self.by_comparator and other.by_comparator):
            return GalleryMoments(self.by_comparator or other.by_comparator)
        return GalleryMoments({name: own + other.by_comparator[name] for name, own in self.by_comparator.items()})


class Gallery:
    """Some subjects' references under one comparator, and the moments of all anchors.

    A probe p's scores against all anchors R sum to p . sum(R), and their squares to p' (R'R) p. So the non-mated
    moments are exact without the other subjects' references, at a cost that is independent of their number.

    Args:
        embeddings: One row for each reference.
        subject_keys: The subject of each reference.
        is_anchor: Which references are part of `anchors`. The others are wrong, or were added after the calibration.
    """

    def __init__(
        self, embeddings: np.ndarray, subject_keys: np.ndarray, is_anchor: np.ndarray, anchors: AnchorMoments
    ) -> None:
        usable_rows = np.flatnonzero(has_embedding(embeddings))
        self._embeddings = embeddings
        self._is_anchor = is_anchor
        self._rows_by_subject = usable_rows[np.argsort(subject_keys[usable_rows], kind="stable")]
        self._sorted_subject_keys = subject_keys[self._rows_by_subject]
        self._anchor_count = anchors.count
        self._anchor_sum = anchors.scaled_sum / _FIXED_POINT_SCALE
        self._anchor_gram = anchors.scaled_gram / _FIXED_POINT_SCALE

    def score_probes(self, embeddings: np.ndarray, subject_keys: np.ndarray, mask: np.ndarray) -> ProbeScores:
        """Score the rows of `embeddings` for which `mask` is true."""
        starts = np.searchsorted(self._sorted_subject_keys, subject_keys, "left")
        counts = np.searchsorted(self._sorted_subject_keys, subject_keys, "right") - starts
        is_scored = mask & (counts > 0)
        if is_scored.any():
            is_scored &= has_embedding(embeddings)
        # The count, sum and sum of squares of each probe's mated scores, and of those against anchors
        mated, mated_anchors = np.zeros((2, 3, len(embeddings)))
        anchor_sums = np.zeros(len(embeddings))
        for rows in iter_batches(is_scored):
            probes = embeddings[rows].astype(np.float64)
            mated[:, rows], mated_anchors[:, rows] = self._sum_mated_scores(probes, starts[rows], counts[rows])
            anchor_sums[rows] = np.einsum("ij,j->i", probes, self._anchor_sum)

        non_mated_counts = np.where(is_scored, self._anchor_count - mated_anchors[0], 0)
        non_mated_sums = anchor_sums - mated_anchors[1]
        sum_of_squares = self._sum_squared_anchor_scores(embeddings, is_scored) - mated_anchors[2].sum()
        has_means = non_mated_counts > 0
        mated_means = mated[1] / np.where(has_means, counts, np.nan)
        non_mated_means = non_mated_sums / np.where(has_means, non_mated_counts, np.nan)
        statistics = ScoreStatistics.from_differences(
            Moments.from_sums(*mated.sum(axis=1)),
            Moments.from_sums(non_mated_counts.sum(), non_mated_sums.sum(), sum_of_squares),
            (mated_means - non_mated_means)[has_means],
        )
        return ProbeScores(mated_means, non_mated_means, statistics)

    def compute_non_mated_means(self, embeddings: np.ndarray, subject_keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return only the non-mated means of `score_probes`, which costs far less."""
        reference_keys, groups = np.unique(self._sorted_subject_keys, return_inverse=True)
        is_anchor = self._is_anchor[self._rows_by_subject]
        own_sums = sum_by_group(self._embeddings[self._rows_by_subject], groups, len(reference_keys), is_anchor)
        counts = self._anchor_count - np.bincount(groups[is_anchor], minlength=len(reference_keys))
        other_means = (self._anchor_sum - own_sums) / np.where(counts > 0, counts, np.nan)[:, None]
        mask = mask & np.isin(subject_keys, reference_keys) & has_embedding(embeddings)
        return compute_group_scores(embeddings, other_means, np.searchsorted(reference_keys, subject_keys), mask)

    def _sum_mated_scores(self, probes: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        sums = np.zeros((2, 3, len(probes)))
        for position in range(counts.max()):
            rows = slice(None) if position < counts.min() else np.flatnonzero(counts > position)
            references = self._rows_by_subject[starts[rows] + position]
            scores = np.einsum("ij,ij->i", probes[rows], self._embeddings[references].astype(np.float64))
            powers = np.stack([np.ones_like(scores), scores, scores**2])
            sums[0][:, rows] += powers
            sums[1][:, rows] += powers * self._is_anchor[references]
        return sums

    def _sum_squared_anchor_scores(self, embeddings: np.ndarray, mask: np.ndarray) -> float:
        # Not BLAS's dot product, whose rounding depends on the number of threads
        return float(np.einsum("ij,ij->", _compute_gram(embeddings, mask), self._anchor_gram)) if mask.any() else 0.0


def _compute_gram(embeddings: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return E'E in float64 for the rows E in `mask`.

    The product is in float32, which halves its cost. The rows are centred first, so that it stays precise for a
    comparator whose scores are all near 1.
    """
    gram = np.zeros((embeddings.shape[1],) * 2)
    row_indices = np.flatnonzero(mask)
    for start in range(0, len(row_indices), _GRAM_BATCH_ROWS):
        rows = embeddings[row_indices[start : start + _GRAM_BATCH_ROWS]]
        mean = rows.mean(axis=0, dtype=np.float64)
        rows -= mean.astype(np.float32)
        gram += rows.T @ rows
        gram += np.outer(len(rows) * mean, mean)
    return gram
