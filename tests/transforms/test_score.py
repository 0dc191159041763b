import numpy as np
import pytest

from faceworth.scoring.moments import Moments, ScoreStatistics
from faceworth.transforms import GatherReferences, ScoreProbes
from faceworth.transforms.score import MergeStatisticsFn, PartitionStatistics
from tests.helpers import compute_cosine, make_embedding_rows
from tests.transforms.helpers import apply_transform, open_embeddings_job, run_stages


def test_calibration_equals_the_moments_of_all_scores(tmp_path, small_partitions):
    rows, scores = make_embedding_rows(), {True: [], False: []}
    for probe in (row for row in rows if row["role"] == "probe"):
        for reference in rows[::8]:
            score = compute_cosine(probe["embedding_a"], reference["embedding_a"])
            scores[probe["subject"] == reference["subject"]].append(score)
    with open_embeddings_job(rows, tmp_path) as job:
        (run,) = apply_transform(ScoreProbes(), run_stages(job, GatherReferences))
    calibration, (mated, non_mated) = run.calibration["a"], map(np.array, scores.values())
    assert (calibration.mated_count, calibration.non_mated_count) == (84, 84 * 11)
    expected = (mated.mean() - non_mated.mean()) / np.sqrt(mated.var() + non_mated.var())
    assert calibration.d_prime == pytest.approx(expected, abs=1e-5)


def test_merged_statistics_have_the_same_bits_in_any_order():
    random, combine_fn, totals = np.random.default_rng(0), MergeStatisticsFn(), set()
    items = [
        PartitionStatistics(f"{index:05d}", {"a": ScoreStatistics(Moments(index + 1, *random.random(2).tolist()))})
        for index in range(30)
    ]
    for _ in range(20):
        accumulators = [combine_fn.create_accumulator() for _ in range(4)]
        for index in random.permutation(30):
            target = random.integers(4)
            accumulators[target] = combine_fn.add_input(accumulators[target], items[index])
        totals.add(combine_fn.extract_output(combine_fn.merge_accumulators(accumulators))["a"])
    assert [total.mated.count for total in totals] == [465]
