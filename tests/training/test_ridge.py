import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import StandardScaler

from faceworth.training.ridge import RidgeSums, fit_ridge


def predict_targets(model, features):
    return (features - model.means) @ model.coefficients + model.intercept


def subtract_group_means(values, groups, weights):
    centred = values.copy()
    for group in set(groups):
        is_member = groups == group
        centred[is_member] -= np.average(values[is_member], axis=0, weights=weights[is_member])
    return centred


@pytest.mark.parametrize("penalty", [1, 1e4])
@pytest.mark.parametrize("group_count", [1, 2, 3, 5])
def test_fit_from_merged_sums_equals_scikit_learn_on_centred_groups(group_count, penalty):
    random = np.random.default_rng(group_count)
    row_count = random.integers(20, 200)
    groups = random.integers(group_count, size=row_count)
    features = random.normal(size=(row_count, 30)) * random.uniform(1, 3, 30) + 50 + groups[:, None]
    features[:, 3] = 7
    targets = features[:, :5].sum(axis=1) + random.normal(size=row_count) - 20 * groups
    weights = random.uniform(0.1, 1, row_count)
    sums = RidgeSums()
    for rows in np.array_split(random.permutation(row_count), 3):
        sums += RidgeSums.from_rows(
            features=features[rows], targets=targets[rows], weights=weights[rows], groups=groups[rows]
        )

    centred_features = subtract_group_means(features, groups, weights)
    centred_features[:, 3] = 0  # Without its rounding errors
    centred_targets = subtract_group_means(targets, groups, weights)
    scaler = StandardScaler().fit(centred_features, sample_weight=weights)
    ridge = Ridge(penalty).fit(scaler.transform(centred_features), centred_targets, weights)
    shrunken = ridge.predict(scaler.transform(centred_features))
    (slope,) = LinearRegression().fit(shrunken[:, None], centred_targets, weights).coef_
    expected = slope * ridge.predict(scaler.transform(features))
    expected += np.average(targets - expected, weights=weights)
    assert predict_targets(fit_ridge(sums, penalty), features) == pytest.approx(expected, abs=1e-3)


def test_feature_that_identifies_the_group_does_not_predict_its_offset():
    random = np.random.default_rng(0)
    groups = np.repeat([0, 1], 500)
    features = random.normal(size=(1000, 2))
    features[:, 1] += 10 * groups
    targets = 40 + 5 * features[:, 0] + 30 * groups
    model = fit_ridge(RidgeSums.from_rows(features=features, targets=targets, weights=np.ones(1000), groups=groups), 1)
    assert model.coefficients == pytest.approx([5, 0], abs=0.01)
    assert model.intercept == pytest.approx(targets.mean())


def test_constant_targets_give_a_constant_model():
    features = np.random.default_rng(0).normal(size=(20, 4))
    sums = RidgeSums.from_rows(features=features, targets=np.full(20, 40), weights=np.ones(20), groups=np.zeros(20))
    assert predict_targets(fit_ridge(sums, 1), features + 1) == pytest.approx(40)
