"""The record that a running service renews: its time, HTTP address and outages."""

import time
from typing import Any

from egowatch.snapshots.store.catalogue.transaction import Reader
from egowatch.snapshots.store.repositories import metadata

HEARTBEAT = "heartbeat"
HEARTBEAT_SECONDS = 5
_MAX_MISSED_HEARTBEATS = 4


def get_live_heartbeat(reader: Reader) -> dict[str, Any] | None:
    """Return the heartbeat, or None if there is none or it has expired."""
    heartbeat: dict[str, Any] | None = metadata.get_value(reader, HEARTBEAT)
    if heartbeat and time.time() - heartbeat["at"] <= _MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS:
        return heartbeat
    return None
