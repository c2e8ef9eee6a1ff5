"""ADAEN on the fields and the behaviour features of one kind of event."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.models.adaen import ADAEN
from egowatch.models.adaen.compiled import CompiledAdaen
from egowatch.models.arrays import to_numpy_array
from egowatch.models.detectors.tabular.baselines import Baselines, compute_baselines
from egowatch.models.detectors.tabular.columns import EventColumns, TableFields, Vocabulary
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.events import NUMBER_PREFIX, TEXT_PREFIX, TableName
from egowatch.snapshots.features.behaviour.declarations import BehaviourFeature
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.scopes import ScopeType

MIN_ROWS = 100
MAX_KINDS = 32
"""Only the most frequent kinds get a model, in case a field of ids is mapped to `kind`."""
_TAIL_FRACTION = 0.01
"""Each kind's scores are scaled to 0 at their median, and to 1 at this upper quantile."""
_MILD_DEVIATION = 3.0  # in standard deviations; it scores at most about 1
_MIN_ROWS_PER_TEXT = 5
_ORDINARY_BURST, _HALF_SAMPLED_BURST = 2.0, 3.0  # on a burst feature's scale
_MIN_BURSTING_ENTITIES = 6
_BURST_SCALE_RANGE = (2.0, 20.0)
"""The minimum is above 1 as a burst raises several features. The maximum keeps floods unusual."""

KindKey = tuple[TableName, str | None]


