"""Bounded, seeded samples of the events and labels that were known before a slice."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.config.settings import Settings
from egowatch.snapshots.events import (
    ACTIVITY_TABLES,
    ENTITY_PREFIX,
    ID_COLUMNS,
    Events,
    concat_tables,
    list_entity_columns,
)
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.hashing import hash_pairs
from egowatch.snapshots.labels import (
    EFFECTIVE_LABEL_SCHEMA,
    LABEL_COLUMNS,
    NODE_VERDICT_ID,
    get_effective_labels,
)
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers, select_slices, set_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import SCHEMAS

UNLABELLED_SAMPLE_SIZE = 5_000
_MAX_RECENT_ROWS = 200_000
_NEW_LABEL_WEIGHT = 4
_BY_SLICE_AND_ID = [("slice", "ascending"), ("id", "ascending")]


def get_oldest_slice(settings: Settings, before_slice: int) -> int:
    """Return the first slice within --disk-retention, whether or not older files still exist."""
    retention = settings.pipeline.disk_retention
    return before_slice - settings.pipeline.count_slices(retention) if retention else MIN_SLICE


def count_expired_labels(store: Store, settings: Settings, before_slice: int) -> int:
    if not settings.pipeline.disk_retention:
        return 0
    labels = store.files.read_slices("labels", last=before_slice - 1, columns=["ts"])
    described_slices = np.asarray(labels["ts"].cast(pa.int64())) // int(settings.pipeline.slice)
    return int((described_slices < get_oldest_slice(settings, before_slice)).sum())


def sample_labels(store: Store, settings: Settings, before_slice: int, new_since: int) -> pa.Table:
    """Sample at most --train-examples labels, with half of that reserved for anomalies.

    Labels known since slice `new_since` are `_NEW_LABEL_WEIGHT` times as likely to be drawn. Rows
    are those of `get_effective_labels`, plus `weight`: the number of labels that each represents.
    """
    pipeline = settings.pipeline
    labels = store.files.read_slices("labels", last=before_slice - 1, columns=LABEL_COLUMNS)
    effective = get_effective_labels(labels, pipeline.slice)
    rows = select_slices(effective, get_oldest_slice(settings, before_slice), before_slice)
    rows = select_mature_labels(rows, get_slice_numbers(rows), settings, before_slice)
    multiplicity = np.ones(len(rows))
    if pipeline.assume_normal_after is not None:
        is_node_label = pc.equal(labels["event_id"].fill_null(NODE_VERDICT_ID), NODE_VERDICT_ID)
        node_labels = get_effective_labels(labels.filter(is_node_label), pipeline.slice)
        assumed, sampling_rate = _sample_assumed_normal(
            store, settings, before_slice, effective, _list_anomalous_ids(node_labels)
        )
        rows = concat_tables([rows, assumed])
        multiplicity = np.r_[multiplicity, np.full(len(assumed), 1 / sampling_rate)]
    is_anomalous = np.asarray(rows["label"]) == 1
    is_new = np.asarray(rows["known_slice"]) >= new_since
    sort_keys = _create_rng(settings, before_slice).exponential(size=len(rows))
    sort_keys /= np.where(is_new, _NEW_LABEL_WEIGHT, 1)
    order = np.argsort(sort_keys, kind="stable")
    limit = pipeline.train_examples
    anomalous = order[is_anomalous[order]][: max(limit // 2, limit - int((~is_anomalous).sum()))]
    normal = order[~is_anomalous[order]][: limit - len(anomalous)]
    selected = np.r_[anomalous, normal]
    stratum = 2 * is_anomalous + is_new
    population = np.bincount(stratum, multiplicity, minlength=4)
    sampled = np.bincount(stratum[selected], multiplicity[selected], minlength=4)
    weight = multiplicity[selected] * population[stratum[selected]] / sampled[stratum[selected]]
    sample = rows.take(selected).append_column("weight", pa.array(weight, pa.float32()))
    return sample.sort_by(_BY_SLICE_AND_ID)


def select_mature_labels(
    labels: pa.Table, described_slices: NDArray[np.int64], settings: Settings, before_slice: int
) -> pa.Table:
    """With --assume-normal-after, a label counts as known once its slice has normal examples.

    Otherwise the newest examples would all be anomalous, and a model would learn their dates.
    """
    if settings.pipeline.assume_normal_after is None:
        return labels
    delay = settings.pipeline.count_slices(settings.pipeline.assume_normal_after)
    known_slices = np.maximum(np.asarray(labels["known_slice"]), described_slices + delay)
    index = labels.column_names.index("known_slice")
    return labels.set_column(index, "known_slice", [known_slices]).filter(
        known_slices < before_slice
    )


def merge_shared_graphs(sample: pa.Table, active_slices: NDArray[np.int64]) -> pa.Table:
    """Merge the labels that share an ego-graph, as successive labels on an idle node do.

    Otherwise one graph could be in both the training set and the hold-out. The result is sorted by
    slice and id, and its `row` column is an index into `sample`.
    """
    rows = set_slice_numbers(sample, active_slices)
    rows = rows.append_column("row", pa.array(np.arange(len(sample))))
    merged = rows.group_by(["slice", "id", "label"], use_threads=False).aggregate(
        [("known_slice", "min"), ("weight", "sum"), ("row", "min")]
    )
    names = {"known_slice_min": "known_slice", "weight_sum": "weight", "row_min": "row"}
    return merged.rename_columns(names).sort_by([*_BY_SLICE_AND_ID, ("label", "ascending")])


def read_recent_events(
    store: Store, settings: Settings, first_slice: int, before_slice: int
) -> Events:
    """Read the events from `first_slice` on, truncated or extended backwards to a usable size."""
    tables, oldest_slice = {}, get_oldest_slice(settings, before_slice)
    for name in ACTIVITY_TABLES:
        newest_first, row_count, in_range_count = [SCHEMAS[name].empty_table()], 0, 0
        for table in store.files.scan_slices(
            name, oldest_slice, before_slice - 1, newest_first=True
        ):
            newest_first.append(table)
            row_count += len(table)
            in_range_count += int((get_slice_numbers(table) >= first_slice).sum())
            if row_count >= _MAX_RECENT_ROWS or row_count > max(
                in_range_count, UNLABELLED_SAMPLE_SIZE
            ):
                break
        target_count = min(max(in_range_count, UNLABELLED_SAMPLE_SIZE), _MAX_RECENT_ROWS)
        tables[name] = concat_tables(reversed(newest_first)).slice(max(row_count - target_count, 0))
    return Events(**tables)


def sample_events(recent: Events, settings: Settings, before_slice: int) -> Events:
    """Sample up to `UNLABELLED_SAMPLE_SIZE` rows of each kind, and drop the all-null fields."""
    tables = {}
    for name in ACTIVITY_TABLES:
        table, rng = recent[name], _create_rng(settings, before_slice)
        kinds = table["kind"].combine_chunks().dictionary_encode(null_encoding="encode")
        order = np.lexsort((rng.random(len(table)), np.asarray(kinds.indices)))
        sorted_kinds = np.asarray(kinds.indices)[order]
        rank = np.arange(len(order)) - np.searchsorted(sorted_kinds, sorted_kinds)
        table = table.take(np.sort(order[rank < UNLABELLED_SAMPLE_SIZE]))
        fixed_columns = SCHEMAS[name].names
        non_null = {
            column for column in table.column_names if table[column].null_count < len(table)
        }
        tables[name] = table.select([*fixed_columns, *sorted(non_null - set(fixed_columns))])
    return Events(**tables)


def sample_active_nodes(recent: Events, seed: int) -> pa.Table:
    """Sample distinct (`id`, `slice`) pairs uniformly, whatever their degree."""
    pairs = concat_tables(
        _list_active_pairs(recent[name], list_entity_columns(name, recent[name].column_names))
        for name in ACTIVITY_TABLES
    )
    return _sample_by_hash(pairs, seed, UNLABELLED_SAMPLE_SIZE)


def _sample_assumed_normal(
    store: Store,
    settings: Settings,
    before_slice: int,
    labelled: pa.Table,
    anomalous_nodes: pa.Array,
) -> tuple[pa.Table, float]:
    """Sample the pairs still unlabelled after --assume-normal-after. Also return the rate."""
    pipeline = settings.pipeline
    delay = pipeline.count_slices(pipeline.assume_normal_after or 0)
    first, last = get_oldest_slice(settings, before_slice), before_slice - 1 - delay
    pairs = _list_active_pairs(SCHEMAS["nodes"].empty_table(), ["id"])
    pair_counts = dict.fromkeys(ACTIVITY_TABLES, 0)
    anomalous_ids = _list_anomalous_ids(labelled)
    # Linked entities would take most of the sample, so only kinds that have labels are included.
    linked_columns = [
        ENTITY_PREFIX + field
        for field, kind in settings.reading.entity_kinds.by_linked_field.items()
        if pc.starts_with(anomalous_ids, kind + KIND_SEPARATOR).true_count
    ]
    for name in ACTIVITY_TABLES:
        columns = None if linked_columns else ID_COLUMNS[name]  # a file may lack a linked column
        for events in store.files.scan_slices(name, first, last, columns):
            present_columns = [column for column in linked_columns if column in events.column_names]
            active = _list_active_pairs(events, [*ID_COLUMNS[name], *present_columns])
            pair_counts[name] += len(active)
            pairs = concat_tables([pairs, active])
            pairs = _sample_by_hash(pairs, settings.detector.seed, pipeline.train_examples)
    sampling_rate = min(1.0, pipeline.train_examples / max(1, *pair_counts.values()))
    # A node that is itself anomalous is not a reliable normal example in its other slices. A card
    # with one fraudulent payment is: without those, any earlier fraud would predict another.
    pairs = pairs.filter(pc.invert(pc.is_in(pairs["id"], anomalous_nodes)))
    pairs = pairs.join(labelled.select(["id", "slice"]), ["id", "slice"], join_type="left anti")
    pairs = pairs.sort_by(_BY_SLICE_AND_ID)
    slices = get_slice_numbers(pairs)
    arrays = [pairs["id"], slices, np.zeros(len(pairs), np.int8), slices + delay]
    return pa.table(arrays, schema=EFFECTIVE_LABEL_SCHEMA), sampling_rate


def _list_anomalous_ids(labels: pa.Table) -> pa.Array:
    return labels.filter(pc.equal(labels["label"], 1))["id"].combine_chunks()


def _list_active_pairs(events: pa.Table, id_columns: list[str]) -> pa.Table:
    tables = (pa.table({"id": events[name], "slice": events["slice"]}) for name in id_columns)
    return concat_tables(tables).drop_null().group_by(["id", "slice"]).aggregate([])


def _sample_by_hash(pairs: pa.Table, seed: int, limit: int) -> pa.Table:
    """Keep the `limit` lowest hashes, so that the sample does not depend on file boundaries."""
    pairs = pairs.group_by(["id", "slice"]).aggregate([])
    if len(pairs) > limit:
        ids = IdIndex()
        hashes = ids.get_hashes(ids.intern_ids(pairs["id"].combine_chunks()))
        hashes = hash_pairs(hashes, get_slice_numbers(pairs) + seed % 2**32)
        pairs = pairs.take(np.argpartition(hashes, limit)[:limit])
    return pairs.sort_by(_BY_SLICE_AND_ID)


def _create_rng(settings: Settings, before_slice: int) -> np.random.Generator:
    return np.random.default_rng([settings.detector.seed, before_slice % 2**63])
