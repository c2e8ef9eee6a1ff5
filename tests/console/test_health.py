import pytest
from playwright.sync_api import expect

from egowatch.snapshots.store.identity import MARKER_FILE
from egowatch.stream.output_directory import open_run
from egowatch.stream.training.registry import ModelRegistry
from tests.console.store_builders import add_alerts, add_model


def test_pinned_model_is_named_although_the_table_omits_it(store, console_client):
    assert "Serving: no model yet" in console_client.get("/health").text
    for version in range(1, 203):
        add_model(store, version)
    ModelRegistry(store).pin_model(1)
    assert "<b>graph</b> version 1 (trees, pinned)" in console_client.get("/health").text


def test_console_follows_an_overwritten_run(store, console_client):
    add_alerts(store, {"entity": "old-account"})
    assert "old-account" in console_client.get("/").text
    with open_run(store.storage.directory, {}, overwrite=True) as new_store:
        add_alerts(new_store, {"entity": "new-account"})
        page = console_client.get("/").text
        assert "new-account" in page and "old-account" not in page
        # Closing the old catalogue must not delete the new one's write-ahead log.
        assert (store.storage.directory / "catalogue.sqlite-wal").stat().st_size > 0
    assert console_client.post("/alerts/alert-0", verdict="confirmed", analyst="a").status == 303
    (store.storage.directory / MARKER_FILE).unlink()
    assert "a replay is replacing it" in console_client.get("/").text


@pytest.mark.browser
@pytest.mark.xdist_group("browser")
def test_page_refreshes_itself_and_reports_a_failed_refresh(store, console_client, page):
    page.clock.install()
    page.goto(f"{console_client.url}health")
    expect(page.locator("#health time")).not_to_be_empty()
    page.route("**/health", lambda route: route.abort(), times=1)
    page.clock.fast_forward(5_000)
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    add_model(store, 7)
    page.clock.fast_forward(5_000)
    expect(page.locator("#serving-models")).to_contain_text("graph version 7")
    expect(page.get_by_role("alert")).to_have_count(0)
