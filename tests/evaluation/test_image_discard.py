from itertools import combinations

import numpy as np
import pytest

from faceworth.evaluation.edc import Comparisons, rank_qualities
from faceworth.evaluation.image_discard import compute_image_curves

THRESHOLDS = {"fmr=0.001": 0.5, "fmr=0.01": 0.3, "eer": 0.2}


def create_pairs(qualities, random):
    """Return (score, lower quality) of the mated and of the non-mated pairs, with 10 images for each subject."""
    mated = []
    non_mated = []
    for left, right in combinations(range(len(qualities)), 2):
        quality = min(qualities[left], qualities[right])
        if left // 10 == right // 10:
            mated.append((random.normal(0.4, 0.2), quality))
        else:
            non_mated.append((random.normal(0, 0.2), quality))
    return np.array(mated), np.array(non_mated)


def compute_curves(qualities, mated, non_mated, thresholds):
    levels = np.unique(qualities)
    return compute_image_curves(
        mated=Comparisons(mated[:, 0], np.searchsorted(levels, mated[:, 1])),
        non_mated=Comparisons(non_mated[:, 0], np.searchsorted(levels, non_mated[:, 1])),
        image_ranks=rank_qualities(qualities),
        thresholds=thresholds,
    )


@pytest.mark.parametrize("level_count", [1, 7, 10_000])
def test_curves_equal_a_loop_that_removes_images(level_count):
    random = np.random.default_rng(level_count)
    qualities = random.integers(level_count, size=120)
    mated, non_mated = create_pairs(qualities, random)
    curves = compute_curves(qualities, mated, non_mated, THRESHOLDS)

    assert list(curves) == ["FNMR at fmr=0.001", "FNMR at fmr=0.01", "EER"]
    discard_fractions = curves["EER"].discard_fractions
    assert discard_fractions[0] == 0
    assert level_count == 1 or discard_fractions[-1] > 0.5
    for index, fraction in enumerate(discard_fractions):
        min_quality = sorted(qualities)[round(fraction * len(qualities))]
        assert np.mean(qualities < min_quality) == pytest.approx(fraction)  # Ties are discarded together.
        mated_scores = mated[mated[:, 1] >= min_quality, 0]
        non_mated_scores = non_mated[non_mated[:, 1] >= min_quality, 0]
        assert len(mated_scores) >= 30
        for point in ("fmr=0.001", "fmr=0.01"):
            assert curves[f"FNMR at {point}"].values[index] == pytest.approx(np.mean(mated_scores < THRESHOLDS[point]))
        rates = [(np.mean(mated_scores < score), np.mean(non_mated_scores >= score)) for score in mated[:, 0]]
        fnmr, fmr = min(rates, key=lambda pair: abs(pair[0] - pair[1]))
        assert curves["EER"].values[index] == pytest.approx((fnmr + fmr) / 2)


def test_operating_point_without_a_threshold_has_no_curve():
    qualities = np.arange(30)
    mated, non_mated = create_pairs(qualities, np.random.default_rng(0))
    assert list(compute_curves(qualities, mated, non_mated, {"fmr=0.01": 0.3})) == ["FNMR at fmr=0.01"]
    assert compute_curves(qualities, mated[:0], non_mated, {}) == {}
