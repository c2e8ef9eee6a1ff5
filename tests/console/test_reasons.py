"""Each reason's sentence and highlighted events, against a recount of the input with pandas."""

import html
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from egowatch.snapshots.events import TIME_TYPE, Events
from egowatch.snapshots.features.behaviour.encoding import StreamUpdates
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout, TableLayout
from egowatch.snapshots.features.behaviour.state import BehaviourState
from egowatch.snapshots.features.built_in import LABEL_FEATURES, STRUCTURE_FEATURES
from egowatch.snapshots.features.entities import LINK_FEATURES
from egowatch.snapshots.graph import TemporalGraph
from egowatch.stream.alerting.alert import Event, Reason
from egowatch.stream.alerting.wordings import NODE_WORDINGS
from egowatch.stream.ingest.event_buffer import EventBuffer
from tests.console.store_builders import add_alerts
from tests.streams import DAY

LAST_DAY = 5


@pytest.fixture
def store_options():
    return {"entity": ["device=device"]}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    src = rng.integers(8, size=400)
    times = np.sort(rng.choice((LAST_DAY + 1) * 86_400, len(src), replace=False)) * 1_000_000
    columns = {
        "src": np.char.add("a", src.astype(str)),
        "dst": np.char.add("a", ((src + rng.integers(1, 8, len(src))) % 8).astype(str)),
        "time": times,
        "num_amount": rng.lognormal(5, 1, len(src)).round(2),
        "text_channel": rng.choice(["web", "phone"], len(src)),
        "entity_device": rng.choice(["device:1", "device:2"], len(src)),
        "slice": times // DAY,
    }
    return pd.DataFrame(columns)


@pytest.fixture
def edges(frame, store):
    """The store has the last day in its buffer, as a running service would."""
    columns = {name: frame[name].tolist() for name in frame if name != "time"}
    nulls = pa.nulls(len(frame), pa.string())
    table = pa.table(
        {"ts": pa.array(frame.time, TIME_TYPE), "kind": nulls, "event_id": nulls} | columns
    )
    is_open = (frame.slice == LAST_DAY).to_numpy()
    data_file = store.files.stage_table("edges", table.filter(~is_open))
    with store.commit() as commit:
        commit.add_files([data_file])
    EventBuffer(store, store.get_settings().pipeline).add_events(
        Events(edges=table.filter(is_open))
    )
    return table


def extract_texts(pattern, page):
    fragments = re.findall(pattern, page, re.DOTALL)
    return [" ".join(html.unescape(re.sub("<.*?>", "", text)).split()) for text in fragments]


def format_amount(value):
    return f"{value:,.2f}".rstrip("0").rstrip(".")


def assert_page_matches(client, expected):
    """`expected` has the sentence and the rows of each of alert-0's reasons."""
    page = client.get("/alerts/alert-0").text
    sentences = extract_texts(r"</kbd> <span>(.*?)</button>", page)
    assert sentences == [sentence for sentence, _ in expected]
    for url, (_, rows) in zip(re.findall('data-reason="(.*?)"', page), expected, strict=True):
        panel = client.get(html.unescape(url)).text
        (summary,) = extract_texts(r"data-pairs='.*?'>(.*?)</p>", panel)
        assert f"about {len(rows)} transaction" in summary
        assert f"total amount of {format_amount(rows.num_amount.sum())}." in summary
        newest_amounts = rows.num_amount[::-1][:15].map(format_amount).tolist()
        assert extract_texts(r'<td class="align-right">(.*?)</td>', panel) == newest_amounts
        pairs = json.loads(re.search(r"data-pairs='(.*?)'", panel)[1])
        assert {(src, dst) for src, dst in pairs if ":" not in dst} == set(
            zip(rows.src, rows.dst, strict=True)
        )


def test_node_reasons_match_a_recount(store, console_client, frame, edges):
    day = LAST_DAY - 1
    known = frame[frame.slice <= day]
    sent, received = known[known.src == "a0"], known[known.dst == "a0"]
    sent_today, received_today = sent[sent.slice == day], received[received.slice == day]
    phoned = sent[sent.text_channel == "phone"]
    idle_hours = ((day + 1) * DAY - sent.time.max()) / 3.6e9
    balance = len(received_today) - len(sent_today)
    assert 1 <= idle_hours < 24 and balance
    expected = {
        "edges out": (f"Had sent {len(sent)} transactions in all", sent),
        "edges in this slice": (
            f"Received {len(received_today)} transactions that day",
            received_today,
        ),
        "net edges in this slice": (
            f"Received {abs(balance)} {'more' if balance > 0 else 'fewer'} transactions than it "
            "sent that day",
            pd.concat([sent_today, received_today]).sort_values("time"),
        ),
        "counterparties in": (
            f"Had received transactions from {received.src.nunique()} counterparties",
            received,
        ),
        "days since last edge out": (
            f"Last sent a transaction {idle_hours:.1f} hours before the end of that day",
            sent,
        ),
        "total amount out this slice": (
            f"Sent a total amount of {format_amount(sent_today.num_amount.sum())} that day",
            sent_today,
        ),
        "mean amount in": (
            f"Had received a mean amount of {format_amount(received.num_amount.mean())} per "
            "transaction",
            received,
        ),
        "largest amount out": (
            f"Had sent a largest amount of {format_amount(sent.num_amount.max())}",
            sent,
        ),
        "edges out with channel=phone": (
            f"Had sent {len(phoned)} transactions with channel phone",
            phoned,
        ),
    }
    graph = TemporalGraph(DAY)
    graph.append_events(Events(edges=edges))
    nodes = graph.ids.find_indices(pa.array(["a0"]))
    values = graph.extract(nodes, [day], list(expected)).centre_inputs[0].tolist()
    reasons = [Reason(key, value, None, 1.0) for key, value in zip(expected, values, strict=True)]
    add_alerts(store, {"entity": "a0", "slice": day, "reasons": reasons})
    assert_page_matches(console_client, list(expected.values()))


