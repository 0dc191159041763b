"""Matrices of embeddings. A row has unit length, or is zero where the comparator returned none."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_BATCH_ROWS = 256  # 1 MiB of two 512-d comparators
_MIN_TENSOR_LENGTH = 1e-12  # Avoids a division by zero


def compute_row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.einsum("ij,ij->i", left, right)


def has_embedding(embeddings: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are not zero."""
    return compute_row_products(embeddings, embeddings) > 0


def l2_normalize(vectors: Any) -> Any:
    """Return float32 unit vectors along the last axis of a NumPy array or a torch tensor. Zero vectors stay zero."""
    if isinstance(vectors, np.ndarray):
        lengths = np.sqrt(np.einsum("...j,...j->...", vectors, vectors))[..., None]
        return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)
    lengths = vectors.norm(dim=-1, keepdim=True)  # A CUDA graph captures this branch, so it must not synchronise.
    return (vectors / lengths.clamp(min=_MIN_TENSOR_LENGTH)).float()


def split_by_comparator(matrix: np.ndarray, dimensions: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return a view of each comparator's columns of `matrix`, in which their embeddings are concatenated."""
    boundaries = np.cumsum(list(dimensions.values()))[:-1]
    return dict(zip(dimensions, np.split(matrix, boundaries, axis=1), strict=True))


def find_complete_rows(matrix: np.ndarray, dimensions: Mapping[str, int]) -> np.ndarray:
    """Return the indices of the rows that have an embedding from every comparator."""
    views = split_by_comparator(matrix, dimensions).values()
    return np.flatnonzero(np.all([has_embedding(view) for view in views], axis=0))


def sum_by_group(
    embeddings: np.ndarray, group_indices: np.ndarray, group_count: int, mask: np.ndarray | None = None
) -> np.ndarray:
    """Return the sum of each group's rows, or of those for which `mask` is true."""
    from scipy.sparse import csr_array  # Reading labels does not need SciPy.

    rows = np.arange(len(embeddings)) if mask is None else np.flatnonzero(mask)
    ones = np.ones(len(rows), embeddings.dtype)
    membership = csr_array((ones, (group_indices[rows], rows)), shape=(group_count, len(embeddings)))
    return membership @ embeddings


def compute_group_scores(
    embeddings: np.ndarray, group_vectors: np.ndarray, group_indices: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return the dot product of each row in `mask` with its group's vector, and NaN for the other rows."""
    scores = np.full(len(embeddings), np.nan)
    vectors = group_vectors.astype(embeddings.dtype, copy=False)
    for rows in iter_batches(mask):
        scores[rows] = compute_row_products(embeddings[rows], vectors[group_indices[rows]])
    return scores


def iter_batches(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices at which `mask` is true, few enough at a time for their embeddings to stay in the CPU cache."""
    indices = np.flatnonzero(mask)
    for start in range(0, len(indices), _BATCH_ROWS):
        yield indices[start : start + _BATCH_ROWS]
