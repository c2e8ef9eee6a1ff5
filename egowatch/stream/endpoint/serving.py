"""Follows a store: its serving event model, that model's state, the threshold and the settings."""

import logging
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector_names import TABULAR_DETECTOR
from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options, Settings
from egowatch.errors import MissingFileError
from egowatch.models.detectors.tabular.model import EventModel
from egowatch.snapshots.event_ids import compute_content_hash
from egowatch.snapshots.slices import MAX_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.audit_log import iterate_entries
from egowatch.snapshots.store.repositories.heartbeat import get_live_heartbeat
from egowatch.snapshots.store.repositories.models import get_serving_version
from egowatch.snapshots.store.repositories.settings import read_reading_options
from egowatch.stream.alerting.budget import BudgetLimits
from egowatch.stream.alerting.selector import compute_threshold
from egowatch.stream.alerting.worker import read_selector_state
from egowatch.stream.endpoint.decoding import DecodedEvent, EventDecoder
from egowatch.stream.endpoint.live_state import LiveState
from egowatch.stream.ingest.decoding.inventory import INVENTORY_KEY, FieldInventory
from egowatch.stream.slicing.snapshot_writer import get_stream_position
from egowatch.stream.training.registry import ModelRegistry

_POLL_SECONDS = 0.05  # for new events, while a service runs on the store
_REFRESH_SECONDS = 1.0
_MAX_REFRESH_SHARE = 0.1  # of one core
_NO_FEATURES = np.empty((1, 0), np.float32)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServingModel:
    version: int
    model: EventModel
    state: LiveState | None
    """None for a model that reads no behaviour of edges."""
    erasure_seq: int
    """The audit log's last erasure before they were loaded."""

    def find_features(self, content_hash: np.uint64, ts: int) -> NDArray[np.float32] | None:
        return self.state.find_features(content_hash, ts) if self.state else _NO_FEATURES

    def compute_features(self, event: DecodedEvent) -> NDArray[np.float32]:
        return self.state.compute_features(event) if self.state else _NO_FEATURES


@dataclass(frozen=True)
class StoreView:
    """What a request reads. It is replaced as a whole."""

    decoder: EventDecoder
    position: int
    thresholds: dict[bool, float | None]
    """By whether the score is a probability."""
    serving: ServingModel | None
    is_live: bool


class StoreFollower:
    """Keeps `view` current on a background thread. While the store is unreachable, it stays."""

    def __init__(self, store: Store, reading_options: Options) -> None:
        self.failure: str | None = None
        """Why the last refresh failed, if it did."""
        self._store = store
        self._reading_options = reading_options
        self._update_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._model_executor = ThreadPoolExecutor(1)
        self._next_model: Future[ServingModel] | None = None
        self.view = self._read_view(None)
        self.refresh_view()
        self._thread = threading.Thread(target=self._follow_store, daemon=True)
        self._thread.start()

    def refresh_view(self, wait_for_model: bool = True) -> None:
        with self._update_lock:
            self.view = self._read_view(self.view)
            if self.view.serving and self.view.serving.state:
                self.view.serving.state.rebuild_overlay()
            self._switch_model(wait_for_model)

    def stop_following(self) -> None:
        self._stop_event.set()
        # The garbage collector may finalise a scorer on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._model_executor.shutdown(wait=False)

    def _follow_store(self) -> None:
        refresh_time = time.monotonic() + _REFRESH_SECONDS
        while not self._stop_event.wait(
            _POLL_SECONDS if self.view.is_live and not self.failure else _REFRESH_SECONDS
        ):
            try:
                if time.monotonic() >= refresh_time:
                    start_time = time.thread_time()
                    self.refresh_view(wait_for_model=False)
                    min_interval = (time.thread_time() - start_time) / _MAX_REFRESH_SHARE
                    refresh_time = time.monotonic() + max(_REFRESH_SECONDS, min_interval)
                    self.failure = None
                with self._update_lock, suppress(MissingFileError):
                    if self.view.serving and self.view.serving.state:
                        self.view.serving.state.add_new_events()
            except Exception as error:
                if self.failure != str(error):
                    _log.warning("scoring from a stale state", extra={"cause": str(error)})
                self.failure = str(error)

    def _read_view(self, previous: StoreView | None) -> StoreView:
        store = self._store
        settings = self._read_settings()
        selector, limits = read_selector_state(store), BudgetLimits.from_settings(settings)
        thresholds = {
            is_probability: compute_threshold(selector, limits, TABULAR_DETECTOR, is_probability)
            for is_probability in (False, True)
        }
        return StoreView(
            self._update_decoder(settings.reading, previous.decoder if previous else None),
            get_stream_position(store, int(settings.pipeline.slice)),
            {key: value if math.isfinite(value) else None for key, value in thresholds.items()},
            previous.serving if previous else None,
            is_live=get_live_heartbeat(store) is not None,
        )

    def _update_decoder(self, reading: ReadSettings, previous: EventDecoder | None) -> EventDecoder:
        inventory = FieldInventory.from_json(self._store.get_metadata(INVENTORY_KEY), reading)
        # Until a numeric field's type is fixed, the service does not reject text in it.
        field_types = {
            name: record.type
            for name, record in inventory.types["edges"].items()
            if record.is_fixed or record.type == "text"
        }
        if previous and (previous.settings, previous.field_types) == (reading, field_types):
            return previous
        return EventDecoder(reading, field_types)

    def _read_settings(self) -> Settings:
        overrides = {k: v for k, v in self._reading_options.items() if v is not None}
        return self._store.get_settings(read_reading_options(self._store) | overrides)

    def _switch_model(self, wait: bool) -> None:
        """The previous model serves, with a current state, while the next one's is built."""
        while True:
            if self._next_model is None:
                serving = self.view.serving
                version = get_serving_version(self._store, TABULAR_DETECTOR, MAX_SLICE)
                erasure_seq = serving.erasure_seq if serving else 0
                for entry in iterate_entries(
                    self._store, after_seq=erasure_seq, actions=["erasure_finished"]
                ):
                    # The state in memory still has the erased entity's history.
                    serving, erasure_seq = None, entry.seq
                if version is None or (serving and serving.version == version):
                    return
                self._next_model = self._model_executor.submit(
                    self._load_model, version, erasure_seq, serving.state if serving else None
                )
            if not (wait or self._next_model.done()):
                return
            future, self._next_model = self._next_model, None
            self.view = replace(self.view, serving=future.result())

    def _load_model(self, version: int, erasure_seq: int, state: LiveState | None) -> ServingModel:
        """`state` is reused if it has the model's layout."""
        model = cast(EventModel, ModelRegistry(self._store, "cpu").load_model(version))
        layout = model.behaviour_layout
        if layout is None or not layout.edges.entities:
            state = None
        elif state is None or state.layout != layout:
            state = LiveState(self._store, self._store.get_settings().pipeline, layout)
        serving = ServingModel(version, model, state, erasure_seq)
        # The first call of each kind loads kernels and builds its plan of reasons.
        event: dict[str, Any] = {"src": "", "dst": "", "ts": 0}
        compute_content_hash(event)
        features = serving.compute_features(event)
        for table_name, kind in model.kind_models:
            if table_name == "edges":
                model.score_event("edges", {"kind": kind}, features)
        return serving
