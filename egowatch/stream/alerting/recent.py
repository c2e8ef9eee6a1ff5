"""An in-memory index of recent alerts, for cool-downs and cases. It is rebuilt from the store."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers
from egowatch.stream.alerting.admission import LAST_ALERT

ALERT_ID_LENGTH = 20

_ENTITY_STATE = np.dtype([("alerts", LAST_ALERT, 2), ("case_id", f"S{ALERT_ID_LENGTH}")])
_MIN_CAPACITY = 100_000


def build_alert_keys(alerts: pa.Table) -> list[bytes]:
    """Return each alert's detector, slice and entity, joined by NUL."""
    columns = (alerts["detector"], alerts["slice"].cast(pa.string()), alerts["entity"])
    return list(np.asarray(pc.binary_join_element_wise(*columns, "\0").cast(pa.binary())))


class RecentAlerts:
    def __init__(self, node_detectors: Sequence[str], alerts: pa.Table) -> None:
        """`alerts` has the columns of `ALERT_SUMMARY_SCHEMA`."""
        self.last_slice_counts: Counter[bytes] = Counter()
        """The number of alerts with each key of `build_alert_keys`, in the last slice with any."""
        self._last_slice = MIN_SLICE
        self._node_detectors = pa.array(node_detectors, pa.string())
        self._default = np.zeros(1, _ENTITY_STATE)
        self._default["alerts"]["slice"] = MIN_SLICE
        self._ids = IdIndex()
        # Row 0 stays at the default, for entities that have no alert.
        self._entities = GrowableArray(_ENTITY_STATE)
        self._entities.extend(self._default)
        self.add_alerts(alerts)
        self._capacity = max(2 * len(self._ids), _MIN_CAPACITY)

    @property
    def needs_rebuild(self) -> bool:
        """Whether it has grown enough to be rebuilt without the expired alerts."""
        return len(self._ids) > self._capacity

    def add_alerts(self, alerts: pa.Table) -> None:
        """Later rows replace earlier ones."""
        if not len(alerts):
            return
        rows = self._ids.intern_ids(alerts["entity"]) + 1
        self._entities.extend(self._default.repeat(len(self._ids) + 1 - self._entities.size))
        is_node = np.asarray(pc.is_in(alerts["detector"], self._node_detectors), np.int64)
        newest, last_alerts = (
            _find_last_occurrences(2 * rows + is_node),
            self._entities.data["alerts"],
        )
        for name in LAST_ALERT.names or ():
            last_alerts[name][rows[newest], is_node[newest]] = np.asarray(alerts[name])[newest]
        newest = _find_last_occurrences(rows)
        self._entities.data["case_id"][rows[newest]] = np.asarray(alerts["case_id"])[newest]
        slices = get_slice_numbers(alerts)
        if slices[-1] != self._last_slice:
            self._last_slice, self.last_slice_counts = slices[-1], Counter()
        self.last_slice_counts.update(build_alert_keys(alerts.filter(slices == slices[-1])))

    def get_last_alerts(self, ids: pa.Array) -> Array:
        """Return an [entity, is node] array of `LAST_ALERT`."""
        return self._get_states(ids)["alerts"].copy()

    def get_last_cases(self, ids: pa.Array) -> tuple[Array, Array]:
        """Return the slice and the case id of each entity's last alert."""
        states = self._get_states(ids)
        return states["alerts"]["slice"].max(axis=1), states["case_id"]

    def _get_states(self, ids: pa.Array) -> Array:
        return self._entities.data.take(self._ids.find_indices(ids) + 1)


def _find_last_occurrences(keys: Array) -> Array:
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
