import numpy as np
import pytest

from faceworth.transforms import GatherReferences, ScoreProbes
from tests.helpers import compute_cosine, make_embedding_rows
from tests.transforms.helpers import apply_transform, open_embeddings_job, run_stages


def test_calibration_equals_the_moments_of_all_scores(tmp_path, small_partitions):
    rows = make_embedding_rows()
    scores = {True: [], False: []}  # By whether the pair is mated
    for probe in (row for row in rows if row["role"] == "probe"):
        for reference in rows[::8]:
            score = compute_cosine(probe["embedding_a"], reference["embedding_a"])
            scores[probe["subject"] == reference["subject"]].append(score)
    with open_embeddings_job(rows, tmp_path) as job:
        (run,) = apply_transform(ScoreProbes(), run_stages(job, GatherReferences))
    calibration = run.calibration["a"]
    mated = np.array(scores[True])
    non_mated = np.array(scores[False])
    assert (calibration.mated_count, calibration.non_mated_count) == (84, 84 * 11)
    expected = (mated.mean() - non_mated.mean()) / np.sqrt(mated.var() + non_mated.var())
    assert calibration.d_prime == pytest.approx(expected, abs=1e-5)
