import csv
import html
import io
import json
import re
import time

import networkx as nx

from egowatch.console import entity_history
from egowatch.snapshots.store.catalogue.tables import partitions
from egowatch.snapshots.store.repositories.cases import list_verdicts
from egowatch.snapshots.store.repositories.heartbeat import HEARTBEAT
from tests.console.store_builders import ON_BOTH_CATALOGUES, add_alerts, add_data_file, add_segment

SPECIAL_CHARACTERS = '=<img src=x>"&/?#%\r\n\x01é'


def read_verdict_tuples(store, *alert_ids):
    return [
        (record.alert_id, record.verdict, record.analyst, record.note)
        for record in list_verdicts(store, alert_ids)
    ]


def parse_csv(response):
    return list(csv.DictReader(io.StringIO(response.text.removeprefix("\ufeff"), newline="")))


@ON_BOTH_CATALOGUES
def test_every_page_renders_for_an_empty_store(console_client):
    for path, expected_text in {
        "/": "No open cases",
        "/health": "No model has been fitted",
        "/entity?id=a": "raised no alert",
        "/entity/scores?id=a": "No graph score",
        "/entity/events?id=a&table=nodes": "None.",
    }.items():
        assert expected_text in console_client.get(path).text


def test_next_page_link_preserves_the_filters(store, console_client):
    add_alerts(store, *({"detector": ["graph", "tabular"][index % 2]} for index in range(104)))
    first_page = console_client.get("/", detector="tabular", since="").text
    assert "52 open cases" in first_page
    second_page = console_client.get(
        html.unescape(re.search(r'rel="next" href="(.*?)"', first_page)[1])
    ).text
    assert re.findall(r">(acct-\d+)<", second_page) == ["acct-101", "acct-103"]


def test_invalid_requests_return_4xx_and_record_no_verdict(store, console_client):
    add_alerts(store, {})
    for path in ("/?after=1_2", f"/?after=0_0_{2**70}", "/?since=May", "/?search=%00", "/entity"):
        assert console_client.get(path).status == 400
    assert "no alert with id &#39;missing&#39;" in console_client.get("/alerts/missing").text
    for status, form in (
        (400, {"verdict": "maybe"}),
        (400, {"alert": ["alert-0", "missing"]}),
        (422, {"note": "x" * 10_001}),
        (413, {"note": "x" * 300_000}),
    ):
        assert (
            console_client.post("/alerts/alert-0", **{"verdict": "confirmed"} | form).status
            == status
        )
    for query in ("detector=unknown", "since=May", "min_amount=nan"):
        assert console_client.post(f"/alerts/alert-0?{query}", verdict="confirmed").status == 400
    assert console_client.send_request("POST", "/alerts/alert-0", b"{}", {}).status == 415
    assert read_verdict_tuples(store, "alert-0") == []


def test_lookup_finds_an_entity_without_alerts_and_reports_an_unknown_id(
    store, console_client, monkeypatch
):
    monkeypatch.setattr(entity_history, "MAX_SCAN_FILES", 1)
    for slice_number, dst in enumerate(["quiet", "other"]):
        add_data_file(store, "edges", [{"src": "a", "dst": dst, "slice": slice_number}])

    def follow_lookup(entity):
        text = console_client.get("/", search=entity).text
        while url := re.search(r'(?:data-panel|data-continue href)="(.*?)"', text):
            text = console_client.get(html.unescape(url[1])).text
        return text

    assert 'href="/entity?id=quiet"' in follow_lookup("quiet")
    assert "No stored event has an entity with the id" in follow_lookup("quie")


def test_missing_data_file_returns_503(store, console_client):
    add_data_file(store, "edges", [{"src": "a", "dst": "b", "slice": 0}])
    store.storage.delete_files([store.files.list_files("edges")[0].path])
    store.files.cache.clear()
    response = console_client.get("/entity/events?id=a")
    assert response.status == 503 and "is missing from" in response.text


