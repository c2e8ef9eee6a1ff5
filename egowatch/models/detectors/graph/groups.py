"""Groups of comparable nodes: by entity kind, or for a node without one, by role."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.models.arrays import compute_lower_medians
from egowatch.models.examples import TrainingExamples
from egowatch.models.protocol import Attribution
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features.entities import KIND_KEY_PREFIX
from egowatch.snapshots.features.feature import Feature

Groups = NDArray[np.str_]

# Model files store these. Each contains a space, so that it cannot be a kind.
ROLES = ("no edges", "only sends", "only receives", "sends and receives")
_ROLE_KEYS = ("edges out", "edges in")

# A group is learned once it has this fraction of the normal labels that its size predicts, or
# `_SUFFICIENT_LABEL_COUNT`. So a few verdicts do not extend a model of cards to all merchants.
_MIN_LABEL_FRACTION = 0.01
_SUFFICIENT_LABEL_COUNT = 100
_MIN_INFORMATIVE_EXPECTED_COUNT = 3  # below it, having no label has a probability above 5%
_MAX_BASELINE_ROWS = 2000


def get_kinds(graphs: EgoGraphs) -> Groups:
    """Return the kind of each centre, or "" if it has none."""
    keys = [key for key in graphs.feature_keys if key.startswith(KIND_KEY_PREFIX)]
    kinds = np.array(["", *(key.removeprefix(KIND_KEY_PREFIX) for key in keys)])
    return np.asarray(kinds[_find_positive_values(graphs, keys) @ np.arange(1, len(kinds))])


def get_groups(graphs: EgoGraphs) -> Groups:
    kinds = get_kinds(graphs)
    role_keys = [key for key in _ROLE_KEYS if key in graphs.feature_keys]
    role_indices = _find_positive_values(graphs, role_keys) @ np.arange(1, 1 + len(role_keys))
    return np.where(kinds == "", np.array(ROLES)[role_indices], kinds)


def find_learned_groups(examples: TrainingExamples, active: EgoGraphs | None) -> tuple[str, ...]:
    """Return the groups whose normal members are in `examples`. `active` samples all nodes.

    Anomalous labels do not count: from those alone, a model learns that the whole group is bad.
    """
    normal_groups = get_groups(examples.graphs)[examples.labels == 0]
    active_groups = normal_groups if active is None else get_groups(active)
    learned_groups = []
    for group in sorted({*normal_groups.tolist(), ROLES[-1]}):
        expected_count = len(normal_groups) * np.mean(active_groups == group)
        min_count = np.clip(_MIN_LABEL_FRACTION * expected_count, 1, _SUFFICIENT_LABEL_COUNT)
        # A payer that gets a rare refund remains a payer.
        is_rare_mixed_role = (
            group == ROLES[-1]
            and expected_count < _MIN_INFORMATIVE_EXPECTED_COUNT
            and np.isin(normal_groups, ROLES[1:]).any()
        )
        if np.sum(normal_groups == group) >= min_count or is_rare_mixed_role:
            learned_groups.append(group)
    return tuple(learned_groups)


def sample_group_members(groups: Groups, candidates: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return enough evenly spaced `candidates` of each group for `GroupBaselines.fit`."""
    members = (candidates[groups[candidates] == group] for group in np.unique(groups))
    return np.concatenate([rows[:: 1 + len(rows) // _MAX_BASELINE_ROWS] for rows in members])


@dataclass(frozen=True)
class GroupBaselines:
    """Each group's median of each explained feature, which is NaN if the whole group lacks it."""

    keys: tuple[str, ...]
    medians: dict[str, NDArray[np.float32]]

    @classmethod
    def fit(cls, groups: Groups, features: Sequence[Feature], values: NDArray[Any]) -> Self:
        return cls(
            tuple(feature.key for feature in features),
            {
                group: compute_lower_medians(values[groups == group])
                for group in np.unique(groups).tolist()
            },
        )

    def replace_baselines(self, attribution: Attribution, groups: Groups) -> Attribution:
        """Give each row its group's baselines. A group without any keeps the existing ones."""
        column_by_key = {key: column for column, key in enumerate(self.keys)}
        columns = [column_by_key[feature.key] for feature in attribution.features]
        baseline = np.broadcast_to(attribution.baseline, attribution.value.shape).copy()
        for group, medians in self.medians.items():
            baseline[groups == group] = medians[columns]
        return replace(attribution, baseline=baseline)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that model files use."""
        medians = {group: values.tolist() for group, values in self.medians.items()}
        return {"names": self.keys, "usual": medians}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        medians = {group: np.array(row, np.float32) for group, row in values["usual"].items()}
        return cls(tuple(values["names"]), medians)


def _find_positive_values(graphs: EgoGraphs, keys: list[str]) -> NDArray[np.bool_]:
    """Return [B, len(keys)]: whether each centre's value of each feature is above 0."""
    rows = graphs.row_index[graphs.member_ptr[:-1]]
    columns = np.array([graphs.feature_keys.index(key) for key in keys], np.int64)
    return graphs.features[rows[:, None], columns] > 0
