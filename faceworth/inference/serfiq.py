"""SER-FIQ (Terhörst et al., CVPR 2020): how little an embedding moves under dropout."""

from collections.abc import Callable, Iterator

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array
from faceworth.inference.backends.network import LinearLayer
from faceworth.schemas.options import SerFiq

PASS_COUNT = 100
_MASKS_PER_GROUP = 5
_MIN_GROUPED_FEATURES = 1024  # For narrower layers, and on a GPU, one large product is faster.
_CPU_SLICE_ROWS, _GPU_SLICE_ROWS = 8, 64  # Images whose passes are in memory at once


def draw_masks(feature_count: int, rate: float, seed: int, layer: int = 0) -> np.ndarray:
    """Return which features each pass keeps. The masks are the same for every image, worker and device."""
    return np.random.default_rng([seed, layer]).random((PASS_COUNT, feature_count)) >= rate


def l2_normalize(vectors: Array) -> Array:
    xp = array_namespace(vectors)
    return vectors / xp.clip(xp.linalg.vector_norm(vectors, axis=-1, keepdims=True), min=1e-12)


def compute_serfiq(passes: Array) -> Array:
    """Return equation 1 of the paper for the embeddings `passes` (images, PASS_COUNT, dimension)."""
    xp, passes = array_namespace(passes), l2_normalize(passes)
    passes = passes - passes[:, :1]  # Distances are unchanged, and small ones keep their precision.
    products = passes @ passes.mT
    squares = xp.linalg.diagonal(products)
    distances = xp.sqrt(xp.clip(squares[:, :, None] + squares[:, None, :] - 2 * products, min=0))
    return 2 / (1 + xp.exp(xp.sum(distances, axis=(1, 2)) / PASS_COUNT**2))


class SerFiqHead:
    """A comparator's last linear layer, with dropout at `rate` before it.

    `upload` moves a float32 array to the device, and `pass_precision` is the type of the dropout passes' products.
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
        self._weight, self._bias, self._rate, self._method = upload(layer.weight), upload(layer.bias), rate, method
        xp, masks = array_namespace(self._weight), draw_masks(len(layer.weight), rate, seed)
        self._is_on_host = isinstance(self._weight, np.ndarray)
        self._pass_weight = xp.astype(self._weight, getattr(xp, pass_precision), copy=False)
        self._masks = xp.astype(upload(masks), self._pass_weight.dtype)
        is_grouped = self._is_on_host and len(layer.weight) >= _MIN_GROUPED_FEATURES
        self._groups = [_partition_features(group) for group in np.split(masks, PASS_COUNT // _MASKS_PER_GROUP)]
        self._multiply = self._multiply_by_groups if is_grouped else self._multiply_by_masks

    def __call__(self, hidden: Array) -> tuple[Array, Array]:
        """Return the embeddings and the SER-FIQ of float32 `hidden` (images, features)."""
        xp, embeddings = array_namespace(hidden), hidden @ self._weight + self._bias
        if self._method == "expected":
            return embeddings, self._compute_expected_serfiq(hidden, embeddings)
        scales = xp.clip(xp.max(xp.abs(hidden), axis=1, keepdims=True), min=1e-20)  # Unit rows cannot overflow float16.
        step = _CPU_SLICE_ROWS if self._is_on_host else _GPU_SLICE_ROWS
        slices = [slice(start, start + step) for start in range(0, len(hidden), step)]
        products = self._multiply(xp.astype(hidden / scales, self._pass_weight.dtype, copy=False), slices)
        scales = scales[:, None] / (1 - self._rate)
        qualities = [
            compute_serfiq(passes * scales[rows] + self._bias) for rows, passes in zip(slices, products, strict=True)
        ]
        return embeddings, xp.concat(qualities)

    def _multiply_by_masks(self, hidden: Array, slices: list[slice]) -> Iterator[Array]:
        """Yield (images, PASS_COUNT, dimension) for each of `slices`."""
        for rows in slices:
            yield (hidden[rows, None] * self._masks) @ self._pass_weight

    def _multiply_by_groups(self, hidden: np.ndarray, slices: list[slice]) -> Iterator[np.ndarray]:
        """Yield the same products with a fifth of the arithmetic.

        Five masks partition the features into 32 patterns of kept and dropped. Each pattern's partial product is
        computed once, and each mask's product is the sum of the 16 partial products that it keeps.
        """
        features, shape = np.ascontiguousarray(hidden.T), (len(hidden), self._weight.shape[1])
        is_kept = np.arange(1, 2**_MASKS_PER_GROUP) >> np.arange(_MASKS_PER_GROUP)[:, None] & 1
        partial_products = np.empty((is_kept.shape[1], *shape), np.float32)
        products = np.empty((len(self._groups), _MASKS_PER_GROUP, np.prod(shape)), np.float32)
        for patterns, group_products in zip(self._groups, products, strict=True):
            for indices, partial_product in zip(patterns, partial_products, strict=True):
                np.matmul(features.take(indices, axis=0).T, self._weight.take(indices, axis=0), out=partial_product)
            np.matmul(is_kept.astype(np.float32), partial_products.reshape(len(patterns), -1), out=group_products)
        for rows in slices:
            yield np.ascontiguousarray(products.reshape(PASS_COUNT, *shape)[:, rows].swapaxes(0, 1))

    def _compute_expected_serfiq(self, hidden: Array, embeddings: Array) -> Array:
        """Return the mean over all possible masks, to first order. Only noise orthogonal to an embedding rotates it."""
        xp, odds = array_namespace(hidden), self._rate / (1 - self._rate)
        total_variance = odds * hidden**2 @ xp.vecdot(self._weight, self._weight)
        parallel_variance = odds * xp.sum((hidden * (l2_normalize(embeddings) @ self._weight.T)) ** 2, axis=1)
        orthogonal_variance = xp.clip(total_variance - parallel_variance, min=0)
        distance = xp.sqrt(2 * orthogonal_variance / (xp.sum(embeddings**2, axis=1) + orthogonal_variance))
        return 2 / (1 + xp.exp(distance * (PASS_COUNT - 1) / PASS_COUNT))


def _partition_features(masks: np.ndarray) -> list[np.ndarray]:
    """Return, for each non-empty subset of `masks`, the indices of the features that exactly those masks keep."""
    codes = 2 ** np.arange(len(masks)) @ masks
    return [np.flatnonzero(codes == code) for code in range(1, 2 ** len(masks))]
