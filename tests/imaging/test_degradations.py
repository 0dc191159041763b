import numpy as np
import pytest
from PIL import Image
from scipy import stats

from faceworth.imaging.degradations import PORTRAIT_SIDE, degrade_portrait

GREY = Image.new("RGB", (PORTRAIT_SIDE, PORTRAIT_SIDE), (128, 128, 128))


def draw_noise(seed):
    return np.ravel(degrade_portrait(GREY, "noise", 3, seed)) - 128.0


def test_noise_is_gaussian_and_depends_only_on_its_seed():
    first = draw_noise(seed=1)
    other = draw_noise(seed=2)
    np.testing.assert_array_equal(first, draw_noise(seed=1))
    assert (first.mean(), first.std()) == pytest.approx((0, 28), abs=0.3)
    assert stats.kstest(first / 28, "norm").statistic < 0.02
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.01
