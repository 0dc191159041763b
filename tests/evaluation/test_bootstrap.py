import numpy as np
import pytest

from faceworth.evaluation import edc
from faceworth.evaluation.bootstrap import SubjectBootstrap
from faceworth.evaluation.curves import PairAnalysis
from faceworth.evaluation.pairs import ScoredPairs
from faceworth.evaluation.results import Evaluation

SUBJECT_COUNT = 150
PAIRS_PER_SUBJECT = 20


def test_intervals_equal_a_naive_paired_bootstrap_over_subjects():
    random = np.random.default_rng(0)
    subjects = np.arange(SUBJECT_COUNT).repeat(PAIRS_PER_SUBJECT)
    indices = np.arange(len(subjects))
    qualities = random.normal(size=SUBJECT_COUNT)[subjects] + random.normal(size=len(subjects))
    scores = qualities + random.normal(0, 1.5, len(subjects))
    ranks = {
        "noisy": edc.rank_qualities(qualities + random.normal(0, 0.6, len(subjects))),
        "exact": edc.rank_qualities(qualities),
        "copy": edc.rank_qualities(qualities),
    }
    evaluation = Evaluation([], ["c"])
    mated = ScoredPairs(scores, indices, indices)
    non_mated = ScoredPairs(scores[:0], indices[:0], indices[:0])
    bootstrap = SubjectBootstrap(subjects, 0)
    PairAnalysis(evaluation, "protocol", "c", mated=mated, non_mated=non_mated, bootstrap=bootstrap).add_results(
        ranks, None
    )
    noisy, exact, copy = (entry for entry in evaluation.edc if entry.operating_point == "fnmr=0.05")

    is_error = scores < np.quantile(scores, 0.05)
    resamples = indices.reshape(SUBJECT_COUNT, -1)[random.integers(0, SUBJECT_COUNT, (600, SUBJECT_COUNT))]

    def compute_paucs(name):
        areas = [edc.compute_error_curve(ranks[name][rows], is_error[rows]).compute_area() for rows in all_rows]
        return np.array(areas) / is_error[all_rows].mean(axis=1) / 0.2

    all_rows = resamples.reshape(len(resamples), -1)
    expected = np.quantile(compute_paucs("exact"), [0.025, 0.975])
    expected_difference = np.quantile(compute_paucs("noisy") - compute_paucs("exact"), [0.025, 0.975])
    assert [exact.pauc_normalised_low, exact.pauc_normalised_high] == pytest.approx(
        expected, abs=0.1 * np.ptp(expected)
    )
    assert [noisy.pauc_difference_low, noisy.pauc_difference_high] == pytest.approx(
        expected_difference, abs=0.1 * np.ptp(expected_difference)
    )
    assert noisy.best_quality == "exact"
    assert noisy.pauc_difference == pytest.approx(noisy.pauc_normalised - exact.pauc_normalised)
    assert exact.format_difference() == "best"
    assert (copy.pauc_difference_low, copy.pauc_difference_high) == (0, 0)
