import numpy as np
import pytest

from faceworth.scoring.moments import Moments


@pytest.mark.parametrize("seed", range(20))
def test_moments_merge_in_any_order(seed):
    random = np.random.default_rng(seed)
    scores = random.normal(0.5, 0.1, 200)
    chunks = np.split(scores, np.sort(random.integers(0, 200, 12)))
    merged = [Moments.from_sums(len(chunk), chunk.sum(), chunk @ chunk) for chunk in chunks]
    while len(merged) > 1:
        random_part = merged.pop(random.integers(len(merged)))
        first_part = merged.pop(0)
        merged.append(random_part + first_part)
    assert (merged[0].count, merged[0].mean, merged[0].variance) == pytest.approx((200, scores.mean(), scores.var()))
