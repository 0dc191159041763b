"""From mean scores to utilities, utility scores, labels and splits. NaN is a missing value."""

import math
from collections.abc import Mapping

import numpy as np

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import Scale
from faceworth.schemas.run import Calibration
from faceworth.scoring.moments import ScoreStatistics


def compute_calibration(comparator_name: str, statistics: ScoreStatistics) -> Calibration:
    """Raises FaceworthError if there are no mated or no non-mated scores, or if they are constant."""
    mated = statistics.mated
    non_mated = statistics.non_mated
    if not (mated.count and non_mated.count):
        raise FaceworthError(
            f"no probe has both a mated and a non-mated reference for {comparator_name}; "
            "check --subject and --references"
        )
    combined_std = math.sqrt(mated.variance + non_mated.variance)
    if combined_std < 1e-6:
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
    scores = np.stack(list(utility_scores.values()))
    return {"min": scores.min(axis=0), "max": scores.max(axis=0), "mean": scores.mean(axis=0)}


def round_half_up(scores: np.ndarray) -> np.ndarray:
    return np.floor(scores + 0.5)


def compute_band_indices(labels: np.ndarray) -> np.ndarray:
    """Return 0 for 0-25, 1 for 26-50, 2 for 51-75 and 3 for 76-100."""
    return np.maximum(labels - 1, 0) // 25


def compute_split_indices(subject_keys: np.ndarray) -> np.ndarray:
    """Return 0, 1 and 2 for 80, 10 and 10% of the keys."""
    return np.maximum((subject_keys % 10).astype(np.int64) - 7, 0)
