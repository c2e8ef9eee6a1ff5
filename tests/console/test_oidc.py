from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from egowatch.config.oidc import CLIENT_SECRET_VARIABLE
from egowatch.config.settings import load_settings
from egowatch.console.authentication import Authenticator
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.audit_log import iterate_entries
from egowatch.snapshots.store.repositories.cases import list_verdicts
from egowatch.snapshots.store.repositories.sessions import list_sessions
from tests.console.client import CookieClient
from tests.console.oidc_provider import CLIENT_ID, CLIENT_SECRET, OidcProvider, generate_key
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts


@pytest.fixture
def provider():
    with OidcProvider() as provider:
        yield provider


@pytest.fixture
def oidc_options(provider, monkeypatch, tmp_path):
    (tmp_path / "client-secret").write_text(f"{CLIENT_SECRET}\n")
    monkeypatch.setenv(f"{CLIENT_SECRET_VARIABLE}_FILE", str(tmp_path / "client-secret"))
    return {
        "oidc_issuer": provider.issuer,
        "oidc_client_id": CLIENT_ID,
        "oidc_analyst": "fraud",
        "oidc_viewer": "audit",
    }


@pytest.fixture
def client(store, start_console, oidc_options):
    add_alerts(store, {})
    return CookieClient(start_console(store, **oidc_options).url)


def request_callback_path(client, provider, **query):
    location = client.get("/sign-in/oidc", **query).headers["Location"]
    return urlsplit(provider.authorize(location))._replace(scheme="", netloc="").geturl()


def sign_in(client, provider, **claims):
    provider.claims = claims
    return client.get(request_callback_path(client, provider))


@ON_BOTH_CATALOGUES
def test_replicas_share_the_flow_and_the_session(
    store, catalogue_url, start_console, provider, oidc_options
):
    add_alerts(store, {})
    oidc_options["oidc_redirect_url"] = "https://localhost/sign-in/callback"
    with Store(store.storage.location, catalogue_url) as replica_store:
        first = CookieClient(start_console(store, **oidc_options).url)
        second = CookieClient(start_console(replica_store, **oidc_options).url, first.cookies)
        response = second.get(request_callback_path(first, provider, then="/?search=a%26b"))
        assert response.headers["Location"] == "/?search=a%26b"
        assert "Secure" in response.headers["Set-Cookie"] and len(first.cookies) == 1

        assert first.post("/alerts/alert-0", verdict="confirmed", analyst="bob").status == 303
        assert list_verdicts(store, ["alert-0"])[0].analyst == "ann"
        copy = CookieClient(first.url, dict(first.cookies))
        second.post("/sign-out")
        assert copy.get("/alerts.csv").status == 401
    entries = list(iterate_entries(store))
    assert [(entry.actor, entry.authentication, entry.action) for entry in entries] == [
        ("ann", "oidc", action) for action in ("sign_in", "verdict", "sign_out")
    ]
    assert entries[0].details["subject"] == "user-1"


def test_viewer_can_read_but_not_write_or_export(store, client, provider):
    sign_in(client, provider, roles="audit")
    for path in ("/", "/alerts/alert-0"):
        page = client.get(path).text
        assert "acct-0" in page and 'action="/alerts/' not in page and "Export CSV" not in page
    responses = [
        client.get("/alerts.csv"),
        client.get("/alerts/alert-0/graph.graphml"),
        client.post("/alerts/alert-0", verdict="confirmed"),
        client.post("/alerts/alert-0", comment="true", note="a note"),
    ]
    assert all(response.status == 403 and "analyst role" in response.text for response in responses)
    assert list_verdicts(store, ["alert-0"]) == []
    assert client.post("/sign-out").status == 303 and list_sessions(store) == []


