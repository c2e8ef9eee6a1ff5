import random
from collections import defaultdict
from datetime import date
from itertools import product

import pytest
import sqlalchemy as sa

from egowatch.console.queue import AlertQueue, QueueFilters
from egowatch.snapshots.store.repositories import alert_queue
from egowatch.stream.alerting.casework import add_comment, assign_case
from egowatch.stream.alerting.verdicts import record_verdict
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts


def list_entities(store, **filters):
    page = AlertQueue(store, QueueFilters(**filters), "Ann").read_page()
    return [entry.alert.entity for entry in page.entries]


def list_expected_groups(rows, group, status, sort):
    """Return the queue's rows, each as the list of its alerts."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[f"{group}_id"]].append(row)

    def get_status(members):
        verdicts = {row["verdict"] or "open" for row in members}
        return next(name for name in ("open", "confirmed", "dismissed") if name in verdicts)

    def get_sort_key(members):
        last_slice = max(row["slice"] for row in members) if sort == "newest" else 0
        return last_slice, max(row["threshold_margin"] for row in members), members[0]["seq"]

    matches = (members for members in groups.values() if status in ("all", get_status(members)))
    return sorted(matches, key=get_sort_key, reverse=True)


@ON_BOTH_CATALOGUES
def test_paging_in_both_directions_returns_each_match_once_in_order(store):
    rng = random.Random(0)
    rows = [
        {
            "seq": index + 1,
            "alert_id": f"alert-{index}",
            "case_id": f"case-{min(rng.randrange(60), 45)}",
            "threshold_margin": rng.choice([-1e-7, 0.1, 1 / 3, 2.0]),
            "slice": rng.randrange(-2, 3),
            "verdict": rng.choice([None, "dismissed", "confirmed"]),
        }
        for index in range(70)
    ]
    add_alerts(store, *rows[:40])
    add_alerts(store, *rows[40:])
    statuses = ("open", "confirmed", "dismissed", "all")
    for sort, group, status in product(("priority", "newest"), ("case", "alert"), statuses):
        expected = list_expected_groups(rows, group, status, sort)
        queue = AlertQueue(store, QueueFilters(status=status, sort=sort, group=group))
        pages = [queue.read_page(size=7)]
        while pages[-1].next_cursor:
            pages.append(queue.read_page(pages[-1].next_cursor, size=7))
        entries = [entry for page in pages for entry in page.entries]
        assert queue.count_matches(pages[0]) == len(expected)
        for entry, members in zip(entries, expected, strict=True):
            assert entry.alert.alert_id in [row["alert_id"] for row in members]
            assert status in ("all", entry.status)
            assert group == "alert" or entry.case.alert_count == len(members)
        page = pages.pop()
        while pages:
            page = queue.read_page(page.previous_cursor, backward=True, size=7)
            assert page.entries == pages.pop().entries


def test_verdicts_and_new_alerts_repeat_no_case_on_a_later_page(store):
    add_alerts(store, *({"case_id": f"case-{index % 4}"} for index in range(8)))
    queue = AlertQueue(store, QueueFilters())
    first_page = queue.read_page(size=2)
    record_verdict(store, ["alert-0", "alert-1"], "dismissed", "a colleague")
    add_alerts(store, {"case_id": "case-0", "slice": 1}, first_index=8)
    second_page = queue.read_page(first_page.next_cursor)
    assert [entry.case.case_id for entry in second_page.entries] == ["case-2", "case-3"]
    assert list_entities(store, sort="newest") == ["acct-4", "acct-5", "acct-2", "acct-3"]


@ON_BOTH_CATALOGUES
@pytest.mark.parametrize("group", ["case", "alert"])
def test_filters_select_the_matching_alert(store, group):
    overrides = [
        {"detector": "tabular"},
        {"explore": True},
        {"slice": 1},
        {"entity_kind": "card"},
        {"entity_kind": "card_reader", "amount": 99.99},
        {"amount": 100.0},
    ]
    # Each case also has an alert of higher priority that matches no filter.
    add_alerts(store, *overrides, {"verdict": "dismissed"})
    decoys = ({"case_id": f"case-{index}", "threshold_margin": 1.0} for index in range(6))
    add_alerts(store, *decoys, first_index=10)
    filter_sets = [
        {"detector": "tabular"},
        {"detector": "explore"},
        {"since": date(1970, 1, 2), "until": date(1970, 1, 2)},
        {"kind": "card"},
        {"max_amount": 99.99},
        {"min_amount": 100.0},
        {"status": "dismissed"},
    ]
    for index, filters in enumerate(filter_sets):
        assert list_entities(store, group=group, **filters) == [f"acct-{index}"]
    for index in range(6):
        assign_case(store, f"case-{index}", "Ann", "Bob" if index else "Ann", "")
    assert list_entities(store, group=group, assigned="mine")[0] == "acct-10"
    assert len(list_entities(store, group=group, assigned="mine")) == 1 + (group == "alert")
    assert list_entities(store, group=group, assigned="nobody", status="all") == ["acct-6"]


@ON_BOTH_CATALOGUES
def test_search_matches_ids_substrings_and_the_words_of_notes_in_any_status(store, monkeypatch):
    case_alerts = ({"entity": entity, "case_id": "ring"} for entity in ("7", "77"))
    add_alerts(store, *case_alerts, {"entity": "A_100%"}, {}, {})
    record_verdict(store, "alert-3", "dismissed", "an analyst", "A Known payroll run")
    add_comment(store, "case-4", "an analyst", "ÉCOLE an der Straße")
    expected = {
        " 7 ": ["7"],
        "*7": ["7", "77"],
        "ring": ["7", "77"],
        "alert-2": ["A_100%"],
        "a_1": ["A_100%"],
        "%": ["A_100%"],
        "PAYROLL known": ["acct-3"],
        "strasse école": ["acct-4"],
        "payroll école": [],
        "' OR 1=1 --": [],
    }
    for max_listed_entities in (0, 10):
        monkeypatch.setattr(alert_queue, "_MAX_LISTED_ENTITIES", max_listed_entities)
        assert {
            text: list_entities(store, search=text, group="alert") for text in expected
        } == expected
        assert {text: list_entities(store, search=text) for text in expected} == expected | {
            "*7": ["7"]
        }
    assert list_entities(store, search="77") == ["77"]


@pytest.mark.parametrize("sort", ["priority", "newest"])
def test_sqlite_scans_only_covering_indexes_for_every_filter(store, sort):
    add_alerts(store, {}, {})
    executions = []
    filter_sets = [
        {},
        {"status": "confirmed"},
        {"detector": "explore"},
        {"search": "cc"},
        {"kind": "card", "min_amount": 1.0, "assigned": "nobody"},
    ]
    with store.database.open_connection() as connection:
        sa.event.listen(
            connection.engine, "before_cursor_execute", lambda *args: executions.append(args)
        )
        for filters, group in product(filter_sets, ("case", "alert")):
            queue = AlertQueue(store, QueueFilters(sort=sort, group=group, **filters))
            queue.count_matches(queue.read_page(size=1))
        for _, _, sql, parameters, *_ in list(executions):
            plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", parameters).scalars(-1)
            scans = [step for step in plan if step.startswith(("SCAN alerts", "SCAN cases"))]
            assert [step for step in scans if "COVERING" not in step] == []
