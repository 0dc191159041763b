"""Weighted ridge regression from a stream of rows, in memory that depends only on the number of features."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg


@dataclass(frozen=True)
class LinearModel:
    """Predicts `(features - means) @ coefficients + intercept`."""

    means: np.ndarray
    coefficients: np.ndarray
    intercept: float

    def predict(self, features: np.ndarray) -> np.ndarray:
        return (features - self.means) @ self.coefficients + self.intercept


class RidgeAccumulator:
    """The weighted sums of the products of the features, the target and a constant."""

    def __init__(self, feature_count: int) -> None:
        self._products = np.zeros((feature_count + 2, feature_count + 2))

    def add_rows(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        rows = np.column_stack([features, targets, np.ones(len(targets))]) * np.sqrt(weights)[:, None]
        self._products += rows.T @ rows

    def fit_models(self, penalties: tuple[float, ...]) -> list[LinearModel]:
        """Return a model for each penalty on the coefficients of the standardised features.

        A penalty also shrinks the predictions towards their mean, so each model is rescaled by least squares.
        """
        total_weight = self._products[-1, -1]
        means = self._products[-1, :-1] / total_weight
        scatter = self._products[:-1, :-1] - np.outer(total_weight * means, means)
        gram = scatter[:-1, :-1]
        covariances = scatter[:-1, -1]
        variances = np.maximum(gram.diagonal() / total_weight, 0)
        variances += 1e-6 * variances.mean() + 1e-12  # A constant feature must not amplify rounding errors.
        models = []
        for penalty in penalties:
            system = gram.copy()
            system[np.diag_indices_from(system)] += penalty * variances
            coefficients = scipy.linalg.cho_solve(scipy.linalg.cho_factor(system.T, overwrite_a=True), covariances)
            slope = coefficients @ covariances / max(coefficients @ gram @ coefficients, np.finfo(float).tiny)
            models.append(LinearModel(means[:-1], slope * coefficients, float(means[-1])))
        return models
