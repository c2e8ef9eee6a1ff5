"""The alert stage. A step's alerts, their model inputs and the budget's state commit together."""

import time

import msgspec
import numpy as np
import pyarrow as pa

from egowatch.config.settings import Settings
from egowatch.models.detectors import get_trainers
from egowatch.snapshots.event_reader import read_event_scores
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.alerts import insert_alerts, read_alert_summaries
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    advance_cursors,
    find_pending_span,
    get_completed_slice,
)
from egowatch.snapshots.store.repositories.drift import DriftWindow, insert_windows
from egowatch.snapshots.store.repositories.event_batches import (
    BatchRecord,
    complete_batch,
    is_batch_scored,
    list_batches,
)
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import Span, reload_span
from egowatch.stream.alerting.budget import BudgetLimits
from egowatch.stream.alerting.builder import AlertBuilder
from egowatch.stream.alerting.recent import RecentAlerts
from egowatch.stream.alerting.scored_rows import DetectorScores, ScoredRows
from egowatch.stream.alerting.selector import SelectorState, select_alerts
from egowatch.stream.monitoring.drift import check_pending_windows
from egowatch.stream.monitoring.windows import extend_windows
from egowatch.stream.scoring.event_batches import BatchLoader
from egowatch.stream.training.registry import ModelRegistry

_STATE_KEY = "alert_policy"


class _AlertStageState(msgspec.Struct, frozen=True):
    revision: int = 0
    """Increases with every change, so that a worker can tell whether its cache is current."""
    selector: SelectorState = SelectorState()
    open_window: DriftWindow | None = None


def read_selector_state(store: Store) -> SelectorState:
    """Return the state after the last step, for `compute_threshold`."""
    return _read_state(store).selector


def _read_state(store: Store) -> _AlertStageState:
    return msgspec.convert(store.get_metadata(_STATE_KEY) or {}, _AlertStageState)


def invalidate_recent_alerts(commit: Commit) -> None:
    """Make every alert worker read the recent alerts from the store again."""
    if state := commit.get_metadata(_STATE_KEY):
        commit.set_metadata(_STATE_KEY, state | {"revision": state["revision"] + 1})


