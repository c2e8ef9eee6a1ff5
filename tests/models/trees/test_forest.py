import numpy as np
import pytest
import xgboost

from egowatch.models.trees.forest import Forest


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_margins_and_contributions_match_xgboost(depth):
    rng = np.random.default_rng(depth)
    table = rng.integers(-3, 4, (300, 5)).astype(np.float32)  # so that values equal thresholds
    labels = table[:, 0] * table[:, 1] + rng.normal(size=300) > 0
    table[rng.random(table.shape) < 0.2] = np.nan
    matrix = xgboost.DMatrix(table, labels)
    parameters = {"objective": "binary:logistic", "max_depth": depth, "base_score": 0.2}
    booster = xgboost.train(parameters, matrix, 20)
    forest = Forest.from_xgboost(booster.save_raw("json"), depth, bias=np.log(1 / 4))
    expected_margins = booster.predict(matrix, output_margin=True)
    for variant in (
        forest,
        Forest.average_forests([forest, forest]),
        forest.centre_thresholds(table),
    ):
        np.testing.assert_allclose(variant.compute_margins(table), expected_margins, atol=1e-5)
    expected_contributions = booster.predict(matrix, pred_contribs=True, approx_contribs=True)
    np.testing.assert_allclose(
        forest.compute_contributions(table), expected_contributions[:, :-1], atol=1e-4
    )