@ON_BOTH_CATALOGUES
def test_ids_and_notes_are_escaped_in_pages_links_and_exports(store, console_client):
    add_alerts(store, {"entity": SPECIAL_CHARACTERS, "neighbour": SPECIAL_CHARACTERS + "2"})
    add_data_file(
        store,
        "edges",
        [
            {
                "src": SPECIAL_CHARACTERS,
                "dst": SPECIAL_CHARACTERS + "2",
                "slice": 0,
                "kind": SPECIAL_CHARACTERS,
            }
        ],
    )
    add_segment(store, 0, [(SPECIAL_CHARACTERS, 0, 0.9)])
    response = console_client.post(
        "/alerts/alert-0", verdict="confirmed", analyst=SPECIAL_CHARACTERS, note="@SUM(1)"
    )
    pages = [
        console_client.get("/", status="all", search=SPECIAL_CHARACTERS),
        console_client.get("/alerts/alert-0"),
    ]
    panel_urls = re.findall(r'data-panel="(.*?)"', pages[1].text)
    pages += [console_client.get(html.unescape(url)) for url in panel_urls]
    assert response.status == 303
    assert not any("<img src=x" in page.text for page in pages)
    assert "1 alert" in pages[0].text and "→ to" in pages[2].text and "<circle" in pages[3].text
    assert (
        json.loads(console_client.get("/alerts/alert-0/graph.json").text)["nodes"][0]["name"]
        == SPECIAL_CHARACTERS
    )
    (row,) = parse_csv(console_client.get("/alerts.csv", status="confirmed"))
    assert [row["entity"], row["analyst"], row["note"]] == [f"'{SPECIAL_CHARACTERS}"] * 2 + [
        "'@SUM(1)"
    ]
    graph = nx.parse_graphml(console_client.get("/alerts/alert-0/graph.graphml").text)
    escaped_id = r'=<img src=x>"&/?#%\r\n\x01é'
    assert list(graph.edges) == [(escaped_id, escaped_id + "2")]


@ON_BOTH_CATALOGUES
def test_exports_contain_all_pages_and_the_whole_case(store, console_client):
    add_alerts(store, *({"case_id": "ring"} for _ in range(3)), *({} for _ in range(1100)))
    rows = parse_csv(console_client.get("/alerts.csv"))
    assert [row["alert_id"] for row in rows] == [f"alert-{index}" for index in range(1103)]
    assert rows[0]["reasons"] == "Had amount 950; usually 20"
    graph = nx.parse_graphml(console_client.get("/alerts/alert-0/graph.graphml?scope=case").text)
    assert set(graph.predecessors("payee")) == {"acct-0", "acct-1", "acct-2"}
    assert graph.nodes["payee"]["known_label"] == 1 and graph.nodes["acct-2"]["alerted"]


def test_pruned_case_graph_keeps_alerted_nodes_and_shared_neighbours(store, console_client):
    payees = [*(f"payee-{index}" for index in range(58)), "shared", "shared"]
    overrides = (
        {"entity": f"mule-{index % 40}", "neighbour": payee} for index, payee in enumerate(payees)
    )
    add_alerts(store, *(override | {"case_id": "ring"} for override in overrides))
    graph = json.loads(console_client.get("/alerts/alert-7/graph.json?scope=case").text)
    names = [node["name"] for node in graph["nodes"]]
    assert (names[0], len(names)) == ("mule-7", 50)
    assert {"shared", *(f"mule-{index}" for index in range(40))} <= set(names)


@ON_BOTH_CATALOGUES
def test_health_page_shows_lag_outages_and_verdict_counts(store, console_client):
    add_segment(store, 0, [("a", 0, 0.5)])
    add_alerts(store, {"verdict": "confirmed"}, *[{"verdict": "dismissed"}] * 3)
    position = {"topic": "bank.edges", "partition": 0, "next_offset": 5, "end_offset": 1239}
    with store.commit() as commit:
        commit.execute(partitions.insert().values(topic_id="", **position))
        commit.set_metadata(
            HEARTBEAT, {"at": time.time(), "address": None, "outages": ["Kafka is unavailable"]}
        )
    page = console_client.get("/health").text
    assert all(text in page for text in ("1,234", "bank.edges", "Kafka is unavailable", "25.0%"))
    assert "stale" not in page
    with store.commit() as commit:
        commit.set_metadata(HEARTBEAT, {"at": time.time() - 60, "address": None, "outages": []})
    page = console_client.get("/health").text
    assert "stale" in page and "1,234 when the service last ran" in page
