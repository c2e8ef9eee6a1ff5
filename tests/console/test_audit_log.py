import getpass
import json

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.snapshots.store.repositories.audit_log import iterate_entries
from egowatch.stream.maintenance.erasure import erase_entity
from egowatch.stream.training.promotion import Decision
from egowatch.stream.training.registry import Candidate, ModelRegistry
from tests.console.client import CookieClient
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts

TOKEN = "sixteen-characters-and-more"


@pytest.fixture
def client(store, start_console, tmp_path):
    add_alerts(store, {}, {})
    (tmp_path / "token").write_text(TOKEN)
    client = CookieClient(start_console(store, tmp_path / "token").url)
    client.post("/sign-in", token=TOKEN, analyst="Ann")
    return client


@ON_BOTH_CATALOGUES
def test_command_prints_sign_ins_verdicts_and_exports(store, catalogue_url, client):
    client.post("/alerts/alert-0", verdict="confirmed")
    assert client.post("/alerts/alert-0", verdict="dismissed", seen=0).status == 409
    client.post("/alerts/alert-0", undo=1)
    client.get("/alerts.csv", status="all", since="1970-01-01")
    client.get("/alerts/alert-1/graph.graphml")
    client.post("/sign-out")
    client.post("/sign-in", token="incorrect", analyst="Ann")

    def read_entries(*arguments):
        arguments = ["audit", "--store", store.storage.location, *arguments]
        result = CliRunner().invoke(app, arguments, env={"EGOWATCH_CATALOGUE": catalogue_url})
        return [json.loads(line) for line in result.stdout.splitlines()]

    entries, address = read_entries(), {"address": "127.0.0.1"}
    subject = {"case_id": "case-0", "alert_id": "alert-0", "alert_count": 1}
    filters = {"status": "all", "since": "1970-01-01"}
    assert [(entry["actor"], entry["action"], entry["details"]) for entry in entries] == [
        ("Ann", "sign_in", address | {"role": "analyst"}),
        ("Ann", "verdict", subject | {"verdict": "confirmed"}),
        ("Ann", "verdict", subject | {"verdict": "undone"}),
        ("Ann", "export", address | {"format": "csv", "filters": filters, "has_search": False}),
        ("Ann", "export", address | {"format": "graphml", "scope": "alert", "alert_id": "alert-1"}),
        ("Ann", "sign_out", {"name": "Ann", "reason": "signed out"}),
        ("", "sign_in_failed", address | {"reason": "the token is incorrect"}),
    ]
    assert {entry["authentication"] for entry in entries} == {"token"}
    assert read_entries("--action", "export", "--after", "4") == entries[4:5]


def test_model_changes_record_the_serving_version(store):
    registry = ModelRegistry(store)
    for is_promoted in (True, True, False):
        candidate = Candidate("graph", "trees", b"model", {}, Decision(is_promoted, ""))
        with store.commit() as commit:
            registry.add_model(commit, candidate, registry.stage_model(candidate, 0))
    registry.pin_model(1)
    registry.unpin_model("graph")
    registry.roll_back("graph")
    registry.promote_model(3)
    user = getpass.getuser()
    assert [
        (entry.actor, entry.action, entry.details["version"], entry.details["serving_version"])
        for entry in iterate_entries(store)
    ] == [
        ("egowatch", "model_promoted", 1, 1),
        ("egowatch", "model_promoted", 2, 2),
        (user, "model_pinned", 1, 1),
        (user, "model_unpinned", 1, 2),
        (user, "model_rolled_back", 1, 1),
        (user, "model_promoted", 3, 3),
    ]


@ON_BOTH_CATALOGUES
def test_erasure_keeps_the_entries_but_no_id_of_the_entity(store, client):
    client.post("/alerts/alert-0", verdict="confirmed", note="called acct-0")
    client.post("/alerts/alert-1", verdict="dismissed")
    client.get("/alerts.csv", search="acct-0")
    client.get("/alerts/alert-0/graph.graphml")
    store.acquire_exclusive_lease()
    erase_entity(store, "acct-0")
    entries = list(iterate_entries(store))
    assert [entry.action for entry in entries] == [
        *("sign_in", "verdict", "verdict", "export", "export"),
        *("erasure_started", "erasure_finished"),
    ]
    assert entries[2].details["alert_id"] == "alert-1"
    assert entries[-1].details["counts"]["alerts"] == 1
    assert not any(text in repr(entries) for text in ("acct-0", "alert-0", "case-0"))


def test_read_only_catalogue_exports_only_without_sign_in(store, client, console_client):
    engine = store.database._engine
    sa.event.listen(
        engine, "checkout", lambda connection, *_: connection.execute("PRAGMA query_only=1")
    )
    assert "acct-0" in console_client.get("/alerts.csv").text
    assert client.get("/").status == 200
    for path in ("/alerts.csv", "/alerts/alert-0/graph.graphml"):
        response = client.get(path)
        assert response.status == 503 and "acct-0" not in response.text
