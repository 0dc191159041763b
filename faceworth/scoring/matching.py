"""The search among subjects: for duplicate subjects, and for the subject that an outlier shows.

A mean similarity to a subject's images is a similarity to their centroid, so one vector for each subject is enough.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.scoring.embeddings import compute_row_products, sum_by_group
from faceworth.scoring.groups import rank_within_groups
from faceworth.scoring.identity import IdentityModel
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.sketches import SKETCH_DIMENSION, CandidateFinder

SEARCH_THRESHOLD = 0.6  # An image with a lower similarity to its own subject is compared with all others.
WIDE_SEARCH_THRESHOLD = 0.35  # Above it, only a strong match with another subject would change an image's flags.
MIN_SEARCH_CONDITION = 0.25  # Worse images match one another whoever they show, so they take no part.

_MIN_MATCH_SIMILARITY = 0.5  # Midway between a non-mated pair and a mated one
_MIN_DUPLICATE_RATIO = 0.75  # Of two subjects' similarity to the similarity within each
_FALSE_MATCH_PROBABILITY = 0.02  # That an outlier of nobody resembles any subject
_FALSE_DUPLICATE_PROBABILITY = 0.002  # That a subject is joined to any other by chance
_MIN_KEPT_FRACTION = 0.5  # A few kept outliers do not reach it, and a reviewed subject may double in size.
_PRIOR_PAIR_COUNT = 2  # One pair, in both orders, at the typical similarity of 1. It steadies small subjects.
_BATCH_PAIRS = 64  # Keeps the gathered rows in the CPU cache


def compute_centroids(images: ImageRows, is_included: np.ndarray, model: IdentityModel) -> ImageRows:
    """Return the mean embedding of each subject with an included image, with the columns that the search needs."""
    counts = images.count_by_subject(is_included)
    sums = sum_by_group(images.embeddings, images.subject_indices, len(counts), is_included)
    subject_keys = images.subject_keys[counts > 0]
    centroids = sums[counts > 0]
    counts = counts[counts > 0]
    centroids /= counts[:, None]
    self_similarity = model.similarity.self_similarity
    to_itself = model.similarity.compare_rows(centroids, centroids)
    pair_sums = counts**2 * to_itself - counts * self_similarity
    pair_counts = counts * (counts - 1)
    columns = {
        "subject_key": subject_keys,
        "within_similarity": (pair_sums + _PRIOR_PAIR_COUNT) / (pair_counts + _PRIOR_PAIR_COUNT),
        # The spread of non-mated similarities to the centroid, relative to a single image's
        "noise_scale": np.sqrt(np.maximum(to_itself / self_similarity, 0)),
        "sketch": _pack_sketches(model.sketcher.compute_sketches(centroids)),
    }
    return ImageRows(pa.table(columns), centroids)


def mark_reviewed_subjects(centroids: ImageRows, images: ImageRows, is_unflagged: np.ndarray) -> ImageRows:
    """Return `centroids` with the column `is_reviewed`. Two such subjects are never duplicates of each other.

    A subject is reviewed if the user has kept enough of its images in `is_unflagged`. Moved images do not count,
    because their one correction cannot be `keep`.
    """
    is_counted = is_unflagged & ~images.get_mask("is_moved")
    kept_counts = images.count_by_subject(is_counted & images.get_mask("is_kept"))
    is_reviewed = kept_counts >= _MIN_KEPT_FRACTION * images.count_by_subject(is_counted)
    is_reviewed &= images.count_by_subject(images.get_mask("is_kept") | images.get_mask("is_moved")) > 0
    subject_indices = np.searchsorted(images.subject_keys, centroids.get_values("subject_key"))
    table = centroids.table.append_column("is_reviewed", pa.array(is_reviewed[subject_indices]))
    return ImageRows(table, centroids.embeddings)


@dataclass(frozen=True)
class Targets:
    """A table from `compute_centroids`, whose embeddings are read only where a sketch matches."""

    table: pa.Table
    read_embeddings: Callable[[np.ndarray], np.ndarray]  # Ascending row indices -> their centroids


@dataclass(frozen=True)
class Queries:
    """Images or centroids to search for."""

    table: pa.Table
    weighted_embeddings: np.ndarray
    sketches: np.ndarray
    thresholds: np.ndarray  # Of the first pass


@dataclass(frozen=True)
class Pairs:
    """Pairs of a query and a target of another subject."""

    query_indices: np.ndarray
    target_indices: np.ndarray
    similarities: np.ndarray

    def filter(self, selection: np.ndarray) -> "Pairs":
        """Return the pairs that a mask or an array of indices selects."""
        return Pairs(self.query_indices[selection], self.target_indices[selection], self.similarities[selection])


@dataclass(frozen=True)
class SubjectSearch:
    """Compares sketches first, and then in full only the pairs that pass.

    Args:
        model: The run's identity model.
        subject_count: The number of all targets, which determines what the nearest one reaches by chance.
        find_candidates: The first pass, on a CPU or a GPU.
    """

    model: IdentityModel
    subject_count: int
    find_candidates: CandidateFinder

    def create_queries(self, parts: Sequence[ImageRows]) -> Queries:
        """Join `parts`, which are centroids or images. For an image with `is_wide`, a weak match counts too."""
        weighted_embeddings = np.concatenate([part.embeddings for part in parts])
        weighted_embeddings *= self.model.similarity.weights
        sketches = np.concatenate([self.model.sketcher.compute_sketches(part.embeddings) for part in parts])
        is_wide = np.concatenate([part.get_mask("is_wide") for part in parts])
        thresholds = self.model.sketcher.compute_thresholds(self.subject_count, is_wide)
        table = pa.concat_tables(part.table for part in parts).combine_chunks()
        return Queries(table, weighted_embeddings, sketches, thresholds)

    def find_duplicates(self, centroids: Queries, targets: Targets) -> Pairs:
        """Return the pairs of subjects that are about as similar to each other as each is to itself."""
        pairs = self._compare(centroids, targets)

        def get_pair_values(column: str) -> np.ndarray:
            query_values = centroids.table[column].to_numpy()[pairs.query_indices]
            return np.stack([query_values, targets.table[column].to_numpy()[pairs.target_indices]])

        # Photos of one sitting are more alike than any two sittings, so their similarity counts as typical.
        within_similarities = np.minimum(get_pair_values("within_similarity").max(axis=0), 1)
        chance = self.model.similarity.compute_chance_similarity(_FALSE_DUPLICATE_PROBABILITY, self.subject_count)
        chance_similarities = chance * get_pair_values("noise_scale").prod(axis=0)
        thresholds = np.maximum(chance_similarities, _MIN_DUPLICATE_RATIO * within_similarities)
        is_duplicate = pairs.similarities > thresholds
        if "is_reviewed" in targets.table.column_names:  # An inherited shard may lack it.
            is_duplicate &= ~get_pair_values("is_reviewed").all(axis=0)
        return pairs.filter(is_duplicate)

    def find_resemblances(self, outliers: Queries, targets: Targets) -> Pairs:
        """Return for each image that matches another subject the pair with the best one."""
        pairs = self._compare(outliers, targets)
        chance = self.model.similarity.compute_chance_similarity(_FALSE_MATCH_PROBABILITY, self.subject_count)
        noise_scales = targets.table["noise_scale"].to_numpy()[pairs.target_indices]
        pairs = pairs.filter(pairs.similarities > chance * noise_scales)
        order = np.lexsort((pairs.target_indices, -pairs.similarities, pairs.query_indices))
        is_best = rank_within_groups(pairs.query_indices[order]) == 0
        return pairs.filter(order[is_best])

    def _compare(self, queries: Queries, targets: Targets) -> Pairs:
        """Return the pairs above _MIN_MATCH_SIMILARITY."""
        if not self.model.similarity.is_defined:
            return Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
        query_indices, target_indices = self.find_candidates(
            queries.sketches, _unpack_sketches(targets.table["sketch"]), queries.thresholds
        )
        query_keys = queries.table["subject_key"].to_numpy()[query_indices]
        is_other = query_keys != targets.table["subject_key"].to_numpy()[target_indices]
        query_indices = query_indices[is_other]
        target_indices = target_indices[is_other]
        rows, positions = np.unique(target_indices, return_inverse=True)
        centroids = targets.read_embeddings(rows)
        scores = np.empty(len(positions))
        for start in range(0, len(scores), _BATCH_PAIRS):
            batch = slice(start, start + _BATCH_PAIRS)
            query_embeddings = queries.weighted_embeddings[query_indices[batch]]
            scores[batch] = compute_row_products(query_embeddings, centroids[positions[batch]])
        pairs = Pairs(query_indices, target_indices, scores - self.model.similarity.offset)
        return pairs.filter(pairs.similarities > _MIN_MATCH_SIMILARITY)


def _pack_sketches(sketches: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(sketches.tobytes())]
    return pa.Array.from_buffers(pa.binary(SKETCH_DIMENSION), len(sketches), buffers)


def _unpack_sketches(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    values = np.frombuffer(array.buffers()[1] or b"", np.int8)
    start = array.offset * SKETCH_DIMENSION
    stop = start + len(array) * SKETCH_DIMENSION
    return values[start:stop].reshape(-1, SKETCH_DIMENSION)
