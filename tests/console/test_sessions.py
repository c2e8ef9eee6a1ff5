import json
import time

import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.audit_log import iterate_entries
from egowatch.snapshots.store.repositories.cases import list_verdicts
from egowatch.snapshots.store.repositories.sessions import list_sessions
from tests.console.client import CookieClient
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts

TOKEN = "sixteen-characters-and-more"
NEW_TOKEN = "another-sixteen-characters"


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    return tmp_path / "token"


@pytest.fixture
def client(store, start_console, token_file):
    add_alerts(store, {})
    return CookieClient(start_console(store, token_file).url)


def sign_in(client, name="Ann", token=TOKEN, **fields):
    response = client.post("/sign-in", token=token, analyst=name, **fields)
    assert response.status == 303
    return response


def test_sign_in_redirects_locally_and_starts_an_expiring_named_session(store, client, monkeypatch):
    for target, expected in {
        "/?search=a%26b": "/?search=a%26b",
        "//localhost": "/localhost",
    }.items():
        response = sign_in(client, then=target)
        assert response.headers["Location"] == expected
    assert "HttpOnly" in response.headers["Set-Cookie"]
    (session,), (cookie_value,) = list_sessions(store), client.cookies.values()
    assert cookie_value not in repr(session) and TOKEN not in repr(session) + cookie_value

    client.post("/alerts/alert-0", verdict="confirmed", analyst="another name")
    assert list_verdicts(store, ["alert-0"])[0].analyst == "Ann"
    time_after_expiry = time.time() + 12 * 3600 + 1
    monkeypatch.setattr(time, "time", lambda: time_after_expiry)
    assert client.get("/").status == 401
    assert client.post("/alerts/alert-0", verdict="dismissed").status == 401
    assert client.post("/sign-out").headers["Location"] == "/"


def test_sign_in_page_leads_to_the_queue(client, console_client):
    assert 'name="then" value="/"' in client.get("/sign-in").text
    sign_in(client, then="/sign-in")
    assert client.get("/sign-in").headers["Location"] == "/"
    assert console_client.get("/sign-in").headers["Location"] == "/"


@ON_BOTH_CATALOGUES
def test_sign_out_revokes_a_copied_cookie_on_every_replica(
    store, catalogue_url, client, start_console, token_file
):
    colleague = CookieClient(client.url)
    sign_in(client)
    sign_in(colleague, "Bob")
    with Store(store.storage.location, catalogue_url) as replica_store:
        copy = CookieClient(start_console(replica_store, token_file).url, dict(client.cookies))
        assert copy.get("/alerts.csv").status == 200
        client.post("/sign-out")
        assert client.cookies == {}
        assert copy.get("/alerts.csv").status == 401
    assert colleague.get("/").status == 200


def test_changed_token_file_ends_its_sessions_without_a_restart(client, token_file):
    sign_in(client)
    token_file.write_text("")  # as while the file is being rewritten
    assert client.get("/").status == client.get("/", {"Authorization": "Bearer "}).status == 401
    token_file.write_text(TOKEN)
    assert client.get("/").status == 200

    token_file.write_text(NEW_TOKEN)
    assert client.get("/", {"Authorization": f"Bearer {TOKEN}"}).status == 401
    colleague = CookieClient(client.url)
    sign_in(colleague, "Bob", NEW_TOKEN)
    assert colleague.get("/").status == 200
    token_file.write_text(TOKEN)
    assert client.get("/").status == colleague.get("/").status == 401


def test_consoles_on_one_host_keep_separate_sessions(
    store, client, start_console, token_file, tmp_path
):
    (tmp_path / "new-token").write_text(NEW_TOKEN)
    with Store(tmp_path / "other", create=True) as other_store:
        other_store_client = CookieClient(
            start_console(other_store, token_file).url, client.cookies
        )
        other_token_client = CookieClient(
            start_console(store, tmp_path / "new-token").url, client.cookies
        )
        sign_in(client)
        assert other_store_client.get("/").status == other_token_client.get("/").status == 401
        sign_in(other_store_client)
        sign_in(other_token_client, token=NEW_TOKEN)
        other_store_client.post("/sign-out")
        assert client.get("/").status == other_token_client.get("/").status == 200


def test_command_lists_and_revokes_sessions(store, client):
    def run_command(*arguments):
        return CliRunner().invoke(app, ["sessions", "--store", store.storage.location, *arguments])

    colleague = CookieClient(client.url)
    sign_in(client)
    sign_in(colleague, "Bob")
    assert [json.loads(line)["name"] for line in run_command().stdout.splitlines()] == [
        "Ann",
        "Bob",
    ]
    assert "no user named 'ann'" in str(run_command("--revoke", "ann").exception)
    run_command("--revoke", "Ann")
    assert (client.get("/").status, colleague.get("/").status) == (401, 200)
    run_command("--revoke-all")
    assert colleague.get("/").status == 401
    assert [entry.details for entry in iterate_entries(store, actions=["sign_out"])] == [
        {"name": name, "reason": "revoked"} for name in ("Ann", "Bob")
    ]


def test_failed_sign_ins_add_a_bounded_number_of_audit_entries(store, client):
    for _ in range(65):
        assert client.post("/sign-in", token="incorrect", analyst="Ann").status == 401
    # The attempts may span two of the limit's minutes.
    assert 30 <= len(list(iterate_entries(store))) <= 60
    sign_in(client)
