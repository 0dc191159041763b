import numpy as np
import pytest

from faceworth.transforms.match import find_candidates_in_threads


@pytest.mark.parametrize("query_count", [0, 5, 2500])
def test_threads_find_the_pairs_of_one_integer_product(query_count):
    random = np.random.default_rng(0)
    queries = random.integers(-20, 20, (query_count, 128), np.int8)
    targets = random.integers(-20, 20, (600, 128), np.int8)
    thresholds = random.uniform(2000, 4000, query_count).astype(np.float32)
    expected = np.argwhere(queries.astype(int) @ targets.astype(int).T > thresholds[:, None])
    actual = np.column_stack(find_candidates_in_threads(queries, targets, thresholds))
    assert sorted(actual.tolist()) == expected.tolist()
