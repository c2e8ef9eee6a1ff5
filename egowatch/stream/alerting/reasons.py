"""Turns an attribution into each alert's reasons."""

import math
from dataclasses import dataclass
from itertools import pairwise, starmap
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.models.protocol import Attribution
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.ragged import compute_offsets
from egowatch.stream.alerting.alert import Reason

MAX_REASONS = 5
MAX_TEXT_LENGTH = 200
_MIN_RELATIVE_WEIGHT = 0.03  # of the first reason's weight

Item = TypeVar("Item")


class _Columns(NamedTuple):
    """The numeric features, and then one column per text field, whose values index `texts`."""

    display_names: Array
    keys: Array
    is_text: Array
    value: Array
    baseline: Array
    baseline_owners: Array
    weight: Array
    texts: Array


@dataclass(slots=True)
class _Candidate:
    """A numeric feature of one row, or a text field with its one-hot features merged."""

    column: int
    display_name: str
    key: str
    value: float | str | None
    usual: float | str | None
    weight: float

    def to_reason(self, owner: str | None) -> Reason:
        value, usual = (
            None if isinstance(figure, float) and not math.isfinite(figure) else figure
            for figure in (self.value, self.usual)
        )
        weight = round(self.weight * 1e4) / 1e4  # as NumPy rounds
        return Reason(self.display_name, value, usual, weight, self.key, owner)


def select_top_reasons(attribution: Attribution) -> list[list[Reason]]:
    """Return at least one reason per row, by descending weight.

    A feature that is at its baseline is a reason only if the row has no other.
    """
    names, keys, is_text, value, baseline, owners, weight, texts = _merge_categories(attribution)
    is_always_missing = np.isnan(value) & np.isnan(baseline)
    is_reason = (weight > 0) & (value != baseline) & ~is_always_missing
    priority = np.where(is_reason, weight, np.minimum(weight, 0) - 1).astype(np.float64)
    priority[is_always_missing] = np.finfo(np.float64).min
    row_indices, top = np.arange(len(weight)), []
    for _ in range(min(MAX_REASONS, len(names))):
        top.append(priority.argmax(axis=1))
        priority[row_indices, top[-1]] = -np.inf
    top_columns = np.stack(top, axis=1)
    is_shown = np.take_along_axis(is_reason, top_columns, axis=1)
    top_weights = np.take_along_axis(weight, top_columns, axis=1)
    is_shown &= top_weights >= _MIN_RELATIVE_WEIGHT * top_weights[:, :1]
    is_shown[:, 0] = True
    rows, columns = is_shown.nonzero()[0], top_columns[is_shown]

    values = _decode_values(value[rows, columns], is_text[columns], texts)
    baselines = _decode_values(baseline[rows, columns], is_text[columns], texts)
    weights = weight[rows, columns].astype(np.float64).round(4)
    fields = (names[columns], values, baselines, weights, keys[columns], owners[rows, columns])
    reasons = map(Reason, *(field.tolist() for field in fields))
    return split_list(list(reasons), compute_offsets(is_shown.sum(axis=1)))


