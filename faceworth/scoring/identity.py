"""Identity checks: finding mislabelled images, weak references and duplicate subjects.

All three use the *normalised similarity*: an image's mean score against a subject's images, fused over the comparators
and scaled so that a typical non-mated pair has 0 and a typical mated pair 1. A mean score is a dot product with the
subject's centroid, so one vector for each subject is enough. Embeddings here are all comparators' concatenated.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

MIN_SUBJECT_SIMILARITY = 0.4  # Below this, an image does not match its subject.
SEARCH_THRESHOLD = 0.6  # Below this, an image is compared with every other subject.
MATCH_THRESHOLD = 0.5  # Above this, an image or a subject matches another subject.
MIN_MARGIN = 0.3  # By which another subject must be more similar than the image's own
MIN_REFERENCE_SIMILARITY = 0.25  # Below this, no other image of its subject confirms a reference.
DUPLICATE_RATIO = 0.75  # Two subjects' similarity, relative to the similarity within each
_MAX_NON_MATED_SIMILARITY = 0.7  # Higher pairs are of duplicate subjects, and would hide them in a small set.
_TILE_SUBJECTS = 4096
_BATCH_ROWS = 512  # Keeps the temporary arrays in the CPU cache


@dataclass(frozen=True)
class NormalizedSimilarity:
    """similarity(a, b) = sum(weights * a * b) - offset"""

    weights: np.ndarray
    offset: float
    self_similarity: float  # Of an image to itself
    non_mated_std: float

    @classmethod
    def fit(
        cls, centroids: np.ndarray, image_counts: np.ndarray, non_mated_sample: np.ndarray, dimensions: list[int]
    ) -> "NormalizedSimilarity":
        """`non_mated_sample` has one image each of some subjects. With too little data, every similarity is NaN."""
        has_pairs, pair_indices = image_counts > 1, np.triu_indices(len(non_mated_sample), 1)
        undefined = cls(np.full(sum(dimensions), np.nan, np.float32), math.nan, math.nan, math.nan)
        if not has_pairs.any() or len(non_mated_sample) < 2:
            return undefined
        weights, fused, scale = [], np.zeros(len(pair_indices[0])), 0.0
        for stop, dimension in zip(np.cumsum(dimensions), dimensions, strict=True):
            columns = slice(stop - dimension, stop)
            squared_norms = np.einsum("ij,ij->i", centroids[:, columns], centroids[:, columns])[has_pairs]
            mated_mean = np.mean((image_counts[has_pairs] * squared_norms - 1) / (image_counts[has_pairs] - 1))
            sample = non_mated_sample[:, columns]
            non_mated = (sample @ sample.T)[pair_indices].astype(np.float64)
            difference = max(mated_mean - non_mated.mean(), 0)
            # Fisher's weight, with a lower bound on the variance for tiny samples
            weights.append(difference / (non_mated.var() + (difference / 20) ** 2 + 1e-12))
            fused += weights[-1] * non_mated
            scale += weights[-1] * difference
        if not scale:
            return undefined
        return cls(
            (np.repeat(weights, dimensions) / scale).astype(np.float32),
            fused.mean() / scale,
            (sum(weights) - fused.mean()) / scale,
            fused[fused - np.median(fused) < _MAX_NON_MATED_SIMILARITY * scale].std() / scale,
        )

    def compare_rows(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", left * self.weights, right) - self.offset


@dataclass(frozen=True)
class IdentityCheck:
    subject_similarity: np.ndarray  # To the subject's other images; NaN if there are none
    similarity_among_others: np.ndarray  # Within the subject's other images; NaN if there are fewer than two
    matched_subject: np.ndarray  # The index of the subject that a mislabelled image shows, or -1

    @property
    def is_outlier(self) -> np.ndarray:
        """Whether the subject's other images match one another and not this image."""
        threshold = np.maximum(MIN_SUBJECT_SIMILARITY, self.subject_similarity + MIN_MARGIN)
        return (self.subject_similarity < MIN_SUBJECT_SIMILARITY) & (self.similarity_among_others > threshold)


