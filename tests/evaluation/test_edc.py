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
    mated, non_mated = (
        edc.Comparisons(random.normal(mean, 1, count), random.integers(0, 50, count))
        for mean, count in ((2, 800), (0, 3000))
    )
    pairs = {"mated": mated, "non_mated": non_mated}
    d_primes, eers = edc.compute_d_prime_curve(**pairs), edc.compute_eer_curve(**pairs)
    assert len(eers.values) > 10
    for discard, d_prime, eer in zip(d_primes.discard_fractions, d_primes.values, eers.values, strict=True):
        min_rank = np.sort(mated.ranks)[round(discard * 800)]
        mated_scores, non_mated_scores = (side.scores[side.ranks >= min_rank] for side in (mated, non_mated))
        assert d_prime == pytest.approx(
            (mated_scores.mean() - non_mated_scores.mean()) / np.sqrt(mated_scores.var() + non_mated_scores.var())
        )
        assert eer == pytest.approx(
            min(max((mated_scores < t).mean(), (non_mated_scores >= t).mean()) for t in mated_scores), abs=0.003
        )


@pytest.mark.parametrize("seed", range(10))
def test_no_quality_beats_the_best_curve(seed):
    random = np.random.default_rng(seed)
    errors = random.random(300) < 0.1
    qualities = random.normal(size=300) - seed * errors
    assert (
        edc.compute_oracle_curve(errors).compute_area()
        <= edc.compute_error_curve(edc.rank_qualities(qualities), errors).compute_area() + 1e-12
    )


def test_thresholds_give_their_operating_points():
    random = np.random.default_rng(0)
    scores = {"mated": random.normal(2, 1, 5000), "non_mated": random.normal(0, 1, 20_000)}
    assert (scores["non_mated"] >= edc.compute_threshold("fmr=0.001", **scores)).sum() == 20
    assert edc.compute_threshold("eer", **scores) == pytest.approx(1, abs=0.05)
    with pytest.raises(edc.InsufficientPairsError, match="10,000"):
        edc.compute_threshold("fmr=0.001", mated=scores["mated"], non_mated=scores["non_mated"][:9000])