def select_row_reasons(attribution: Attribution) -> list[Reason]:
    """As `select_top_reasons` for a single row, for which array operations are ten times slower."""
    features, weights = attribution.features, attribution.weight[0].tolist()
    if attribution.value.dtype != np.float64 or not math.isfinite(sum(weights)):
        return select_top_reasons(attribution)[0]
    values, baselines = attribution.value[0].tolist(), attribution.baseline.ravel().tolist()
    owners = attribution.baseline_owners
    numbers: list[_Candidate] = []
    categories: dict[str, _Candidate] = {}
    for index, feature in enumerate(features):
        value, baseline, weight = values[index], baselines[index], weights[index]
        if feature.category:
            field, text = feature.category.field, feature.category.value[:MAX_TEXT_LENGTH]
            merged = categories.setdefault(field, _Candidate(index, field, field, None, None, 0.0))
            merged.weight += weight
            merged.value = text if value == 1 else merged.value
            merged.usual = text if baseline == 1 else merged.usual
        elif weight > 0 and not (math.isnan(value) and math.isnan(baseline)):
            name, key = feature.display_name, feature.key
            numbers.append(_Candidate(index, name, key, value, baseline, weight))
    candidates = [
        candidate
        for candidate in (*numbers, *categories.values())
        if candidate.weight > 0 and candidate.value != candidate.usual
    ]
    if not candidates:
        return select_top_reasons(attribution)[0]
    candidates.sort(key=attrgetter("weight"), reverse=True)
    min_weight = float(_MIN_RELATIVE_WEIGHT * np.float32(candidates[0].weight))
    return [
        candidate.to_reason(None if owners is None else owners[0, candidate.column])
        for candidate in candidates[:MAX_REASONS]
        if candidate.weight >= min_weight
    ]


def split_list(items: list[Item], offsets: Array) -> list[list[Item]]:
    return list(map(items.__getitem__, starmap(slice, pairwise(offsets.tolist()))))


def widen_floats(numbers: pa.Array) -> pa.Array:
    """Convert float32 to the float64 with the same decimal form: 0.1, not 0.10000000149."""
    return numbers.cast(pa.string()).cast(pa.float64())


def truncate_texts(texts: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(texts, 0, MAX_TEXT_LENGTH)


def _merge_categories(attribution: Attribution) -> _Columns:
    """Replace each text field's one-hot features with one column, which has their total weight."""
    is_numeric, numeric_features = np.ones(len(attribution.features), np.bool_), []
    categories: dict[str, dict[int, str]] = {}
    for index, feature in enumerate(attribution.features):
        if feature.category:
            categories.setdefault(feature.category.field, {})[index] = feature.category.value
            is_numeric[index] = False
        else:
            numeric_features.append(feature)
    weight = np.nan_to_num(attribution.weight, posinf=1e30, neginf=-1e30)
    baseline = np.broadcast_to(attribution.baseline, weight.shape)
    texts: list[str | None] = [None]
    text_values, text_baselines, text_weights = [], [], []
    for text_by_index in categories.values():
        indices, codes = list(text_by_index), len(texts) + np.arange(len(text_by_index))
        text_values.append((attribution.value[:, indices] == 1) @ codes)
        text_baselines.append(((baseline[:, indices] == 1) * codes).max(axis=1))
        text_weights.append(weight[:, indices].sum(axis=1))
        texts += [text[:MAX_TEXT_LENGTH] for text in text_by_index.values()]
    names = np.array([*(feature.display_name for feature in numeric_features), *categories], object)
    value = np.column_stack([attribution.value.compress(is_numeric, 1), *text_values])
    baseline = np.column_stack([baseline.compress(is_numeric, 1), *text_baselines])
    owners = np.full(value.shape, None)
    if attribution.baseline_owners is not None:
        first_indices = [min(text_by_index) for text_by_index in categories.values()]
        owners = attribution.baseline_owners[:, [*np.flatnonzero(is_numeric), *first_indices]]
    return _Columns(
        display_names=names,
        keys=np.array([*(feature.key for feature in numeric_features), *categories], object),
        is_text=np.arange(len(names)) >= len(numeric_features),
        value=value.astype(attribution.value.dtype, copy=False),
        baseline=baseline.astype(attribution.value.dtype, copy=False),
        baseline_owners=owners,
        weight=np.column_stack([weight.compress(is_numeric, 1), *text_weights]),
        texts=np.array(texts, object),
    )


def _decode_values(values: Array, is_text: Array, texts: Array) -> Array:
    decoded = np.asarray(widen_floats(pa.array(values))).astype(object)
    decoded[~np.isfinite(values)] = None
    decoded[is_text] = texts.take(values[is_text].astype(np.intp), mode="clip")
    return decoded
