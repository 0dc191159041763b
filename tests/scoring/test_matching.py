import numpy as np
import pytest

from benchmarks.search import compare_searches
from faceworth.scoring.groups import find_first_members, reduce_pairs


@pytest.mark.parametrize("subject_count", [1000, 2_000_000])
def test_first_pass_finds_what_the_exhaustive_search_finds(subject_count):
    for comparison in compare_searches(1000, 2000, subject_count).values():
        assert comparison.match_count > 1000
        assert comparison.recall >= 0.99


def test_chain_of_pairs_is_one_group():
    assert find_first_members(6, [(4, 5), (1, 4)]).tolist() == [0, 1, 2, 3, 1, 1]
    keys = np.array([[2**64 - 1, 7], [7, 9], [9, 7], [3, 4]], np.uint64)
    assert reduce_pairs(keys).tolist() == [[3, 4], [7, 9], [7, 2**64 - 1]]
