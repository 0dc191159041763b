import csv
import json

import numpy as np
import pytest

from faceworth.evaluation import edc


def test_ties_are_discarded_together():
    scores = np.array([0.1, 0.9, 0.2, 0.8, 0.3, 0.5, 0.7, 0.4, 0.9, 0.6])
    curve = edc.compute_error_curve(edc.rank_qualities(np.array([1, 1, 2, 3, 3, 3, 4, 5, 6, 7])), scores < 0.5)
    assert curve.discard_fractions[:6] == pytest.approx([0, 0.2, 0.3, 0.6, 0.7, 0.8])
    assert curve.values[:6] == pytest.approx([0.4, 0.375, 2 / 7, 1 / 4, 1 / 3, 0])
    assert [curve.compute_area(limit) for limit in (0.2, 0.3, 0.5)] == pytest.approx([0.08, 0.1175, 0.174642857])


def test_areas_equal_the_reference_implementation(data_directory):
    data = json.loads((data_directory / "data/edc/example_data.json").read_text())
    pairs = data["similarity_scores"]["scores_by_pair_ids"]
    scores = np.array(list(pairs.values()))
    threshold = edc.compute_threshold("fnmr=0.05", mated=scores, non_mated=np.zeros(0))
    expected = list(csv.DictReader((data_directory / "data/edc/expected.csv").read_text().splitlines()))
    assert len(expected) == 5
    for row in expected:
        quality = data["quality_scores_by_sample_id_per_algorithm"][row["algorithm"]]
        pair_qualities = np.array([min(quality[sample] for sample in pair.split("-")) for pair in pairs])
        curve = edc.compute_error_curve(edc.rank_qualities(pair_qualities), scores < threshold)
        assert threshold == pytest.approx(float(row["threshold"]), abs=1e-12)
        assert len(curve.discard_fractions) + 1 == int(row["points"])  # The reference has a last point without pairs.
        for limit in (0.2, 0.3, 1.0):
            assert curve.compute_area(limit) == pytest.approx(float(row[f"pauc_{limit}"]), abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_d_prime_and_eer_curves_equal_a_recount_at_each_step(seed):
    random = np.random.default_rng(seed)
    mated = edc.Comparisons(random.normal(2, 1, 800), random.integers(0, 50, 800))
    non_mated = edc.Comparisons(random.normal(0, 1, 3000), random.integers(0, 50, 3000))
    d_primes = edc.compute_d_prime_curve(mated=mated, non_mated=non_mated)
    eers = edc.compute_eer_curve(mated=mated, non_mated=non_mated)
    assert len(eers.values) > 10
    for discard, d_prime, eer in zip(d_primes.discard_fractions, d_primes.values, eers.values, strict=True):
        min_rank = np.sort(mated.ranks)[round(discard * 800)]
        mated_scores = mated.scores[mated.ranks >= min_rank]
        non_mated_scores = non_mated.scores[non_mated.ranks >= min_rank]
        combined_std = np.sqrt(mated_scores.var() + non_mated_scores.var())
        assert d_prime == pytest.approx((mated_scores.mean() - non_mated_scores.mean()) / combined_std)
        thresholds = mated_scores[:, None]
        fnmr = (mated_scores < thresholds).mean(axis=1)
        fmr = (non_mated_scores >= thresholds).mean(axis=1)
        assert eer == pytest.approx(np.maximum(fnmr, fmr).min(), abs=0.003)


@pytest.mark.parametrize("seed", range(10))
def test_no_quality_has_a_smaller_area_than_the_oracle(seed):
    random = np.random.default_rng(seed)
    is_error = random.random(300) < 0.1
    qualities = random.normal(size=300)
    qualities[is_error] -= seed
    oracle_area = edc.compute_oracle_curve(is_error).compute_area()
    area = edc.compute_error_curve(edc.rank_qualities(qualities), is_error).compute_area()
    assert oracle_area <= area + 1e-12


def test_thresholds_give_their_operating_points():
    random = np.random.default_rng(0)
    scores = {"mated": random.normal(2, 1, 5000), "non_mated": random.normal(0, 1, 20_000)}
    assert (scores["non_mated"] >= edc.compute_threshold("fmr=0.001", **scores)).sum() == 20
    assert edc.compute_threshold("eer", **scores) == pytest.approx(1, abs=0.05)
    with pytest.raises(edc.InsufficientPairsError, match="10,000"):
        edc.compute_threshold("fmr=0.001", mated=scores["mated"], non_mated=scores["non_mated"][:9000])
