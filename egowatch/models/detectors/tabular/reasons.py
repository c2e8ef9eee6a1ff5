"""Folds the contributions of related inputs into figures that can be checked against the input.

A z-score becomes the field's value beside the entity's own mean, and a decayed count becomes the
number of events today beside the entity's own daily number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from egowatch.models.detectors.tabular.baselines import Baselines
from egowatch.models.detectors.tabular.columns import EventColumns, is_text_key
from egowatch.models.protocol import Attribution
from egowatch.snapshots.events import NUMBER_PREFIX, TEXT_PREFIX, TableName
from egowatch.snapshots.features.behaviour.declarations import BehaviourFeature, build_feature_key
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.scopes import ScopeType
from egowatch.snapshots.features.feature import Category, Feature
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel

_SHOWN_STATISTICS = {
    "count_today": ("count_5m", "count_1h", "count_1d", "burst_5m", "burst_1h", "burst_1d"),
    "count": ("count_7d", "count_30d", "daily_count", "age"),
    "new_today": ("new_1d", "new_7d", "new_burst_1d"),
    "previous_hour": ("clock_cosine_1d", "clock_sine_1d"),
    "counterparties": ("daily_new",),
    "total_today": ("level_1h", "level_1d", "excess_1d"),
    "lag_1": ("lag_2", "lag_3", "level_7d", "excess_7d"),
}
"""The statistics of an entity that each shown one stands for."""
_FOLDED_STATISTICS = {name: shown for shown, names in _SHOWN_STATISTICS.items() for name in names}
_FIELD_STATISTICS = ("z_score", "log_ratio", "mean", "ratio", "max_ratio", "lag_ratio")
_OWN_BASELINES = {
    "count_today": ("daily_count", None),
    "new_today": ("daily_new", None),
    "lag_1": ("mean", None),
    "total_today": ("mean", "daily_count"),
}
"""The one or two statistics whose product is the entity's own usual value."""
_NO_KEY = ""
_SIGNIFICANT_DIGITS = 7  # of a float32
_BASELINE_DIGITS = 4


