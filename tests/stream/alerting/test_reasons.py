import numpy as np
import pytest

from egowatch.models.protocol import Attribution
from egowatch.models.trees.features import ROLES, STATISTICS, declare_aggregate
from egowatch.snapshots.features.declarations import get_feature
from egowatch.stream.alerting.alert import Reason
from egowatch.stream.alerting.reasons import select_row_reasons, select_top_reasons

TIER_FEATURES = tuple(map(get_feature, ["tier=gold", "tier=plain"]))


def select_reasons(features, *, value, baseline, weight):
    return select_top_reasons(Attribution(features, *map(np.float32, (value, baseline, weight))))


def test_one_hot_features_merge_into_one_reason_per_field():
    keys = ["tier=gold", "country=FR", "risk", "tier=plain", "country=a=b"]
    reasons = select_reasons(
        tuple(map(get_feature, keys)),
        value=[[1, 0, 5, 0, 1], [0, 1, 0, 0, 0]],
        baseline=[0, 1, 0, 1, 0],
        weight=[[1.5, 0.25, 2, 1, 0.5], [0, 3, 0, 1, 0]],
    )
    assert reasons == [
        [
            Reason("tier", "gold", "plain", 2.5, "tier"),
            Reason("risk", 5, 0, 2, "risk"),
            Reason("country", "a=b", "FR", 0.75, "country"),
        ],
        [Reason("tier", None, "plain", 1, "tier")],
    ]


@pytest.mark.parametrize(
    "feature",
    [
        *(declare_aggregate(TIER_FEATURES[0], role, STATISTICS[0]) for role in ROLES),
        get_feature("edges in with tier=gold"),
    ],
    ids=lambda feature: feature.key,
)
def test_aggregate_of_category_is_separate_numeric_reason(feature):
    (reasons,) = select_reasons(
        (*TIER_FEATURES, feature), value=[[1, 0, 1]], baseline=[0, 1, 0], weight=[[1, 1, 3]]
    )
    assert reasons == [
        Reason(feature.display_name, 1, 0, 3, feature.key),
        Reason("tier", "gold", "plain", 2, "tier"),
    ]


def test_reason_has_exact_value_and_baseline_of_its_row():
    attribution = Attribution(
        (TIER_FEATURES[0], get_feature("risk"), TIER_FEATURES[1]),
        value=np.array([[0, 1_234_567.89, 1], [1, 0.1, 0]]),
        baseline=np.array([[1, 73.5, 0], [0, 20, 1]]),
        weight=np.float32([[0, 3, 1], [2, 1, 0]]),
        baseline_owners=np.array([[None, "this card", None], ["this shop", None, "this shop"]]),
    )
    assert select_top_reasons(attribution) == [
        [
            Reason("risk", 1_234_567.89, 73.5, 3, "risk", "this card"),
            Reason("tier", "plain", "gold", 1, "tier"),
        ],
        [
            Reason("tier", "gold", "plain", 2, "tier", "this shop"),
            Reason("risk", 0.1, 20, 1, "risk"),
        ],
    ]


@pytest.mark.parametrize("other_weight", [1, -1])
def test_feature_that_is_usually_missing_is_no_reason(other_weight):
    features = tuple(map(get_feature, ["absent", "risk"]))
    (reasons,) = select_reasons(
        features, value=[[np.nan, 2]], baseline=[np.nan, 0], weight=[[9, other_weight]]
    )
    assert [reason.key for reason in reasons] == ["risk"]


def test_one_row_gets_the_reasons_that_it_would_in_a_batch():
    rng = np.random.default_rng(0)
    features = (*TIER_FEATURES, *map(get_feature, "abcdefg"))
    for _ in range(300):
        value, baseline = rng.choice([0, 1, 0.1, 1e-7, np.nan, np.inf], (2, 1, len(features)))
        value[0, :2], baseline[0, :2] = np.eye(3)[rng.integers(3, size=2), :2]
        weight = rng.choice(np.float32([-1, 0, 0, 0.01, 1 / 3, 2]), value.shape)
        owners = rng.choice(np.array([None, "this card"]), value.shape)
        attribution = Attribution(features, value, baseline, weight, baseline_owners=owners)
        assert [select_row_reasons(attribution)] == select_top_reasons(attribution)
