"""How well an image should match its subject, given its quality.

A poor image is expected to match badly and a sharp one is not, which tells a poor photo from a wrong person. All of
it is estimated from the run's own images.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.scoring.clusters import Clusters
from faceworth.scoring.portrait import find_profiles

OUTLIER_THRESHOLD = 0.5  # Midway between a non-mated image and a mated one

# Of the expected similarity. Without a measure of quality, a profile is expected to match.
_FRACTION_WITHOUT_MEASURES = 0.4
_MIN_RECOGNIZED_SIMILARITY = 0.6  # The images above it show which qualities the comparators can handle.
_LOWEST_USUAL_QUANTILE = 0.02  # Of those images. Below it, too few images remain to learn from.
_DECLINE_WIDTH = 1.5  # The expectation reaches 0 this far below that quantile, in units of its distance to the median.
_IMAGES_PER_BIN = 60  # Enough for a stable quantile
_MIN_STRATUM_IMAGES = 20  # Fewer give no usable quantiles.
_MAX_BIN_COUNT = 32
_TYPICAL_QUANTILE = 0.6  # Above the median, because the wrong images are all below it
_MIN_SHARPNESS = 1e-3  # Keeps its logarithm finite
_MAX_CONSTANT_DEVIATION = 0.01  # A measure that varies by less than this fraction says nothing of quality.
_SPREAD_QUANTILE = 0.9  # With the median, it estimates the spread of mated similarities without their outliers.
_MIN_STD = 1e-6  # Avoids a division by zero
_FALSE_DISCOVERY_RATE = 0.015  # The fraction of outliers that may be chance, if mated similarities are normal
_FIRST_DISCOVERY_WEIGHT = 0.25  # The procedure has 1. Less keeps a clean run free of flags.
_UNRECOGNIZABLE_TOLERANCE = 0.8  # Is added as the quality falls below the usual, where the expectation is a guess
_SINGLE_MATE_ALLOWANCE = 0.1  # One similarity is lower and varies more than the mean of the three highest.
_MAX_CONFIRMING_SHORTFALL = 0.75  # A single mate that falls shorter confirms nothing, whatever the tolerance.


@dataclass(frozen=True)
class QualityCurve:
    """The typical similarity of images as a function of one measure of quality, of which more is better."""

    measure: str
    is_profile: bool  # The images that it applies to
    values: list[float]
    similarities: list[float]
    decline: list[float]  # The values at which an image is unrecognisable, and at which it is still usual

    @classmethod
    def fit(cls, measure: str, is_profile: bool, values: np.ndarray, similarities: np.ndarray) -> "QualityCurve":
        """Return the curve through the typical `similarities` of equally large bins of the measure's `values`."""
        bin_count = np.clip(len(values) // _IMAGES_PER_BIN, 1, _MAX_BIN_COUNT)
        bins = np.array_split(np.argsort(values, kind="stable"), bin_count)
        min_similarity = min(_MIN_RECOGNIZED_SIMILARITY, np.median(similarities))
        recognized_values = values[similarities >= min_similarity]
        lowest, median = np.quantile(recognized_values, [_LOWEST_USUAL_QUANTILE, 0.5]).tolist()
        return cls(
            measure,
            is_profile,
            values=[float(np.median(values[rows])) for rows in bins],
            similarities=[float(np.quantile(similarities[rows], _TYPICAL_QUANTILE)) for rows in bins],
            decline=[lowest - _DECLINE_WIDTH * (median - lowest), lowest],
        )

    def predict_conditions(self, values: np.ndarray) -> np.ndarray:
        """Return 1 for a usual value of the measure, and down to 0 for that of an unrecognisable image."""
        return np.interp(values, self.decline, [0, 1])

    def predict_similarities(self, values: np.ndarray) -> np.ndarray:
        """Return the typical similarity of images with these `values` of the measure."""
        return np.interp(values, self.values, self.similarities) * self.predict_conditions(values)


@dataclass(frozen=True)
class Expectation:
    """The similarity that an image of the right person should have, and how far it may fall short by chance."""

    typical_similarity: float
    curves: list[QualityCurve]
    tolerance: float = np.inf
    profile_tolerance: float = np.inf

    @classmethod
    def fit(cls, images: pa.Table, clusters: Clusters) -> "Expectation":
        """Fit the curves and then the tolerance. `images` has the columns that `_get_measures` reads."""
        is_compared = ~np.isnan(clusters.similarities)
        if not is_compared.any():
            return cls(1.0, [])
        typical_similarity = float(np.quantile(clusters.similarities[is_compared], _TYPICAL_QUANTILE))
        curves = _fit_curves(images, clusters.similarities)
        expected = cls(typical_similarity, curves).predict_similarities(images)
        is_profile = find_profiles(images)
        tolerance = _fit_tolerance(expected, clusters, _select_stratum(is_compared, ~is_profile))
        profile_tolerance = _fit_tolerance(expected, clusters, _select_stratum(is_compared, is_profile))
        return cls(typical_similarity, curves, tolerance, profile_tolerance)

    def predict_similarities(self, images: pa.Table) -> np.ndarray:
        """Return the lowest expectation of all curves, or the typical similarity for an image without measures."""
        expected = np.full(len(images), np.nan)
        for curve, values in self._iter_curve_values(images):
            expected = np.fmin(expected, curve.predict_similarities(values))
        return np.nan_to_num(expected, nan=self.typical_similarity)

    def predict_conditions(self, images: pa.Table) -> np.ndarray:
        """Return 1 for an image whose quality is usual, and down to 0 for one that is far worse."""
        conditions = np.ones(len(images))
        for curve, values in self._iter_curve_values(images):
            conditions = np.fmin(conditions, curve.predict_conditions(values))
        return conditions

    def compute_thresholds(self, images: pa.Table, expected: np.ndarray, mate_counts: np.ndarray) -> np.ndarray:
        """Return the similarity below which an image is nearer to a non-mated one, and too low to be chance."""
        tolerances = np.where(find_profiles(images), self.profile_tolerance, self.tolerance)
        tolerances = tolerances + _UNRECOGNIZABLE_TOLERANCE * (1 - self.predict_conditions(images)) ** 2
        fraction = OUTLIER_THRESHOLD if self.curves else _FRACTION_WITHOUT_MEASURES
        thresholds = np.clip(expected - tolerances, -OUTLIER_THRESHOLD, fraction * expected)
        lowest_confirming = np.minimum(expected, 1) - _MAX_CONFIRMING_SHORTFALL
        single_mate_thresholds = np.maximum(thresholds - _SINGLE_MATE_ALLOWANCE, lowest_confirming)
        return np.where(mate_counts == 1, single_mate_thresholds, thresholds)

    def _iter_curve_values(self, images: pa.Table) -> Iterator[tuple[QualityCurve, np.ndarray]]:
        """Yield each curve with the images' values of its measure, which are NaN where it does not apply."""
        measures = _get_measures(images)
        is_profile = find_profiles(images)
        for curve in self.curves:
            yield curve, np.where(is_profile == curve.is_profile, measures[curve.measure], np.nan)


def _get_measures(images: pa.Table) -> dict[str, np.ndarray]:
    """Return the measures of quality: each comparator's embedding norm, and the logarithm of the sharpness."""
    measures = {name: images[name].to_numpy() for name in images.column_names if name.startswith("embedding_norm_")}
    measures["sharpness"] = np.log(images["sharpness"].to_numpy() + _MIN_SHARPNESS)
    return measures


def _fit_curves(images: pa.Table, similarities: np.ndarray) -> list[QualityCurve]:
    """Return a curve for each informative measure, for profiles and for the other images.

    Profiles have low norms even when they are sharp, so they get their own curves if there are enough.
    """
    curves = []
    are_profiles = find_profiles(images)
    for measure, values in _get_measures(images).items():
        is_known = ~np.isnan(values) & ~np.isnan(similarities)
        known_values = values[is_known]
        if len(known_values) == 0:
            continue
        if np.allclose(known_values, known_values[0], rtol=_MAX_CONSTANT_DEVIATION):
            continue  # Such as the norms of embeddings that were given with unit length
        for is_profile in (False, True):
            mask = _select_stratum(is_known, are_profiles == is_profile)
            curves.append(QualityCurve.fit(measure, is_profile, values[mask], similarities[mask]))
    return curves


def _select_stratum(mask: np.ndarray, is_in_stratum: np.ndarray) -> np.ndarray:
    """Return the part of `mask` in the stratum, or all of it if that is too small."""
    stratum_mask = mask & is_in_stratum
    return stratum_mask if np.count_nonzero(stratum_mask) >= _MIN_STRATUM_IMAGES else mask


def _fit_tolerance(expected: np.ndarray, clusters: Clusters, mask: np.ndarray) -> float:
    """Return the shortfall beyond which the Benjamini-Hochberg procedure finds outliers.

    It is wide if the comparators separate poorly, and wider in a run that shows no errors.
    """
    from scipy.special import ndtr, ndtri  # Reading labels does not need SciPy.

    shortfalls = expected - clusters.similarities
    is_mated = mask & (clusters.similarities > OUTLIER_THRESHOLD * expected) & (expected > OUTLIER_THRESHOLD)
    if is_mated.sum() < 2:
        return np.inf
    median, upper_quantile = np.quantile(shortfalls[is_mated], [0.5, _SPREAD_QUANTILE])
    std = max((upper_quantile - median) / ndtri(_SPREAD_QUANTILE), _MIN_STD)
    std *= 1 + 1 / np.sqrt(is_mated.sum())  # Allows for the error of that estimate
    p_values = np.sort(ndtr((median - shortfalls[mask]) / std))
    limits = _FALSE_DISCOVERY_RATE * (_FIRST_DISCOVERY_WEIGHT + np.arange(len(p_values))) / len(p_values)
    limit = limits[p_values < limits].max(initial=limits[0])
    return float(median - ndtri(limit) * std)
