"""`egowatch.Scorer`."""

import math
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError, InfrastructureError
from egowatch.snapshots.event_ids import compute_content_hash
from egowatch.snapshots.store import Store
from egowatch.stream.alerting.alert import Reason
from egowatch.stream.alerting.reasons import select_row_reasons
from egowatch.stream.endpoint.decoding import DecodedEvent
from egowatch.stream.endpoint.replies import Reply
from egowatch.stream.endpoint.serving import StoreFollower
from egowatch.stream.endpoint.stored_scores import StoredScore, StoredScores

_RECENT_MICROSECONDS = 5_000_000
"""An event this close to the stream's position is looked up in memory only."""

_NO_MODEL_NOTE = "the store has no event model yet: one is trained once enough events are read"
_NO_KIND_MODEL_NOTE = "the model has not been trained on events of this kind"
_STORED_NOTE = "the event was scored earlier, and only its score is stored"


class Scorer:
    """Scores single edge events against a store, which it follows but never changes. Thread-safe.

    `store` is a replay's run or a service's store. Events are decoded with the reading options of
    the last run on it, which `reading_options`, such as `map={"src": "From"}`, override.
    """

    def __init__(
        self, store: str | Path, catalogue: str | None = None, **reading_options: Any
    ) -> None:
        if unknown := sorted(reading_options.keys() - ReadSettings.__struct_fields__):
            raise EgowatchError(f"{unknown[0]!r} is not a reading option, such as map or ignore")
        opened_store = Store(store, catalogue)
        try:
            slice_width = int(opened_store.get_settings().pipeline.slice)
            self._follower = StoreFollower(opened_store, reading_options)
        except BaseException:
            opened_store.close()
            raise
        self._stored_scores = StoredScores(opened_store, slice_width)
        self._finaliser = weakref.finalize(self, _close_store, self._follower, opened_store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finaliser()

    @property
    def model_version(self) -> int | None:
        serving = self._follower.view.serving
        return serving.version if serving else None

    @property
    def failure(self) -> str | None:
        """Why the store cannot be followed at present. Scores then use the last state read."""
        return self._follower.failure

    def refresh_state(self) -> None:
        """Read the store now, instead of waiting for the background thread."""
        self._follower.refresh_view()

    def score_event(self, event: Mapping[str, Any]) -> dict[str, Any]:
        """Return `score`, `probability`, `threshold`, `model_version`, `reasons` and `note`.

        Raises `EgowatchError` if the service would reject `event`.
        """
        return dict(msgspec.to_builtins(self.score_decoded_event(self.decode_event(event))))

    def decode_event(self, event: Mapping[str, Any]) -> DecodedEvent:
        return self._follower.view.decoder.decode_event(event)

    def needs_store(self, event: DecodedEvent) -> bool:
        """Whether scoring `event` reads the store, to look for its stored score."""
        is_old = event["ts"] < self._follower.view.position - _RECENT_MICROSECONDS
        return bool(is_old and not self.failure)

    def score_decoded_event(self, event: DecodedEvent) -> Reply:
        serving, content_hash = self._follower.view.serving, compute_content_hash(event)
        if serving is None:
            return Reply(None, None, None, None, [], _NO_MODEL_NOTE)
        features = serving.find_features(content_hash, event["ts"])
        stored = self._find_stored_score(event, content_hash)
        if stored and (features is None or stored.model_version != serving.version):
            return self._build_reply(stored, [], _STORED_NOTE)
        if features is None:
            features = serving.compute_features(event)
        result = serving.model.score_event("edges", event, features)
        if result is None or math.isnan(score := float(result[0].score[0])):
            return Reply(None, None, None, serving.version, [], _NO_KIND_MODEL_NOTE)
        scores, attribution = result
        is_probability = scores.is_probability is not None and bool(scores.is_probability[0])
        reasons = select_row_reasons(attribution)
        return self._build_reply(StoredScore(score, is_probability, serving.version), reasons)

    def _find_stored_score(
        self, event: DecodedEvent, content_hash: np.uint64
    ) -> StoredScore | None:
        if self.needs_store(event):
            with suppress(InfrastructureError):
                return self._stored_scores.find_score(content_hash, event["ts"])
        return None

    def _build_reply(
        self, scored: StoredScore, reasons: list[Reason], note: str | None = None
    ) -> Reply:
        score, is_probability, version = scored
        threshold = self._follower.view.thresholds[bool(is_probability)]
        return Reply(score, score if is_probability else None, threshold, version, reasons, note)


def _close_store(follower: StoreFollower, store: Store) -> None:
    follower.stop_following()
    store.close()
