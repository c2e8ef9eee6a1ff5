"""Generates a stream of payments with injected fraud, for the demo and for tests.

Customers buy from their preferred merchants, pay friends, split bills and receive wages. Cycles and
mule schemes use normal customers and normal amounts, so only the graph's structure reveals them.
Account takeovers change the amount and channel of existing purchases, so only features reveal them.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egowatch.stream.synthetic.simulator import (
    FRAUD_TYPES,
    NO_FRAUD,
    FraudType,
    IntArray,
    PaymentSimulator,
    format_ids,
    to_timestamps,
)
from egowatch.stream.synthetic.transactions import generate_devices, generate_payment_labels

__all__ = ["FraudType", "GroundTruth", "write_payments"]


@dataclass(frozen=True)
class GroundTruth:
    accounts: dict[str, FraudType]
    """By id: the members of cycles, the mules and their cash-out accounts, and takeover victims."""
    events: dict[str, FraudType]
    """The fraudulent payments, by event_id."""


def write_payments(
    folder: Path,
    *,
    seed: int = 0,
    accounts: int = 2_000,
    days: int = 60,
    transactions: bool = False,
) -> GroundTruth:
    """Write a stream directory of about `accounts * days / 5` payments at `folder`.

    Each label is known one to five days after the payment that it describes. With
    `transactions`, payments have labels too, and a field `device` for --entity device=device.
    """
    if accounts < 50 or days < 1:
        raise ValueError(
            f"accounts must be at least 50 and days at least 1; got {accounts=} and {days=}"
        )
    simulator = PaymentSimulator(np.random.default_rng(seed), accounts, days)
    simulator.add_normal_payments()
    simulator.inject_cycles()
    simulator.inject_mules()
    simulator.inject_takeovers()
    src, dst, ts, payment_types, fraud_codes = simulator.get_sorted_payments()
    account_ids = format_ids("acct-", np.arange(accounts))
    event_ids = format_ids("pay-", np.arange(len(src)))
    edges = {
        "src": account_ids.take(src),
        "dst": account_ids.take(dst),
        "ts": to_timestamps(ts),
        "event_id": event_ids,
    }
    tables = {
        "edges": pa.table(
            edges | simulator.generate_edge_features(dst, payment_types, fraud_codes)
        ),
        "nodes": pa.table(simulator.generate_nodes(account_ids, src, dst, ts)),
        "labels": pa.table(
            simulator.generate_labels(account_ids, np.concatenate([src, dst]), np.tile(ts, 2))
        ),
    }
    if transactions:
        devices = generate_devices(simulator, src, tables["edges"]["channel"], fraud_codes)
        tables["edges"] = tables["edges"].append_column("device", devices)
        labels = generate_payment_labels(simulator, event_ids, src, ts, fraud_codes)
        tables["labels"] = pa.concat_tables([tables["labels"], labels], promote_options="default")
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet")
    fraud_accounts, _, account_fraud_codes = np.concatenate(simulator.fraud_records, axis=1)
    is_fraud = fraud_codes != NO_FRAUD
    return GroundTruth(
        accounts=_map_to_fraud_types(account_ids.take(fraud_accounts), account_fraud_codes),
        events=_map_to_fraud_types(event_ids.filter(is_fraud), fraud_codes[is_fraud]),
    )


def _map_to_fraud_types(ids: pa.Array, fraud_codes: IntArray) -> dict[str, FraudType]:
    pairs = zip(ids.to_pylist(), (FRAUD_TYPES[code] for code in fraud_codes), strict=True)
    return {identifier: fraud_type for identifier, fraud_type in pairs if fraud_type}
