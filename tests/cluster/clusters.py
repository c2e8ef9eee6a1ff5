"""A cluster of egowatch workers on one store, its input stream, and the comparison of results."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    SHARD_COUNT,
    get_completed_slice,
)
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.monitoring.status import get_store_status
from egowatch.stream.training.promotion import Decision
from egowatch.stream.training.registry import Candidate, ModelRegistry
from tests import forked
from tests.live import wait_until
from tests.live_streams import (
    DETECTOR_OPTIONS,
    EVENTS_PER_DAY,
    FIRST_DAY,
    build_edge,
    generate_payments,
    get_alert_ids,
)

CLUSTER_MARKS = [pytest.mark.cluster, pytest.mark.xdist_group("kafka")]

DAY_COUNT = 17  # too few events to trigger a second training job
PARTITION_COUNT = 4
# The long idle timeout means that only the watermark closes slices, however slow the machine is.
SERVICE_OPTIONS = [*DETECTOR_OPTIONS, "--idle-timeout", "1h"]

_WORKER_PATCHES = [
    partial(forked.set_attribute, "egowatch.snapshots.store.catalogue.postgres.STALL_SECONDS", 3),
    partial(forked.set_attribute, "egowatch.snapshots.graph_loader._MIN_CHECKPOINT_EVENTS", 100),
]
# The number of partitions that each role's consumer group assigns.
_PARTITION_COUNT_BY_ROLE = {
    "ingest": PARTITION_COUNT,
    "graph": SHARD_COUNT,
    "tabular": SHARD_COUNT,
    "train": 1,
    "alert": 1,
}


def send_days(topics, days):
    """Send the payments of `days`, and one invalid message per day.

    After the stream's last day, each partition gets a later event, which closes that day's slice.
    """
    is_last_day = days[-1] == DAY_COUNT - 1
    closing_events = [build_edge(DAY_COUNT, 60)] * PARTITION_COUNT if is_last_day else []
    invalid_messages = [b"invalid"] * len(days)
    topics.send_messages("edges", [*generate_payments(days), *closing_events, *invalid_messages])


@dataclass(frozen=True)
class StoredResults:
    """The contents of a store that must not depend on the number of workers or on faults."""

    event_ids: list
    node_scores: list
    event_scores: list
    alerts: list

    @classmethod
    def from_store(cls, store):
        def read_sorted_rows(kind, *sort_keys, detector=""):
            table = store.files.read_slices(kind, last=FIRST_DAY + DAY_COUNT - 1, detector=detector)
            return table.sort_by([(key, "ascending") for key in ("slice", *sort_keys)]).to_pylist()

        alerts = [decode_alert(alert.payload) for alert in read_alerts(store)]
        return cls(
            [row["event_id"] for row in read_sorted_rows("edges")],
            read_sorted_rows("node_scores", "id", detector="graph"),
            read_sorted_rows("event_scores", "event_key", detector="tabular"),
            [
                {
                    "alert_id": alert.alert_id,
                    "case_id": alert.case_id,
                    "score": alert.score,
                    "threshold": alert.threshold,
                    "ego_nodes": " ".join(alert.evidence.ego_graph.nodes),
                }
                for alert in alerts
            ],
        )

    def assert_matches(self, expected):
        assert self.event_ids == expected.event_ids
        assert len(self.event_ids) == DAY_COUNT * EVENTS_PER_DAY
        for name in ("node_scores", "event_scores", "alerts"):
            actual_rows, expected_rows = getattr(self, name), getattr(expected, name)
            assert len(actual_rows) == len(expected_rows) > 0, name
            for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
                assert actual_row == {
                    key: pytest.approx(value, abs=1e-4) if isinstance(value, float) else value
                    for key, value in expected_row.items()
                }


class Cluster:
    def __init__(self, egowatch, topics, location, catalogue):
        self.topics = topics
        self.location = location
        self.catalogue = catalogue
        self.workers_by_role = defaultdict(list)
        self._egowatch = egowatch

    @property
    def all_workers(self):
        return [worker for workers in self.workers_by_role.values() for worker in workers]

    @property
    def store_options(self):
        catalogue_options = ["--catalogue", self.catalogue] if self.catalogue else []
        return ["--store", self.location, *catalogue_options]

    def open_store(self, **options):
        return Store(self.location, self.catalogue, **options)

    def start_command(self, *arguments, **launch_options):
        return self._egowatch(*arguments, *self.store_options, **launch_options)

    def start_worker(self, role, *options, patches=()):
        arguments = ["run", "--role", role, "--session-timeout", "3s", *self.topics.options]
        worker = self.start_command(
            *arguments, *SERVICE_OPTIONS, *options, patches=[*_WORKER_PATCHES, *patches]
        )
        self.workers_by_role[role].append(worker)
        return worker

    def remove_exited_workers(self):
        for workers in self.workers_by_role.values():
            workers[:] = [worker for worker in workers if worker.is_alive()]

    def copy_models(self, source_path):
        """Add every model of the store at `source_path`, as if this cluster had trained it."""
        with Store(source_path) as source_store, self.open_store(create=True) as store:
            source_registry, registry = ModelRegistry(source_store), ModelRegistry(store)
            for record in source_registry.list_records():
                content = source_registry._read_content(record)
                candidate = Candidate(
                    record.detector, record.method, content, record.summary, Decision(True, "")
                )
                file = registry.stage_model(candidate, record.training_slice)
                with store.commit() as commit:
                    registry.add_model(commit, candidate, file, record.version)

    def wait_until(self, condition):
        """Wait for `condition`, and fail if a worker exits."""
        return wait_until(condition, *self.all_workers)

    def wait_for_rebalance(self):
        """Wait until each role's partitions are divided evenly between its workers."""

        def is_balanced(role, workers):
            assignments = [get_assignment(worker) for worker in workers]
            if None in assignments:
                return False
            distinct_count = len(set().union(*assignments))
            sizes = [len(assignment) for assignment in assignments]
            is_partitioned = distinct_count == sum(sizes) == _PARTITION_COUNT_BY_ROLE[role]
            return is_partitioned and max(sizes) - min(sizes) <= 1

        self.wait_until(
            lambda: all(
                is_balanced(role, workers)
                for role, workers in self.workers_by_role.items()
                if workers
            )
        )

    def wait_for_day(self, day):
        """Wait until the alert stage has completed `day`, and every outbox is empty."""
        with self.open_store() as store:
            self.wait_until(lambda: get_completed_slice(store, ALERT_STAGE) >= FIRST_DAY + day)
            self.wait_until(lambda: not any(get_store_status(store).unpublished.values()))

    def assert_matches_store(self, reference_path):
        """Assert that the store and the topics have the results of `reference_path`, once each."""
        self.wait_for_day(DAY_COUNT - 1)
        with self.open_store() as store, Store(reference_path) as reference:
            message_count = DAY_COUNT * (EVENTS_PER_DAY + 1) + PARTITION_COUNT
            self.wait_until(lambda: get_store_status(store).counts["messages"] >= message_count)
            self.wait_for_day(DAY_COUNT - 1)
            results, counts = StoredResults.from_store(store), get_store_status(store).counts
            results.assert_matches(StoredResults.from_store(reference))
            assert counts == get_store_status(reference).counts
            # Deduplication by event_id must not conceal a message that was processed twice.
            assert counts["duplicates"] == counts["late"] == 0
        self.wait_until(lambda: len(self.topics.read_messages("alerts")) >= len(results.alerts))
        assert get_alert_ids(self.topics.read_messages("alerts")) == get_alert_ids(results.alerts)
        self.wait_until(lambda: len(self.topics.read_messages("rejects")) >= DAY_COUNT)
        origins = [reject["origin"] for reject in self.topics.read_messages("rejects")]
        assert len(origins) == len(set(origins)) == DAY_COUNT


def get_assignment(worker):
    """Return the shards or input partitions that `worker` last logged, or None if it has not."""
    assignments = [log["shards"] for log in worker.find_logs("assigned")]
    assignments += [log["partitions"] for log in worker.find_logs("reading")]
    return assignments[-1] if assignments else None
