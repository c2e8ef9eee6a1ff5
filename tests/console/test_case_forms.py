"""Verdicts, undos and assignments over HTTP, through two replicas of the console."""

import html
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue import transaction
from egowatch.snapshots.store.repositories.case_summaries import read_case_summaries
from egowatch.snapshots.store.repositories.cases import list_verdicts
from egowatch.stream.alerting import verdicts
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts

PATH = "/alerts/alert-0"


@pytest.fixture
def second_replica(store, catalogue_url, start_console):
    with Store(store.storage.location, catalogue_url) as second_store:
        yield start_console(second_store)


def get_current_verdicts(store, *alert_ids):
    return {
        record.alert_id: (record.verdict, record.analyst, record.note)
        for record in list_verdicts(store, alert_ids)
    }


def get_action_seq(response):
    return re.search(r"decided=(\d+)", response.headers["Location"])[1]


def read_field(page, name):
    return re.search(rf'name="{name}" value="(.*?)"', page)[1]


def extract_text(response):
    return " ".join(html.unescape(re.sub("<.*?>", "", response.text)).split())


@ON_BOTH_CATALOGUES
def test_one_of_two_simultaneous_verdicts_is_rejected_with_the_other(
    store, console_client, second_replica, monkeypatch
):
    add_alerts(store, {})
    # Each request has read the store before either commits.
    barrier, build_labels = threading.Barrier(2, timeout=60), verdicts.build_verdict_labels

    def wait_then_build_labels(*arguments):
        barrier.wait()
        return build_labels(*arguments)

    monkeypatch.setattr(verdicts, "build_verdict_labels", wait_then_build_labels)

    def post_verdict(client, analyst):
        return client.post(PATH, verdict="confirmed", analyst=analyst, note=f"by {analyst}", seen=0)

    with ThreadPoolExecutor(2) as executor:
        responses = executor.map(post_verdict, [console_client, second_replica], ["Ann", "Bob"])
    accepted, rejected = sorted(responses, key=lambda response: response.status)
    assert (accepted.status, rejected.status) == (303, 409)
    (verdict,) = list_verdicts(store, ["alert-0"])
    assert (
        f"acct-0 (graph, 1970-01-01) is now confirmed by {verdict.analyst} by {verdict.analyst}"
        in extract_text(rejected)
    )
    assert "by Ann" in rejected.text and "by Bob" in rejected.text
    assert len(store.files.list_files("inbox_labels")) == 1


@ON_BOTH_CATALOGUES
def test_undo_restores_earlier_verdicts_and_keeps_a_colleagues_later_one(
    store, console_client, second_replica
):
    add_alerts(store, *[{"case_id": "ring"}] * 3)
    alert_ids = ["alert-0", "alert-1", "alert-2"]
    second_replica.post(PATH, verdict="dismissed", analyst="Bob", note="payroll")
    response = console_client.post(PATH, verdict="confirmed", analyst="Ann", alert=alert_ids)
    action_seq = get_action_seq(response)
    second_replica.post("/alerts/alert-1", verdict="dismissed", analyst="Bob", note="later")
    assert second_replica.post(PATH, undo=action_seq, analyst="Bob").status == 422
    assert console_client.post(PATH, undo=action_seq, analyst="Ann").status == 303
    expected = {
        "alert-0": ("dismissed", "Bob", "payroll"),
        "alert-1": ("dismissed", "Bob", "later"),
        "alert-2": ("withdrawn", "Ann", ""),
    }
    assert get_current_verdicts(store, *alert_ids) == expected
    labels = store.files.read_slices("inbox_labels").sort_by("known_at").to_pylist()
    assert {row["id"]: row["label"] for row in labels} == {"acct-0": 0, "acct-1": 0, "acct-2": None}
    assert console_client.post(PATH, undo=action_seq, analyst="Ann").status == 409
    assert get_current_verdicts(store, *alert_ids) == expected
    assert "1 open, 2 dismissed" in console_client.get("/").text


@ON_BOTH_CATALOGUES
def test_whole_case_verdict_covers_every_alert_that_the_page_counted(
    store, console_client, monkeypatch
):
    monkeypatch.setattr(transaction, "_MAX_LIST_PARAMETERS", 40)
    add_alerts(store, *[{"case_id": "ring"}] * 130)
    page = console_client.get(PATH).text
    assert "129 other open alerts" in page
    form = {name: read_field(page, name) for name in ("seen", "whole_case")}
    add_alerts(store, {"case_id": "ring"}, first_index=130)
    response = console_client.post(PATH, verdict="confirmed", analyst="Ann", **form)
    assert response.headers["Location"].startswith("/alerts/alert-130?")
    case = read_case_summaries(store, ["ring"])["ring"]
    assert (case.status, case.confirmed_count, case.open_count) == ("open", 130, 1)
    # This form would otherwise cover only its own alert, since the others are no longer open.
    stale = console_client.post("/alerts/alert-130", verdict="dismissed", analyst="Bob", **form)
    assert stale.status == 409 and "120 more alerts have changed" in stale.text
    console_client.post(PATH, undo=get_action_seq(response), analyst="Ann")
    assert read_case_summaries(store, ["ring"])["ring"].open_count == 131


@ON_BOTH_CATALOGUES
def test_one_analyst_takes_a_case_and_a_colleagues_next_case_skips_it(
    store, console_client, second_replica
):
    add_alerts(store, {}, {}, {})

    def take_case(client, analyst):
        return client.post("/alerts/alert-1", assign="true", assignee=analyst, analyst=analyst)

    with ThreadPoolExecutor(2) as executor:
        responses = executor.map(take_case, [console_client, second_replica], ["Ann", "Bob"])
    assert sorted(response.status for response in responses) == [303, 409]
    response = console_client.post(PATH, verdict="dismissed", analyst="Zoë; 2nd line")
    assert response.headers["Location"].startswith("/alerts/alert-2?")
