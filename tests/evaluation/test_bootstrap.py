import numpy as np
import pytest

from faceworth.evaluation import edc
from faceworth.evaluation.curves import PairAnalysis
from faceworth.evaluation.pairs import PairSet, ScoredPairs
from faceworth.evaluation.results import Evaluation

SUBJECT_COUNT = 150
PAIRS_PER_SUBJECT = 20
INTERVAL_QUANTILES = [0.025, 0.975]


def compute_resampled_paucs(ranks, is_error, resamples):
    paucs = []
    for rows in resamples:
        area = edc.compute_error_curve(ranks[rows], is_error[rows]).compute_area()
        paucs.append(area / (0.2 * is_error[rows].mean()))
    return np.array(paucs)


def assert_interval_matches(actual, resampled_values):
    expected = np.quantile(resampled_values, INTERVAL_QUANTILES)
    assert actual == pytest.approx(expected, abs=0.1 * np.ptp(expected))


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
    pair_set = PairSet("protocol", "c", mated, non_mated, subjects)
    PairAnalysis(evaluation, pair_set, seed=0).add_results(ranks, None)
    noisy, exact, copy = evaluation.get_entries("protocol", "fnmr=0.05")

    is_error = scores < np.quantile(scores, 0.05)
    indices_by_subject = indices.reshape(SUBJECT_COUNT, PAIRS_PER_SUBJECT)
    resampled_subjects = random.integers(0, SUBJECT_COUNT, (600, SUBJECT_COUNT))
    resamples = indices_by_subject[resampled_subjects].reshape(600, -1)
    exact_paucs = compute_resampled_paucs(ranks["exact"], is_error, resamples)
    noisy_paucs = compute_resampled_paucs(ranks["noisy"], is_error, resamples)

    assert_interval_matches([exact.pauc_normalised_low, exact.pauc_normalised_high], exact_paucs)
    assert_interval_matches([noisy.pauc_difference_low, noisy.pauc_difference_high], noisy_paucs - exact_paucs)
    assert noisy.best_quality == "exact"
    assert noisy.pauc_difference == pytest.approx(noisy.pauc_normalised - exact.pauc_normalised)
    assert exact.format_difference() == "best"
    assert (copy.pauc_difference_low, copy.pauc_difference_high) == (0, 0)