@dataclass(frozen=True)
class ReasonPlan:
    """How the inputs of one kind's models become reasons. Numbers come first, then texts."""

    features: tuple[Feature, ...]
    text_keys: tuple[str, ...]
    targets: Array  # [inputs] the reason that each input is folded into, or the reason count
    baselines: Baselines
    medians: Array  # [numbers]
    is_field: Array  # [numbers]
    value_keys: tuple[str, ...]
    """Blocks of [numbers] keys: the values, then the two factors of each entity's own baseline."""
    owners: Array  # [entities + 1] such as "this card", then None for the median
    is_factor_absent: Array  # [entities, numbers]
    repeat_keys: tuple[str, ...]  # the event count today, for each of `total_columns`
    total_columns: Array  # [2, totals] the column of each total today, and of its previous value

    @classmethod
    def build(
        cls,
        layout: BehaviourLayout,
        table_name: TableName,
        input_keys: tuple[str, ...],
        baselines: Baselines,
    ) -> Self:
        table = layout.get_table(table_name)
        declared = {feature.key: feature for feature in layout.get_features(table_name)}
        target_keys = [_find_reason_key(key, declared, table.entities) for key in input_keys]
        totals = [declared[key] for key in target_keys if key in declared]
        totals = list(dict.fromkeys(f for f in totals if f.statistic == "total_today"))
        lag_keys = [_build_related_key(total, "lag_1") for total in totals]
        keys = list(dict.fromkeys(filter(None, target_keys + lag_keys)))
        text_keys = [key for key in keys if key not in declared and is_text_key(key)]
        number_keys = [key for key in keys if key not in text_keys]
        indices = {key: index for index, key in enumerate(number_keys + text_keys)}
        factor_keys = np.array(
            [
                [_find_baseline_keys(key, declared, entity) for key in number_keys]
                for entity in table.entities
            ],
            object,
        ).reshape(len(table.entities), len(number_keys), 2)
        return cls(
            features=tuple(declared.get(key) or _declare_number(key) for key in number_keys),
            text_keys=tuple(text_keys),
            targets=np.array([indices.get(key, len(keys)) for key in target_keys]),
            baselines=baselines,
            medians=np.array([baselines.get(key) for key in number_keys], np.float64),
            is_field=np.array([key not in declared for key in number_keys], np.bool_),
            value_keys=(*number_keys, *factor_keys.transpose(2, 0, 1).ravel()),
            owners=np.array([*(f"this {name}" for name in table.entity_names), None], object),
            is_factor_absent=factor_keys[:, :, 1] == _NO_KEY,
            repeat_keys=tuple(_build_related_key(total, "count_today") for total in totals),
            total_columns=np.array(
                [[indices[total.key] for total in totals], [indices[key] for key in lag_keys]], int
            ),
        )

    def build_attribution(self, columns: EventColumns, contributions: Array) -> Attribution:
        """`contributions` are [B, inputs]."""
        number_count = len(self.features)
        weights = np.zeros((len(columns), number_count + len(self.text_keys) + 1), np.float32)
        np.add.at(weights.T, self.targets, contributions.T)
        if self.repeat_keys:
            # The total of a day's first event is just its own value.
            totals, lags = self.total_columns
            moved = weights[:, totals] * (columns.get_numbers(self.repeat_keys) == 1)
            weights[:, totals] -= moved
            weights[:, lags] += moved
        features = list(self.features)
        texts_by_key = {key: columns.fields.get_texts(key) for key in self.text_keys}
        category_columns: dict[str, dict[object, int]] = {}
        for key, texts in texts_by_key.items():
            # A one-hot feature for each text, and for the mode.
            categories = dict.fromkeys([*texts, self.baselines.get(key) or texts[0]])
            category_columns[key] = {text: len(features) + i for i, text in enumerate(categories)}
            features += [_declare_category(key, text) for text in categories]
        shape = (len(columns), len(features))
        value, baseline, weight = np.zeros(shape), np.zeros(shape), np.zeros(shape, np.float32)
        choices = np.full(shape, len(self.owners) - 1)
        numbers = np.ascontiguousarray(columns.get_numbers(self.value_keys))
        _compare_numbers(
            numbers, self.is_factor_absent, self.medians, self.is_field, value, baseline, choices
        )
        weight[:, :number_count] = weights[:, :number_count]
        rows = np.arange(len(columns))
        for index, (key, texts) in enumerate(texts_by_key.items(), number_count):
            cells = rows, np.array([category_columns[key][text] for text in texts])
            value[cells], weight[cells] = 1, weights[:, index]
            if mode := self.baselines.get(key):
                baseline[:, category_columns[key][mode]] = 1
        owners = self.owners[choices]
        return Attribution(tuple(features), value, baseline, weight, baseline_owners=owners)


@kernel
def _compare_numbers(
    numbers: Array,
    is_factor_absent: Array,
    medians: Array,
    is_field: Array,
    values: Array,
    baselines: Array,
    choices: Array,
) -> None:
    """From the [B, `value_keys`] `numbers`, fill the values, their baselines and their owners.

    A value is compared with its first entity that has a history, unless it is much further from
    another entity's baseline or from the median: then that is what makes it unusual.
    """
    entity_count, number_count = is_factor_absent.shape
    for row in range(len(numbers)):
        for column in range(number_count):
            value = numbers[row, column]
            baseline, choice = medians[column], entity_count
            max_distance = max(_measure_distance(value, baseline), 0.0)
            # In reverse order, the last entity to pass the running maximum's test passes the
            # final one, and is the first that does.
            for entity in range(entity_count - 1, -1, -1):
                own = numbers[row, (1 + entity) * number_count + column]
                if not is_factor_absent[entity, column]:
                    own *= numbers[row, (1 + entity_count + entity) * number_count + column]
                distance = _measure_distance(value, own)
                max_distance = max(max_distance, distance)
                if distance >= max_distance / 3:
                    baseline, choice = own, entity
            if not is_field[column]:
                value = _round_number(value, _SIGNIFICANT_DIGITS)
            if not is_field[column] or choice < entity_count:
                baseline = _round_number(baseline, _BASELINE_DIGITS)
            values[row, column], baselines[row, column] = value, baseline
            choices[row, column] = choice


