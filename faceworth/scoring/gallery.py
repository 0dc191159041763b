"""Each probe's mean score against its mated (genuine) and its non-mated (impostor) references."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from faceworth.scoring.embeddings import compute_group_scores, has_embedding, split_by_comparator, sum_by_group
from faceworth.scoring.moments import Moments, ScoreStatistics

_BATCH_ROWS = 1024  # Keeps the float64 copies in the CPU cache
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
        dimension = embeddings.shape[1]
        total = np.zeros(dimension)
        gram = np.zeros((dimension, dimension))
        for start in range(0, len(embeddings), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            anchors = embeddings[batch][is_anchor[batch]].astype(np.float64)
            total += anchors.sum(axis=0)
            gram += anchors.T @ anchors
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
        means = np.full((2, len(embeddings)), np.nan)
        starts, stops = (np.searchsorted(self._sorted_subject_keys, subject_keys, side) for side in ("left", "right"))
        row_indices = np.flatnonzero(mask & (stops > starts) & has_embedding(embeddings))
        statistics = ScoreStatistics()
        for offset in range(0, len(row_indices), _BATCH_ROWS):
            rows = row_indices[offset : offset + _BATCH_ROWS]
            means[:, rows], batch_statistics = self._score_batch(
                embeddings[rows].astype(np.float64), starts[rows], (stops - starts)[rows]
            )
            statistics += batch_statistics
        return ProbeScores(means[0], means[1], statistics)

    def compute_non_mated_means(self, embeddings: np.ndarray, subject_keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return only the non-mated means of `score_probes`, which costs far less."""
        reference_keys, groups = np.unique(self._sorted_subject_keys, return_inverse=True)
        is_anchor = self._is_anchor[self._rows_by_subject]
        own_sums = sum_by_group(self._embeddings[self._rows_by_subject], groups, len(reference_keys), is_anchor)
        counts = self._anchor_count - np.bincount(groups[is_anchor], minlength=len(reference_keys))
        other_means = (self._anchor_sum - own_sums) / np.where(counts > 0, counts, np.nan)[:, None]
        mask = mask & np.isin(subject_keys, reference_keys) & has_embedding(embeddings)
        return compute_group_scores(embeddings, other_means, np.searchsorted(reference_keys, subject_keys), mask)

    def _score_batch(
        self, probes: np.ndarray, mated_starts: np.ndarray, mated_counts: np.ndarray
    ) -> tuple[np.ndarray, ScoreStatistics]:
        # The count, sum and sum of squares of each probe's mated scores, and of those against anchors
        mated, mated_anchors = np.zeros((2, 3, len(probes)))
        for position in range(mated_counts.max()):
            rows = slice(None) if position < mated_counts.min() else np.flatnonzero(mated_counts > position)
            references = self._rows_by_subject[mated_starts[rows] + position]
            scores = np.einsum("ij,ij->i", probes[rows], self._embeddings[references].astype(np.float64))
            powers = np.stack([np.ones_like(scores), scores, scores**2])
            mated[:, rows] += powers
            mated_anchors[:, rows] += powers * self._is_anchor[references]
        non_mated_counts = self._anchor_count - mated_anchors[0]
        non_mated_sums = probes @ self._anchor_sum - mated_anchors[1]
        # Not BLAS's dot product, whose rounding depends on the number of threads
        sum_of_squares = np.einsum("ij,ij->", probes.T @ probes, self._anchor_gram) - mated_anchors[2].sum()
        means = np.where(
            non_mated_counts > 0, [mated[1] / mated_counts, non_mated_sums / np.maximum(non_mated_counts, 1)], np.nan
        )
        return means, ScoreStatistics.from_differences(
            Moments.from_sums(*mated.sum(axis=1)),
            Moments.from_sums(non_mated_counts.sum(), non_mated_sums.sum(), sum_of_squares),
            (means[0] - means[1])[non_mated_counts > 0],
        )
