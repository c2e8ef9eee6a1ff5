"""The event model: ADAEN for each kind, and trees for the kinds that have labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector_names import TABULAR_DETECTOR
from egowatch.models.adaen.detector import deserialise_adaen_models, serialise_adaen_models
from egowatch.models.detectors.tabular.baselines import Baselines, get_adaen_baselines
from egowatch.models.detectors.tabular.columns import EventColumns, RecordFields, Vocabulary
from egowatch.models.detectors.tabular.reasons import ReasonPlan
from egowatch.models.detectors.tabular.supervised import TreeModel
from egowatch.models.detectors.tabular.unsupervised import KindKey, KindModel
from egowatch.models.protocol import Attribution, EventBatch, Scores, Subject
from egowatch.models.serialisation import deserialise_model, serialise_model
from egowatch.snapshots.events import ACTIVITY_TABLES, NUMBER_PREFIX, TEXT_PREFIX, TableName
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout

_ROWS_PER_CHUNK = 8192  # bounds the memory of the inputs, and keeps them in the cache
_ADAEN_FILE_KEY = "adaen_file"
_NO_LAYOUT = BehaviourLayout()


class _Metadata(msgspec.Struct):
    layout: BehaviourLayout | None
    baselines: list[Baselines]  # for each ADAEN model
    trees: dict[TableName, Any]


@dataclass(frozen=True)
class EventModel:
    name: ClassVar[str] = TABULAR_DETECTOR
    subject: ClassVar[Subject] = "event"

    behaviour_layout: BehaviourLayout | None
    kind_models: dict[KindKey, KindModel]
    tree_models: dict[TableName, TreeModel] = field(default_factory=dict)

    @property
    def is_calibrated(self) -> bool:
        return bool(self.tree_models)

    @cached_property
    def required_features(self) -> tuple[str, ...]:
        keys = [key for model in self.kind_models.values() for key in model.keys]
        keys += [key for model in self.tree_models.values() for key in model.keys]
        tables = [self._layout.get_table(name) for name in ACTIVITY_TABLES]
        keys += [key for table in tables for key in table.numbers + table.categories]
        declared = {f.key for name in ACTIVITY_TABLES for f in self._layout.get_features(name)}
        names = (key for key in keys if key.startswith((NUMBER_PREFIX, TEXT_PREFIX)))
        return tuple(dict.fromkeys(name for name in names if name not in declared))

    def score_batch(self, batch: EventBatch) -> Scores:
        """ADAEN's scores are comparable across kinds. A kind that has no model gets NaN."""
        columns = EventColumns.from_batch(self._layout, batch)
        scores, is_probability = np.empty(len(batch), np.float32), np.empty(len(batch), np.bool_)
        for start in range(0, len(batch), _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            scores[chunk], is_probability[chunk] = self._score_rows(columns.slice_rows(chunk))
        return Scores(scores, is_probability=is_probability)

    def explain_batch(self, batch: EventBatch) -> Attribution:
        """A text field gives a one-hot feature for each value in `batch`, and for its mode."""
        columns = EventColumns.from_batch(self._layout, batch)
        key = (batch.table_name, batch.rows["kind"][0].as_py())
        return self._explain_rows(key, columns)[1]

    def score_event(
        self, table_name: TableName, event: Mapping[str, Any], behaviour: NDArray[np.float32]
    ) -> tuple[Scores, Attribution] | None:
        """Score and explain one event, given by column name, as a batch of it would be.

        `behaviour` is [1, K]. Return None if the event's kind has no model.
        """
        columns = EventColumns(self._layout, table_name, RecordFields(event), behaviour)
        key = (table_name, event.get("kind"))
        has_trees = self._find_trees(key) is not None
        if not (has_trees or key in self.kind_models):
            return None
        scores, attribution = self._explain_rows(key, columns)
        return Scores(scores, is_probability=np.array([has_trees])), attribution

    def compute_anomaly_scores(self, columns: EventColumns) -> NDArray[np.float32]:
        """Return ADAEN's scores, also for the kinds that the trees score."""
        scores = np.full(len(columns), np.nan, np.float32)
        kinds = self._kinds[columns.table_name]
        codes = columns.fields.find_codes("kind", kinds)
        for code, kind in enumerate(kinds.texts):
            if len(indices := np.flatnonzero(codes == code)):
                model = self.kind_models[columns.table_name, kind]
                scores[indices] = model.score_rows(columns.take(indices))
        return scores

    def to_bytes(self) -> bytes:
        adaen_models = [model.adaen for model in self.kind_models.values()]
        adaen_file = serialise_adaen_models(adaen_models, list(self.kind_models))
        arrays = {_ADAEN_FILE_KEY: np.frombuffer(adaen_file, np.uint8)}
        baselines = [model.baselines for model in self.kind_models.values()]
        metadata = _Metadata(self.behaviour_layout, baselines, {})
        for table_name, trees in self.tree_models.items():
            tree_arrays, metadata.trees[table_name] = trees.to_state()
            arrays |= {f"{table_name}/{key}": array for key, array in tree_arrays.items()}
        return serialise_model(arrays, msgspec.to_builtins(metadata))

    @classmethod
    def from_bytes(cls, data: bytes, device: str = "auto") -> Self:
        """A file of format 1 or 2 stores has only the ADAEN models, which read only fields."""
        arrays, stored_metadata = deserialise_model(data)
        if _ADAEN_FILE_KEY in arrays:
            adaen_models, keys = deserialise_adaen_models(arrays[_ADAEN_FILE_KEY].tobytes(), device)
            metadata = msgspec.convert(stored_metadata, _Metadata)
        else:
            adaen_models, keys = deserialise_adaen_models(data, device)
            metadata = _Metadata(None, [*map(get_adaen_baselines, adaen_models)], {})
        kind_models = map(KindModel, adaen_models, metadata.baselines)
        tree_models = {
            name: TreeModel.from_state(
                {key.removeprefix(f"{name}/"): array for key, array in arrays.items()}, trees
            )
            for name, trees in metadata.trees.items()
        }
        return cls(
            metadata.layout, dict(zip(map(tuple, keys), kind_models, strict=True)), tree_models
        )

    def _score_rows(self, columns: EventColumns) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        scores = self.compute_anomaly_scores(columns)
        if (trees := self.tree_models.get(columns.table_name)) is None:
            return scores, np.zeros(len(columns), np.bool_)
        has_trees = columns.fields.find_codes("kind", trees.kinds) < len(trees.kinds.texts)
        if len(indices := np.flatnonzero(has_trees)):
            scores[indices] = trees.score_rows(columns.take(indices), scores[indices])
        return scores, has_trees

    def _explain_rows(
        self, key: KindKey, columns: EventColumns
    ) -> tuple[NDArray[np.float32], Attribution]:
        kind_model, trees = self.kind_models.get(key), self._find_trees(key)
        scores, blocks = np.full(len(columns), np.nan, np.float32), []
        if kind_model:
            scores, contributions = kind_model.explain_rows(columns)
            blocks.append(contributions)
        if trees:
            scores, contributions = trees.explain_rows(columns, scores)
            blocks.append(contributions)
        if trees and kind_model:
            # What ADAEN's score added to the log-odds is divided among the inputs that raised it.
            shares = np.maximum(blocks[0], 0)
            shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-9)
            blocks[0] = shares * blocks[1][:, trees.adaen_index, None]
        if key not in self._reason_plans:
            models = [model for model in (kind_model, trees) if model]
            input_keys = tuple(input_key for model in models for input_key in model.keys)
            baselines = models[-1].baselines | models[0].baselines
            self._reason_plans[key] = ReasonPlan.build(self._layout, key[0], input_keys, baselines)
        plan = self._reason_plans[key]
        return scores, plan.build_attribution(columns, np.concatenate(blocks, axis=1))

    def _find_trees(self, key: KindKey) -> TreeModel | None:
        trees = self.tree_models.get(key[0])
        return trees if trees and key[1] in trees.kinds.codes else None

    @property
    def _layout(self) -> BehaviourLayout:
        return self.behaviour_layout or _NO_LAYOUT

    @cached_property
    def _kinds(self) -> dict[TableName, Vocabulary]:
        return {
            name: Vocabulary([kind for table_name, kind in self.kind_models if table_name == name])
            for name in ACTIVITY_TABLES
        }

    @cached_property
    def _reason_plans(self) -> dict[KindKey, ReasonPlan]:
        """Filled on first use. Two threads may each build a plan, with equal results."""
        return {}