@dataclass(frozen=True)
class KindModel:
    """Its inputs are fixed by training. A field that appears later is used by the next model."""

    adaen: ADAEN
    baselines: Baselines

    @property
    def keys(self) -> tuple[str, ...]:
        return self.adaen.columns.names

    def score_rows(self, columns: EventColumns) -> NDArray[np.float32]:
        return self._compiled.score_rows(self._encode_rows(columns)) / self._score_scale

    def explain_rows(
        self, columns: EventColumns
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the scores, and the [B, `keys`] contributions to them."""
        scores, contributions = self._compiled.explain_rows(self._encode_rows(columns))
        return scores / self._score_scale, contributions / self._score_scale

    def _encode_rows(self, columns: EventColumns) -> NDArray[np.float64]:
        values = columns.get_numbers(self.keys)
        np.fmax(values, 0, out=values, where=self._is_behaviour)
        for index, vocabulary in self._vocabularies.items():
            values[:, index] = columns.fields.find_codes(self.keys[index], vocabulary)
        return values

    @cached_property
    def _compiled(self) -> CompiledAdaen:
        return CompiledAdaen.from_table_model(self.adaen.table_model)

    @cached_property
    def _vocabularies(self) -> dict[int, Vocabulary]:
        vocabularies = self.adaen.columns.vocabularies
        return {index: Vocabulary(texts) for index, texts in vocabularies.items()}

    @cached_property
    def _is_behaviour(self) -> NDArray[np.bool_]:
        has_text = self.adaen.columns.vocabularies.__contains__
        return np.array(
            [not (key.startswith(NUMBER_PREFIX) or has_text(i)) for i, key in enumerate(self.keys)]
        )

    @cached_property
    def _score_scale(self) -> np.float32:
        """The minimum applies to kinds whose rows are nearly all equal."""
        return np.float32(max(self.adaen.threshold_, 1.0))


def is_deviation(feature: BehaviourFeature) -> bool:
    """Return whether ADAEN reads `feature`: it is relative to its scope's own history.

    Counts and ages differ between entities and grow with the stream, so they would always be rare.
    """
    if feature.scope is None or feature.unit != "standard deviations":
        return False
    if feature.scope.type == ScopeType.ENTITY:
        return feature.statistic not in ("burst_5m", "excess_7d")
    is_pair = not any(c == "kind" or c.startswith(TEXT_PREFIX) for c in feature.scope.columns)
    return is_pair if feature.number is None else len(feature.scope.columns) == 1


def is_burst(feature: BehaviourFeature) -> bool:
    return is_deviation(feature) and feature.number is None


def fit_kind_models(
    layout: BehaviourLayout,
    recent: Mapping[TableName, EventBatch],
    settings: DetectorSettings,
    previous: Mapping[KindKey, KindModel],
) -> dict[KindKey, KindModel]:
    """A kind with too few rows keeps its previous model."""
    models = {}
    for key, batch in _iterate_frequent_kinds(recent):
        if model := _fit_kind_model(layout, batch, settings, previous.get(key)):
            models[key] = model
    retained = [(key, model) for key, model in previous.items() if key not in models]
    return models | dict(retained[: MAX_KINDS - len(models)])


def _fit_kind_model(
    layout: BehaviourLayout,
    batch: EventBatch,
    settings: DetectorSettings,
    previous: KindModel | None,
) -> KindModel | None:
    columns = EventColumns.from_batch(layout, batch)
    burst_scales = _measure_burst_scales(columns, batch.rows)
    batch = batch.take(_thin_bursts(columns, burst_scales, settings.seed))
    columns, fields = EventColumns.from_batch(layout, batch), TableFields(batch.rows)
    keys = tuple(feature.key for feature in filter(is_deviation, columns.behaviour_features))
    table = {name: fields.get_column(name) for name in _select_field_columns(batch.rows)}
    table |= zip(keys, np.fmax(columns.get_numbers(keys), 0).T, strict=True)
    if not table:
        return None
    adaen = ADAEN(contamination=_TAIL_FRACTION, seed=settings.seed, device=settings.device)
    # The deviations are mostly 0. Scaled by their own spread, a harmless one would look extreme.
    min_scales = dict.fromkeys(keys, 1.0) | burst_scales
    adaen.fit(table, previous=previous.adaen if previous else None, min_scales=min_scales)
    if keys:
        adaen.threshold_ = max(adaen.threshold_, _score_mild_deviation(adaen, len(keys)))
    return KindModel(adaen, compute_baselines(layout, batch))


def _score_mild_deviation(adaen: ADAEN, deviation_count: int) -> float:
    """Score a typical row with a mild deviation in one of the last `deviation_count` columns.

    A young stream has had no deviations, so by its own quantile any later one would be extreme.
    """
    scaler = adaen.table_model.scaler
    rows = np.tile(to_numpy_array(scaler.baseline), (deviation_count, 1))
    scales = to_numpy_array(scaler.scales)[-deviation_count:]
    rows[:, -deviation_count:] += np.diag(_MILD_DEVIATION * scales)
    return float(np.median(adaen.table_model.score_rows(rows)))


def _measure_burst_scales(columns: EventColumns, rows: pa.Table) -> dict[str, float]:
    """Return a scale for each burst feature, on which a burst that many entities make is ordinary.

    Otherwise wage runs would outscore everything else.
    """
    scales = {}
    for feature in filter(is_burst, columns.behaviour_features):
        assert feature.scope is not None
        bursts = np.nan_to_num(columns.get_numbers((feature.key,))[:, 0])
        column = feature.scope.columns[0]
        ids = rows[column] if column in rows.column_names else pa.nulls(len(rows), pa.string())
        table = pa.table({"id": ids, "burst": bursts})
        peaks = np.sort(table.group_by("id").aggregate([("burst", "max")])["burst_max"])
        peak = peaks[-_MIN_BURSTING_ENTITIES] if len(peaks) >= _MIN_BURSTING_ENTITIES else 0
        scales[feature.key] = float(np.clip(peak / _ORDINARY_BURST, *_BURST_SCALE_RANGE))
    return scales


def _thin_bursts(columns: EventColumns, scales: dict[str, float], seed: int) -> NDArray[np.int64]:
    """Return the rows to train on: few of each burst, or its many events would look typical."""
    scaled_bursts = columns.get_numbers(tuple(scales)) / list(scales.values())
    bursts = np.fmax.reduce(scaled_bursts, axis=1, initial=0)
    draws = np.random.default_rng(seed).random(len(bursts))
    draws *= 1 + (bursts / _HALF_SAMPLED_BURST) ** 4
    return np.sort(np.argsort(draws, kind="stable")[: max(int((draws < 1).sum()), MIN_ROWS)])


def _iterate_frequent_kinds(
    recent: Mapping[TableName, EventBatch],
) -> Iterator[tuple[KindKey, EventBatch]]:
    counts = [
        (count["counts"], table_name, count["values"])
        for table_name, batch in recent.items()
        for count in batch.rows["kind"].value_counts().to_pylist()
        if count["counts"] >= MIN_ROWS
    ]
    counts.sort(key=lambda entry: (-entry[0], entry[1], entry[2] is None, entry[2]))
    for _, table_name, kind in counts[:MAX_KINDS]:
        batch = recent[table_name]
        is_kind = pc.is_in(batch.rows["kind"], pa.array([kind], pa.string()))
        yield (table_name, kind), batch.take(np.flatnonzero(is_kind))


def _select_field_columns(rows: pa.Table) -> list[str]:
    """Select numeric columns, and text columns whose values recur. Other text is context."""
    columns = []
    for name in sorted(rows.column_names):
        value_count = len(rows) - rows[name].null_count
        if value_count and (
            name.startswith(NUMBER_PREFIX)
            or (
                name.startswith(TEXT_PREFIX)
                and pc.count_distinct(rows[name]).as_py() <= value_count // _MIN_ROWS_PER_TEXT
            )
        ):
            columns.append(name)
    return columns
