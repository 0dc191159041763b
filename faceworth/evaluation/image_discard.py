"""Error rates against the fraction of images discarded: the SER-FIQ paper's figures 4, 6 and 7.

Images are discarded from the lowest quality up, ties together, and a pair remains while both of its images do. The
threshold of an FNMR is fixed before discarding; that of the EER is chosen again at each step.
"""

from collections.abc import Mapping

import numpy as np

from faceworth.evaluation.edc import EER_POINT, MIN_REMAINING_PAIRS, Comparisons, Curve, compute_eers

MAX_IMAGE_DISCARD = 0.9  # About 1% of the pairs remain there.
_GRID_POINT_COUNT = 91  # One for each percent
_OPERATING_POINTS = ("fmr=0.001", "fmr=0.01")  # Of the paper's figures 4 and 6


def compute_image_curves(
    *, mated: Comparisons, non_mated: Comparisons, image_ranks: np.ndarray, thresholds: Mapping[str, float]
) -> dict[str, Curve]:
    """Return the curves `FNMR at fmr=0.001`, `FNMR at fmr=0.01` and `EER` of one quality measure.

    A curve ends at its last point, where too few mated pairs remain or at MAX_IMAGE_DISCARD.

    Args:
        mated: The mated pairs. A pair's rank is the lower one of its images.
        non_mated: The non-mated pairs.
        image_ranks: The rank of each evaluated image.
        thresholds: The threshold of each operating point that has enough pairs. The others get no curve.
    """
    if len(mated.ranks) < MIN_REMAINING_PAIRS:
        return {}
    grid_ranks = _find_grid_ranks(image_ranks)
    has_enough_pairs = _count_remaining(mated.ranks, grid_ranks) >= MIN_REMAINING_PAIRS
    min_ranks = grid_ranks[has_enough_pairs]
    discard_fractions = 1 - _count_remaining(image_ranks, min_ranks) / len(image_ranks)
    pair_counts = _count_remaining(mated.ranks, min_ranks)

    curves = {}
    for point in _OPERATING_POINTS:
        if point in thresholds:
            error_ranks = mated.ranks[mated.scores < thresholds[point]]
            error_counts = _count_remaining(error_ranks, min_ranks)
            curves[f"FNMR at {point}"] = Curve(discard_fractions, error_counts / pair_counts)
    if EER_POINT in thresholds:
        curves["EER"] = Curve(discard_fractions, compute_eers(mated=mated, non_mated=non_mated, min_ranks=min_ranks))
    return curves


def _find_grid_ranks(image_ranks: np.ndarray) -> np.ndarray:
    """Return the lowest rank that remains at each step of the grid. The first is 0."""
    grid = np.linspace(0, MAX_IMAGE_DISCARD, _GRID_POINT_COUNT)
    discard_counts = (grid * len(image_ranks)).astype(int)
    sorted_ranks = np.sort(image_ranks)
    min_ranks = np.unique(sorted_ranks[discard_counts])
    min_ranks[0] = 0
    return min_ranks


def _count_remaining(ranks: np.ndarray, min_ranks: np.ndarray) -> np.ndarray:
    """Return how many of `ranks` are at or above each of `min_ranks`."""
    return len(ranks) - np.searchsorted(np.sort(ranks), min_ranks)
