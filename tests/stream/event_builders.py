"""Builds the events that `PipelineHarness` takes. Times are in days."""

import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import TIME_TYPE, Events
from tests.streams import DAY


def build_node_table(ids, day, risk, **columns):
    risks = np.broadcast_to(risk, len(ids)).astype(np.float64)
    return _build_table({"id": ids, "num_risk": risks} | columns, day)


def build_edge_table(src, dst, day, **columns):
    return _build_table({"src": src, "dst": dst} | columns, day)


def generate_background_events(days, accounts_per_day=200, account_count=1_000, seed=0):
    """Each day, a sample of `acct-N` accounts gets a risk and makes one payment.

    So that they alert, 4% have a risk from 5.5 to 7, and another 1% pay 12 times as much.
    """
    rng, batches = np.random.default_rng(seed), []
    for day in days:
        ids = np.char.add("acct-", rng.permutation(account_count)[:accounts_per_day].astype(str))
        payment_fields = {
            "num_amount": rng.lognormal(3, 0.5, accounts_per_day).round(2),
            "text_channel": rng.choice(["card", "card", "card", "web"], accounts_per_day),
        }
        payment_fields["num_amount"][50::100] *= 12
        edges = build_edge_table(ids, rng.choice(ids, accounts_per_day), day, **payment_fields)
        risks = rng.normal(size=accounts_per_day).round(1)
        risks[1::25] = rng.uniform(5.5, 7, len(risks[1::25])).round(2)
        nodes = build_node_table(ids, day, risks, text_tier=["plain"] * accounts_per_day)
        batches.append(Events(edges=edges, nodes=nodes))
    return Events.concat(batches)


def _build_table(columns, day):
    table = pa.table(columns)
    table = table.append_column("ts", pa.array([int(day * DAY)] * len(table), TIME_TYPE))
    for name in {"kind", "event_id"} - set(columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    return table
