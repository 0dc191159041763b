"""Each probe's mean score against its mated (genuine) and its non-mated (impostor) references."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from faceworth.scoring.embeddings import (
    compute_group_scores,
    compute_row_products,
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
    """Each probe's mean scores, and the statistics of all their scores.

    The means are NaN for a probe that lacks an embedding, a mated reference or a non-mated reference.
    """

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
        """Return the moments of the rows of `embeddings` in the mask `is_anchor`."""
        total = embeddings[is_anchor].sum(axis=0, dtype=np.float64)
        gram = _compute_gram(embeddings, is_anchor)
        count = int(np.count_nonzero(is_anchor & has_embedding(embeddings)))
        return cls(count, _convert_to_fixed_point(total), _convert_to_fixed_point(gram))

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
        """Return the moments of the rows of the concatenated `references` in the mask `is_anchor`."""
        views = split_by_comparator(references, dimensions)
        return cls({name: AnchorMoments.from_embeddings(view, is_anchor) for name, view in views.items()})

    def __add__(self, other: "GalleryMoments") -> "GalleryMoments":
        if not self.by_comparator:
            return other
        if not other.by_comparator:
            return self
        sums = {name: moments + other.by_comparator[name] for name, moments in self.by_comparator.items()}
        return GalleryMoments(sums)


class _ScoreSums:
    """For each of some probes, the count, the sum and the sum of squares of a set of its scores."""

    def __init__(self, probe_count: int) -> None:
        self.counts = np.zeros(probe_count)
        self.sums = np.zeros(probe_count)
        self.squares = np.zeros(probe_count)

    def add_scores(self, probe_rows: np.ndarray, scores: np.ndarray) -> None:
        """Add one score for each of the distinct `probe_rows`."""
        self.counts[probe_rows] += 1
        self.sums[probe_rows] += scores
        self.squares[probe_rows] += scores**2


class Gallery:
    """Some subjects' references under one comparator, and the moments of all anchors.

    A probe p's scores against all anchors R sum to p . sum(R), and their squares to p' (R'R) p. So the non-mated
    moments are exact without the other subjects' references, at a cost that is independent of their number.

    Args:
        embeddings: One row for each reference.
        subject_keys: The subject of each reference.
        is_anchor: Which references are part of `anchors`. The others are wrong, or were added after the calibration.
        anchors: The moments of the anchors of all subjects.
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
        mated = _ScoreSums(len(embeddings))
        mated_anchors = _ScoreSums(len(embeddings))
        anchor_sums = np.zeros(len(embeddings))
        for rows in iter_batches(is_scored):
            probes = embeddings[rows].astype(np.float64)
            anchor_sums[rows] = np.einsum("ij,j->i", probes, self._anchor_sum)
            for indices, reference_rows in self._iter_mated_references(starts[rows], counts[rows]):
                scores = compute_row_products(probes[indices], self._embeddings[reference_rows].astype(np.float64))
                is_anchor = self._is_anchor[reference_rows]
                mated.add_scores(rows[indices], scores)
                mated_anchors.add_scores(rows[indices][is_anchor], scores[is_anchor])

        non_mated_counts = np.where(is_scored, self._anchor_count - mated_anchors.counts, 0)
        non_mated_sums = anchor_sums - mated_anchors.sums
        non_mated_squares = self._sum_squared_anchor_scores(embeddings, is_scored) - mated_anchors.squares.sum()
        has_means = non_mated_counts > 0
        mated_means = mated.sums / np.where(has_means, counts, np.nan)
        non_mated_means = non_mated_sums / np.where(has_means, non_mated_counts, np.nan)
        statistics = ScoreStatistics.from_differences(
            mated=Moments.from_sums(mated.counts.sum(), mated.sums.sum(), mated.squares.sum()),
            non_mated=Moments.from_sums(non_mated_counts.sum(), non_mated_sums.sum(), non_mated_squares),
            differences=(mated_means - non_mated_means)[has_means],
        )
        return ProbeScores(mated_means, non_mated_means, statistics)

    def compute_non_mated_means(self, embeddings: np.ndarray, subject_keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return only the non-mated means of `score_probes`, which costs far less."""
        reference_keys, groups = np.unique(self._sorted_subject_keys, return_inverse=True)
        is_anchor = self._is_anchor[self._rows_by_subject]
        mated_sums = sum_by_group(self._embeddings[self._rows_by_subject], groups, len(reference_keys), is_anchor)
        counts = self._anchor_count - np.bincount(groups[is_anchor], minlength=len(reference_keys))
        other_means = (self._anchor_sum - mated_sums) / np.where(counts > 0, counts, np.nan)[:, None]
        mask = mask & np.isin(subject_keys, reference_keys) & has_embedding(embeddings)
        return compute_group_scores(embeddings, other_means, np.searchsorted(reference_keys, subject_keys), mask)

    def _iter_mated_references(
        self, starts: np.ndarray, counts: np.ndarray
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
        """Yield for each k the indices of the probes with a k-th reference, and the rows of those references."""
        min_count = counts.min()
        for rank in range(counts.max()):
            indices = slice(None) if rank < min_count else np.flatnonzero(counts > rank)  # A slice copies no probe.
            yield indices, self._rows_by_subject[starts[indices] + rank]

    def _sum_squared_anchor_scores(self, embeddings: np.ndarray, mask: np.ndarray) -> float:
        if not mask.any():
            return 0.0
        # Not BLAS's dot product, whose rounding depends on the number of threads
        return float(np.einsum("ij,ij->", _compute_gram(embeddings, mask), self._anchor_gram))


def _convert_to_fixed_point(values: np.ndarray) -> np.ndarray:
    return np.rint(values * _FIXED_POINT_SCALE).astype(np.int64)


def _compute_gram(embeddings: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return E'E in float64 for the rows E in `mask`.

    The product is in float32, which halves its cost. The rows are centred first, so that it stays precise for a
    comparator whose scores are all near 1.
    """
    gram = np.zeros((embeddings.shape[1], embeddings.shape[1]))
    row_indices = np.flatnonzero(mask)
    for start in range(0, len(row_indices), _GRAM_BATCH_ROWS):
        rows = embeddings[row_indices[start : start + _GRAM_BATCH_ROWS]]
        mean = rows.mean(axis=0, dtype=np.float64)
        rows -= mean.astype(np.float32)
        gram += rows.T @ rows
        gram += np.outer(len(rows) * mean, mean)
    return gram