@inline_kernel
def _measure_distance(value: float, baseline: float) -> float:
    """Return -1 if either is missing."""
    distance = abs(math.asinh(baseline) - math.asinh(value))
    return distance if distance >= 0 else -1.0


def _find_reason_key(
    key: str, declared: Mapping[str, BehaviourFeature], entities: tuple[str, ...]
) -> str:
    """Return the key that is shown for the input `key`, or `_NO_KEY` if there is none."""
    if (feature := declared.get(key)) is None:
        return key if key.startswith(NUMBER_PREFIX) or is_text_key(key) else _NO_KEY
    scope, statistic = feature.scope, feature.statistic
    if scope is None or scope.type == ScopeType.GRAPH_SCORE:
        return key
    if feature.number and statistic in _FIELD_STATISTICS:
        return feature.number
    if statistic == "hour_similarity":
        return "ts.hour"
    if scope.type == ScopeType.ENTITY:
        return _build_related_key(feature, _FOLDED_STATISTICS.get(statistic, statistic))
    if scope.type == ScopeType.LABELS:
        return _build_related_key(feature, "frauds")
    if scope.columns[0] not in entities:
        return scope.columns[0]
    if statistic == "gap":
        return key
    if scope.type == ScopeType.GROUP and statistic.endswith("_1h"):
        return build_feature_key(scope.columns[:1], "count_today")
    return _build_related_key(feature, "count")


def _build_related_key(feature: BehaviourFeature, statistic: str) -> str:
    assert feature.scope is not None
    number = feature.number if statistic in ("mean", "lag_1", "total_today") else None
    is_reverse = feature.scope.type == ScopeType.REVERSE
    return build_feature_key(feature.scope.columns, statistic, number, is_reverse)


def _find_baseline_keys(
    key: str, declared: Mapping[str, BehaviourFeature], entity: str
) -> tuple[str, str]:
    """Return the keys of the factors of the usual value of `key` for the column `entity`."""
    if (feature := declared.get(key)) is None:
        return build_feature_key((entity,), "mean", key), _NO_KEY
    if (
        feature.statistic not in _OWN_BASELINES
        or feature.scope is None
        or feature.scope.columns != (entity,)
    ):
        return _NO_KEY, _NO_KEY
    first, second = _OWN_BASELINES[feature.statistic]
    return _build_related_key(feature, first), _build_related_key(
        feature, second
    ) if second else _NO_KEY


@inline_kernel
def _round_number(value: float, digit_count: int) -> float:
    """Round to `digit_count` significant digits, or to an integer if it has more."""
    magnitude = np.floor(math.log10(abs(value) if abs(value) > 1e-15 else 1e-15))
    scale = 10.0 ** max(digit_count - 1 - magnitude, 0.0)
    return float(np.rint(value * scale) / scale)


def _declare_number(key: str) -> Feature:
    field = key.removeprefix(NUMBER_PREFIX)
    return Feature(key, field, f"The event's {field}.")


@lru_cache(maxsize=4096)
def _declare_category(key: str, text: object) -> Feature:
    field, value = key.removeprefix(TEXT_PREFIX), "(missing)" if text is None else str(text)
    return Feature(
        key=f"{key}={value}",
        display_name=f"{field}={value}",
        description=f"Whether the event's {field} is {value}.",
        default_value=0,
        category=Category(field, value),
    )
