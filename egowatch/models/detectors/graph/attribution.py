"""Combines the explanations of the network and of the trees."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from egowatch.models.protocol import Attribution
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.features.feature import Feature

Floats = NDArray[np.float32]


def build_network_attribution(
    graphs: EgoGraphs,
    baseline: Floats,
    centre_weight: Floats,
    neighbour_weight: Floats,
    member_weight: Floats,
) -> Attribution:
    features, values = compute_network_values(graphs)
    weight = np.hstack([centre_weight, neighbour_weight])
    return Attribution(features, values, np.tile(baseline, 2), weight, member_weight)


def compute_network_values(graphs: EgoGraphs) -> tuple[tuple[Feature, ...], Floats]:
    """Return the centre's features, followed by their means over the other members."""
    values, centres = graphs.features[graphs.row_index], graphs.member_ptr[:-1]
    is_included = np.isfinite(values)
    is_included[centres] = False
    sums = np.add.reduceat(np.where(is_included, values, 0), centres, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        means = sums / np.add.reduceat(is_included, centres, dtype=np.int32)
    keys = graphs.feature_keys
    features = (*map(get_feature, keys), *map(_declare_neighbour_mean, keys))
    return features, np.hstack([values[centres], means], dtype=np.float32)


def sum_attributions(terms: list[tuple[float, Attribution]]) -> Attribution:
    """Return the weighted sum by feature key. Values come from the first term that has the key."""
    features = {feature.key: feature for _, term in terms for feature in term.features}
    column_by_key = {key: index for index, key in enumerate(features)}
    value, weight = np.zeros((2, len(terms[0][1].value), len(features)), np.float32)
    baseline = np.zeros(len(features), np.float32)
    for scale, term in reversed(terms):
        columns = [column_by_key[feature.key] for feature in term.features]
        value[:, columns], baseline[columns] = term.value, term.baseline
        weight[:, columns] += scale * term.weight
    members = [
        scale * term.member_weight for scale, term in terms if term.member_weight is not None
    ]
    member_weight = np.sum(members, 0) if members else None
    return Attribution(tuple(features.values()), value, baseline, weight, member_weight)


@cache
def _declare_neighbour_mean(key: str) -> Feature:
    feature = get_feature(key)
    return Feature(
        key=f"mean {key} within two hops",
        display_name=f"mean {feature.display_name} within two hops",
        description=f"The mean of {feature.display_name} over the ego-graph's other nodes.",
        unit=feature.unit,
    )
