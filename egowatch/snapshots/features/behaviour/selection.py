"""Chooses a bounded layout from a sample of events, by how their columns are used."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import (
    ENTITY_PREFIX,
    ID_COLUMNS,
    NUMBER_PREFIX,
    TEXT_PREFIX,
    Events,
    TableName,
    list_entity_columns,
)
from egowatch.snapshots.features.behaviour.declarations import DEFAULT_ENTITY_NAMES
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout, TableLayout
from egowatch.snapshots.kernels.arrays import Array

MAX_ENTITY_COLUMNS = 6
MAX_NUMBERS = 3
MAX_CATEGORIES = 3

_MIN_REPEAT_FRACTION = 0.01
"""Node events are tracked only if this fraction of them repeat an id."""
_MIN_REPEATS = 30  # fewer cannot show that a column is constant for each entity
_MIN_CHANGE_FRACTION = 0.02
_MIN_RELATIVE_RATING = 0.1  # of the best column's
_KIND_PATTERN = re.compile(r"([A-Za-z][\w-]*):")


def select_layout(events: Events, previous: BehaviourLayout | None = None) -> BehaviourLayout:
    """Keep the columns of `previous` that are still useful: a new layout needs a new state."""
    previous = previous or BehaviourLayout()
    return BehaviourLayout(
        edges=_select_table_layout("edges", events.edges, previous.edges),
        nodes=_select_table_layout("nodes", events.nodes, previous.nodes),
    )


def _select_table_layout(
    table_name: TableName, rows: pa.Table, previous: TableLayout
) -> TableLayout:
    if not len(rows):
        return previous
    owners = _encode_values(rows[ID_COLUMNS[table_name][0]])
    order = np.argsort(owners, kind="stable")
    is_repeat = np.diff(owners[order]) == 0
    repeats = order[:-1][is_repeat], order[1:][is_repeat]
    has_links = any(name.startswith(ENTITY_PREFIX) for name in rows.column_names)
    is_tracked = table_name == "edges" or has_links or bool(previous.entities)
    if not is_tracked and is_repeat.sum() < max(_MIN_REPEAT_FRACTION * len(rows), 1):
        return previous

    present = {name for name in rows.column_names if rows[name].null_count < len(rows)}
    entities = list_entity_columns(table_name, present)
    entities.sort(key=lambda name: (name not in ID_COLUMNS[table_name], rows[name].null_count))
    entities = list(dict.fromkeys([*previous.entities, *entities]))[:MAX_ENTITY_COLUMNS]
    numbers = {
        name: _rate_number(rows[name], repeats)
        for name in present
        if name.startswith(NUMBER_PREFIX)
    }
    categories = {
        name: _rate_category(rows[name], repeats)
        for name in present
        if name == "kind" or name.startswith(TEXT_PREFIX)
    }
    added_names = _name_entities(rows, entities)[len(previous.entities) :]
    return TableLayout(
        entities=tuple(entities),
        entity_names=(*previous.entity_names, *added_names),
        numbers=_select_columns(numbers, previous.numbers, MAX_NUMBERS),
        categories=_select_columns(categories, previous.categories, MAX_CATEGORIES),
    )


def _select_columns(
    ratings: dict[str, float], previous: tuple[str, ...], max_count: int
) -> tuple[str, ...]:
    """A column of `previous` has its rating doubled, so that sampling noise changes nothing."""
    ratings = {name: rating * (1 + (name in previous)) for name, rating in ratings.items()}
    min_rating = _MIN_RELATIVE_RATING * max(ratings.values(), default=0)
    ranked = sorted(ratings, key=lambda name: (-ratings[name], name))
    selected = [name for name in ranked if ratings[name] > min_rating][:max_count]
    return previous if set(selected) == set(previous) else tuple(selected)


def _encode_values(column: pa.ChunkedArray) -> Array:
    """Return a code for each distinct value, and -1 for null."""
    return np.asarray(column.combine_chunks().dictionary_encode().indices.fill_null(-1))


def _rate_variation(codes: Array, repeats: tuple[Array, Array]) -> float:
    """Return the fraction of rows with a value, much reduced for an attribute of the owner."""
    earlier, later = codes[repeats[0]], codes[repeats[1]]
    changes = (earlier != later)[(earlier >= 0) & (later >= 0)]
    is_attribute = len(changes) >= _MIN_REPEATS and changes.mean() < _MIN_CHANGE_FRACTION
    return float(np.mean(codes >= 0)) * (_MIN_RELATIVE_RATING / 2 if is_attribute else 1)


def _rate_number(column: pa.ChunkedArray, repeats: tuple[Array, Array]) -> float:
    """Prefer columns like an amount: mostly present, with many values and a long tail."""
    codes, values = _encode_values(column), column.to_numpy()
    magnitudes = np.abs(values[np.isfinite(values)])
    if not magnitudes.any():
        return 0.0
    median, tail = np.quantile(magnitudes[magnitudes > 0], [0.5, 0.95])
    tail_length = min(np.log(tail) - np.log(median), 2.0)
    return float(_rate_variation(codes, repeats) * np.log(codes.max() + 1) * (0.1 + tail_length))


def _rate_category(column: pa.ChunkedArray, repeats: tuple[Array, Array]) -> float:
    """Prefer columns with many values that recur. Ids and free text do not recur."""
    codes = _encode_values(column)
    counts = np.bincount(codes[codes >= 0])
    recurring_fraction = counts[counts > 1].sum() / counts.sum()
    if recurring_fraction < 0.5:
        return 0.0
    shares = counts / counts.sum()
    entropy = -(shares * np.log(shares)).sum()
    return float(_rate_variation(codes, repeats) * min(entropy, 3.0) * recurring_fraction)


def _name_entities(rows: pa.Table, columns: list[str]) -> list[str]:
    """Name a column by the kind that prefixes all its ids, unless another has the same kind."""
    kinds = [_find_kind(rows[name]) if name in rows.column_names else None for name in columns]
    return [
        kind
        if kind and kinds.count(kind) == 1
        else DEFAULT_ENTITY_NAMES.get(column, column.removeprefix(ENTITY_PREFIX))
        for column, kind in zip(columns, kinds, strict=True)
    ]


def _find_kind(ids: pa.ChunkedArray) -> str | None:
    ids = ids.drop_null()
    match = _KIND_PATTERN.match(ids[0].as_py()) if len(ids) else None
    return match[1] if match and pc.all(pc.starts_with(ids, match[0])).as_py() else None
