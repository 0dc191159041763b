"""Weighted ridge regression from mergeable sums, in memory that does not depend on the number of rows."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import scipy.linalg

# These are added to each feature's variance, so that standardising a constant feature does not amplify rounding errors.
_RELATIVE_VARIANCE_FLOOR = 1e-6  # In relation to the mean variance of all features
_ABSOLUTE_VARIANCE_FLOOR = 1e-12


@dataclass(frozen=True)
class LinearModel:
    """Predicts `(features - means) @ coefficients + intercept`."""

    means: np.ndarray
    coefficients: np.ndarray
    intercept: float


@dataclass(frozen=True, eq=False)
class RidgeSums:
    """The weighted sums that determine a fit. `+` merges them, and `RidgeSums()` has no rows.

    A row consists of its features, followed by its target. It belongs to one group, which has its own intercept.

    Attributes:
        packed_products: The upper triangle of the sum of the rows' outer products, in LAPACK's packed format.
        group_sums: For each group, the sum of its rows.
        group_weights: For each group, the sum of its weights.
    """

    packed_products: np.ndarray = field(default_factory=lambda: np.zeros(()))
    group_sums: dict[Hashable, np.ndarray] = field(default_factory=dict)
    group_weights: dict[Hashable, float] = field(default_factory=dict)

    @classmethod
    def from_rows(
        cls, *, features: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> "RidgeSums":
        """Return the float64 sums of some rows. `groups` has the name or the number of each row's group."""
        rows = np.column_stack([features, targets.astype(np.float64)])
        group_sums = {}
        group_weights = {}
        for group in np.unique(groups).tolist():
            member_weights = np.where(groups == group, weights, 0)
            group_sums[group] = member_weights @ rows
            group_weights[group] = float(member_weights.sum())
        rows *= np.sqrt(weights)[:, None]
        products = rows.T @ rows
        packed_products, _ = scipy.linalg.lapack.dtrttp(products.T)  # The transpose is in LAPACK's memory order.
        return cls(packed_products, group_sums, group_weights)

    def __add__(self, other: "RidgeSums") -> "RidgeSums":
        group_sums = dict(self.group_sums)
        group_weights = dict(self.group_weights)
        for group in other.group_sums:
            group_sums[group] = group_sums.get(group, 0) + other.group_sums[group]
            group_weights[group] = group_weights.get(group, 0) + other.group_weights[group]
        return RidgeSums(self.packed_products + other.packed_products, group_sums, group_weights)


def fit_ridge(sums: RidgeSums, penalty: float) -> LinearModel:
    """Return the ridge regression of the targets on the features, both centred within each group.

    The penalty shrinks the predictions towards their mean, so they are then rescaled by least squares. The intercept
    makes the mean prediction for all rows equal to their mean target.

    Args:
        sums: The sums of at least one row.
        penalty: The factor of the squared coefficients of the standardised features.
    """
    total_weight = sum(sums.group_weights.values())
    means = np.sum(list(sums.group_sums.values()), axis=0) / total_weight
    scatter = _compute_within_group_scatter(sums)
    gram = scatter[:-1, :-1]
    covariances = scatter[:-1, -1]

    variances = np.maximum(gram.diagonal() / total_weight, 0)
    variances += _RELATIVE_VARIANCE_FLOOR * variances.mean() + _ABSOLUTE_VARIANCE_FLOOR
    system = gram.copy(order="F")
    system[np.diag_indices_from(system)] += penalty * variances
    factor = scipy.linalg.cho_factor(system, overwrite_a=True)
    coefficients = scipy.linalg.cho_solve(factor, covariances)

    prediction_scatter = coefficients @ gram @ coefficients
    if prediction_scatter > 0:
        coefficients *= coefficients @ covariances / prediction_scatter
    return LinearModel(means=means[:-1], coefficients=coefficients, intercept=float(means[-1]))


def _compute_within_group_scatter(sums: RidgeSums) -> np.ndarray:
    """Return the weighted sum of the outer products of each row's difference from its group's mean."""
    scaled_sums = np.stack([total / np.sqrt(sums.group_weights[group]) for group, total in sums.group_sums.items()])
    column_count = scaled_sums.shape[1]
    scatter, _ = scipy.linalg.lapack.dtpttr(column_count, sums.packed_products)
    scatter += np.triu(scatter, 1).T
    scatter -= scaled_sums.T @ scaled_sums
    return scatter
