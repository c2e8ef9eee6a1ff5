"""Trees on the inputs of one table's events, with limits on what they extrapolate to."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from egowatch.models.categories import CategoryEncoding
from egowatch.models.detectors.graph.blend import Blend
from egowatch.models.detectors.tabular.baselines import Baselines
from egowatch.models.detectors.tabular.columns import EventColumns, Vocabulary
from egowatch.models.trees.forest import Forest
from egowatch.snapshots.kernels.arrays import Array

ADAEN_KEY = "adaen"
"""The key of ADAEN's score among the trees' inputs."""

_EVEN_ODDS_DISTANCE = 4.0
"""A value that is this many widths outside its normal range has a probability of at least 0.5."""
_TYPICAL_LOG_ODDS = -7.0
_IDENTITY = Blend(network_weight=0.0, slope=1.0, offset=0.0)


class TreeInputs(msgspec.Struct, frozen=True):
    """The trees' columns are `number_keys`, two for each of `text_keys`, and ADAEN's score."""

    kinds: tuple[str | None, ...]
    """The kinds that had labels. The trees score no other."""
    number_keys: tuple[str, ...]
    text_keys: tuple[str, ...]

    @property
    def column_keys(self) -> tuple[str, ...]:
        return (*self.number_keys, *(key for key in self.text_keys for _ in range(2)), ADAEN_KEY)


class Coverage(msgspec.Struct, frozen=True):
    """Where the labelled normal events lie. Trees are constant outside that region."""

    keys: tuple[str, ...] = ()
    lows: tuple[float, ...] = ()
    highs: tuple[float, ...] = ()
    min_anomaly_score: float | None = None
    """Set if only unusual events have labels, as with verdicts: their low score from ADAEN."""


class _Metadata(msgspec.Struct):
    inputs: TreeInputs
    coverage: Coverage
    baselines: Baselines


@dataclass(frozen=True)
class TreeModel:
    inputs: TreeInputs
    encodings: tuple[CategoryEncoding, ...]  # one for each of `inputs.text_keys`
    forest: Forest
    coverage: Coverage
    baselines: Baselines

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The key of each column of the contributions."""
        return (*self.inputs.column_keys, *self.coverage.keys)

    @cached_property
    def adaen_index(self) -> int:
        return self.keys.index(ADAEN_KEY)

    @cached_property
    def kinds(self) -> Vocabulary:
        return Vocabulary(self.inputs.kinds)

    def score_rows(self, columns: EventColumns, anomaly_scores: Array) -> NDArray[np.float32]:
        table = self.build_table(columns, anomaly_scores)
        log_odds = self._compute_log_odds(table, self.forest.compute_margins(table))
        return _compute_probabilities(log_odds, self._compute_floors(columns))

    def explain_rows(
        self, columns: EventColumns, anomaly_scores: Array
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the scores, and the [B, `keys`] contributions to the log-odds."""
        table = self.build_table(columns, anomaly_scores)
        contributions, width = np.zeros((len(table), len(self.keys)), np.float32), table.shape[1]
        margins, contributions[:, :width] = self.forest.explain_margins(table)
        log_odds = self._compute_log_odds(table, margins)
        if (floors := self._compute_floors(columns)) is not None:
            contributions[:, width:] = (floors - log_odds[:, None]).clip(0)
        return _compute_probabilities(log_odds, floors), contributions

    def build_table(self, columns: EventColumns, anomaly_scores: Array) -> Array:
        table = columns.get_numbers(self._column_keys, np.float32)
        for index, encoding in enumerate(self.encodings):
            start, key = len(self.inputs.number_keys) + 2 * index, self.inputs.text_keys[index]
            table[:, start : start + 2] = columns.fields.encode_categories(key, encoding)
        table[:, -1] = anomaly_scores
        return table

    def to_state(self) -> tuple[dict[str, Array], Any]:
        """Return the arrays and the JSON metadata to store in a model file."""
        arrays = {field.name: getattr(self.forest, field.name) for field in fields(Forest)}
        for index, encoding in enumerate(self.encodings):
            arrays |= encoding.to_arrays(f"text{index}")
        metadata = _Metadata(self.inputs, self.coverage, self.baselines)
        return arrays, msgspec.to_builtins(metadata)

    @classmethod
    def from_state(cls, arrays: Mapping[str, Array], stored_metadata: Any) -> Self:
        metadata = msgspec.convert(stored_metadata, _Metadata)
        text_indices = range(len(metadata.inputs.text_keys))
        return cls(
            metadata.inputs,
            tuple(CategoryEncoding.from_arrays(arrays, f"text{index}") for index in text_indices),
            Forest(**{field.name: arrays[field.name] for field in fields(Forest)}),
            metadata.coverage,
            metadata.baselines,
        )

    def _compute_log_odds(self, table: Array, margins: Array) -> Array:
        log_odds = margins.astype(np.float64)
        if (min_score := self.coverage.min_anomaly_score) is not None:
            shortfalls = 1 - table[:, -1] / min_score
            reduced = np.minimum(log_odds, 0) + _TYPICAL_LOG_ODDS * shortfalls
            log_odds = np.where(shortfalls > 0, reduced, log_odds)
        return np.asarray(log_odds)

    def _compute_floors(self, columns: EventColumns) -> Array | None:
        """Return the least log-odds that each of `coverage.keys` allows, or None if all do any."""
        values, (lows, highs) = columns.get_numbers(self.coverage.keys), self._ranges
        excesses = np.maximum(values - highs, lows - values)
        if not (excesses > 0).any():
            return None
        with np.errstate(divide="ignore"):
            log_distances = np.log(np.fmax(excesses, 0)) - np.log(highs - lows)
        return np.asarray(2 * (log_distances - np.log(_EVEN_ODDS_DISTANCE)))

    @cached_property
    def _column_keys(self) -> tuple[str, ...]:
        return self.inputs.column_keys

    @cached_property
    def _ranges(self) -> tuple[Array, Array]:
        return np.array(self.coverage.lows), np.array(self.coverage.highs)


def _compute_probabilities(log_odds: Array, floors: Array | None) -> NDArray[np.float32]:
    if floors is not None:
        log_odds = np.maximum(log_odds, floors.max(axis=1))
    return _IDENTITY.compute_probabilities(None, log_odds)
