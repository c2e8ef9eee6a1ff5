"""The devices that payments come from, and the labels on single payments."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.stream.synthetic.simulator import (
    DAY,
    NO_FRAUD,
    TAKEOVER,
    IntArray,
    PaymentSimulator,
    format_ids,
    to_timestamps,
)

_SECOND_DEVICE_SHARE = 0.1
_ACCOUNTS_PER_FRAUD_DEVICE = 100


def generate_devices(
    simulator: PaymentSimulator, src: IntArray, channels: pa.ChunkedArray, fraud_codes: IntArray
) -> pa.Array:
    """Online payments come from one of the payer's two devices, and takeovers from a few others."""
    rng, account_count = simulator.rng, simulator.account_count
    devices = 2 * src + (rng.random(len(src)) < _SECOND_DEVICE_SHARE)
    is_takeover = fraud_codes == TAKEOVER
    fraud_device_count = 1 + account_count // _ACCOUNTS_PER_FRAUD_DEVICE
    devices[is_takeover] = 2 * account_count + rng.integers(
        fraud_device_count, size=is_takeover.sum()
    )
    is_online = pc.is_in(channels, pa.array(["app", "web"])).combine_chunks()
    return pc.if_else(is_online, format_ids("dev-", devices), None)


def generate_payment_labels(
    simulator: PaymentSimulator,
    event_ids: pa.Array,
    src: IntArray,
    ts: IntArray,
    fraud_codes: IntArray,
) -> pa.Table:
    """Label 90% of the fraudulent payments and 20% of the others by `event_id`, with a delay.

    A payment's label also describes its payer on that day. A payment for which the two would
    differ, such as a victim's to a mule, is left unlabelled.
    """
    rng, is_fraud = simulator.rng, fraud_codes != NO_FRAUD
    accounts, times, _ = np.concatenate(simulator.fraud_records, axis=1)
    fraud_days = accounts * simulator.day_count + times // DAY
    is_fraud_day = np.isin(src * simulator.day_count + ts // DAY, fraud_days)
    is_sampled = rng.random(len(src)) < np.where(is_fraud, 0.9, 0.2)
    rows = np.flatnonzero(is_sampled & (is_fraud == is_fraud_day))
    columns = {
        "event_id": event_ids.take(rows),
        "label": is_fraud[rows].astype(np.int8),
        "known_at": to_timestamps(ts[rows] + rng.integers(DAY, 5 * DAY, len(rows))),
    }
    return pa.table(columns)
