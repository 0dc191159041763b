"""Matrices of embeddings. A row has unit length, or is zero where the comparator returned none."""

from collections.abc import Mapping

import numpy as np


def has_embedding(embeddings: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", embeddings, embeddings) > 0


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)


def split_by_comparator(matrix: np.ndarray, dimensions: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return a view of each comparator's columns of `matrix`, in which their embeddings are concatenated."""
    return dict(zip(dimensions, np.split(matrix, np.cumsum(list(dimensions.values()))[:-1], axis=1), strict=True))


def find_complete_rows(matrix: np.ndarray, dimensions: Mapping[str, int]) -> np.ndarray:
    """Return the indices of the rows that have an embedding from every comparator."""
    views = split_by_comparator(matrix, dimensions).values()
    return np.flatnonzero(np.all([has_embedding(view) for view in views], axis=0))
