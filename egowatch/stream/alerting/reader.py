"""Reads stored alerts, for exports and commands."""

import time
from collections.abc import Iterator

from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alerts import StoredAlert, find_payload, read_alerts
from egowatch.stream.alerting.alert import Alert, decode_alert

_PAGE_SIZE = 5000
_POLL_SECONDS = 0.2


def iterate_alert_pages(store: Store, *, follow: bool = False) -> Iterator[list[StoredAlert]]:
    """Yield every alert in commit order. With `follow`, then poll for new ones."""
    after_seq = 0
    while (page := read_alerts(store, after_seq, _PAGE_SIZE)) or follow:
        if page:
            yield page
            after_seq = page[-1].seq
        else:
            time.sleep(_POLL_SECONDS)


def find_alert(store: Store, alert_id: str) -> Alert:
    if (payload := find_payload(store, alert_id)) is None:
        raise EgowatchError(f"this store has no alert {alert_id!r}")
    return decode_alert(payload)
