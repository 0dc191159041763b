"""Helpers for code that runs on NumPy arrays on a CPU and on torch tensors on a GPU.

Such code uses the array API through `array_namespace`. So that a CUDA graph can capture it, it never reads a value on
the host and never creates an array from host data: constants are Python scalars.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

type Array = Any  # np.ndarray or torch.Tensor


def select_indices(mask: Array) -> Array | slice:
    """Return an index that includes every true element of `mask`.

    On a GPU that is all elements, because counting them would synchronise with the host.
    """
    return np.flatnonzero(mask) if isinstance(mask, np.ndarray) else slice(None)


def compute_weighted_sum(values: Array, weights: Iterable[float]) -> Array:
    """Return the sum of `values` over axis 1, weighted by host constants."""
    return sum(values[:, index] * float(weight) for index, weight in enumerate(weights))


def copy_to_host(values: Array) -> np.ndarray:
    """Return `values` as a NumPy array. For a GPU's tensor, that synchronises with the host."""
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
