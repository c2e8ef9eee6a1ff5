from egowatch.snapshots.events import Events
from tests.stream.event_builders import (
    build_edge_table,
    build_node_table,
    generate_background_events,
)


def generate_ids(prefix, count):
    return [f"{prefix}-{index}" for index in range(count)]


def build_fraud_events(day, high_risk_ids, src=(), dst=()):
    edges = {"edges": build_edge_table(list(src), list(dst), day)} if src else {}
    return Events(nodes=build_node_table(high_risk_ids, day, 12), **edges)


def compute_cases(create_harness, *injected_events, days=(0,), **options):
    """Return the sorted entities of each case, without the background accounts."""
    harness = create_harness(alert_budget="20/1d", alert_share=0.5, **options)
    harness.add_events(generate_background_events(days), Events.concat(injected_events))
    entities_by_case = {}
    for alert in harness.raise_alerts():
        if not alert.entity.startswith("acct"):
            entities_by_case.setdefault(alert.case_id, set()).add(alert.entity)
    return sorted(map(sorted, entities_by_case.values()))


def test_ring_is_one_case_even_through_members_without_alerts(create_harness):
    ring_a, ring_b = generate_ids("a", 8), generate_ids("b", 6)
    cases = compute_cases(
        create_harness,
        build_fraud_events(0, ring_a, ring_a, ring_a[1:] + ring_a[:1]),
        build_fraud_events(0, ring_b[::2], ring_b, ring_b[1:] + ring_b[:1]),
    )
    assert cases == [ring_a, ring_b[::2]]


def test_hub_links_no_alerts_even_if_it_has_an_alert(create_harness):
    buyers = generate_ids("buyer", 60)
    high_risk_ids = [*buyers[-4:], "shop"]
    events = build_fraud_events(0, high_risk_ids, buyers, ["shop"] * 60)
    assert compute_cases(create_harness, events) == [[entity] for entity in high_risk_ids]


def test_case_extends_only_within_case_window(create_harness):
    cases = compute_cases(
        create_harness,
        build_fraud_events(0, ["a"]),
        build_fraud_events(2, ["b"], "a", "b"),
        build_fraud_events(4, ["c"], "c", "b"),
        build_fraud_events(20, ["d"], "c", "d"),
        Events(nodes=build_node_table(["c"], 19, 0)),
        days=[0, 2, 4, 20],
    )
    assert cases == [["a", "b", "c"], ["d"]]


def test_alerts_of_different_detectors_share_case(create_harness, event_model):
    cases = compute_cases(
        create_harness,
        build_fraud_events(0, ["mule"]),
        Events(edges=build_edge_table(["victim"], ["mule"], 1, num_amount=[1e5])),
        days=[0, 1],
        extra_models=[event_model],
    )
    assert cases == [["mule", "victim"]]
