"""SER-FIQ (Terhörst et al., CVPR 2020): how little an embedding moves under dropout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array
from faceworth.models.network import LinearLayer
from faceworth.schemas.options import SerFiq
from faceworth.scoring.embeddings import l2_normalize

PASS_COUNT = 100  # As in the paper
_GROUP_COUNT = 15  # Of six or seven masks. The partial products of larger groups overflow the CPU cache.
_MIN_GROUPED_FEATURES = 1024  # For narrower layers, and on a GPU, one large product is faster.
# The images whose passes are in memory at once
_CPU_SLICE_ROWS = 8
_GPU_SLICE_ROWS = 64
_MIN_ROW_SCALE = 1e-20  # Avoids a division by zero


def draw_masks(feature_count: int, rate: float, seed: int, layer: int = 0) -> np.ndarray:
    """Return which features each pass keeps. The masks are the same for every image, worker and device."""
    random = np.random.default_rng([seed, layer])
    return random.random((PASS_COUNT, feature_count)) >= rate


def compute_serfiq(passes: Array) -> Array:
    """Return equation 1 of the paper for the embeddings `passes` (images, PASS_COUNT, dimension)."""
    xp = array_namespace(passes)
    passes = l2_normalize(passes)
    passes = passes - passes[:, :1]  # Distances are unchanged, and small ones keep their precision.
    products = passes @ passes.mT
    squared_lengths = xp.linalg.diagonal(products)
    squared_distances = squared_lengths[:, :, None] + squared_lengths[:, None, :] - 2 * products
    distances = xp.sqrt(xp.clip(squared_distances, min=0))
    mean_distances = xp.sum(distances, axis=(1, 2)) / PASS_COUNT**2
    return 2 / (1 + xp.exp(mean_distances))


@dataclass(frozen=True)
class _MaskGroup:
    """A few masks, which partition the features into patterns of kept and dropped: seven masks into 128.

    Each pattern's partial product is computed once, and each mask's product is the sum of those that it keeps.
    """

    feature_indices: list[np.ndarray]  # Of each pattern that some mask keeps
    is_kept: np.ndarray  # (masks, patterns), as float32

    @classmethod
    def from_masks(cls, masks: np.ndarray) -> "_MaskGroup":
        """Group the features of `masks` (masks, features). A pattern has one bit for each mask that keeps it."""
        bits = 2 ** np.arange(len(masks))
        patterns = np.arange(1, 2 ** len(masks))
        feature_patterns = bits @ masks
        feature_indices = [np.flatnonzero(feature_patterns == pattern) for pattern in patterns]
        is_kept = (patterns & bits[:, None]) > 0
        return cls(feature_indices, is_kept.astype(np.float32))

    def multiply(self, features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return (masks, images, dimension) for `features` (features, images)."""
        partial_products = np.empty((len(self.feature_indices), features.shape[1], weight.shape[1]), np.float32)
        for indices, partial_product in zip(self.feature_indices, partial_products, strict=True):
            np.matmul(features.take(indices, axis=0).T, weight.take(indices, axis=0), out=partial_product)
        return np.tensordot(self.is_kept, partial_products, axes=1)


class SerFiqHead:
    """A comparator's last linear layer, with dropout before it.

    Args:
        layer: The layer's weights.
        rate: The fraction of the features that a pass drops.
        method: `sampled` runs PASS_COUNT passes, and `expected` computes their mean in closed form.
        seed: The seed of the masks.
        upload: Moves an array to the device.
        pass_precision: The number type of the passes' products.
    """

    def __init__(
        self,
        layer: LinearLayer,
        rate: float,
        method: SerFiq,
        seed: int,
        upload: Callable[[np.ndarray], Array] = np.asarray,
        pass_precision: str = "float32",
    ) -> None:
        self._weight = upload(layer.weight)
        self._bias = upload(layer.bias)
        self._rate = rate
        self._method = method
        xp = array_namespace(self._weight)
        is_on_host = isinstance(self._weight, np.ndarray)
        feature_count = len(layer.weight)
        masks = draw_masks(feature_count, rate, seed)
        self._slice_rows = _CPU_SLICE_ROWS if is_on_host else _GPU_SLICE_ROWS
        self._pass_weight = xp.astype(self._weight, getattr(xp, pass_precision), copy=False)
        self._masks = xp.astype(upload(masks), self._pass_weight.dtype)
        self._multiply = self._multiply_by_masks
        if is_on_host and feature_count >= _MIN_GROUPED_FEATURES:
            self._groups = [_MaskGroup.from_masks(group) for group in np.array_split(masks, _GROUP_COUNT)]
            self._multiply = self._multiply_by_groups

    def __call__(self, hidden: Array) -> tuple[Array, Array]:
        """Return the embeddings and the SER-FIQ of float32 `hidden` (images, features)."""
        embeddings = hidden @ self._weight + self._bias
        if self._method == "expected":
            return embeddings, self._compute_expected_serfiq(hidden, embeddings)
        return embeddings, self._compute_sampled_serfiq(hidden)

    def _compute_sampled_serfiq(self, hidden: Array) -> Array:
        xp = array_namespace(hidden)
        # Each row is scaled into [-1, 1], so that its products cannot overflow float16.
        row_scales = xp.clip(xp.max(xp.abs(hidden), axis=1, keepdims=True), min=_MIN_ROW_SCALE)
        scaled_hidden = xp.astype(hidden / row_scales, self._pass_weight.dtype, copy=False)
        pass_scales = row_scales[:, None] / (1 - self._rate)
        slices = [slice(start, start + self._slice_rows) for start in range(0, len(hidden), self._slice_rows)]
        qualities = []
        for rows, products in zip(slices, self._multiply(scaled_hidden, slices), strict=True):
            qualities.append(compute_serfiq(products * pass_scales[rows] + self._bias))
        return xp.concat(qualities)

    def _multiply_by_masks(self, hidden: Array, slices: list[slice]) -> Iterator[Array]:
        """Yield (images, PASS_COUNT, dimension) for each of `slices`."""
        for rows in slices:
            yield (hidden[rows, None] * self._masks) @ self._pass_weight

    def _multiply_by_groups(self, hidden: np.ndarray, slices: list[slice]) -> Iterator[np.ndarray]:
        """Yield the same products with a seventh of the arithmetic."""
        features = np.ascontiguousarray(hidden.T)
        products = np.concatenate([group.multiply(features, self._weight) for group in self._groups])
        for rows in slices:
            yield np.ascontiguousarray(products[:, rows].swapaxes(0, 1))

    def _compute_expected_serfiq(self, hidden: Array, embeddings: Array) -> Array:
        """Return the mean over all possible masks, to first order. Only noise orthogonal to an embedding rotates it."""
        xp = array_namespace(hidden)
        odds = self._rate / (1 - self._rate)
        total_variance = odds * hidden**2 @ xp.vecdot(self._weight, self._weight)
        parallel_terms = hidden * (l2_normalize(embeddings) @ self._weight.T)
        parallel_variance = odds * xp.sum(parallel_terms**2, axis=1)
        orthogonal_variance = xp.clip(total_variance - parallel_variance, min=0)
        squared_lengths = xp.sum(embeddings**2, axis=1)
        distances = xp.sqrt(2 * orthogonal_variance / (squared_lengths + orthogonal_variance))
        mean_distances = distances * (PASS_COUNT - 1) / PASS_COUNT  # Equation 1 also pairs each pass with itself.
        return 2 / (1 + xp.exp(mean_distances))
