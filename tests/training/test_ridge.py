import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import StandardScaler

from faceworth.training.ridge import RidgeAccumulator


@pytest.mark.parametrize("seed", range(4))
def test_streamed_fit_equals_scikit_learn(seed):
    random = np.random.default_rng(seed)
    features = random.normal(size=(row_count := random.integers(20, 200), 30)) * random.uniform(1, 3, 30) + 50
    features[:, 3] = 7
    targets, weights = features[:, :5].sum(axis=1) + random.normal(size=row_count), random.uniform(0.1, 1, row_count)
    accumulator = RidgeAccumulator(30)
    for rows in np.array_split(np.arange(row_count), 3):
        accumulator.add_rows(features[rows], targets[rows], weights[rows])

    standardised = StandardScaler().fit_transform(features, sample_weight=weights)
    for penalty, model in zip((1, 1e4), accumulator.fit_models((1, 1e4)), strict=True):
        shrunken = Ridge(penalty).fit(standardised, targets, weights).predict(standardised)[:, None]
        expected = LinearRegression().fit(shrunken, targets, weights).predict(shrunken)
        assert model.predict(features) == pytest.approx(expected, abs=1e-3)


def test_constant_labels_give_a_constant_model():
    features, accumulator = np.random.default_rng(0).normal(size=(20, 4)), RidgeAccumulator(4)
    accumulator.add_rows(features, np.full(20, 40), np.ones(20))
    assert accumulator.fit_models((1,))[0].predict(features + 1) == pytest.approx(40)
