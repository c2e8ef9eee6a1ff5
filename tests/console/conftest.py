import asyncio
import shutil
import threading
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from egowatch.config.hosts import is_loopback
from egowatch.config.settings import load_settings
from egowatch.console.server import run_server
from egowatch.console.shared_token import TOKEN_VARIABLE
from egowatch.snapshots.store import Store
from tests.console.client import ConsoleClient
from tools.servers import Postgres, find_program


@pytest.fixture
def catalogue_backend():
    """The default backend. `ON_BOTH_CATALOGUES` parametrises a test to override it."""
    return "sqlite"


@pytest.fixture(scope="package")
def postgres_server():
    if not find_program("initdb"):
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture
def catalogue_url(catalogue_backend, request):
    if catalogue_backend == "postgres":
        return request.getfixturevalue("postgres_server").create_catalogue()
    return None


@pytest.fixture
def store_options():
    return {}


@pytest.fixture
def store(tmp_path, catalogue_url, store_options):
    with Store(tmp_path / "store", catalogue_url, create=True) as store:
        store.save_settings(load_settings(store_options))
        yield store


@pytest.fixture
def start_console(monkeypatch):
    """A function that serves a store on loopback, in a background thread, and returns a client."""
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    loop, exit_stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run_coroutine(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    def start_server(store, token_file=None, **oidc_options):
        server = run_server(store, "127.0.0.1", 0, token_file, load_settings(oidc_options).oidc)
        return ConsoleClient(run_coroutine(exit_stack.enter_async_context(server)))

    yield start_server
    run_coroutine(exit_stack.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def console_client(store, start_console):
    return start_console(store)


@pytest.fixture
def open_page():
    """A function that opens a page with its own cookies.

    The test fails on a script error, a content security policy violation or an external request.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=30_000)

        def open_monitored_page():
            page = browser.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda log: "Content Security" in log.text and errors.append(log))
            page.on(
                "request",
                lambda sent: is_loopback(urlsplit(sent.url).hostname) or errors.append(sent),
            )
            return page

        yield open_monitored_page
    assert errors == []


@pytest.fixture
def page(open_page):
    return open_page()
