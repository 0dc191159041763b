"""What a quality gate does at each of several minimum qualities.

A gate accepts an image if `quality >= min_quality`, so images of equal quality are accepted or rejected together. A
pair remains if the gate rejects neither of its images. The comparator's decision threshold is fixed before any image
is rejected, at the first operating point.
"""

import math
from collections.abc import Iterator

import numpy as np

from faceworth.evaluation import edc
from faceworth.evaluation.pairs import PairSet
from faceworth.evaluation.results import QualityThreshold

# Each gives the gate that rejects the most images without exceeding that percentage. 0 shows the FNMR without a gate.
MAX_DISCARD_PERCENTAGES = (0, 1, 2, 5, 10, 20, 30, 50)
_MAX_DECIMALS = 17  # float64 has no more significant digits.


def compute_thresholds(quality: str, values: np.ndarray, pair_set: PairSet) -> list[QualityThreshold]:
    """Return the effect of each gate on one quality, with the lowest `min_quality` first.

    The list is empty if there are too few mated pairs for the operating point, and ends where too few remain.

    Args:
        quality: The quality's name.
        values: Its value for each image that `pair_set` indexes. NaN marks an image that the gate does not apply to,
            which is neither counted nor rejected.
        pair_set: One comparator's scores.
    """
    mated = pair_set.mated
    try:
        threshold = edc.compute_threshold(edc.FNMR_POINT, mated=mated.scores, non_mated=pair_set.non_mated.scores)
    except edc.InsufficientPairsError:
        return []
    is_error = mated.scores < threshold
    values = values.astype(np.float64)
    gated_values = values[~np.isnan(values)]
    pair_qualities = np.fmin(values[mated.left_indices], values[mated.right_indices])

    entries = []
    for min_quality in _select_min_qualities(gated_values):
        is_pair_rejected = pair_qualities < min_quality
        remaining_errors = is_error[~is_pair_rejected]
        if len(remaining_errors) < edc.MIN_REMAINING_PAIRS:
            break
        entry = QualityThreshold(
            quality=quality,
            comparator=pair_set.comparator,
            discard=float(np.mean(gated_values < min_quality)),
            min_quality=min_quality,
            fnmr=float(remaining_errors.mean()),
            pairs=pair_set.kind,
            threshold=threshold,
            mated_count=len(remaining_errors),
        )
        entries.append(entry)
    return entries


def _select_min_qualities(values: np.ndarray) -> Iterator[float]:
    """Yield the distinct minimum qualities of MAX_DISCARD_PERCENTAGES, in ascending order."""
    if len(values) == 0:
        return
    sorted_values = np.sort(values)
    max_discard_counts = np.array(MAX_DISCARD_PERCENTAGES) * len(values) // 100
    for lowest_accepted in np.unique(sorted_values[max_discard_counts]).tolist():
        if not math.isfinite(lowest_accepted):  # JSON cannot represent it.
            continue
        discard_count = np.searchsorted(sorted_values, lowest_accepted)
        highest_rejected = float(sorted_values[discard_count - 1]) if discard_count > 0 else -math.inf
        yield _round_between(highest_rejected, lowest_accepted)


def _round_between(highest_rejected: float, lowest_accepted: float) -> float:
    """Return `lowest_accepted`, rounded down to the fewest decimals at which it still exceeds `highest_rejected`."""
    for decimals in range(_MAX_DECIMALS + 1):
        candidate = round(lowest_accepted, decimals)
        if candidate > lowest_accepted:
            candidate = round(candidate - 10**-decimals, decimals)
        # A model returns float32, and NumPy compares such an array with a Python float in float32.
        with np.errstate(over="ignore"):
            exceeds_in_float32 = np.float32(candidate) > np.float32(highest_rejected)
        if highest_rejected < candidate <= lowest_accepted and exceeds_in_float32:
            return candidate + 0.0  # Turns -0.0 into 0.0
    return lowest_accepted
