"""The usual value of each input among all entities, for reasons that have no history to cite."""

import numpy as np
import pyarrow as pa

from egowatch.models.adaen import ADAEN
from egowatch.models.detectors.tabular.columns import EventColumns, is_text_key
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.events import NUMBER_PREFIX
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout

Baselines = dict[str, float | str]
"""By key: the lower median of a number, or the mode of a text. Absent if there is none."""

_MAX_SAMPLE_SIZE = 4000
_MIN_MODE_COUNT = 5  # so that a model does not store the text of a single entity's event


def compute_baselines(layout: BehaviourLayout, batch: EventBatch) -> Baselines:
    batch = batch.take(np.arange(0, len(batch), len(batch) // _MAX_SAMPLE_SIZE + 1))
    columns, names = EventColumns.from_batch(layout, batch), batch.rows.column_names
    keys = (
        *(name for name in names if name.startswith(NUMBER_PREFIX)),
        *(feature.key for feature in columns.behaviour_features),
    )
    baselines: Baselines = {}
    for key, values in zip(keys, columns.get_numbers(keys).T, strict=True):
        if len(values := np.sort(values[~np.isnan(values)])):
            baselines[key] = float(values[(len(values) - 1) // 2])
    for name in filter(is_text_key, names):
        counts = pa.table(batch.rows[name].value_counts().flatten(), ["text", "count"])
        mode = counts.sort_by([("count", "descending"), ("text", "ascending")])[:1].to_pylist()[0]
        if mode["text"] is not None and mode["count"] >= _MIN_MODE_COUNT:
            baselines[name] = mode["text"]
    return baselines


def get_adaen_baselines(adaen: ADAEN) -> Baselines:
    """Return the baselines of the columns of `adaen`, for a model file that stores no others."""
    schema, medians = adaen.columns, adaen.table_model.scaler.baseline.tolist()
    values = [schema.vocabularies.get(index, [median])[0] for index, median in enumerate(medians)]
    return {key: v for key, v in zip(schema.names, values, strict=True) if v is not None}