def test_invalid_id_tokens_and_users_without_a_role_are_rejected(store, client, provider):
    for claims, expected_status, expected_text in [
        ({"iss": f"{provider.issuer}/other"}, 401, "iss"),
        ({"aud": "another-client"}, 401, "aud"),
        ({"nonce": "another-nonce"}, 401, "nonce"),
        ({"exp": 1}, 401, "expired"),
        ({"preferred_username": None}, 401, "--oidc-name-claim"),
        ({"roles": None}, 403, "no role"),
        ({"roles": "anti-fraud"}, 403, "no role"),
        ({"roles": ["staff", {"fraud": True}]}, 403, "no role"),
    ]:
        assert sign_in(client, provider, **claims).status == expected_status
        *_, entry = iterate_entries(store, actions=["sign_in_failed"])
        assert expected_text in entry.details["reason"]
    provider.signing_key = generate_key(provider.published_key.kid)
    assert "bad_signature" in sign_in(client, provider).text
    assert list_sessions(store) == [] and client.cookies == {}

    provider.published_key = provider.signing_key = generate_key("rotated")
    assert sign_in(client, provider).status == 303


def test_callback_works_once_and_only_in_the_browser_that_began(client, provider):
    first_tab, second_tab = (request_callback_path(client, provider) for _ in range(2))
    copy, other_browser = CookieClient(client.url, dict(client.cookies)), CookieClient(client.url)
    request_callback_path(other_browser, provider)
    assert other_browser.get(first_tab).status == 401
    assert client.get(first_tab).status == 303
    assert "invalid_grant" in copy.get(first_tab).text
    assert "access_denied" in copy.get(second_tab.replace("code=", "error=access_denied&x=")).text
    assert client.get(second_tab).status == 303


def test_nested_role_claim_and_changed_settings(
    store, client, provider, start_console, oidc_options
):
    sign_in(client, provider)
    changed_console = start_console(store, oidc_role_claim="realm_access.roles", **oidc_options)
    changed = CookieClient(changed_console.url, client.cookies)
    assert changed.get("/").status == 401
    sign_in(changed, provider, realm_access={"roles": ["audit", "fraud"]}, roles=[])
    assert changed.get("/alerts.csv").status == 200


def test_token_works_while_the_provider_fails(store, start_console, oidc_options, tmp_path, caplog):
    (tmp_path / "token").write_text("sixteen-characters-and-more")
    oidc_options["oidc_issuer"] += "/missing"
    client = CookieClient(start_console(store, tmp_path / "token", **oidc_options).url)
    assert client.get("/sign-in/oidc").status == 503 and "404" in caplog.text
    client.post("/sign-in", token="sixteen-characters-and-more", analyst="Bob")
    assert client.get("/").status == 200


def test_incomplete_settings_are_rejected_at_start_up(oidc_options, monkeypatch):
    def create_authenticator(host="127.0.0.1", **overrides):
        return Authenticator(host, None, load_settings(oidc_options | overrides).oidc)

    for overrides, expected_message in [
        ({"oidc_issuer": None}, "needs both"),
        ({"oidc_issuer": "http://provider.example"}, "must be an https URL"),
        ({"oidc_analyst": None, "oidc_viewer": None}, "no user would have a role"),
        ({"oidc_scope": "profile"}, "must include openid"),
        ({"oidc_redirect_url": "https://localhost/"}, "must be /sign-in/callback"),
        ({"host": "0.0.0.0"}, "needs --oidc-redirect-url"),
    ]:
        with pytest.raises(EgowatchError, match=expected_message):
            create_authenticator(**overrides)
    monkeypatch.delenv(f"{CLIENT_SECRET_VARIABLE}_FILE")
    with pytest.raises(EgowatchError, match=CLIENT_SECRET_VARIABLE):
        create_authenticator()


@pytest.mark.browser
@pytest.mark.xdist_group("browser")
def test_browser_signs_in_as_an_analyst_and_then_as_a_viewer(store, client, provider, page):
    def open_case():
        page.goto(f"{client.url}alerts/alert-0")
        page.get_by_role("link", name="Sign in with your organisation").click()
        page.get_by_role("link", name="Continue").click()
        page.wait_for_selector("[data-rendered-scope]")

    open_case()
    page.get_by_role("button", name="Confirm").click()
    expect(page.get_by_role("status")).to_contain_text("You confirmed acct-0")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")

    provider.claims = {"preferred_username": "bob", "roles": ["audit"]}
    open_case()
    expect(page.locator("#case")).to_contain_text("ann confirmed")
    expect(page.locator("main form")).to_have_count(0)