class AlertWorker:
    """Follows the one order of the stream: the events of a slice, and then its nodes."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        registry: ModelRegistry,
        graph_loader: GraphLoader,
        batch_loader: BatchLoader,
        *,
        live: bool,
    ) -> None:
        self._store = store
        self._settings = settings.pipeline
        self._slice_width = int(settings.pipeline.slice)
        self._registry = registry
        self._live = live
        self._limits = BudgetLimits.from_settings(settings)
        self._subjects = {name: trainer.subject for name, trainer in get_trainers().items()}
        self._node_detectors, self._event_detectors = (
            [name for name in self._subjects if self._subjects[name] == subject]
            for subject in ("node", "event")
        )
        self._builder = AlertBuilder(
            store, settings, graph_loader, batch_loader, self._limits.case_window_slices
        )
        self._recent: tuple[int, RecentAlerts] | None = None  # as of that state's revision
        self._has_pending_windows = True  # a crash may have left some

    def run_step(self, *leases: Lease) -> bool:
        """Process the next span, event batch or both. Return False until they are scored."""
        span, batch = self._find_next_step()
        if span and span.last_slice > get_completed_slice(self._store, *self._node_detectors):
            span = batch = None
        if batch and not is_batch_scored(batch, *self._event_detectors):
            span = batch = None
        if span or batch:
            # The span may have been read before its models were assigned.
            self._process_step(span and reload_span(self._store, span), batch, leases)
        if self._has_pending_windows:
            check_pending_windows(self._store, self._subjects, self._settings.slice, *leases)
            self._has_pending_windows = False
        return bool(span or batch)

    def _find_next_step(self) -> tuple[Span | None, BatchRecord | None]:
        """A span and its batches may commit between two reads, so each is read after the other."""
        pending = find_pending_span(self._store, ALERT_STAGE)
        batch = next(iter(list_batches(self._store, limit=1)), None)
        if batch and not pending:
            pending = find_pending_span(self._store, ALERT_STAGE)
        span = pending[0] if pending else None
        if not (span and batch):
            return span, batch
        span_end = (span.last_slice + 1) * self._slice_width
        if batch.start_time >= span_end:
            return span, None
        return span if batch.stop_time >= span_end else None, batch

    def _process_step(
        self, span: Span | None, batch: BatchRecord | None, leases: tuple[Lease, ...]
    ) -> None:
        start_time = time.perf_counter()
        state = _read_state(self._store)
        first_slice = min(record.first_slice for record in (span, batch) if record)
        recent, ids = self._load_recent_alerts(state, first_slice), IdIndex()
        event_scores = self._read_event_scores(batch, ids) if batch else []
        node_scores = self._read_node_scores(span, ids) if span else []
        scores = [*event_scores, *node_scores]
        selection = select_alerts(scores, ids, self._limits, state.selector, recent)
        models = {
            name: self._registry.load_model(version)
            if index in selection.alerts["detector"]
            else None
            for index, (name, version, *_) in enumerate(scores)
        }
        alerts = self._builder.build_alerts(selection, ids, models, batch, recent)
        files = [self._store.files.stage_table("alert_inputs", table) for table in alerts.inputs]

        selector, open_window = selection.state, state.open_window
        closed_windows: list[DriftWindow] = []
        if span and span.provisional:
            # Its nodes will be scored again. Only the tokens that they have spent are final.
            histories = {name: selector.histories[name] for name, *_ in event_scores}
            selector = SelectorState(selector.budget, state.selector.histories | histories)
        elif span and span.model_versions:
            slices, row_counts = np.unique(node_scores[0].rows.slices, return_counts=True)
            closed_windows, open_window = extend_windows(
                open_window, span, slices, row_counts, self._settings
            )
        self._has_pending_windows |= bool(closed_windows)
        next_state = _AlertStageState(state.revision + 1, selector, open_window)

        with self._store.commit(*leases) as commit:
            if batch:
                complete_batch(commit, batch)
            if span:
                advance_cursors(commit, ALERT_STAGE, span)
            commit.add_files(files)
            insert_alerts(commit, alerts.rows, alerts.payloads, self._live)
            insert_windows(commit, closed_windows)
            commit.set_metadata(_STATE_KEY, msgspec.to_builtins(next_state))
            commit.increment_counters(
                alerts=len(alerts.payloads),
                alerts_held_back=selection.suppressed_count,
                seconds_alerts=time.perf_counter() - start_time,
            )
        recent.add_alerts(alerts.rows)
        self._recent = None if recent.needs_rebuild else (next_state.revision, recent)

    def _read_event_scores(self, batch: BatchRecord, ids: IdIndex) -> list[DetectorScores]:
        return [
            DetectorScores(
                name,
                batch.model_versions.get(name, 0),
                ScoredRows.from_event_scores(read_event_scores(self._store, name, batch), ids),
            )
            for name in self._event_detectors
        ]

    def _read_node_scores(self, span: Span, ids: IdIndex) -> list[DetectorScores]:
        # A supervised event detector has already alerted on most of the nodes with a fraud, so the
        # probabilities of the remaining ones overstate their risk.
        has_supervised_events = any(
            self._is_calibrated(span, name) for name in self._event_detectors
        )
        min_priority, scores = 0.0 if has_supervised_events else -np.inf, []
        for name in self._node_detectors:
            table = self._store.files.read_slices(
                "node_scores", span.first_slice, span.last_slice, ["id", "score"], detector=name
            )
            is_probability = pa.repeat(self._is_calibrated(span, name), len(table))
            table = table.append_column("is_probability", is_probability)
            rows = ScoredRows.from_node_scores(table, ids, self._slice_width)
            scores.append(
                DetectorScores(name, span.model_versions.get(name, 0), rows, min_priority)
            )
        return scores

    def _is_calibrated(self, span: Span, detector: str) -> bool:
        version = span.model_versions.get(detector)
        return version is not None and self._registry.load_model(version).is_calibrated

    def _load_recent_alerts(self, state: _AlertStageState, first_slice: int) -> RecentAlerts:
        if self._recent and self._recent[0] == state.revision:
            return self._recent[1]
        first_slice -= self._limits.case_window_slices
        return RecentAlerts(self._node_detectors, read_alert_summaries(self._store, first_slice))