def test_event_reasons_match_a_recount_in_the_open_slice(store, console_client, frame, edges):
    index = len(frame) - 10
    row, known = frame.iloc[index], frame.iloc[: index + 1]
    today = known[known.slice == LAST_DAY]
    sent_today, device_today = (
        today[today.src == row.src],
        today[today.entity_device == row.entity_device],
    )
    pair = known[(known.src == row.src) & (known.dst == row.dst)]
    incoming = known[known.dst == row.src]
    expected = {
        "src.count_today": (
            f"This card had {len(sent_today)} transactions so far that day",
            sent_today,
        ),
        "entity_device.total_today.amount": (
            f"This device had a total amount of {format_amount(device_today.num_amount.sum())} so "
            "far that day",
            device_today,
        ),
        "src+dst.count": (
            f"This card with this merchant had {len(pair) - 1} earlier transactions",
            pair,
        ),
        "src.reverse_count": (
            f"This card (incoming) had {len(incoming)} earlier transactions",
            incoming,
        ),
        "ts.hour": (f"Happened at {pd.Timestamp(row.time, unit='us'):%H:%M} UTC", known[-1:]),
    }
    entities, names = ("src", "dst", "entity_device"), ("card", "merchant", "device")
    layout = BehaviourLayout(TableLayout(entities, names, ("num_amount",)))
    updates = StreamUpdates(edges.append_column("effective_time", [frame.time.to_numpy()]))
    values = BehaviourState(layout, None).apply_updates(updates)["edges"][index].tolist()
    reasons = {
        feature.key: Reason(feature.display_name, value, None, 1.0, feature.key)
        for feature, value in zip(layout.get_features("edges"), values, strict=True)
    }
    ts, linked = edges["ts"][index].as_py(), {"device": row.entity_device}
    event = Event("edges", row.src, row.dst, ts, None, "1", {}, linked)
    selected_reasons = [reasons[key] for key in expected]
    add_alerts(
        store, {"entity": row.src, "slice": LAST_DAY, "event": event, "reasons": selected_reasons}
    )
    assert_page_matches(console_client, list(expected.values()))


def test_figures_show_only_digits_that_they_have(store, console_client):
    event = Event(
        "edges",
        "a",
        "b",
        pd.Timestamp(0, tz="UTC").to_pydatetime(),
        None,
        "1",
        {"amount": 16_777_217.01},
    )
    rounded = float(np.float32(16_777_217.01))
    event_reasons = [Reason("amount", rounded, 73.5, 1.0, "num_amount", "this card")]
    node_reasons = [
        Reason("total amount in", rounded, 0.0, 1.0),
        Reason("mean mean amount in of receivers", 20.25, 1.0, 1.0),
        Reason("mean last label anomalous within two hops", 0.25, 0.0, 1.0),
        Reason("edges out this slice of the latest sender", 1.0, 2.0, 1.0),
        Reason("last label normal", 0.0, 1.0, 1.0),
        Reason("days since last edge in", None, 2.0, 1.0),
        Reason("mean edges in of receivers", None, 2.0, 1.0),
        Reason("{tier}", "{gold}", "plain", 1.0),
    ]
    add_alerts(store, {"event": event, "reasons": event_reasons}, {"reasons": node_reasons})
    pages = "".join(console_client.get(f"/alerts/alert-{index}").text for index in (0, 1))
    assert extract_texts(r"</kbd> <span>(.*?)</button>", pages) == [
        "The amount was 16,777,217.01; usually 73.5 for this card",
        "Had received a total amount of about 16,777,200; usually 0",
        "Of its receivers, the typical one had received a mean amount of 20.25 per transaction; "
        "usually 1",
        "The average entity within two hops was last labelled anomalous in 25% of cases; "
        "usually 0%",
        "Its latest sender sent 1 transaction that day; usually 2",
        "Was not last labelled normal; usually it was last labelled normal",
        "Had never received a transaction; usually it last received a transaction 2 days before "
        "the end of that day",
        "Had no value for “mean edges in of receivers”; usually it has one",
        "Had {tier} {gold}; usually plain",
    ]
    for url in re.findall('data-reason="(.*?)"', pages):
        assert console_client.get(html.unescape(url)).status == 200


def test_every_declared_node_feature_but_paths_has_a_wording():
    features = (*STRUCTURE_FEATURES, *LABEL_FEATURES, *LINK_FEATURES)
    assert {feature.key for feature in features} <= set(NODE_WORDINGS)
