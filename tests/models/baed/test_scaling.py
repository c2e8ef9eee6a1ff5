import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from egowatch.models.baed.scaling import (
    MAX_SCALED_MAGNITUDE,
    FeatureScaler,
    compute_continuous_mask,
)

FEATURE_MATRICES = arrays(np.float32, (9, 3), elements=st.floats(width=32))


def fit_and_scale(training_features, features):
    scaler = FeatureScaler.fit(np.float32(training_features))
    return scaler(torch.tensor(np.float32(features))).numpy()


@given(FEATURE_MATRICES, FEATURE_MATRICES)
def test_scaled_features_are_bounded(training_features, features):
    assert (np.abs(fit_and_scale(training_features, features)) <= MAX_SCALED_MAGNITUDE).all()


def test_scaling_is_unit_invariant_and_robust_to_outliers():
    amounts = np.random.default_rng(0).lognormal(size=(2000, 1))
    amounts[0] = 1e12
    scaled = fit_and_scale(amounts, amounts)
    for unit in (1e-12, 1e15):
        np.testing.assert_allclose(fit_and_scale(amounts * unit, amounts * unit), scaled, atol=1e-4)
    assert scaled[1:].std() > 0.7


def test_nullable_column_gets_indicator_and_constant_column_is_zero():
    scaled = fit_and_scale([[1, 7], [np.nan, 7], [3, 7]], [[np.nan, 100], [2, np.nan]])
    assert scaled.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_counts_flags_and_constants_are_not_continuous():
    rng = np.random.default_rng(0)
    columns = [rng.normal(size=999), rng.poisson(3, 999), rng.random(999) < 0.5, np.ones(999)]
    assert compute_continuous_mask(torch.tensor(np.stack(columns, 1))).tolist() == [1, 0, 0, 0]
