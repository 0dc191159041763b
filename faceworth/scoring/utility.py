"""From mean scores to utilities, utility scores, labels and splits. NaN is a missing value."""

import math
from collections.abc import Mapping

import numpy as np

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import Scale
from faceworth.schemas.run import Calibration
from faceworth.scoring.moments import ScoreStatistics

_MIN_COMBINED_STD = 1e-6  # Below it, the scores differ only by the rounding of float32.
_BAND_WIDTH = 25  # Four bands of labels; the lowest also has the label 0.
# The split of a key with each last decimal digit, as an index into SPLITS: 80% train, 10% validation and 10% test
_SPLIT_BY_DIGIT = np.array([0, 0, 0, 0, 0, 0, 0, 0, 1, 2], np.int64)


def compute_calibration(comparator_name: str, statistics: ScoreStatistics) -> Calibration:
    """Return a comparator's calibration.

    Raises:
        FaceworthError: If there are no mated or no non-mated scores, or if they are constant.
    """
    mated = statistics.mated
    non_mated = statistics.non_mated
    if not (mated.count and non_mated.count):
        raise FaceworthError(
            f"no probe has both a mated and a non-mated reference for {comparator_name}; "
            "check --subject and --references"
        )
    combined_std = math.sqrt(mated.variance + non_mated.variance)
    if combined_std < _MIN_COMBINED_STD:
        raise FaceworthError(f"the scores of {comparator_name} have zero variance; check its embeddings")
    return Calibration(
        mated_count=mated.count,
        mated_mean=mated.mean,
        mated_variance=mated.variance,
        non_mated_count=non_mated.count,
        non_mated_mean=non_mated.mean,
        non_mated_variance=non_mated.variance,
        lowest_utility=statistics.min_mean_difference / combined_std,
        highest_utility=statistics.max_mean_difference / combined_std,
        d_prime=(mated.mean - non_mated.mean) / combined_std,
    )


def compute_utility(*, mated_mean: np.ndarray, non_mated_mean: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Return each probe's d′-style utility. Higher is better."""
    return (mated_mean - non_mated_mean) / calibration.combined_std


def scale_utility(utilities: np.ndarray, calibration: Calibration, scale: Scale) -> np.ndarray:
    """Return utility scores in [0, 100]."""
    if scale == "sigmoid":
        return 50 * (1 + np.tanh(utilities / 2))  # The logistic function, in a form that cannot overflow
    low = 0.0
    high = (1 - calibration.non_mated_mean) / calibration.combined_std
    if scale == "minmax":
        low = calibration.lowest_utility
        high = calibration.highest_utility
    if high <= low:
        raise FaceworthError("every probe has the same utility, so --scale minmax has no range")
    return 100 * np.clip((utilities - low) / (high - low), 0, 1)


def fuse_scores(utility_scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the minimum, maximum and mean of the comparators' utility scores, under those names."""
    scores = np.stack(list(utility_scores.values()))
    return {"min": scores.min(axis=0), "max": scores.max(axis=0), "mean": scores.mean(axis=0)}


def round_half_up(scores: np.ndarray) -> np.ndarray:
    """Return the nearest integers as floats. A half rounds up, and not to the even integer as in NumPy."""
    return np.floor(scores + 0.5)


def compute_band_indices(labels: np.ndarray) -> np.ndarray:
    """Return 0 for 0-25, 1 for 26-50, 2 for 51-75 and 3 for 76-100."""
    return np.maximum(labels - 1, 0) // _BAND_WIDTH


def compute_split_indices(subject_keys: np.ndarray) -> np.ndarray:
    """Return 0, 1 and 2 for 80, 10 and 10% of the keys."""
    return _SPLIT_BY_DIGIT[subject_keys % len(_SPLIT_BY_DIGIT)]