@dataclass(frozen=True)
class SubjectIndex:
    """Every subject's centroid, for exhaustive nearest-neighbour search."""

    centroids: np.ndarray
    image_counts: np.ndarray
    similarity: NormalizedSimilarity

    def check_identities(self, embeddings: np.ndarray, subject_indices: np.ndarray) -> IdentityCheck:
        """Check images that contributed to the centroids."""
        to_centroid, centroid_to_itself = self._compare_with_centroids(embeddings, subject_indices)
        counts, to_self = self.image_counts[subject_indices], self.similarity.self_similarity
        pair_sum = counts**2 * centroid_to_itself
        to_subject = (counts * to_centroid - to_self) / np.where(counts > 1, counts - 1, np.nan)
        other_pair_counts = np.where(counts > 2, (counts - 1) * (counts - 2), np.nan)
        among_others = (pair_sum - 2 * counts * to_centroid + to_self - (counts - 1) * to_self) / other_pair_counts

        matched_subject = np.full(len(embeddings), -1)
        rows = np.flatnonzero(to_subject < SEARCH_THRESHOLD)
        nearest, to_nearest = self._find_nearest(embeddings[rows], subject_indices[rows], 0)
        threshold = self._compute_false_match_threshold(0.02) * self._compute_noise_scale(nearest)
        is_match = to_nearest > np.maximum(np.maximum(MATCH_THRESHOLD, threshold), to_subject[rows] + MIN_MARGIN)
        matched_subject[rows[is_match]] = nearest[is_match]
        return IdentityCheck(to_subject, among_others, matched_subject)

    def compare_with_other_images(
        self, faces: np.ndarray, members: np.ndarray, subject_indices: np.ndarray
    ) -> np.ndarray:
        """Return the similarity of each of `faces` to a subject's images, except for its row of `members`."""
        counts = self.image_counts[subject_indices]
        total = counts * self.similarity.compare_rows(faces, self.centroids[subject_indices])
        return (total - self.similarity.compare_rows(faces, members)) / np.where(counts > 1, counts - 1, np.nan)

    def find_duplicates(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return pairs of subjects that are one person: the first in [start, stop), the second not before `start`."""
        subjects = np.arange(start, min(stop, len(self.centroids)))
        nearest, to_nearest = self._find_nearest(self.centroids[subjects], subjects, start)
        within = np.maximum(self._compute_within_similarity(subjects), self._compute_within_similarity(nearest))
        threshold = self._compute_false_match_threshold(0.002) * self._compute_noise_scale(subjects)
        threshold = threshold * self._compute_noise_scale(nearest)
        is_duplicate = to_nearest > np.maximum(np.maximum(MATCH_THRESHOLD, threshold), DUPLICATE_RATIO * within)
        return list(zip(subjects[is_duplicate].tolist(), nearest[is_duplicate].tolist(), strict=True))

    def _compare_with_centroids(self, embeddings: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
        """Return each row's similarity to its subject's centroid, and that centroid's to itself."""
        batches = []
        for start in range(0, max(len(embeddings), 1), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            centroids = self.centroids[subject_indices[batch]]
            batches.append([self.similarity.compare_rows(rows, centroids) for rows in (embeddings[batch], centroids)])
        return np.hstack(batches)

    def _compute_false_match_threshold(self, probability: float) -> float:
        """Return the similarity that the nearest of all non-mated subjects exceeds with `probability`."""
        return -NormalDist().inv_cdf(probability / len(self.centroids)) * self.similarity.non_mated_std

    def _compute_noise_scale(self, subjects: np.ndarray) -> np.ndarray:
        """Return the standard deviation of non-mated scores against each centroid, relative to a single image's."""
        centroids = self.centroids[subjects]
        squared_norms = self.similarity.compare_rows(centroids, centroids)
        return np.sqrt(np.maximum(squared_norms / self.similarity.self_similarity, 0))

    def _compute_within_similarity(self, subjects: np.ndarray) -> np.ndarray:
        """Return the mean similarity within each subject, with a prior of one pair at the typical value of 1."""
        centroids, counts = self.centroids[subjects], self.image_counts[subjects]
        all_pairs = counts**2 * self.similarity.compare_rows(centroids, centroids)
        return (all_pairs - counts * self.similarity.self_similarity + 2) / (counts * (counts - 1) + 2)

    def _find_nearest(self, vectors: np.ndarray, excluded: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each vector's most similar subject from index `start` on, other than its `excluded` one."""
        nearest, max_scores = np.zeros(len(vectors), np.int64), np.full(len(vectors), -np.inf)
        weighted, rows = vectors * self.similarity.weights, np.arange(len(vectors))
        for offset in range(start, len(self.centroids) if len(vectors) else 0, _TILE_SUBJECTS):
            tile = slice(offset, offset + _TILE_SUBJECTS)
            scores = weighted @ self.centroids[tile].T
            is_in_tile = (excluded >= tile.start) & (excluded < tile.stop)
            scores[rows[is_in_tile], excluded[is_in_tile] - offset] = -np.inf
            scores[:, self.image_counts[tile] == 0] = -np.inf
            columns = scores.argmax(axis=1)
            is_nearer = scores[rows, columns] > max_scores
            nearest[is_nearer], max_scores[is_nearer] = offset + columns[is_nearer], scores[rows, columns][is_nearer]
        return nearest, max_scores - self.similarity.offset


def select_replacements(
    image_indices: np.ndarray, similarities: np.ndarray, primary_similarities: np.ndarray
) -> np.ndarray:
    """Return the index of each image's best other face, if it matches the subject clearly better than the first."""
    order = np.lexsort((-similarities, image_indices))
    best = order[np.unique(image_indices[order], return_index=True)[1]]
    return best[similarities[best] > np.maximum(MIN_REFERENCE_SIMILARITY, primary_similarities[best] + MIN_MARGIN)]


def group_duplicates(subject_count: int, pairs: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return for each subject one of its duplicates (or -1), and the first subject of its connected component."""
    duplicate_indices = np.full(subject_count, -1)
    if not pairs:
        return duplicate_indices, np.arange(subject_count)
    from scipy.sparse import coo_array, csgraph  # Importing csgraph takes 0.2 s.

    left, right = np.array(sorted(pairs), np.int64).T
    graph = coo_array((np.ones(len(left)), (left, right)), (subject_count, subject_count))
    _, components = csgraph.connected_components(graph, directed=False)
    duplicate_indices[right], duplicate_indices[left] = left, right
    return duplicate_indices, np.unique(components, return_index=True)[1][components]
