import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from egowatch.models.screening import Cause, RowLabels, find_leaks, screen_fields
from egowatch.snapshots.events import TIME_TYPE

ROW_COUNT = 600
RNG = np.random.default_rng(0)
SECONDS = 1_735_689_600 + np.sort(RNG.integers(20 * 86_400, size=ROW_COUNT))
DATES = pd.to_datetime(SECONDS, unit="s")
NOISE = RNG.random(ROW_COUNT)
LABELS = (RNG.random(ROW_COUNT) < 0.05).astype(np.int8)


def build_rows(seconds=SECONDS, **columns):
    arrays = {
        name: pa.array(values, from_pandas=True).cast("float64" if "num_" in name else "string")
        for name, values in columns.items()
    }
    return pa.table({"ts": pa.array(seconds * 10**6, TIME_TYPE)} | arrays)


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("num_seen", SECONDS * 1000 + NOISE * 8e7, Cause.CLOCK),
        ("num_height", np.cumsum(NOISE > 0.7), Cause.CLOCK),
        ("num_confirmations", (SECONDS[-1] - SECONDS) // 12, Cause.CLOCK),
        ("num_meta.n", np.arange(ROW_COUNT) + NOISE * 3, Cause.CLOCK),
        ("num_tx_day", np.zeros(ROW_COUNT), Cause.CLOCK),
        ("text_booked", DATES.strftime("%d %b"), Cause.CLOCK),
        ("num_n", RNG.permutation(ROW_COUNT), Cause.UNIQUE_ID),
        ("num_token", RNG.integers(2**50, size=ROW_COUNT), Cause.UNIQUE_ID),
        ("num_order_no", RNG.integers(10**8, size=ROW_COUNT), Cause.UNIQUE_ID),
        ("text_memo", NOISE, Cause.UNIQUE_ID),
        ("num_review.fraud_type", NOISE.round(), Cause.OUTCOME_NAME),
        ("text_meta.label", NOISE.round(), Cause.OUTCOME_NAME),
        ("text___op", NOISE.round(), Cause.ENVELOPE),
        ("num_amount", NOISE * 100, None),
        ("num_wei", np.exp(30 + 5 * NOISE).round(), None),
        ("num_hour", DATES.hour, None),
        ("num_day", DATES.day_of_week, None),
        ("num_inflated_price", NOISE + np.linspace(0, 2, ROW_COUNT), None),
        ("num_new_app", np.arange(ROW_COUNT) > 300, None),
        ("num_fee", np.zeros(ROW_COUNT), None),
        ("num_fraud_score", NOISE, None),
        ("num_prior_chargebacks", NOISE.round(), None),
        ("text_weekday", DATES.day_name(), None),
        ("text_merchant", RNG.integers(400, size=ROW_COUNT), None),
        ("text_source.ip_class", NOISE.round(), None),
        ("num_offset", NOISE, None),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_screening_without_labels(column, values, expected):
    assert screen_fields(build_rows(**{column: np.asarray(values)})).get(column) == expected


def test_attributes_that_share_one_time_are_not_clocks():
    rows = build_rows(SECONDS * 0, num_limit=np.sort(NOISE), text_tier=np.sort(NOISE.round(1)))
    assert screen_fields(rows) == {}


@pytest.mark.parametrize("parent", ["", "payload."])
def test_envelope_fields_are_recognised_beside_each_other(parent):
    envelope = [f"num_{parent}{name}" for name in ("op", "ts_ms", "source.txid", "before.amount")]
    payload = [f"num_{parent}{name}" for name in ("after.amount", "after.source.risk")]
    causes = screen_fields(build_rows(**dict.fromkeys(envelope + payload, NOISE)))
    assert causes == dict.fromkeys(envelope, Cause.ENVELOPE)


@pytest.mark.parametrize(
    ("column", "values", "is_leak"),
    [
        ("num_case", np.where(LABELS, np.arange(ROW_COUNT), -1), True),
        ("text_review.queue", np.where(LABELS, NOISE.round(1).astype(str), None), True),
        ("num_settled", np.where(LABELS, np.nan, NOISE), True),
        ("text_state", np.where(LABELS, "blocked", NOISE.round(1).astype(str)), True),
        ("num_amount", NOISE + 1000.0 * LABELS, False),
        ("num_abroad", LABELS | (NOISE < 0.05), False),
        ("num_night", LABELS & (NOISE < 0.8), False),
        ("text_country", (NOISE * 3 + 3 * LABELS).astype(int), False),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_leaks_are_found_and_strong_signals_stay(column, values, is_leak):
    labels = np.where(np.arange(ROW_COUNT) < 500, LABELS, -1).astype(np.int8)
    leaks = find_leaks(build_rows(**{column: values}), [RowLabels(labels, np.arange(ROW_COUNT))])
    assert leaks == ({column: Cause.LEAK} if is_leak else {})


def test_a_leak_on_some_events_of_each_anomalous_node_is_found():
    nodes = np.arange(ROW_COUNT) % 100
    rows = build_rows(num_case=(nodes < 8) & (np.arange(ROW_COUNT) < 100))
    assert find_leaks(rows, [RowLabels((nodes < 8).astype(np.int8), nodes)]) == {
        "num_case": Cause.LEAK
    }


def test_one_anomaly_is_no_evidence_of_a_leak():
    labels = (np.arange(ROW_COUNT) == 7).astype(np.int8)
    assert not find_leaks(build_rows(num_x=labels), [RowLabels(labels, np.arange(ROW_COUNT))])
