"""Finding the images that show a subject's most frequent person, and comparing every image with them.

Subjects with equally many images are processed together, as a stack of similarity matrices.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from faceworth.scoring.similarity import NormalizedSimilarity

_MIN_MEMBER_SIMILARITY = 0.6  # The mean similarity to a cluster at which an image belongs to it
_MIN_JOINING_SIMILARITY = 0.6  # Likewise, to only its nearest members
_MIN_VOTER_SIMILARITY = 0.3  # Few images of other people exceed it.
_MIN_RELIABLE_VOTE = 0.5  # An image that counts for less could join two people, so it is no member.
_COHESION_WEIGHT = 0.01  # Only decides between clusters with equal votes
_UPDATE_COUNT = 3  # A cluster rarely changes after that many updates.
_MAX_SAMPLED_IMAGES = 64  # A larger subject is clustered on a sample, so the cost is linear in the images.
_MIN_MATE_COUNT = 3  # Fewer would let one look-alike confirm an image.
_MATE_FRACTION = 1 / 3  # Of a large cluster, so that chance matches do not grow with its size
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractional parts of its multiples are spread most evenly.
_BATCH_ROWS = 1024  # Keeps the temporary arrays in the CPU cache


@dataclass(frozen=True)
class Clusters:
    """Each image's relation to its subject's dominant cluster."""

    is_member: np.ndarray  # Among the sampled images
    similarities: np.ndarray  # The mean over its nearest other members. NaN for a subject's only image.
    mate_counts: np.ndarray  # The number of those members


def find_dominant_clusters(
    embeddings: np.ndarray, subject_indices: np.ndarray, votes: np.ndarray, similarity: NormalizedSimilarity
) -> Clusters:
    """Cluster each subject's images, and compare each image with the cluster that has the most votes.

    Args:
        embeddings: One row for each image.
        subject_indices: The subject of each image.
        votes: The weight of each image. An image with 0 is ignored.
        similarity: Compares the embeddings.
    """
    clusters = Clusters(
        is_member=votes > 0, similarities=np.full(len(votes), np.nan), mate_counts=np.zeros(len(votes), int)
    )
    if not similarity.is_defined:
        return clusters
    for rows in iter_subject_stacks(subject_indices, votes > 0):
        image_count = rows.shape[1]
        is_sampled = image_count > _MAX_SAMPLED_IMAGES
        sampled_rows = _sample_rows(rows, votes) if is_sampled else rows
        sample = embeddings[sampled_rows]
        similarities = similarity.compare_all(sample, sample)
        is_member = _select_dominant_cluster(similarities, votes[sampled_rows])
        clusters.is_member[rows] = False
        clusters.is_member[sampled_rows] = is_member
        for batch_rows in np.array_split(rows, math.ceil(image_count / _BATCH_ROWS), axis=1):
            if is_sampled:
                similarities = similarity.compare_all(embeddings[batch_rows], sample)
            is_other = batch_rows[:, :, None] != sampled_rows[:, None]
            is_mate = is_other & is_member[:, None]
            # A cluster's only member is compared with the images outside it.
            is_mate = np.where(is_mate.any(axis=2, keepdims=True), is_mate, is_other)
            mean_similarities, mate_counts = _average_nearest(similarities, is_mate)
            clusters.similarities[batch_rows] = mean_similarities
            clusters.mate_counts[batch_rows] = mate_counts
    return clusters


def iter_subject_stacks(subject_indices: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield matrices of the row indices in `mask`, with one row for each subject that has several of them."""
    rows = np.flatnonzero(mask)
    rows = rows[np.argsort(subject_indices[rows], kind="stable")]
    _, starts, counts = np.unique(subject_indices[rows], return_index=True, return_counts=True)
    for count in np.unique(counts[counts > 1]).tolist():
        stack = rows[starts[counts == count, None] + np.arange(count)]
        subjects_per_batch = max(_BATCH_ROWS // count, 1)
        for start in range(0, len(stack), subjects_per_batch):
            yield stack[start : start + subjects_per_batch]


def _sample_rows(rows: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return each subject's images with the most votes. Among equals, they are spread evenly over the input."""
    order = np.argsort(np.arange(rows.shape[1]) * _GOLDEN_RATIO % 1, kind="stable")
    shuffled = rows[:, order]
    selected = np.argsort(-votes[shuffled], axis=1, kind="stable")[:, :_MAX_SAMPLED_IMAGES]
    return np.take_along_axis(shuffled, selected, axis=1)


def _select_dominant_cluster(similarities: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Grow a cluster from every image at once, and return each subject's one with the most votes, as a mask."""
    is_self = np.eye(similarities.shape[1], dtype=bool)
    to_others = np.where(is_self, 0, similarities)
    is_reliable = votes >= _MIN_RELIABLE_VOTE * np.minimum(votes.max(axis=1, keepdims=True), 1)
    to_cluster = to_others  # (subject, seed, image)
    for _ in range(_UPDATE_COUNT):
        matches_seed_and_cluster = np.minimum(to_cluster, to_others) > _MIN_MEMBER_SIMILARITY
        is_member = is_self | (is_reliable[:, None] & matches_seed_and_cluster)
        weights = is_member.astype(np.float32)
        other_counts = weights.sum(axis=2, keepdims=True) - weights
        to_cluster = weights @ to_others / np.maximum(other_counts, 1)
    # Non-members count in part, so that a person in varied poses outvotes another in a few similar photos.
    shares = np.clip((to_cluster - _MIN_VOTER_SIMILARITY) / (_MIN_MEMBER_SIMILARITY - _MIN_VOTER_SIMILARITY), 0, 1)
    vote_counts = np.einsum("sij,sj->si", np.maximum(shares, weights), votes)
    cohesions = np.einsum("sij,sij->si", to_cluster, weights)
    seed_scores = np.where(is_reliable, vote_counts + _COHESION_WEIGHT * cohesions, -np.inf)
    seeds = seed_scores.argmax(axis=1)
    is_core = is_member[np.arange(len(seeds)), seeds]
    if (is_core == is_reliable).all():
        return is_core
    # A person whose appearance varies has photos that match only a part of the core.
    nearest_similarities, _ = _average_nearest(to_others, is_core[:, None] & ~is_self)
    return is_core | (is_reliable & (nearest_similarities > _MIN_JOINING_SIMILARITY))


def _average_nearest(similarities: np.ndarray, is_mate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each image's highest similarities to its mates, and their number."""
    available_counts = is_mate.sum(axis=2)
    counts = np.maximum((_MATE_FRACTION * available_counts).astype(int), _MIN_MATE_COUNT)
    counts = np.minimum(counts, available_counts)
    descending = -np.sort(np.where(is_mate, -similarities, np.inf), axis=2)
    running_sums = descending.cumsum(axis=2)
    sums = np.take_along_axis(running_sums, counts[:, :, None] - 1, axis=2)[:, :, 0]
    return sums / np.maximum(counts, 1), counts
