import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from egowatch.config.oidc import OidcSettings
from egowatch.console.authentication import Authenticator
from egowatch.console.server import serve_until_signal
from egowatch.console.shared_token import TOKEN_VARIABLE
from egowatch.errors import EgowatchError
from egowatch.snapshots.store.repositories.cases import list_verdicts
from tests.console.client import ConsoleClient
from tests.console.store_builders import add_alerts

TOKEN = "sixteen-characters-and-more"


@pytest.fixture
def protected_client(store, start_console, tmp_path):
    add_alerts(store, {})
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    return start_console(store, tmp_path / "token")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_non_loopback_host_requires_a_token_of_minimum_length(host, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(EgowatchError, match="requires a token"):
        Authenticator(host, None, OidcSettings())
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(EgowatchError, match="16 characters"):
        Authenticator(host, None, OidcSettings())
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert Authenticator(host, None, OidcSettings()).requires_sign_in


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_cross_site_requests_are_rejected(store, console_client, headers):
    add_alerts(store, {})
    assert (
        console_client.post("/alerts/alert-0", headers, verdict="dismissed", analyst="a").status
        == 403
    )
    assert console_client.get("/alerts.csv", headers).status == 403
    assert list_verdicts(store, ["alert-0"]) == []


def test_cross_site_navigation_is_allowed_only_for_get(store, console_client):
    add_alerts(store, {})
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    response = console_client.get("/alerts/alert-0", navigation_headers)
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert response.headers["Cache-Control"] == "no-store"
    assert (
        console_client.post(
            "/alerts/alert-0", navigation_headers, verdict="dismissed", analyst="a"
        ).status
        == 403
    )


def test_unauthenticated_requests_get_401_when_a_token_is_set(store, protected_client):
    invalid_headers = [
        {},
        {"Authorization": "Bearer é"},
        {"Cookie": f"egowatch_session={2**32}.00"},
    ]
    for headers in invalid_headers:
        for path in ("/", "/alerts.csv", "/alerts/alert-0/graph.json", "/entity?id=a", "/health"):
            response = protected_client.get(path, headers)
            assert response.status == 401 and "acct-0" not in response.text
        assert protected_client.post("/alerts/alert-0", headers, verdict="dismissed").status == 401
    assert protected_client.post("/sign-in", token="wrong", analyst="a").status == 401
    valid_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "console.example"}
    assert "acct-0" in protected_client.get("/alerts.csv", valid_headers).text


def test_port_in_use_raises_egowatch_error(store, console_client):
    with pytest.raises(EgowatchError, match=r"cannot listen on 127\.0\.0\.1"):
        serve_until_signal(
            store, "127.0.0.1", urlsplit(console_client.url).port, None, OidcSettings(), print
        )


def test_command_serves_on_loopback_without_torch_and_exits_on_sigterm(store, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    add_alerts(store, {})
    code = "import sys; sys.modules['torch'] = None; from egowatch.cli.app import main; main()"
    command = [sys.executable, "-c", code, "console", store.storage.location, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = ConsoleClient(process.stdout.readline().split()[-1])
            assert client.url.startswith("http://127.0.0.1:")
            assert client.get("/health").status == 200
            assert client.post("/alerts/alert-0", verdict="confirmed", analyst="a").status == 303
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
