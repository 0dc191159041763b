"""Each probe's mean score against its mated (genuine) and its non-mated (impostor) references."""

from dataclasses import dataclass

import numpy as np

from faceworth.scoring.embeddings import has_embedding
from faceworth.scoring.moments import Moments, ScoreStatistics

_BATCH_ROWS = 1024  # Keeps the float64 copies in the CPU cache


@dataclass(frozen=True)
class ProbeScores:
    """The means are NaN for a probe that lacks an embedding, a mated reference or a non-mated reference."""

    mated_mean: np.ndarray
    non_mated_mean: np.ndarray
    statistics: ScoreStatistics


class Gallery:
    """One comparator's references.

    A probe p's scores against all references R sum to p . sum(R), and their squares to p' (R'R) p. So the non-mated
    moments are exact without the probes-by-references product, at a cost that is independent of the reference count.

    Args:
        embeddings: One row for each reference.
        subject_keys: The subject of each reference.
        is_anchor: Which references count as non-mated references. The others were added after the calibration.
    """

    def __init__(self, embeddings: np.ndarray, subject_keys: np.ndarray, is_anchor: np.ndarray) -> None:
        is_usable = has_embedding(embeddings)
        self._embeddings, self._is_anchor = embeddings, is_anchor & is_usable
        self._rows_by_subject = np.flatnonzero(is_usable)[np.argsort(subject_keys[is_usable], kind="stable")]
        self._sorted_subject_keys = subject_keys[self._rows_by_subject]
        dimension = embeddings.shape[1]
        self._anchor_sum, self._anchor_gram = np.zeros(dimension), np.zeros((dimension, dimension))
        for start in range(0, len(embeddings), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            anchors = embeddings[batch][self._is_anchor[batch]].astype(np.float64)
            self._anchor_sum += anchors.sum(axis=0)
            self._anchor_gram += anchors.T @ anchors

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
        non_mated_counts = self._is_anchor.sum() - mated_anchors[0]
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


def score_mated_pairs(
    embeddings: np.ndarray,
    subject_keys: np.ndarray,
    reference_embeddings: np.ndarray,
    reference_subject_keys: np.ndarray,
    mask: np.ndarray,
    min_score: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, the reference and the dot product of each mated pair above `min_score` whose row is in `mask`."""
    order = np.argsort(reference_subject_keys, kind="stable")
    starts, stops = (np.searchsorted(reference_subject_keys[order], subject_keys, side) for side in ("left", "right"))
    counts, chunks = (stops - starts) * mask, [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
    for offset in range(0, len(embeddings), _BATCH_ROWS):
        for position in range((batch_counts := counts[offset : offset + _BATCH_ROWS]).max()):
            rows = offset + np.flatnonzero(batch_counts > position)
            references = order[starts[rows] + position]
            scores = np.einsum("ij,ij->i", embeddings[rows], reference_embeddings[references])
            chunks.append((rows[scores > min_score], references[scores > min_score], scores[scores > min_score]))
    rows, references, scores = map(np.concatenate, zip(*chunks, strict=True))
    return rows, references, scores
