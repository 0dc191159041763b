"""Each image's mean scores against its references, the other subjects' anchors and its subject's pool."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from faceworth.scoring.embeddings import (
    compute_row_products,
    has_embedding,
    iter_batches,
    split_by_comparator,
    sum_by_group,
)
from faceworth.scoring.gallery import Gallery, GalleryMoments
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.moments import ScoreStatistics


@dataclass(frozen=True)
class MeanScores:
    """The mean scores of some images under every comparator, and the statistics of their scores."""

    columns: dict[str, np.ndarray]  # mated_mean_<c> and non_mated_mean_<c>
    statistics: dict[str, ScoreStatistics]  # Of each comparator


class SubjectScorer:
    """Scores the images of the subjects whose `references` it has, under every comparator."""

    def __init__(self, references: ImageRows, moments: GalleryMoments, dimensions: Mapping[str, int]) -> None:
        self._dimensions = dimensions
        subject_keys = references.get_values("subject_key")
        self._galleries = {
            name: Gallery(embeddings, subject_keys, references.get_mask("anchor"), moments.by_comparator[name])
            for name, embeddings in split_by_comparator(references.embeddings, dimensions).items()
        }

    def score_probes(self, images: ImageRows, mask: np.ndarray) -> MeanScores:
        """Return the mean scores of the rows in `mask`, with NaN for the others, and their statistics."""
        scores = MeanScores({}, {})
        for name, embeddings in split_by_comparator(images.embeddings, self._dimensions).items():
            probe_scores = self._galleries[name].score_probes(embeddings, images.get_values("subject_key"), mask)
            scores.columns[f"mated_mean_{name}"] = probe_scores.mated_mean
            scores.columns[f"non_mated_mean_{name}"] = probe_scores.non_mated_mean
            scores.statistics[name] = probe_scores.statistics
        return scores

    def compute_non_mated_means(self, images: ImageRows, mask: np.ndarray) -> dict[str, np.ndarray]:
        """Return each comparator's non-mated mean of the rows in `mask`, with NaN for the others."""
        return {
            name: self._galleries[name].compute_non_mated_means(embeddings, images.get_values("subject_key"), mask)
            for name, embeddings in split_by_comparator(images.embeddings, self._dimensions).items()
        }


class Pools:
    """Each subject's confirmed, non-profile photos, which are the references of `pooled_label`.

    Args:
        images: All images of some subjects.
        is_pooled: A mask of those photos.
        original_rows: The best copy of each image. An image is never compared with its own photo.
    """

    def __init__(self, images: ImageRows, is_pooled: np.ndarray, original_rows: np.ndarray) -> None:
        self._images = images
        self._original_rows = original_rows
        self._original_weights = is_pooled[original_rows].astype(np.float32)  # 1 if its photo is in the pool
        self._sums = sum_by_group(images.embeddings, images.subject_indices, len(images.subject_keys), is_pooled)
        other_counts = images.count_in_subject(is_pooled) - self._original_weights
        self._other_counts = np.where(other_counts > 0, other_counts, np.nan).astype(np.float32)

    def compute_means(self, rows: np.ndarray) -> np.ndarray:
        """Return for each of `rows` the mean embedding of its pool's other photos, or NaN if there are none."""
        means = self._images.embeddings[self._original_rows[rows]]
        means *= -self._original_weights[rows, None]
        means += self._sums[self._images.subject_indices[rows]]
        means /= self._other_counts[rows, None]
        return means

    def score_images(self, mask: np.ndarray, dimensions: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Return the columns of `score_against_pools` for the rows in `mask`, with NaN for the others."""
        columns = {f"pooled_mated_mean_{name}": np.full(len(mask), np.nan) for name in dimensions}
        for rows in iter_batches(mask):
            batch_columns = score_against_pools(self._images.embeddings[rows], self.compute_means(rows), dimensions)
            for name, values in batch_columns.items():
                columns[name][rows] = values
        return columns


def score_against_pools(
    embeddings: np.ndarray, pool_means: np.ndarray, dimensions: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Return the columns pooled_mated_mean_<c>: the score of each of `embeddings` against its row of `pool_means`."""
    mean_views = split_by_comparator(pool_means, dimensions)
    columns = {}
    for name, view in split_by_comparator(embeddings, dimensions).items():
        scores = compute_row_products(view, mean_views[name]).astype(np.float64)
        columns[f"pooled_mated_mean_{name}"] = np.where(has_embedding(view), scores, np.nan)
    return columns
