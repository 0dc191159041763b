"""The first pass of the search among subjects: 128 small integers in place of each embedding.

Their dot products are exact in float32, so every CPU and GPU finds the same candidates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from faceworth.scoring.embeddings import l2_normalize, sum_by_group
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.similarity import NormalizedSimilarity

SKETCH_DIMENSION = 128  # With 64, a sixth of the matches at a cosine of 0.5 would be lost among a million subjects.

_SKETCH_LENGTH = 127  # So that every value fits in int8
_RANDOM_SCORE_STD = _SKETCH_LENGTH**2 / SKETCH_DIMENSION**0.5  # Of sketches with uniformly random directions
_CHANCE_CANDIDATE_COUNT = 64  # For each query. Comparing them in full costs little beside the first pass.
_MAX_EXHAUSTIVE_SUBJECTS = 2 * _CHANCE_CANDIDATE_COUNT  # A threshold would pass at least half of them.
_WIDE_FRACTION = 0.006  # Of all subjects. With it, 99% of the matches of images of every quality pass.
_MIN_SUBJECT_COUNT = 32  # Fewer give no reliable spread of scores.
_TILE_ROWS = 512  # A tile of scores stays in the CPU cache.

# (queries, targets, each query's threshold) -> the indices of the query and the target of each pair above it
type CandidateFinder = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Sketcher:
    """A random projection (a count sketch) that preserves the cosine of centred, weighted embeddings."""

    center: np.ndarray
    factors: np.ndarray  # The square roots of the similarity's weights, with random signs
    score_std: float  # Of non-mated sketches

    @classmethod
    def fit(cls, sample: ImageRows, similarity: NormalizedSimilarity) -> "Sketcher":
        """Return a sketcher for the subjects of `sample`, with the spread of their non-mated scores."""
        dimension = sample.embeddings.shape[1]
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), dimension)
        factors = signs * np.sqrt(np.nan_to_num(similarity.weights))
        if len(sample.subject_keys) < _MIN_SUBJECT_COUNT:
            return cls(np.zeros(dimension, np.float32), factors, _RANDOM_SCORE_STD)
        sums = sum_by_group(sample.embeddings, sample.subject_indices, len(sample.subject_keys))
        centroids = sums / np.bincount(sample.subject_indices).astype(np.float32)[:, None]
        center = centroids.mean(axis=0)
        sketches = cls(center, factors, 0).compute_sketches(centroids).astype(np.float64)
        scores = (sketches @ sketches.T)[np.triu_indices(len(sketches), 1)]
        # From the quartiles, which duplicate subjects do not move
        interquartile_range = np.ptp(np.quantile(scores, [0.25, 0.75]))
        std = interquartile_range / (2 * NormalDist().inv_cdf(0.75))
        return cls(center, factors, float(std))

    def compute_sketches(self, embeddings: np.ndarray) -> np.ndarray:
        """Return SKETCH_DIMENSION int8 values for each embedding, with a length of about _SKETCH_LENGTH."""
        weighted = (embeddings - self.center) * self.factors
        folded = np.zeros((len(embeddings), SKETCH_DIMENSION), np.float32)
        for start in range(0, weighted.shape[1], SKETCH_DIMENSION):
            columns = weighted[:, start : start + SKETCH_DIMENSION]
            folded[:, : columns.shape[1]] += columns
        return np.rint(_SKETCH_LENGTH * l2_normalize(folded)).astype(np.int8)

    def compute_thresholds(self, subject_count: int, is_wide: np.ndarray) -> np.ndarray:
        """Return for each query the score that a candidate must exceed. A small run passes all subjects.

        Args:
            subject_count: The number of all targets.
            is_wide: A mask of the queries for which a weak match counts too, and which therefore pass more subjects.
        """
        if subject_count <= _MAX_EXHAUSTIVE_SUBJECTS:
            return np.full(len(is_wide), -np.inf, np.float32)
        fraction = _CHANCE_CANDIDATE_COUNT / subject_count
        narrow_z_score = -NormalDist().inv_cdf(fraction)
        wide_z_score = -NormalDist().inv_cdf(max(fraction, _WIDE_FRACTION))
        z_scores = np.where(is_wide, wide_z_score, narrow_z_score)
        return np.rint(z_scores * self.score_std).astype(np.float32)


def find_candidates(queries: np.ndarray, targets: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the query and the target of each pair above its threshold: a CPU's CandidateFinder."""
    pairs = [np.zeros((2, 0), np.int64)]
    float_targets = targets.astype(np.float32)
    for query_start in range(0, len(queries), _TILE_ROWS):
        query_tile = queries[query_start : query_start + _TILE_ROWS].astype(np.float32)
        tile_thresholds = thresholds[query_start : query_start + _TILE_ROWS, None]
        for target_start in range(0, len(targets), _TILE_ROWS):
            target_tile = float_targets[target_start : target_start + _TILE_ROWS]
            positions = np.flatnonzero(query_tile @ target_tile.T > tile_thresholds)
            rows, columns = np.divmod(positions, len(target_tile))
            pairs.append(np.stack([query_start + rows, target_start + columns]))
    query_indices, target_indices = np.hstack(pairs)
    return query_indices, target_indices
