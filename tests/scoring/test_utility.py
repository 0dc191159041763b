import numpy as np

from faceworth.schemas.fingerprints import hash_keys
from faceworth.scoring.utility import compute_band_indices, compute_split_indices, round_half_up


def test_halves_round_up():
    assert round_half_up(np.array([0.49, 0.5, 24.5, 25.5, 99.5])).tolist() == [0, 1, 25, 26, 100]


def test_band_edges_are_25_50_and_75():
    assert compute_band_indices(np.array([0, 25, 26, 50, 51, 75, 76, 100])).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_splits_take_80_10_and_10_percent():
    fractions = np.bincount(compute_split_indices(hash_keys("set", map(str, range(20_000))))) / 20_000
    np.testing.assert_allclose(fractions, [0.8, 0.1, 0.1], atol=0.01)
