"""End-to-end tests of the console in Chromium."""

import pytest
from playwright.sync_api import expect

from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cases import list_verdicts
from egowatch.stream.alerting.alert import Reason
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.sampling import sample_labels
from tests.console.store_builders import add_alerts, add_data_file
from tests.streams import (
    DAY,
    build_edge_events,
    generate_transfers,
    read_exported_alerts,
    replay_frames,
)

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]


def press_and_navigate(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_alert_confirmed_by_keyboard_becomes_a_training_example(tmp_path, start_console, page):
    edges, _ = generate_transfers(day_count=6)
    # Without labels only an outlier alerts, so two accounts receive far more on the last day.
    last_day = edges[edges.ts >= 5 * 86_400]
    edges.loc[last_day.index[:60], "dst"] = ["acct-mule-1", "acct-mule-2"] * 30
    run_directory = replay_frames(tmp_path, edges)
    with Store(run_directory) as store:
        settings = store.get_settings()
        page.goto(f"{start_console(store).url}?detector=graph")
        page.keyboard.press("j")
        page.keyboard.press("j")
        press_and_navigate(page, "Enter")
        (alert,) = (
            alert for alert in read_exported_alerts(run_directory) if alert["alert_id"] in page.url
        )
        expect(page.locator("h1")).to_contain_text(alert["entity"])
        expect(page.locator("[data-reason]")).to_have_count(len(alert["reasons"]))
        expect(page.locator("[data-panel] svg").first).to_be_visible()
        expect(page.locator("[data-panel] tr.highlighted").first).to_be_visible()

        page.wait_for_selector("[data-rendered-scope]")
        nodes = alert["evidence"]["ego_graph"]["nodes"]
        assert page.evaluate("egoGraph.nodes().map(node => node.data('name'))") == nodes
        page.click("#canvas", position=page.evaluate("egoGraph.nodes()[1].renderedPosition()"))
        expect(page.locator("#node-details")).to_contain_text(nodes[1])

        page.get_by_label("Your name").fill("an analyst")
        for key in ("Enter", "Escape", "n", *"called", "Escape"):
            page.keyboard.press(key)
        press_and_navigate(page, "c")
        expect(page.get_by_role("status")).to_contain_text(f"You confirmed {alert['entity']}")
        (verdict,) = list_verdicts(store, [alert["alert_id"]])
        assert (verdict.verdict, verdict.analyst, verdict.note) == (
            "confirmed",
            "an analyst",
            "called",
        )

        EventBuffer(store, settings.pipeline).add_events(
            build_edge_events(("a", "b", 6.5), ("a", "b", 7.5))
        )
        while SnapshotWriter(store, settings).close_slices(7):
            pass
        (example,) = sample_labels(store, settings, 7, MIN_SLICE).to_pylist()
        day_of_month = 1 + example["slice"] * settings.pipeline.slice // DAY
        slice_start = f"1970-01-{day_of_month:02}T00:00:00Z"
        assert (example["id"], slice_start) == (alert["entity"], alert["slice_start"])
        assert example["label"] == 1


def test_sign_in_search_case_dismissal_and_undo(store, start_console, page, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    case = {"case_id": "ring", "neighbour": markup}
    add_alerts(store, {}, case | {"entity": "#mule[1]"}, case | {"entity": "#mule[2]"})
    (tmp_path / "token").write_text("sixteen-characters-and-more")
    page.goto(start_console(store, tmp_path / "token").url)
    page.get_by_label("Your name").fill("an analyst")
    page.get_by_label("token").fill("sixteen-characters-and-more")
    press_and_navigate(page, "Enter")

    page.keyboard.type("/mule")
    press_and_navigate(page, "Enter")
    expect(page.locator("[data-rows] tr")).to_have_count(1)
    with page.expect_navigation():
        page.click("[data-rows] .reasons")
    page.wait_for_selector("[data-rendered-scope=alert]")
    page.keyboard.press("g")
    page.wait_for_selector("[data-rendered-scope=case]")
    page.click("#canvas", position=page.evaluate("egoGraph.nodes()[1].renderedPosition()"))
    expect(page.locator("#node-details")).to_contain_text(f"{markup} · labelled anomalous · 2 in")

    page.keyboard.press("Control+c")
    expect(page.get_by_label("Your name")).to_have_count(0)
    page.keyboard.press("a")
    press_and_navigate(page, "d")
    expect(page.locator("[data-rows] tr")).to_contain_text("dismissed")
    press_and_navigate(page, "u")
    verdicts = list_verdicts(store, ["alert-0", "alert-1", "alert-2"])
    assert sorted((record.alert_id, record.verdict) for record in verdicts) == [
        (alert_id, verdict)
        for alert_id in ("alert-1", "alert-2")
        for verdict in ("dismissed", "withdrawn")
    ]


def test_two_analysts_on_one_case_lose_no_draft_and_no_verdict(store, console_client, open_page):
    add_alerts(store, *[{"case_id": "ring"}] * 3, {})
    ann, bob = open_page(), open_page()
    for page, name in ((ann, "Ann"), (bob, "Bob")):
        page.goto(f"{console_client.url}alerts/alert-0")
        page.get_by_label("Your name").fill(name)
        page.get_by_label("Note").fill(f"{name}'s findings")
    ann.check("[value=alert-1][type=checkbox]")

    def expect_draft():
        expect(ann.get_by_label("Note")).to_have_value("Ann's findings")
        expect(ann.get_by_label("Your name")).to_have_value("Ann")
        expect(ann.locator("[type=checkbox]:checked")).to_have_value("alert-1")

    ann.get_by_role("link", name="payee").first.click()
    ann.wait_for_url("**/entity?id=payee")
    ann.go_back()
    expect_draft()
    for fail_request, message in (
        (lambda route: route.abort(), "did not answer"),
        (lambda route: route.fulfill(status=401), "sign-in has expired"),
    ):
        ann.route("**/alerts/alert-0", fail_request, times=1)
        ann.get_by_role("button", name="Confirm").click()
        expect(ann.get_by_role("alert")).to_contain_text(message)
    ann.reload()
    expect_draft()

    bob.keyboard.press("Escape")
    press_and_navigate(bob, "d")
    ann.keyboard.press("c")
    expect(ann.get_by_role("alert")).to_contain_text("acct-0 (graph, 1970-01-01) is now dismissed")
    expect(ann.get_by_role("alert")).to_contain_text("Bob's findings")
    expect_draft()
    press_and_navigate(ann, "c")

    # Bob's page still offers to undo the verdict that Ann has replaced.
    bob.keyboard.press("u")
    expect(bob.get_by_role("alert")).to_contain_text("is now confirmed by Ann")
    bob.reload()
    expect(bob.get_by_role("status")).to_contain_text("You dismissed acct-0")
    expect(bob.get_by_role("button", name="Undo")).to_have_count(0)
    press_and_navigate(ann, "u")
    expect(ann.locator("#verdict h2")).to_contain_text("now dismissed by Bob")
    expect(ann.get_by_label("Note")).to_have_value("")
    press_and_navigate(ann, "t")
    bob.keyboard.press("t")
    expect(bob.get_by_role("alert")).to_contain_text("now assigned to Ann")


def test_selected_reason_highlights_its_transactions(store, console_client, page):
    reasons = [Reason("edges out this slice", 1.0, 0.0, 1.0), Reason("edges in", 1.0, 0.0, 1.0)]
    add_alerts(store, {"reasons": reasons})
    pairs = ({"src": "acct-0", "dst": "payee"}, {"src": "payer", "dst": "acct-0"})
    add_data_file(store, "edges", [pair | {"slice": 0} for pair in pairs])
    page.goto(f"{console_client.url}alerts/alert-0")
    page.wait_for_selector("[data-rendered-scope]")
    get_selected_ends = "egoGraph.edges('.selected').connectedNodes().map(end => end.data('name'))"
    for key, counterparty in (("2", "payer"), ("1", "payee")):
        page.keyboard.press(key)
        expect(page.locator("tr.selected a")).to_have_text(counterparty)
        assert set(page.evaluate(get_selected_ends)) == {"acct-0", counterparty}
    expect(page.get_by_text("The number of edges that the node sent in")).to_be_visible()


def test_queue_keeps_its_filters_page_and_row(store, console_client, page):
    add_alerts(store, *({"slice": index % 2} for index in range(120)))
    page.goto(f"{console_client.url}?search=acct")
    page.keyboard.type("/cct")
    expect(page.get_by_label("Search")).to_have_value("cct")
    page.get_by_label("From").fill("1970-01-02")
    page.get_by_label("Order").press("ArrowDown")
    with page.expect_navigation():
        page.get_by_role("link", name="Open", exact=True).click()
    expect(page.locator("h1")).to_contain_text("60 open cases")
    assert "sort=newest" in page.url
    page.go_back()
    expect(page.get_by_label("From")).to_have_value("")
    expect(page.get_by_label("Order")).to_have_value("priority")

    press_and_navigate(page, "n")
    page.keyboard.type("jj")
    press_and_navigate(page, "Enter")
    press_and_navigate(page, "j")
    press_and_navigate(page, "q")
    expect(page.locator("[data-rows] a:focus")).to_have_text("acct-52")

    page.set_viewport_size({"width": 390, "height": 800})
    get_right_edges = "elements => elements.map(element => element.getBoundingClientRect().right)"
    assert max(page.locator("header > *, td").evaluate_all(get_right_edges)) <= 390
